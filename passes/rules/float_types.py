"""Models whose floats are bfloat16, float16 or float64, wholly or in a region of autocast."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.floats import OTHER_FLOATS, computed_types, is_convertible, other_floats_of
from fxmend.passes.graph.functional import AUTOCAST
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CASTS, Ops, aten, family_of
from fxmend.passes.graph.qdq import is_quantized, operand_of
from fxmend.passes.graph.work import multiply_adds
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_DELEGATES = Scope(backend=("qnn", "xnnpack", "vulkan"))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class OtherFloatType(Rule):
    """The backends are made for float32, and a model may be in bfloat16, float16 or float64.

    They leave bfloat16 and float64 on the CPU, or QNN takes float64 for float32 and computes
    nonsense. The quantizers stop at float64, and QNN's builders at a quantized model whose inputs
    or outputs are bfloat16. The fix keeps the types of the inputs, the outputs and the state. It
    leaves float64 alone in a model that has no such weights, where a step asks for the precision.
    """

    code: str = "TYP001"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = _DELEGATES
    remedy: str = "computes in float32, and converts at the inputs and outputs"
    exact: bool = False
    comes_first: bool = True
    help: str = "Load the model in float32, or call .float() on it and on its inputs."
    witness = Witness(
        lambda x, weight: F.linear(x.bfloat16(), weight).float(),
        (3, 8),
        weight=lambda: torch.randn(4, 8).bfloat16(),
    )

    def check(self, call: Call) -> Violation | None:
        if not (dtype := call.analysis(_to_convert).get(call.node)):
            return None
        message = f"the model computes in {_name(dtype)}"
        if not (effect := _effect_on_stock(call, dtype)):
            return Violation.precaution(message, Feature.TIDYING)
        if call.node is not call.analysis(_heaviest)[dtype]:
            return Violation(message, quiet=True)
        return Violation(f"{message}, {_CONSEQUENCES[effect]}", effect)

    def rewrite(self, call: Call) -> Rewrite:
        return _in_float32(call)


_CONSEQUENCES = {
    Effect.CPU_FALLBACK: "which the backend leaves on the CPU",
    Effect.CRASH: "at which quantizing or lowering stops",
    Effect.WRONG_RESULT: "which the backend misreads",
}


def _effect_on_stock(call: Call, dtype: torch.dtype) -> Effect | None:
    backend, quantized = call.target.backend, call.will_be_quantized
    results: Any = call.draft.output.args[0]
    ends = (*call.draft.inputs, *(result for result in results if isinstance(result, Node)))
    is_at_an_end = any(dtype in other_floats_of(node) for node in ends)
    if dtype is torch.float64:
        on_floats = Effect.WRONG_RESULT if backend == "qnn" else Effect.CPU_FALLBACK
        return Effect.CRASH if quantized else on_floats
    if dtype is torch.float16:
        return Effect.CPU_FALLBACK if quantized and backend == "qnn" else None
    if quantized and backend == "qnn":
        return Effect.CRASH if is_at_an_end else None
    return Effect.CPU_FALLBACK


def _to_convert(draft: Draft) -> dict[Node, torch.dtype]:
    """The operations that read or make the model's other floats, but for the casts at its ends."""
    types, found = draft.analysis(computed_types), {}
    for node in draft.operations if types and not draft.analysis(is_quantized) else ():
        is_cast = family_of(node.target) in CASTS
        read = [a for a in node.all_input_nodes if not (is_cast and _is_given(draft, a))]
        near = read if is_cast else [*read, node]
        met = [dtype for each in near for dtype in other_floats_of(each) if dtype in types]
        if met and is_convertible(node):
            found[node] = met[0]
    return found


def _is_given(draft: Draft, node: Node) -> bool:
    """Whether the tensor is an input or state, whose type stays."""
    return node.op == "placeholder" and node not in draft.analysis(constants)


def _heaviest(draft: Draft) -> dict[torch.dtype, Node]:
    """For each type, the node whose finding speaks for all."""
    nodes = draft.analysis(_to_convert)
    live = sorted((node for node in reversed(nodes) if node.users), key=multiply_adds)
    return {nodes[node]: node for node in live}


def _in_float32(call: Call) -> Rewrite:
    """The operation on its operands as they were before any cast to another float type."""
    node, types = call.node, call.analysis(computed_types) or set(OTHER_FLOATS)

    def widest(operand: Node) -> Node:
        while family_of(operand.target) in CASTS and types & other_floats_of(operand):
            operand = operand_of(operand)
        if not types & other_floats_of(operand):
            return operand
        if operand in call.draft.stored and not _is_given(call.draft, operand):
            call.analysis(constants).add(weight := call.draft.stored_in_float32(operand))
            return weight
        # An input is converted once, for all its readers.
        casts = (user for user in operand.users if family_of(user.target) in CASTS and user < node)
        return next((c for c in casts if c.meta["val"].dtype is torch.float32), operand)

    if call.op in CASTS:
        return Rewrite(_cast, widest(call["input"]), call.result.dtype)
    args, kwargs = map_arg((node.args, node.kwargs), widest)
    operands: list[Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    converts = tuple(bool(types & other_floats_of(operand)) for operand in operands)
    results = tuple(getattr(value, "dtype", None) for value in tree_leaves(call.result))
    return Rewrite(_computed, node.target, sorted(types, key=str), converts, results, args, kwargs)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _computed(
    target: Any, types: Any, converts: Any, results: Any, args: Any, kwargs: Any
) -> list[Any]:
    flags = iter(converts)

    def widened(value: Any) -> Any:
        if isinstance(value, Tensor | torch.SymInt | torch.SymFloat):
            return _cast(value, torch.float32) if next(flags, False) else value  # type: ignore[arg-type]
        return torch.float32 if isinstance(value, torch.dtype) and value in types else value

    args, kwargs = map_aggregate((args, kwargs), widened)
    given = tree_leaves(target(*args, **kwargs))
    return [_cast(x, dtype) if dtype else x for x, dtype in zip(given, results, strict=True)]


def _autocast(x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, weight)
    return y.float()


class AutocastRegion(Rule):
    """QNN's passes drop a region of `torch.autocast`, and keep the checks of the types it made.

    Quantized, the region computes something else. In fp16, a module that ExecuTorch exports itself
    ends in "Tensor dtype mismatch" at the first cast of such a tensor.
    """

    code: str = "TYP002"
    ops: Ops = CASTS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "computes the region in float32"
    exact: bool = False
    comes_first: bool = True
    help: str = "Take torch.autocast out of forward."
    witness = Witness(_autocast, (3, 8), weight=(4, 8), target="qnn:SM8650:8a8w")

    def check(self, call: Call) -> Violation | None:
        if call.draft.changed:
            return None  # a repaired graph has casts in place of its regions
        operand = call["input"]
        is_checked = any(user.target is ASSERT_METADATA for user in operand.users)
        if not (is_checked and other_floats_of(operand) and operand in call.analysis(_of_autocast)):
            return None
        message = f"a cast expects the {_name(call.input.dtype)} that autocast made"
        if call.will_be_quantized:
            return Violation(message)
        return Violation(message, Effect.CRASH) if call.draft.model.from_module else None

    def rewrite(self, call: Call) -> Rewrite:
        return _in_float32(call)


def _of_autocast(draft: Draft) -> set[Node]:
    """The tensors that have another float type only by autocast."""
    found: set[Node] = set()
    for node in filter(other_floats_of, draft.operations):
        follows = family_of(node.target) not in CASTS and found.intersection(node.all_input_nodes)
        if follows or (AUTOCAST in node.meta and family_of(node.target) not in CASTS):
            found.add(node)
    return found


class ConversionAtAnEnd(Rule):
    """The casts that TYP001 leaves at the inputs, outputs and state belong on the CPU.

    QNN would misread them, and a quantizer observe them. This makes no finding.
    """

    code: str = "TYP003"
    ops: Ops = CASTS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = _DELEGATES
    needs: Feature | None = Feature.PARTITIONER
    remedy: str = "keeps the cast on the CPU"

    def check(self, call: Call) -> Violation | None:
        if Mark.CPU.of(call.node) or not _is_at_an_end(call):
            return None
        return Violation("it converts between the model's floats and float32", quiet=True)

    def rewrite(self, call: Call) -> Rewrite:
        if not _is_at_an_end(call):
            raise Declined("it is no cast at an end of the model")
        # The new node inherits the marks.
        Mark.CPU.set(call.node, "it converts between the model's floats and float32")
        Mark.CONVERSION.set(call.node, "at an end of the model")
        if call.target.quantized:
            Mark.FLOAT.set(call.node, "it converts between the model's floats and float32")
        return Rewrite(_cast, call["input"], call.result.dtype)


def _is_at_an_end(call: Call) -> bool:
    if call.op not in CASTS or call.is_constant or call.input.dtype is call.result.dtype:
        return False
    if other_floats_of(call["input"]) and _is_given(call.draft, call["input"]):
        return True
    readers = (user for user in call.node.users if user.target is not ASSERT_METADATA)
    leaves = all(user.op == "output" or user.target is aten.copy_.default for user in readers)
    return bool(other_floats_of(call.node)) and leaves


class BFloat16AtAnEnd(Rule):
    """QNN's builders stop at the cast of a quantized model's bfloat16 input or output.

    No rewrite that keeps the model's types avoids that cast. `fxmend lower` runs it on the CPU.
    """

    code: str = "TYP004"
    ops: Ops = CASTS
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_QUANTIZED
    handled_by: Feature | None = Feature.PARTITIONER
    help: str = "Use `fxmend lower`, or take and give float32."
    witness = Witness(lambda x, weight: F.linear(x, weight).bfloat16(), (3, 8), weight=(4, 8))

    def check(self, call: Call) -> Violation | None:
        if torch.bfloat16 in (call.input.dtype, call.result.dtype) and _is_at_an_end(call):
            return Violation("an input or output of the quantized model is bfloat16")
        return None


class FloatTypes(RuleSet):
    preconditions: tuple[Rule, ...] = (
        OtherFloatType(),
        AutocastRegion(),
        ConversionAtAnEnd(),
        BFloat16AtAnEnd(),
    )
