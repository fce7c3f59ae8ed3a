"""`fxmend run`."""

from collections.abc import Container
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
    sequence: Annotated[
        list[str] | None,
        Option(metavar="[METHOD=]FILE", help="Calls to make in order, with the state kept."),
    ] = None,
    method: Annotated[str, Option(metavar="NAME", help="The method to execute.")] = "forward",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Save the outputs, as .pt or .npz."),
    ] = None,
    timeout: options.Timeout = None,
    device: options.Device = None,
    runner: options.Runner = None,
    verbose: options.Verbose = False,
) -> None:
    """Execute a .pte on this machine or on a phone."""
    inputs = inputs or []
    methods = {each.name: each for each in read_pte(program).methods}
    steps: list[tuple[str, Path | None]] = [(method, None)] * bool(inputs or not sequence)
    steps += [_step(item, method, methods) for item in sequence or ()]
    for name, _ in steps:
        if name not in methods:
            raise InputError(f"{program} has no method {name!r}. Choose from {', '.join(methods)}.")
    files = [*inputs, *(path for _, path in steps if path)]
    for path in files:
        check_tensor_file(path)
    check_outputs(output, reads=[program, *files])
    if output and output.suffix.lower() == ".npy":
        raise InputError(f"Cannot write {output}: outputs are saved as .pt or .npz.")
    with working(verbose) as progress:
        from torch.utils._pytree import tree_leaves

        from fxmend.cli.tensor_files import read_calls, read_inputs, write_tensors
        from fxmend.lowering.devices.choice import runner_on
        from fxmend.lowering.lowered import run_calls

        calls = [
            (name, tree_leaves(values))
            for name, path in steps
            for values in (read_calls(path, methods[name]) if path else [read_inputs(inputs)])
        ]
        progress("executing")
        buffer, executor = program.read_bytes(), runner_on(device, runner)
        answers = run_calls(buffer, calls, executor, timeout)
    for name in dict.fromkeys(name for name, _ in calls):
        if executor and (time := executor.milliseconds(buffer, name)) is not None:
            tell(name, f"a call takes {time:.4g} ms on {executor.description}")
    for number, results in enumerate(answers, 1):
        for index, result in enumerate(results):
            echo(f"{f'call {number}, ' * bool(sequence)}output {index}: {_summary(result)}")
    if output:
        write_tensors(output, [result for results in answers for result in results])
        tell("wrote", str(output))


def _step(item: str, default: str, methods: Container[str]) -> tuple[str, Path]:
    name, _, path = item.partition("=")
    return (name, Path(path)) if path and name in methods else (default, Path(item))


def _summary(value: object) -> str:
    from torch import Tensor

    from fxmend.passes.graph.tensors import describe

    if not isinstance(value, Tensor):
        return repr(value)
    if value.numel() == 0 or value.is_complex():
        return describe(value)
    wide = value.double()
    return f"{describe(value)}, min {wide.min():.5g}, mean {wide.mean():.5g}, max {wide.max():.5g}"
