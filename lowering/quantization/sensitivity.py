"""Estimate the noise that each quantized tensor adds to the outputs, from a few backward passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.lowering.scenarios.samples import Sample, Samples
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.fills import spread_of
from fxmend.lowering.verification.gauge import Gauge
from fxmend.lowering.verification.ties import decisions_of
from fxmend.passes.graph import qdq
from fxmend.passes.graph.coded import coded_weights
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft, state_of
from fxmend.passes.graph.evaluate import Runner, compute, constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, op_name
from fxmend.passes.graph.qdq import Encoding, dequantizes, is_dq, is_q, operand_of, readers_of
from fxmend.passes.graph.tensors import is_float_tensor
from fxmend.rounding.products import float_operands, nodes_by_origin

_PROJECTIONS = 3


@dataclass
class Sensitivities:
    """Noise power as a share of the signal's, by an activation's q node or a weight's dq node."""

    rounding: Counter[Node] = field(default_factory=Counter)
    clipping: Counter[Node] = field(default_factory=Counter)
    """This comes from values outside the calibrated range, so more bits do not reduce it."""


def without_rounding(node: Node, values: Mapping[Node, Any]) -> Any:
    """Compute a node with unquantized activations. Weights stay quantized."""
    return values[operand_of(node)] if qdq.is_of_pair(node) else compute(node, values)


def sensitivities_of(
    floats: Draft, quantized: Draft, scenario: Samples, chosen: Collection[Sample], by: Comparison
) -> Iterator[tuple[Sample, Sensitivities]]:
    """Play `scenario`, and give the costs on each `chosen` sample as the comparison measures."""
    runner = Runner(quantized)
    for sample in sorted(chosen, key=scenario.index):
        if not runner.calls:
            runner.start_from(scenario[0].state)
        for earlier in scenario[runner.calls : scenario.index(sample)]:
            runner(earlier.inputs)
        taped = Runner(quantized, step=(tape := _Tape(floats, quantized)))
        taped.start_from({name: runner.state[node] for name, node in state_of(quantized).items()})
        taped(sample.inputs)
        yield sample, tape.costs(by.gauges_for(sample), sample.calibrated)


def shown_at(tensor: Node) -> tuple[Node, str]:
    """Give the model's node that a q or dq node belongs to, and which of its tensors that is."""
    writer, is_weight = qdq.behind_qdq(tensor), dequantizes(tensor)
    if Mark.ORIGIN.of(writer) and not is_weight and not qdq.is_blockwise(tensor):
        return writer, "output"
    return next(iter(qdq.readers_behind(tensor)), writer), "weight" if is_weight else "input"


class _Tap(NamedTuple):
    """A value whose gradient is taken, with the errors that quantizing `tensor` gives it."""

    tensor: Node
    value: Tensor
    rounding: Tensor
    clipping: Tensor | None = None
    by_channel: bool = False
    """One row of a weight makes all the errors of a channel, so they are added up first."""

    def cost(self, slope: Tensor | None, error: Tensor | None) -> float:
        if slope is None or error is None:
            return 0.0
        effects = (slope * error).float().nan_to_num_(0, 1e9, -1e9)
        effects = effects.sum_to_size(effects.shape[-1:]) if self.by_channel else effects.flatten()
        # Errors add in power where they are independent, and in amplitude where they lean one way.
        return min(1e30, (effects.dot(effects).item() + effects.sum().item() ** 2) / 2)


class _Tape:
    """A `Runner`'s step that computes without rounding, and keeps what the gradients need."""

    def __init__(self, floats: Draft, quantized: Draft) -> None:
        self.floats, self.draft, self.coded = floats, quantized, quantized.analysis(coded_weights)
        self.taps: list[_Tap] = []
        self.values: dict[Node, Any] = {}
        self.writes: dict[Any, Any] = {}
        self.by_origin = floats.analysis(nodes_by_origin)

    def __call__(self, node: Node, values: Mapping[Node, Any]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        target: Any = aten.reshape.default if node.target is aten.view.default else node.target
        with torch.enable_grad():
            if target is aten.copy_.default:
                self.writes[node.args[0]] = value = args[1]
            elif qdq.is_of_pair(node):
                value = args[0] if dequantizes(node) else self._activation(node, values)
            elif target is ASSERT_METADATA or op_name(node).startswith("choose_qparams"):
                value = None if target is ASSERT_METADATA else compute(node, values)
            elif dequantizes(node) and operand_of(node) in self.draft.analysis(constants):
                value = self._weight(node, compute(node, values), values)
            elif dq := next(filter(self.coded.__contains__, node.all_input_nodes), None):
                value = self._product(node, dq, values)
            else:
                value = target(*args, **kwargs)
        self.values[node] = value
        return value

    def costs(self, gauges: list[Gauge], is_calibrated: bool) -> Sensitivities:
        costs, generator = Sensitivities(), torch.Generator().manual_seed(0)
        clipping: Any = costs.rounding if is_calibrated else costs.clipping
        for _ in range(_PROJECTIONS):
            for tap, slope in zip(self.taps, self._slopes(gauges, generator), strict=True):
                costs.rounding[tap.tensor] += tap.cost(slope, tap.rounding) / _PROJECTIONS  # type: ignore[assignment]
                clipping[tap.tensor] += tap.cost(slope, tap.clipping) / _PROJECTIONS
        return costs

    def _slopes(self, gauges: list[Gauge], generator: torch.Generator) -> Any:
        """Give the gradient at each tap of one random projection of all the results."""
        pairs = [(v, w) for v, w in self._projections(gauges, generator) if v.requires_grad]
        values = [tap.value for tap in self.taps]
        if not (pairs and values):
            return [None] * len(values)
        try:
            ends, weights = zip(*pairs, strict=True)
            return torch.autograd.grad(ends, values, weights, retain_graph=True, allow_unused=True)
        except (RuntimeError, NotImplementedError):  # an operator has no derivative
            return [_by_spread(value, generator) for value in values]

    def _projections(self, gauges: list[Gauge], generator: torch.Generator) -> Iterator[Any]:
        written = [self.writes[node] for node in self.draft.inputs if node in self.writes]
        outputs: Any = map_arg(self.draft.output.args[0], self.values.get)
        for value, gauge in zip((*written, *outputs), gauges, strict=False):
            if is_float_tensor(value):
                yield value, gauge.projection(value.detach(), generator)
        # No gradient passes a decision, or reaches a later call.
        decisions = sorted(self.draft.analysis(decisions_of))
        decided: list[Any] = [self.values.get(a) for n in decisions for a in n.all_input_nodes]
        for value in filter(is_float_tensor, decided):
            yield value, _by_spread(value, generator)
        # All the state counts as one output, or the caches of a deep model would drown its logits.
        state = [v for n, v in self.writes.items() if n in self.draft.stored and is_float_tensor(v)]
        for value in state:
            yield value, _by_spread(value, generator) / len(state) ** 0.5

    def _activation(self, q: Node, values: Mapping[Node, Any]) -> Tensor:
        exact, dq = values[operand_of(q)], next(iter(q.users))
        operands = {a: values.get(a) for a in dq.all_input_nodes} | {q: compute(q, values)}
        is_fixed = is_q(q) and Encoding.of(q).is_plain
        within = exact.detach().clamp(*Encoding.of(q).range) if is_fixed else exact.detach()
        return self._tap(q, exact, compute(dq, operands) - within, within - exact.detach())

    def _weight(self, dq: Node, rounded: Tensor, values: Mapping[Node, Any]) -> Tensor:
        codes = values[operand_of(dq)]
        if codes.dtype is torch.int32 and is_dq(dq) and Encoding.of(dq).quant_min < -(2**15):
            return rounded  # a bias
        operands = {a: values[a] for a in dq.all_input_nodes}
        ones, zeros = (operands | {operand_of(dq): torch.full_like(codes, n)} for n in (1, 0))
        step = (compute(dq, ones) - compute(dq, zeros)).abs()
        errors = ((rounded - exact, exact) for exact in self._float_weights(dq))
        error, exact = min(errors, key=lambda pair: pair[0].abs().mean(), default=(step, rounded))
        if error.abs().mean() < step.mean():
            return self._tap(dq, exact, error)
        # The quantizer changed the weight in a way that is not known here.
        return self._tap(dq, rounded, _rounding_noise(step))

    def _product(self, node: Node, dq: Node, values: Mapping[Node, Any]) -> Tensor:
        """Tap a large weight at its reader's result, so that no tensor of its size is made."""
        weight, target = self.coded[dq], node.target
        exact = next(filter(weight.stands_for, self._float_weights(dq)), None)
        if exact is None:
            rounded, steps = weight.rows(slice(None)), weight.scales.expand(weight.codes.shape)
            exact = rounded + _rounding_noise(steps.flatten(1))
        value = target(*map_arg(node.args, lambda a: exact if a is dq else values[a]))  # type: ignore[operator]
        return self._tap(dq, value, compute(node, values) - value.detach(), by_channel=True)

    def _float_weights(self, dq: Node) -> Iterator[Tensor]:
        origins = filter(None, map(Mark.ORIGIN.of, readers_of(dq)))
        for reader in (node for origin in origins for node in self.by_origin.get(origin, ())):
            operands = float_operands(self.floats, reader)
            yield from (value for value in operands if value.shape == dq.meta["val"].shape)

    def _tap(self, node: Node, exact: Tensor, *errors: Any, by_channel: bool = False) -> Tensor:
        value = exact.clone() if exact.requires_grad else exact.detach().requires_grad_()
        self.taps.append(_Tap(node, value, *errors)._replace(by_channel=by_channel))
        return value


def _rounding_noise(steps: Tensor) -> Tensor:
    return (torch.rand(steps.shape, generator=torch.Generator().manual_seed(0)) - 0.5) * steps


def _by_spread(value: Tensor, generator: torch.Generator) -> Tensor:
    size = (spread_of(value.detach()) or 1.0) * max(1, value.numel()) ** 0.5
    return (torch.randn(value.shape, generator=generator) / size).to(value.dtype)
