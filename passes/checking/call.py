"""A graph node as a rule sees it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import Precision
from fxmend.passes.checking.toolchain import STOCK, Feature, Toolchain
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import (
    NoValues,
    constant_value,
    constants,
    finite_range,
    sampled_values,
    thinned,
)
from fxmend.passes.graph.functional import WRITE, Write
from fxmend.passes.graph.ops import arguments_of, call_by_name, family_of, op_name, parameters_of
from fxmend.passes.graph.precisions import precision_of
from fxmend.passes.graph.qdq import is_quantized, is_transparent, operand_of, readers_of
from fxmend.passes.graph.tensors import values_of
from fxmend.passes.rewriting.rewrite import Rewrite

T = TypeVar("T")


def _answers(_: Draft) -> dict[tuple[Any, Node], Any]:
    return {}


class Call:
    """One call of an operator.

    Its arguments are attributes, by their schema names and with defaults filled in: `call.dim`,
    `call.weight`. The first is always `call.input`. Tensors are fake, and lists of numbers are
    tuples. `call["weight"]` is the graph node instead, which a `Rewrite` takes.
    """

    def __init__(
        self, node: Node, draft: Draft, target: Target, toolchain: Toolchain = STOCK
    ) -> None:
        self.node, self.draft, self.target, self.toolchain = node, draft, target, toolchain
        self.op = family_of(node.target)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return arguments_of(self.node)

    def __getitem__(self, name: str) -> Any:
        if name == "input" and name not in self.arguments:
            return self.node.args[0]
        return self.arguments[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arguments

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (name != "input" and name not in self.arguments):
            raise AttributeError(f"{self.node.target} has no argument {name!r}")
        value = values_of(self[name])
        return tuple(value) if isinstance(value, list) else value

    def get(self, name: str, default: Any = None) -> Any:
        """An argument that only some of a rule's operators have."""
        return getattr(self, name) if name in self else default

    def omits(self, name: str) -> bool:
        """Whether the node leaves the argument out. Export drops trailing defaults."""
        return list(self.arguments).index(name) >= len(self.node.args) and (
            name not in self.node.kwargs
        )

    @property
    def name(self) -> str:
        return op_name(self.node)

    @property
    def result(self) -> Any:
        return self.node.meta.get("val")

    @property
    def write(self) -> Write | None:
        """What the user's graph wrote to in place here, if anything."""
        return self.node.meta.get(WRITE)

    def at(self, node: Node) -> Call:
        return Call(node, self.draft, self.target, self.toolchain)

    def producer(self, name: str = "input") -> Call:
        """What computes an operand, seen through q/dq pairs and copies that change nothing."""
        return self.source_of(self[name])

    def source_of(self, operand: Node) -> Call:
        while is_transparent(operand):
            operand = operand_of(operand)
        return self.at(operand)

    @property
    def producers(self) -> list[Call]:
        return list(map(self.source_of, self.node.all_input_nodes))

    @property
    def users(self) -> list[Call]:
        """What reads the result, seen in the same way. The graph's output is one of them."""
        return [self.at(reader) for reader in readers_of(self.node)]

    def uses_result(self, place: int) -> bool:
        """Whether anything reads this one of several results."""
        items = (user for user in self.node.users if user.target is operator.getitem)
        return any(item.args[1] == place and readers_of(item) for item in items)

    @property
    def is_stored(self) -> bool:
        """Whether this is a parameter, buffer or constant of the program."""
        return self.node in self.draft.stored

    @property
    def is_constant(self) -> bool:
        """Whether the result is the same for all inputs."""
        return self.node in self.analysis(constants)

    @functools.cached_property
    def precision(self) -> Precision:
        """The node's own number format: that of the encodings around it, or the one it will get."""
        return precision_of(self.draft, self.node, self.target)

    def has(self, feature: Feature | None) -> bool:
        """Whether the toolchain has the feature. Any graph that a fix has changed may be tidied."""
        return self.toolchain.has(feature) or (feature is Feature.TIDYING and self.draft.changed)

    @property
    def is_quantized(self) -> bool:
        """Whether the graph already has q/dq pairs."""
        return self.analysis(is_quantized)

    @property
    def will_be_quantized(self) -> bool:
        """Whether the backend's quantizer has yet to see the graph."""
        return self.target.quantized and not self.is_quantized

    def constant(self) -> Any:
        """The value of a constant result."""
        return constant_value(self.draft, self.node)

    def values(self) -> Tensor:
        """A flat sample of the result's values. The first use costs one eager run of the model."""
        if self.is_constant:
            return thinned(self.constant())
        values = self.analysis(sampled_values)
        if isinstance(values, NoValues):
            raise values
        if self.node not in values:
            raise NoValues("the tensor is new")
        return values[self.node]

    def value_range(self) -> tuple[float, float]:
        """The least and greatest finite one of `values`."""
        return finite_range(self.values())

    def analysis(self, analyse: Callable[[Draft], T]) -> T:
        """`analyse(draft)`, computed once for the whole graph."""
        return self.draft.analysis(analyse)

    def once(self, question: Callable[[Call], T]) -> T:
        """`question(self)`, computed once however many readers of a shared tensor ask."""
        answers = self.analysis(_answers)
        if (question, self.node) not in answers:
            answers[question, self.node] = question(self)
        answer: T = answers[question, self.node]
        return answer

    def again(self, **changes: Any) -> Rewrite:
        """The same call as a new node, which is out of place, folded if constant, and encoded."""
        return Rewrite(call_by_name, self.node.target, self.arguments | changes)

    def rewritten(self, function: Callable[..., Any], *leading: Any) -> Rewrite:
        """A rewrite by a function that has the operator's own signature, after `leading`."""
        keywords = {name for name, _, keyword in parameters_of(self.node.target) if keyword}
        positional = [value for name, value in self.arguments.items() if name not in keywords]
        return Rewrite(function, *leading, *positional, **{k: self[k] for k in keywords})
