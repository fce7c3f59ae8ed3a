"""The contents of a `.pte` file, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fxmend.diagnostics.render.tables import named, need_rows
from fxmend.diagnostics.wording import counted, inert, size
from fxmend.runtime.pte.contents import Delegate, Method, ProgramFile
from fxmend.runtime.pte.needs import needs_of


def render(program: ProgramFile) -> str:
    lines = [f"ExecuTorch program: {size(program.size)}, {counted(len(program.methods), 'method')}"]
    if data := program.named_data:
        total, count = size(sum(data.values())), counted(len(data), "tensor")
        lines.append(
            f"  {'named data':<16}{total} in {count}, which delegates keep outside their blobs"
        )
    for method in program.methods:
        lines += ["", f"method {method.name}"]
        lines += [f"  {heading:<16}{text}" for heading, text in _rows(method)]
    lines += ["", "the app needs"]
    lines += [f"  {heading:<16}{text}" for heading, text in need_rows(needs_of(program))]
    # Names come from the file, so a line break in one must not start a line of its own.
    return "\n".join(inert(line.replace("\n", r"\n")) for line in lines)


def render_weights(sizes: Mapping[str, int]) -> str:
    """The tensors of a `.ptd` file, the largest first."""
    lines = [f"ExecuTorch weights: {size(sum(sizes.values()))} in {counted(len(sizes), 'tensor')}"]
    lines += [f"  {size(sizes[key]):>10}  {key}" for key in sorted(sizes, key=lambda k: -sizes[k])]
    return "\n".join(inert(line.replace("\n", r"\n")) for line in lines)


def _rows(method: Method) -> Iterator[tuple[str, str]]:
    for role, values in (("input", method.inputs), ("output", method.outputs)):
        for index, value in enumerate(values):
            yield f"{role} {index}", named(value.description, value.name)
    for held in method.state:
        yield (
            "state",
            f"{held.name}, {held.value.description}, arena {held.arena} at {held.offset:,}",
        )
    for index, delegate in enumerate(method.delegates):
        yield f"delegate {index}", _delegate(delegate)
    if not method.delegates:
        yield "delegates", "none"
    for kernel, calls in sorted(method.kernel_calls.items()):
        yield "CPU kernel", f"{kernel}, {counted(calls, 'call')}"
    if not method.kernel_calls:
        yield "CPU kernels", "none"
    yield "planned memory", size(method.planned_bytes)


def _delegate(delegate: Delegate) -> str:
    chips = ", ".join(filter(None, (delegate.soc, *delegate.other_socs)))
    return f"{delegate.backend}, {size(delegate.size)}{f', built for {chips}' if chips else ''}"
