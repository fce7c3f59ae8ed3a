"""Call a program whose inputs and outputs lie in another order than the model's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmend.diagnostics.names import Names, order_by_name
from fxmend.runtime.pte.contents import Method, ProgramFile
from fxmend.runtime.session import Session


def to_program_order(inputs: Sequence[Any], names: Names, method: Method) -> list[Any]:
    """The model's flat inputs, which have these `names`, as the method takes them."""
    if len(inputs) != len(names.inputs):
        return list(inputs)
    return [inputs[place] for place in order_by_name(names.inputs, method.names.inputs)]


def to_model_order(results: Sequence[Any], names: Names, method: Method) -> list[Any]:
    """The method's results as the model gives them: the written inputs, and then the outputs."""
    count = len(results) - len(names.outputs)
    if count < 0 or not names.outputs:
        return list(results)
    written, outputs = method.names.outputs[:count], method.names.outputs[count:]
    first = order_by_name(written, [name for name in names.inputs if name and name in written])
    rest = order_by_name(outputs, names.outputs)
    return [results[place] for place in first] + [results[count + place] for place in rest]


@dataclass(frozen=True)
class NamedSession:
    """A session that takes and gives values in the model's order. `names` go by method."""

    session: Session
    file: ProgramFile
    names: Mapping[str, Names]

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        known = next(each for each in self.file.methods if each.name == method)
        names = self.names.get(method, Names())
        results = self.session.call(method, to_program_order(inputs, names, known))
        return to_model_order(results, names, known)

    def reset(self) -> None:
        self.session.reset()

    def close(self) -> None:
        self.session.close()
