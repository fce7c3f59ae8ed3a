"""What a `.pte` file holds, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pydantic import BaseModel, Field

from fxmend.diagnostics.names import Names


class Value(BaseModel, frozen=True):
    """An input or output of a method. Only a tensor has a dtype and a shape."""

    kind: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    dynamic: bool = False
    """Whether `shape` is only an upper bound."""
    scale: float | None = None
    """For integer codes: value = (code - zero_point) * scale."""
    zero_point: int | None = None
    number: float | None = Field(default=None, exclude=True)
    order: tuple[int, ...] | None = None
    """The axes as they lie in memory, outermost first, where that is not their own order."""
    name: str | None = None
    """The model's parameter, keyword, key or field, as in `batch.left`."""
    padding: float | None = None
    """For an input of a bucket, what fills a smaller one up to `shape`."""
    padded_axes: tuple[int, ...] = ()
    """The axes that have the bucket's size. An input is filled there, and an output cut back."""

    @property
    def axes_in_memory(self) -> tuple[int, ...]:
        return self.order or tuple(range(len(self.shape or ())))

    @property
    def description(self) -> str:
        if self.shape is None:
            return self.kind
        parts = [f"{self.dtype}{list(self.shape)}" + (" at most (dynamic)" if self.dynamic else "")]
        if self.scale:
            parts.append(f"scale {self.scale:.9g}, zero point {self.zero_point}")
        if self.order:
            is_last = self.order == (0, *range(2, len(self.order)), 1)
            kind = "channels-last" if is_last else "not contiguous"
            parts.append(f"{kind} (dim order {list(self.order)})")
        if self.padded_axes:
            fill = "" if self.padding is None else f" with {self.padding:.9g}"
            axes = " and ".join(f"axis {axis}" for axis in self.padded_axes)
            parts.append(f"padded{fill} along {axes}")
        return ", ".join(parts)


class Delegate(BaseModel, frozen=True):
    """A blob that a backend compiled."""

    backend: str
    size: int
    soc: str | None = None
    """The chip that a QNN blob was built for."""
    other_socs: tuple[str, ...] = ()
    """The further chips of a QNN blob that was built for several."""
    qnn_version: str | None = None
    """The QNN that compiled the blob."""


class Held(BaseModel, frozen=True):
    """A named buffer that a method keeps between calls, and its place in the memory plan."""

    name: str
    value: Value
    arena: int
    offset: int


class Method(BaseModel, frozen=True):
    """One entry point of a program."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    delegates: tuple[Delegate, ...]
    delegate_calls: dict[str, int]
    """The number of call instructions for each backend."""
    kernel_calls: dict[str, int]
    """The number of call instructions for each CPU kernel, which the app must link."""
    planned_bytes: int
    """The memory planned for inputs, outputs and activations; delegates allocate their own."""
    arenas: int = 1
    """State that methods share lies in the second."""
    state: tuple[Held, ...] = ()
    index: int = Field(default=0, exclude=True)
    """Its place in the file."""

    @property
    def names(self) -> Names:
        return Names(*(tuple(v.name for v in values) for values in (self.inputs, self.outputs)))


class ProgramFile(BaseModel, frozen=True):
    """A `.pte` file of `size` bytes."""

    size: int
    methods: tuple[Method, ...]
    named_data: dict[str, int] = {}
    """The sizes of what delegates keep outside their blobs, such as XNNPACK's weights."""
    external_keys: tuple[str, ...] = ()
    """The tensors that it takes from a `.ptd` file."""

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(d.backend for m in self.methods for d in m.delegates))

    @property
    def socs(self) -> tuple[str, ...]:
        chips = (soc for m in self.methods for d in m.delegates for soc in (d.soc, *d.other_socs))
        return tuple(dict.fromkeys(filter(None, chips)))

    @property
    def calls(self) -> dict[str, Any]:
        """The calls of delegates and of CPU kernels in all methods, as `Placement` names them."""
        return {
            "delegate_calls": sum(
                (Counter(m.delegate_calls) for m in self.methods), Counter[str]()
            ),
            "cpu_kernels": sum((Counter(m.kernel_calls) for m in self.methods), Counter[str]()),
        }
