"""Batch, instance, group, layer and RMS normalization."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.damage import Damage
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.convolving import is_transposed
from fxmend.passes.forms.pieces import per_channel
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.ops import CONVOLUTIONS, Ops, arguments_of, aten, family_of, ops
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.constants import weights_of
from fxmend.passes.rules.quantizer import by_loss

BATCH_NORMS = ops("batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit")
GROUP_NORMS = ops("group_norm native_group_norm")
_LAYER_NORMS = ops("layer_norm native_layer_norm rms_norm")
# The relative errors from which a result counts as wrong, and from which it is mended anyway.
_WRONG, _WORTH_MENDING = 0.03, 1e-3


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if weight is not None:
        x = x * per_channel(weight, x.dim())
    return x if bias is None else x + per_channel(bias, x.dim())


def _by_running_statistics(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    return affine(x, scale, (0 if bias is None else bias) - mean * scale)


def by_running_statistics(call: Call) -> Rewrite:
    operands = (call[name] for name in ("input", "weight", "bias", "running_mean", "running_var"))
    return Rewrite(_by_running_statistics, *operands, call.eps)


def _uses_own_statistics(call: Call) -> bool:
    return bool(call.get("training") or call.get("use_input_stats"))


def _is_fused(call: Call) -> bool:
    """Whether the norm is folded into the convolution before it, eps and all."""
    before = call.producer()
    if before.op not in CONVOLUTIONS or len(before.users) > 1:
        return False
    if before.input.dim() < before.weight.dim():
        return False
    if call.will_be_quantized:
        return True
    fuses = Scope(since="1.6").covers(call.target) and not call.is_quantized
    return fuses and call["weight"] is not None and not is_transposed(before)


def _graded(error: float, message: str, damage: Damage | None = None) -> Violation | None:
    is_worth_it = error > _WORTH_MENDING
    return Violation(message, quiet=error < _WRONG, damage=damage) if is_worth_it else None


class BatchNormStatistics(Rule):
    """The batch norm builder hard-codes eps to 1e-9, and subtracts the mean only from a bias.

    In a quantized graph it also encodes the weight and bias anew. The largest bias then overflows
    if it is positive, and with 16-bit activations the weights are wrong. A convolution in front
    absorbs the norm, and then none of this matters.
    """

    code: str = "NRM001"
    ops: Ops = BATCH_NORMS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "multiplies and adds"
    witness = Witness(
        lambda x, mean, variance: F.batch_norm(x, mean, variance),
        (2, 3, 5, 7),
        mean=(3,),
        variance=lambda: torch.rand(3) + 0.5,
    )

    def check(self, call: Call) -> Violation | None:
        if _uses_own_statistics(call) or _is_fused(call):
            return None
        if call.input.dim() == 5:
            return Violation("QNN has no 3-D batch norm", Effect.CPU_FALLBACK)
        weights = weights_of(call)
        if not all(weight.is_constant for weight in weights.values()):
            return Violation("the weights of batch_norm depend on the model's inputs", Effect.CRASH)
        mean, variance = (
            weights[name].constant().float() for name in ("running_mean", "running_var")
        )
        drift = _rms((1 + call.eps / variance.clamp_min(1e-12)).sqrt() - 1)
        shift = mean * (variance + call.eps).rsqrt()
        if call["bias"] is None and _rms(shift) > drift:
            return _graded(_rms(shift), "batch_norm has no bias, so the builder drops its mean")
        if call.precision.quantized and call["bias"] is not None:
            scale = 1 if call["weight"] is None else weights["weight"].constant()
            bias = weights["bias"].constant() - shift * scale
            overflow = float(bias.max()) if bias.max() >= -bias.min() else 0
            error = max(drift, 2 * overflow / math.sqrt(len(bias)))
            if call.precision.activation_bits == 16:
                error = max(error, _rms(bias), _rms(variance.sqrt() - 1))
            message = "batch_norm is quantized, and has no convolution to be folded into"
            return by_loss(message, error)
        message, eps = f"the variance is near eps={call.eps:g}", list(call.arguments).index("eps")
        target: Any = call.node.target
        damage = Damage(call.node, lambda *args: target(*args[:eps], 1e-9, *args[eps + 1 :]))
        return _graded(drift, f"{message}, and the builder uses 1e-9", damage)

    def rewrite(self, call: Call) -> Rewrite:
        if _uses_own_statistics(call):
            raise Declined("it normalizes by the batch's own statistics")
        return by_running_statistics(call)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


class BatchStatistics(Rule):
    """For a batch norm without running statistics, the builder takes momentum and eps for them."""

    code: str = "NRM002"
    ops: Ops = BATCH_NORMS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "normalizes each channel of the whole batch with a group norm"
    witness = Witness(lambda x: F.batch_norm(x, None, None, training=True), (2, 3, 5, 7))

    def check(self, call: Call) -> Violation | None:
        if _uses_own_statistics(call) and call.get("running_mean") is None:
            return Violation("batch_norm has no running statistics")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_over_batch, call["input"], call["weight"], call["bias"], call.eps)


def _over_batch(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    by_channel = x.transpose(0, 1)
    image = by_channel.reshape(1, x.shape[1], x.shape[0], -1)
    normal = torch.group_norm(image, x.shape[1], None, None, eps)
    return affine(normal.reshape(by_channel.shape).transpose(0, 1), weight, bias)


class InstanceNormArguments(Rule):
    """The instance norm builder ignores running statistics and eps, so dim images come out wrong.

    QNN also refuses the operator at rank 5, and at rank 3 with a batch, though it is kept whole.
    """

    code: str = "NRM003"
    ops: Ops = ops("instance_norm")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "writes it as a group norm of rank 4, or multiplies and adds"
    witness = Witness(lambda x: F.instance_norm(x, eps=0.5), (2, 3, 4, 5))

    def check(self, call: Call) -> Violation | None:
        if call.input.dim() == 5 or (call.input.dim() == 3 and call.input.shape[0] > 1):
            return Violation(
                f"instance_norm reads {list(call.input.shape)}, not an image", Effect.CRASH
            )
        if not all(weight.is_constant for weight in weights_of(call).values()):
            return Violation("the weights of instance_norm depend on the inputs", Effect.CRASH)
        if not call.use_input_stats:
            return Violation("instance_norm uses running statistics, which the builder ignores")
        # A later input may be dimmer than any sample, so it is mended all the same.
        message = f"the variance is near eps={call.eps:g}, which the builder ignores"
        return Violation(message, quiet=call.analysis(_drifts).get(call.node, 0) < _WRONG)

    def rewrite(self, call: Call) -> Rewrite:
        return (
            _as_image(call, call.input.shape[1])
            if call.use_input_stats
            else by_running_statistics(call)
        )


def _drifts(draft: Draft) -> dict[Node, float]:
    """The relative error of each instance norm without its eps, on the sample where it is worst."""
    drifts: dict[Node, float] = {}

    def observe(node: Node, value: Any) -> Any:
        for norm in (user for user in node.users if family_of(user.target) is aten.instance_norm):
            if norm.args[0] is node and not value.is_meta:
                variance = value.float().flatten(2).var(2, correction=0)
                size = (variance / (variance + arguments_of(norm)["eps"])).sqrt().nan_to_num()
                drift = _rms((variance > 0).float() - size) / max(_rms(size), 1e-9)
                drifts[norm] = max(drift, drifts.get(norm, 0))
        return value

    Runner(draft, observe).play(draft.model.runs)
    return drifts


def _as_image(call: Call, groups: int) -> Rewrite:
    stored = all(weight.is_constant for weight in weights_of(call).values())
    return Rewrite(
        _group_norm_4d, call["input"], groups, call["weight"], call["bias"], call.eps, stored
    )


def _group_norm_4d(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, stored: bool
) -> Tensor:
    image = x if x.dim() == 4 else x.reshape(*x.shape[:2], 1, -1)
    if stored and weight is not None:
        bias = torch.zeros_like(weight) if bias is None else bias.clone()
        image = torch.group_norm(image, groups, weight.clone(), bias, eps)
    else:
        # Export drops trailing defaults, and the annotator reads the weights all the same.
        image = affine(torch.group_norm(image, groups, None, None, eps, False), weight, bias)
    return image if x.dim() == 4 else image.reshape(x.shape)


class GroupNormRank(Rule):
    """Below rank 4, QNN's group norm mixes the samples of a batch. It refuses rank 5."""

    code: str = "NRM004"
    ops: Ops = GROUP_NORMS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "reshapes the tensor to rank 4 around it"
    witness = Witness(lambda x: F.group_norm(x, 2), (2, 4, 5))

    def check(self, call: Call) -> Violation | None:
        if not all(weight.is_constant for weight in weights_of(call).values()):
            return Violation("the weights of group_norm depend on the inputs", Effect.CRASH)
        if call.input.dim() > 4:
            effect = Effect.CRASH if call.precision.quantized else Effect.CPU_FALLBACK
            return Violation(f"group_norm reads rank {call.input.dim()}", effect)
        if call["weight"] is None and call["bias"] is not None:
            return Violation("group_norm has a bias and no weight, and QNN takes one for the other")
        if call["weight"] is not None and call["bias"] is None:
            return Violation("group_norm has a weight and no bias", Effect.CRASH)
        if call.input.dim() < 4 and call.input.shape[0] > 1:
            return Violation(f"group_norm reads a batch of rank {call.input.dim()}")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return _as_image(call, call.get("num_groups") or call.group)


class LayerNormAxes(Rule):
    """QNN's layer and RMS norms take the last axis alone, up to rank 4, with stored weights.

    A layer norm that it refuses runs on the CPU. An RMS norm is kept whole, and lowering fails.
    """

    code: str = "NRM005"
    ops: Ops = _LAYER_NORMS
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "normalizes the rows of a matrix"
    witness = Witness(lambda x: F.layer_norm(x, (5, 7)), (2, 3, 5, 7))

    def check(self, call: Call) -> Violation | None:
        if not all(weight.is_constant for weight in weights_of(call).values()):
            return Violation(f"the weights of {call.name} depend on the inputs", Effect.CRASH)
        effect = Effect.CRASH if call.op is aten.rms_norm else None
        if (axes := len(call.normalized_shape)) > 1:
            return Violation(f"{call.name} normalizes over {axes} axes", effect)
        if call.input.dim() > 4:
            return Violation(f"{call.name} reads rank {call.input.dim()}", effect)
        if _needs_newer_chip(call):
            return Violation("a 16-bit layer_norm needs HTP v73")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        normalize: Any = F.rms_norm if call.op is aten.rms_norm else _layer_norm
        inside = all(weight.is_constant for weight in weights_of(call).values())
        if _needs_newer_chip(call):
            normalize, inside = _spelt_out, False
        weights = [call[name] for name in ("weight", "bias") if name in call]
        width = math.prod(call.normalized_shape)
        return Rewrite(_over_rows, normalize, call["input"], width, weights, call.eps, inside)


def _needs_newer_chip(call: Call) -> bool:
    old = call.precision.activation_bits == 16 and call.target.chip and call.target.chip.htp < 73
    return bool(old) and call.op is not aten.rms_norm


def _layer_norm(
    rows: Tensor, shape: Any, weight: Any = None, bias: Any = None, *, eps: float
) -> Any:
    # The last argument keeps export from dropping the weights, which the annotator reads.
    return torch.layer_norm(rows, shape, weight, bias, eps, False)


def _spelt_out(rows: Tensor, _shape: Any, eps: float) -> Tensor:
    centred = rows - rows.mean(1, True)
    return centred * ((centred * centred).mean(1, True) + eps).rsqrt()


def _over_rows(
    normalize: Any, x: Tensor, width: int, weights: list[Any], eps: Any, inside: bool
) -> Tensor:
    rows = x.reshape(-1, width)
    if inside:
        flat = (None if weight is None else weight.reshape(width) for weight in weights)
        return normalize(rows, (width,), *flat, eps=eps).reshape(x.shape)
    return affine(normalize(rows, (width,), eps=eps), *weights).reshape(x.shape)


class BatchNormsInARow(Rule):
    """XNNPACK makes a convolution of a lone batch norm, and gives the new node no shape.

    A second batch norm that reads it ends the lowering with "KeyError: 'val'".
    """

    code: str = "NRM006"
    ops: Ops = BATCH_NORMS
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="xnnpack", since="1.2")
    remedy: str = "multiplies and adds"
    witness = Witness(
        lambda x, norms: norms(x),
        (2, 3, 5, 7),
        norms=lambda: torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3)),
    )

    def check(self, call: Call) -> Violation | None:
        first = call.producer()
        if first.op not in BATCH_NORMS or call.input.dim() > 4:
            return None
        if _uses_own_statistics(call) or _uses_own_statistics(first):
            return None
        before = first.producer()
        fused = before.op in CONVOLUTIONS | {aten.linear} and len(before.users) == 1
        return None if fused else Violation("a batch norm reads a batch norm")

    def rewrite(self, call: Call) -> Rewrite:
        return by_running_statistics(call)


class Norms(RuleSet):
    preconditions: tuple[Rule, ...] = (
        BatchNormStatistics(),
        BatchStatistics(),
        InstanceNormArguments(),
        GroupNormRank(),
        LayerNormAxes(),
        BatchNormsInARow(),
    )
