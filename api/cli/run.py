"""`fxmend run`."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from fxmend.cli import options
from fxmend.cli.paths import check_outputs, check_tensor_file, runners
from fxmend.cli.terminal import tell, working
from fxmend.diagnostics import InputError
from fxmend.diagnostics.render.tables import named
from fxmend.diagnostics.wording import inert
from fxmend.runtime import read_pte
from fxmend.runtime.pte.weights import loaded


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
    weights: options.Weights = None,
    timeout: options.Timeout = None,
    device: options.Device = None,
    runner: options.Runner = None,
    verbose: options.Verbose = False,
) -> None:
    """Execute a .pte on this machine or on a phone."""
    inputs = inputs or []
    contents = read_pte(program)
    methods = {each.name: each for each in contents.methods}
    steps: list[tuple[str, Path | None]] = [(method, None)] * bool(inputs or not sequence)
    steps += [_step(item, method, methods) for item in sequence or ()]
    for name, _ in steps:
        if name not in methods:
            raise InputError(f"{program} has no method {name!r}. Choose from {', '.join(methods)}.")
    files = [*inputs, *(path for _, path in steps if path)]
    for path in files:
        check_tensor_file(path)
    check_outputs(output, reads=[program, *files, *(weights or ()), *runners(device, runner)])
    if output and output.suffix.lower() == ".npy":
        raise InputError(f"Cannot write {output}: outputs are saved as .pt or .npz.")
    with working(verbose) as progress:
        from fxmend.cli.tensor_files import read_call, read_calls, write_tensors
        from fxmend.lowering.devices.choice import runner_on
        from fxmend.lowering.lowered import run_calls

        calls = []
        for name, file in steps:
            if file:
                listed, notes = read_calls(file, methods[name])
                calls += [(name, values) for values in listed]
                for note in notes:
                    tell("note", note)
            else:
                calls.append((name, read_call(inputs, methods[name])))
        progress("executing")
        buffer, executor = loaded(program, contents, weights or ()), runner_on(device, runner)
        answers = run_calls(buffer, calls, executor, timeout)
    for name in dict.fromkeys(name for name, _ in calls):
        if executor and (time := executor.milliseconds(buffer, name)) is not None:
            tell(name, f"a call takes {time:.4g} ms on {executor.description}")
    for number, ((name, _), results) in enumerate(zip(calls, answers, strict=True), 1):
        call = f"call {number}, " if sequence else ""
        for index, (result, value) in enumerate(zip(results, methods[name].outputs, strict=True)):
            echo(inert(f"{call}output {index}: {named(_summary(result), value.name)}"))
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
