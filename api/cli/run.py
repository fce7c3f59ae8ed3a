"""`fxmend run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from fxmend.cli import options
from fxmend.cli.paths import check_outputs, check_tensor_file
from fxmend.cli.terminal import tell, working
from fxmend.diagnostics import InputError
from fxmend.runtime import read_pte


def run(
    program: Annotated[Path, Argument(metavar="PROGRAM", help="The .pte to execute.")],
    inputs: options.Inputs = None,
    method: Annotated[str, Option(metavar="NAME", help="The method to execute.")] = "forward",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Save the outputs, as .pt or .npz."),
    ] = None,
    verbose: options.Verbose = False,
) -> None:
    """Execute a .pte on this machine."""
    inputs = inputs or []
    methods = {each.name: each for each in read_pte(program).methods}
    if method not in methods:
        raise InputError(f"{program} has no method {method!r}. Choose from {', '.join(methods)}.")
    for path in inputs:
        check_tensor_file(path)
    check_outputs(output, reads=[program, *inputs])
    if output and output.suffix.lower() == ".npy":
        raise InputError(f"Cannot write {output}: outputs are saved as .pt or .npz.")
    with working(verbose) as progress:
        from torch.utils._pytree import tree_leaves

        from fxmend.cli.tensor_files import read_inputs, write_tensors
        from fxmend.lowering import run_program

        values = tree_leaves(read_inputs(inputs))
        progress("executing")
        results = run_program(program.read_bytes(), values, method=method)
    for index, result in enumerate(results):
        echo(f"output {index}: {_summary(result)}")
    if output:
        write_tensors(output, results)
        tell("wrote", str(output))


def _summary(value: object) -> str:
    from torch import Tensor

    from fxmend.passes.graph.tensors import describe

    if not isinstance(value, Tensor):
        return repr(value)
    if value.numel() == 0 or value.is_complex():
        return describe(value)
    wide = value.double()
    return f"{describe(value)}, min {wide.min():.5g}, mean {wide.mean():.5g}, max {wide.max():.5g}"
