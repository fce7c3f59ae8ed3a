"""Foresee which tensors quantize badly, from samples alone. It needs no ExecuTorch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import Node

from fxmend.diagnostics import Effect, Finding, Report, Target
from fxmend.diagnostics.capabilities import Precision
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.finding import grouped
from fxmend.diagnostics.report import Unchecked
from fxmend.lowering.quantization.sensitivity import sensitivities_of, shown_at
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.policy import Limits
from fxmend.passes.checking.findings import finding_at
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants, finite_range, sample_values
from fxmend.passes.graph.functional import mark_origins, open_draft
from fxmend.passes.graph.ops import CONVOLUTIONS, MOVES, aten, family_of, op_name
from fxmend.passes.graph.qdq import Encoding, is_dq, is_quantized
from fxmend.passes.graph.tensors import is_float

FORESEEN_LOSS = (
    "PRE001",
    Effect.PRECISION_RISK,
    "On the calibration samples, rounding one tensor alone costs much of the outputs' precision.",
)
_HELP = (
    "`fxmend lower` gives it more bits. In your own script, give it 16 bits or keep it in float."
)
_SAMPLES, _NEAR_DB = 4, 10


def with_forecast(report: Report, model: Model, target: Target) -> Report:
    """Add a finding for each tensor that alone brings an output near its floor."""
    try:
        found = list(_losses(open_draft(model), target))
    except Exception as error:
        unchecked = Unchecked(code=FORESEEN_LOSS[0], reason=f"its run failed ({summarize(error)})")
        return report.model_copy(update={"unchecked": (*report.unchecked, unchecked)})
    return report.model_copy(update={"findings": grouped([*report.findings, *found])})


def _losses(floats: Draft, target: Target) -> Iterator[Finding]:
    if floats.analysis(is_quantized):
        return
    mark_origins(floats)
    samples = [Sample(inputs) for inputs in floats.model.calibration[:_SAMPLES]]
    limits, rounded = Limits.of_quantizing(target), _rounded(floats, target.numbers)
    comparison, costs = Comparison(floats, samples, limits), Counter[Node]()
    for sample in samples:
        costs.update(
            next(sensitivities_of(floats, rounded, [sample], [sample], comparison))[1].rounding
        )
    for tensor, cost in costs.most_common():
        if not cost or (db := -10 * math.log10(cost / len(samples))) >= limits.least + _NEAR_DB:
            break
        node, kind = shown_at(tensor)
        bits = target.numbers.weight_bits if is_dq(tensor) else target.numbers.activation_bits
        message = (
            f"in {bits} bits, the {kind} of {op_name(node)} alone leaves the outputs about"
            f" {max(db, 0):.0f} dB, and the floor is {limits.least:g} dB"
        )
        yield finding_at(
            node, code=FORESEEN_LOSS[0], effect=FORESEEN_LOSS[1], message=message, help=_HELP
        )


def _rounded(floats: Draft, numbers: Precision) -> Draft:
    """Make a q/dq graph much as a quantizer would, with min-max ranges."""
    draft = floats.fork()
    tensors = [
        node
        for node in (*draft.inputs, *draft.operations)
        if is_float(node) and node not in draft.analysis(constants) and not numbers.dynamic
        if family_of(node.target) not in MOVES | {aten.copy_}
    ]
    codes = Encoding(1.0, 0, 0, 2 ** (numbers.activation_bits or 8) - 1, torch.int32)
    for node, values in sample_values(draft, tensors).items():
        _round_activation(draft, node, codes.fitted(*finite_range(values)))
    for node in draft.operations:
        if family_of(node.target) in CONVOLUTIONS | {aten.linear} and node.args[1] in draft.stored:
            _round_weight(draft, node, 2 ** ((numbers.weight_bits or 8) - 1) - 1)
    draft.forget()
    return draft


def _round_activation(draft: Draft, node: Node, encoding: Encoding) -> None:
    quantize, dequantize = encoding.operators
    if readers := [user for user in node.users if user.target is not aten.copy_.default]:
        with draft.graph.inserting_before(min(readers)):
            codes = draft.add(node, quantize, node, *encoding.arguments)
            restored = draft.add(node, dequantize, codes, *encoding.arguments)
        for reader in readers:
            reader.replace_input_with(node, restored)


def _round_weight(draft: Draft, node: Node, most: int) -> None:
    weight = draft.stored[node.all_input_nodes[1]].detach().float()
    scales = weight.flatten(1).abs().amax(1).clamp_min(1e-9) / most
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    quantize, dequantize = (
        encoding := Encoding(scales, zeros, -most, most, torch.int8, 0)
    ).operators
    stored = map(draft.store, (quantize(weight, *encoding.arguments), scales, zeros))
    with draft.graph.inserting_before(node):
        node.update_arg(1, draft.add(node, dequantize, *stored, *encoding.arguments[2:]))
