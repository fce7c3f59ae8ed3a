"""The contents of a `.pte` file, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from fxmend.diagnostics.render.text import _inert
from fxmend.diagnostics.wording import counted, size
from fxmend.runtime.pte.reader import Delegate, Method, ProgramFile, Value


def render(program: ProgramFile) -> str:
    lines = [f"ExecuTorch program: {size(program.size)}, {counted(len(program.methods), 'method')}"]
    for method in program.methods:
        lines += ["", f"method {method.name}"]
        lines += [f"  {heading:<16}{text}" for heading, text in _rows(method)]
    # Names come from the file, so a line break in one must not start a line of its own.
    return "\n".join(_inert(line.replace("\n", r"\n")) for line in lines)


def _rows(method: Method) -> Iterator[tuple[str, str]]:
    for role, values in (("input", method.inputs), ("output", method.outputs)):
        yield from ((f"{role} {index}", _value(value)) for index, value in enumerate(values))
    for held in method.state:
        yield "state", f"{held.name}, {_value(held.value)}, arena {held.arena} at {held.offset:,}"
    for index, delegate in enumerate(method.delegates):
        yield f"delegate {index}", _delegate(delegate)
    if not method.delegates:
        yield "delegates", "none"
    for kernel, calls in sorted(method.kernel_calls.items()):
        yield "CPU kernel", f"{kernel}, {counted(calls, 'call')}"
    if not method.kernel_calls:
        yield "CPU kernels", "none"
    yield "planned memory", size(method.planned_bytes)


def _value(value: Value) -> str:
    if value.shape is None:
        return value.kind
    text = f"{value.dtype}{list(value.shape)}{' at most (dynamic)' if value.dynamic else ''}"
    return text + (
        f", scale {value.scale:.9g}, zero point {value.zero_point}" if value.scale else ""
    )


def _delegate(delegate: Delegate) -> str:
    chips = ", ".join(filter(None, (delegate.soc, *delegate.other_socs)))
    return f"{delegate.backend}, {size(delegate.size)}{f', built for {chips}' if chips else ''}"
