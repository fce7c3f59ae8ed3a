"""Weights and other tensors that do not depend on the inputs."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.damage import Damage
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import IMAGE, Witness
from fxmend.passes.forms.convolving import is_transposed
from fxmend.passes.forms.folding import fold, is_compact, with_own_constants, with_stored_constants
from fxmend.passes.graph.draft import ASSERT_METADATA
from fxmend.passes.graph.ops import (
    CASTS,
    CONVOLUTIONS,
    PERMUTES,
    RESHAPES,
    Ops,
    aten,
    ops,
    supported,
)
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT, Rewrite

# The operands that QNN's builders read from the program's weights.
WEIGHTS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys(CONVOLUTIONS | ops("layer_norm native_layer_norm"), ("weight", "bias")),
    **dict.fromkeys(ops("group_norm native_group_norm instance_norm"), ("weight", "bias")),
    **dict.fromkeys(ops("rms_norm prelu embedding"), ("weight",)),
    **dict.fromkeys(
        ops("batch_norm _native_batch_norm_legit_no_training"),
        ("weight", "bias", "running_mean", "running_var"),
    ),
}


def weights_of(call: Call) -> dict[str, Call]:
    return {name: call.producer(name) for name in WEIGHTS[call.op] if call[name] is not None}


class ComputedWeight(Rule):
    """QNN's builders read the weights of convolutions, norms and embeddings from the program.

    A weight that is computed, as by weight normalization, a flip or `1 + weight`, trips the
    assertion "Expect ... to be parameter, buffer, get_attr, or lifted tensor constant".
    """

    code: str = "CST001"
    ops: Ops = frozenset(WEIGHTS)
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "computes the weight ahead of time"
    witness = Witness(lambda x, w: F.conv2d(x, w.flip(2)), IMAGE, w=(4, 3, 2, 2))

    def check(self, call: Call) -> Violation | None:
        for name, weight in weights_of(call).items():
            if weight.is_constant and not weight.is_stored:
                # PT2E folds what lies before the first operator that the quantizer annotates.
                folded = call.will_be_quantized and not _is_annotated_upstream(weight)
                return Violation(
                    f"the {name} of {call.name} is computed by {weight.name}", quiet=folded
                )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return with_stored_constants(call)


def _is_annotated_upstream(call: Call) -> bool:
    seen, pending = {call.node}, [call.node]
    for node in pending:
        pending += [a for a in node.all_input_nodes if a not in seen]
        seen.update(node.all_input_nodes)
    return any(str(node.target) in supported("qnn_annotated") for node in seen)


class TiedFilter(Rule):
    """A backend reorders a convolution's filter once, and hands that copy to all its readers.

    A transposed convolution that is tied to it, or any other operator, gets the wrong order.
    """

    code: str = "CST002"
    ops: Ops = CONVOLUTIONS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("qnn", "xnnpack"))
    remedy: str = "gives each use its own copy of the filter"
    witness = Witness(
        lambda x, w: F.conv_transpose2d(F.conv2d(x, w).relu(), w), IMAGE, w=(3, 3, 3, 3)
    )

    def check(self, call: Call) -> Violation | None:
        weight = call.producer("weight")
        # The quantizer makes a copy for each kind of use, and so does QNN for a 1-D filter.
        if not weight.is_stored or call.will_be_quantized or call.weight.dim() == 3:
            return None
        for other in weight.once(_kinds_of_reader):
            if other.op in CONVOLUTIONS:
                differs = is_transposed(other) != is_transposed(call)
            else:
                differs = call.target.backend == "qnn" and other.node.op != "output"
            if differs:
                return Violation(f"the filter of {call.name} is also read by {other.name}")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return with_own_constants(call)


def _kinds_of_reader(weight: Call) -> list[Call]:
    return list({(user.op, is_transposed(user)): user for user in weight.users}.values())


class _FoldingRule(Rule):
    scope: Scope = QNN
    remedy: str = "computes it ahead of time"

    def rewrite(self, call: Call) -> Rewrite:
        return fold(call)


class ConstantPower(_FoldingRule):
    """QNN computes a power of constants itself, and does not broadcast while doing so.

    `10000 ** (i / d)` in a sine position encoding gives its first element and then zeros.
    """

    code: str = "CST003"
    ops: Ops = ops("pow square")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    witness = Witness(lambda x, e: x * 2.0**e, (8,), e=(8,))

    def check(self, call: Call) -> Violation | None:
        if not call.is_constant or call.result.numel() == 1:
            return None
        sizes = [producer.result.numel() for producer in call.producers]
        if len(sizes) == 1 or sizes[0] != sizes[1]:
            damage = Damage(call.node, functools.partial(_first_alone, call.node.target))
            return Violation("a power of constants broadcasts its base or exponent", damage=damage)
        return None


def _first_alone(power: Any, *operands: Any) -> Tensor:
    result: Tensor = power(*operands)
    return result * (torch.arange(result.numel()) == 0).view(result.shape)


class NormOfConstants(_FoldingRule):
    """HTP cannot prepare a layer norm of a constant plus a linear layer of constants.

    Each operator passes validation, and lowering ends in "Failed to generate Qnn context binary".
    The first decoder layer of DETR, which sees only its object queries, has this form.
    """

    code: str = "CST004"
    ops: Ops = ops("layer_norm native_layer_norm")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_FLOAT
    witness = Witness(
        lambda x, start, queries, linear, norm: x + norm(start + linear(queries)),
        (1, 5, 32),
        start=(1, 5, 32),
        queries=(1, 5, 32),
        linear=lambda: nn.Linear(32, 32),
        norm=lambda: nn.LayerNorm(32),
    )

    def check(self, call: Call) -> Violation | None:
        total = call.producer()
        terms = total.producers if call.is_constant and total.op is aten.add else []
        if any(term.op in ops("linear addmm") for term in terms):
            return Violation("layer_norm reads a sum of constants, one from a linear layer")
        return None


class ConstantIntegersAsCodes(_FoldingRule):
    """Where QNN folds a cast of constant integers to a quantized tensor, it takes them for codes.

    They come out multiplied by the scale: rotary position 1 becomes 7/255.
    """

    code: str = "CST005"
    ops: Ops = CASTS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    witness = Witness(lambda x: x * torch.arange(8).view(1, 8, 1).float().sin(), (1, 8, 4))

    def check(self, call: Call) -> Violation | None:
        to_float = is_float(call.node) and not call.input.is_floating_point()
        if to_float and call.is_constant and any(user.is_constant for user in call.users):
            # PT2E folds the cast where the integers are stored.
            stored = call.will_be_quantized and call.producer().is_stored
            damage = Damage(call.node, functools.partial(_as_codes, call.precision.activation_bits))
            message = "constant integers are cast to float and computed on"
            return Violation(message, quiet=stored, damage=damage)
        return None


def _as_codes(bits: Any, integers: Tensor, *_: Any, **__: Any) -> Tensor:
    low, high = min(int(integers.min()), 0), max(int(integers.max()), 0)
    return integers * ((high - low) / (2**bits - 1)) + low


class DecomposedAmongWeights(_FoldingRule):
    """DecomposeReciprocal and ConvertSquareToPow put their new node right after its operand.

    After a weight, that is among the graph's placeholders, and before the number that it needs.
    Lowering ends in a KeyError about a `_lifted_tensor_constant`.
    """

    code: str = "CST007"
    ops: Ops = ops("reciprocal square")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_FLOAT
    witness = Witness(lambda x, w: x * (2.0 / w), (8,), w=(8,))

    def check(self, call: Call) -> Violation | None:
        decomposed = call.op is aten.square or Scope(since="1.3").covers(call.target)
        if decomposed and call.is_constant and call.at(call["input"]).is_stored:
            return Violation(f"{call.name} reads a weight directly")
        return None


class UnboundWeight(_FoldingRule):
    """AnnotateUnbind looks for the operator before an `unbind`, and a weight has none.

    `for w in self.weights` and `self.weights.unbind(0)` end in an IndexError.
    """

    code: str = "CST008"
    ops: Ops = ops("unbind")
    effect: Effect = Effect.CRASH
    witness = Witness(lambda x, w: sum(x * row for row in w.unbind(0)), (4, 8), w=(3, 8))

    def check(self, call: Call) -> Violation | None:
        if call.is_constant and call.at(call["input"]).is_stored:
            return Violation(f"{call.name} takes a weight apart")
        return None


class ComputedConstant(_FoldingRule):
    """Masks, position encodings and anchor grids are computed from constants on every run.

    Operators without a builder among them split the program, and a partition with no input is left
    on the CPU. fxmend folds them in a graph that it lowers, or rewrites for another reason, until
    that has added 32 MB. This rule makes no finding by itself.
    """

    code: str = "CST006"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend=("qnn", "xnnpack", "vulkan"))
    needs: Feature | None = Feature.TIDYING

    def check(self, call: Call) -> Violation | None:
        if not call.is_constant:
            return None
        if is_compact(call) or _is_shared_weight_view(call):
            return None
        results = [call.node] if isinstance(call.result, Tensor) else call.node.users
        readers = [r for result in results for r in result.users if r.target is not ASSERT_METADATA]
        if all(call.at(reader).is_constant for reader in readers):
            return None
        return Violation(f"{call.name} reads only constants", quiet=True)

    def rewrite(self, call: Call) -> Rewrite:
        return fold(call, thrifty=True)


def _is_shared_weight_view(call: Call) -> bool:
    """A tied embedding's transpose would be stored a second time."""
    if call.op not in PERMUTES | RESHAPES or call.result.numel() <= SMALL_CONSTANT:
        return False
    return call.producer().is_stored and len(call.producer().node.users) > 1


class FoldConstants(RuleSet):
    preconditions: tuple[Rule, ...] = (
        DecomposedAmongWeights(),
        UnboundWeight(),
        ConstantPower(),
        NormOfConstants(),
        ConstantIntegersAsCodes(),
        ComputedConstant(),
        ComputedWeight(),
        TiedFilter(),
    )
