"""`fxmend run`."""

import operator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from fxmend.cli import options
from fxmend.cli.paths import check_outputs, check_tensor_file
from fxmend.cli.terminal import tell, working
from fxmend.diagnostics import InputError
from fxmend.diagnostics.wording import counted
from fxmend.runtime import Method, read_pte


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
        _check_fit(values, methods[method])
        progress("executing")
        results = run_program(program.read_bytes(), values, method=method)
    for index, result in enumerate(results):
        echo(f"output {index}: {_summary(result)}")
    if output:
        write_tensors(output, results)
        tell("wrote", str(output))


def _check_fit(values: list[Any], method: Method) -> None:
    way_out = "`fxmend inspect` lists what --inputs must hold."
    if len(values) != len(method.inputs):
        takes = counted(len(method.inputs), "input")
        raise InputError(f"{method.name} takes {takes}, not {len(values)}. {way_out}")
    for index, (value, wanted) in enumerate(zip(values, method.inputs, strict=True)):
        if wanted.shape is None:
            continue
        dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
        shape = list(getattr(value, "shape", ()))
        fits = operator.le if wanted.dynamic else operator.eq
        alike = dtype == wanted.dtype and len(shape) == len(wanted.shape)
        if not (alike and all(map(fits, shape, wanted.shape))):
            raise InputError(
                f"Input {index} is {dtype}{shape}, and {method.name} takes "
                f"{'at most ' * wanted.dynamic}{wanted.dtype}{list(wanted.shape)}. {way_out}"
            )


def _summary(value: object) -> str:
    from torch import Tensor

    from fxmend.passes.tensors import describe

    if not isinstance(value, Tensor):
        return repr(value)
    if value.numel() == 0 or value.is_complex():
        return describe(value)
    wide = value.double()
    return f"{describe(value)}, min {wide.min():.5g}, mean {wide.mean():.5g}, max {wide.max():.5g}"
