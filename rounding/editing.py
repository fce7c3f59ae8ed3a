"""Give a node other constants, without changing a tensor that the user or another draft holds."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constant_value


class Editor:
    """`keep` may move each new tensor out of memory, as into a mapped file."""

    def __init__(self, draft: Draft, keep: Callable[[Tensor], Tensor] = lambda value: value):
        self.draft, self.keep = draft, keep
        self._made: dict[int, tuple[Tensor, Node]] = {}

    def value(self, constant: Node) -> Tensor:
        stored = self.draft.stored
        value: Tensor = (
            stored[constant] if constant in stored else constant_value(self.draft, constant)
        )
        return value.detach()

    def replace(self, reader: Node, old: Node, value: Tensor) -> None:
        """Have `reader` read `value`. A tensor that is given for several readers is stored once."""
        draft = self.draft
        if id(value) in self._made:
            new = self._made[id(value)][1]
        elif old in draft.stored and len(old.users) == 1:
            kept = self.keep(value.contiguous())
            is_parameter = isinstance(draft.stored[old], nn.Parameter)
            draft.stored[old] = nn.Parameter(kept, requires_grad=False) if is_parameter else kept
            return
        else:
            new = draft.store(value)
            draft.stored[new] = self.keep(value.contiguous())
            self._made[id(value)] = value, new
        reader.replace_input_with(old, new)
        draft.sweep([old])

    def scale(self, reader: Node, old: Node | None, factors: Tensor) -> None:
        if old:
            self.replace(reader, old, self.value(old) * factors)

    def finish(self) -> None:
        self.draft.edits += 1
        self.draft.forget()
