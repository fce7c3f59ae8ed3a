"""What each quantized tensor costs at the outputs, to first order, from a few backward passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.lowering.scenarios.samples import Samples
from fxmend.lowering.verification.fills import spread_of
from fxmend.lowering.verification.gauge import Gauge
from fxmend.lowering.verification.ties import decisions_of
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.evaluate import Runner, compute, constant_value, constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, op_name
from fxmend.passes.graph.qdq import (
    Encoding,
    behind_qdq,
    is_blockwise,
    is_dq,
    is_q,
    operand_of,
    readers_of,
)
from fxmend.passes.graph.tensors import is_float, is_float_tensor

_PROJECTIONS = 3


@dataclass
class Costs:
    """Noise as a share of the signal, by the q node of an activation or the dq node of a weight."""

    rounding: Counter[Node] = field(default_factory=Counter)
    clipping: Counter[Node] = field(default_factory=Counter)
    """Of values outside the range, on a sample that was not calibrated on. No bits mend that."""


def without_rounding(node: Node, values: Mapping[Node, Any]) -> Any:
    """A step that leaves activations as they are. Weights stay quantized."""
    return values[operand_of(node)] if _is_of_pair(node) else compute(node, values)


def costs_of(floats: Draft, quantized: Draft, scenario: Samples, gauges: list[Gauge]) -> Costs:
    """On the last sample of `scenario`. `gauges` measure the results."""
    runner = Runner(quantized)
    runner.start_from(scenario[0].state)
    for sample in scenario[:-1]:
        runner(sample.inputs)
    tape = runner.step = _Tape(floats, quantized)
    runner.restored.clear()
    runner(scenario[-1].inputs)
    costs, generator = Costs(), torch.Generator().manual_seed(0)
    for _ in range(_PROJECTIONS):
        for (node, tap), slope in zip(
            tape.taps.items(), tape.slopes(gauges, generator), strict=True
        ):
            rounding, clipping = (_cost(slope, error) / _PROJECTIONS for error in tap.errors)
            costs.rounding[node] += rounding + clipping * scenario[-1].calibrated  # type: ignore[assignment]
            costs.clipping[node] += clipping * (not scenario[-1].calibrated)  # type: ignore[assignment]
    return costs


def shown_at(tensor: Node) -> tuple[Node, str]:
    """The model's node that a q or dq node belongs to, and which of its tensors that is."""
    writer, is_weight = behind_qdq(tensor), dequantizes(tensor)
    if Mark.ORIGIN.of(writer) and not is_weight and not is_blockwise(tensor):
        return writer, "output"
    return next(iter(readers_behind(tensor)), writer), "weight" if is_weight else "input"


def readers_behind(tensor: Node) -> list[Node]:
    """The nodes that read what a q or dq node stands for."""
    near = readers_of(tensor)
    return [r for node in near for r in (readers_of(node) if dequantizes(node) else [node])]


def dequantizes(node: Node) -> bool:
    return is_dq(node) or op_name(node) == "dequantize_affine"


def _quantizes(node: Node) -> bool:
    return is_q(node) or op_name(node) == "quantize_affine"


def _is_of_pair(node: Node) -> bool:
    if dequantizes(node):
        return _quantizes(operand_of(node))
    return _quantizes(node) and all(map(dequantizes, node.users))


def _cost(slope: Tensor | None, error: Tensor) -> float:
    if slope is None or not (error.dim() or error):
        return 0.0
    effects = (slope * error).flatten().float().nan_to_num_(0, 1e9, -1e9)
    # Errors add in power where they are independent, and in amplitude where they lean one way.
    return min(1e30, (effects.dot(effects).item() + effects.sum().item() ** 2) / 2)


@dataclass(frozen=True)
class _Tap:
    value: Tensor
    errors: tuple[Tensor, Tensor]
    """Of rounding, and of clipping."""


class _Tape:
    """A step that computes without rounding, and keeps what the gradients need."""

    def __init__(self, floats: Draft, quantized: Draft) -> None:
        self.floats, self.draft = floats, quantized
        self.taps: dict[Node, _Tap] = {}
        self.values: dict[Node, Any] = {}
        self.writes: dict[Any, Any] = {}
        self.by_origin: dict[str, list[Node]] = {}
        for node in floats.operations:
            self.by_origin.setdefault(Mark.ORIGIN.of(node), []).append(node)

    def __call__(self, node: Node, values: Mapping[Node, Any]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.enable_grad():
            if node.target is aten.copy_.default:
                self.writes[node.args[0]] = value = args[1]
            elif node.target is ASSERT_METADATA:
                value = None
            elif _is_of_pair(node):
                value = args[0] if dequantizes(node) else self._activation(node, values)
            elif op_name(node).startswith("choose_qparams"):
                value = compute(node, values)
            elif dequantizes(node) and operand_of(node) in self.draft.analysis(constants):
                value = self._weight(node, compute(node, values), values)
            else:
                target: Any = (
                    aten.reshape.default if node.target is aten.view.default else node.target
                )
                value = target(*args, **kwargs)
        self.values[node] = value
        return value

    def slopes(self, gauges: list[Gauge], generator: torch.Generator) -> Any:
        """The gradient at each tap of one random projection of all that the app gets."""
        pairs = [(v, w) for v, w in self._projections(gauges, generator) if v.requires_grad]
        values = [tap.value for tap in self.taps.values()]
        if not (pairs and values):
            return [None] * len(values)
        try:
            ends, weights = zip(*pairs, strict=True)
            return torch.autograd.grad(ends, values, weights, retain_graph=True, allow_unused=True)
        except (RuntimeError, NotImplementedError):  # an operator has no derivative
            return [_by_spread(value.detach(), generator) for value in values]

    def _projections(
        self, gauges: list[Gauge], generator: torch.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        written = [self.writes[node] for node in self.draft.inputs if node in self.writes]
        outputs: Any = self.draft.output.args[0]
        results: list[Any] = [
            *written,
            *(self.values.get(n) if isinstance(n, Node) else n for n in outputs),
        ]
        for value, gauge in zip(results, gauges, strict=False):
            if is_float_tensor(value):
                yield value, gauge.projection(value.detach(), generator)
        # No gradient passes a decision, or reaches a later call.
        decisions = sorted(self.draft.analysis(decisions_of))
        decided: list[Any] = [self.values.get(a) for n in decisions for a in n.all_input_nodes]
        state = [value for node, value in self.writes.items() if node in self.draft.stored]
        for value in filter(is_float_tensor, (*decided, *state)):
            yield value, _by_spread(value.detach(), generator)

    def _activation(self, q: Node, values: Mapping[Node, Any]) -> Tensor:
        exact, dq = values[operand_of(q)], next(iter(q.users))
        rounded = compute(
            dq, {a: values.get(a) for a in dq.all_input_nodes} | {q: compute(q, values)}
        )
        is_fixed = is_q(q) and Encoding.of(q).is_plain
        within = exact.detach().clamp(*Encoding.of(q).range) if is_fixed else exact.detach()
        return self._tap(q, exact, rounded - within, within - exact.detach())

    def _weight(self, dq: Node, rounded: Tensor, values: Mapping[Node, Any]) -> Tensor:
        codes = values[operand_of(dq)]
        if codes.dtype is torch.int32 and is_dq(dq) and Encoding.of(dq).quant_min < -(2**15):
            return rounded  # a bias
        operands = {a: values[a] for a in dq.all_input_nodes}
        ones, zeros = (operands | {operand_of(dq): torch.full_like(codes, n)} for n in (1, 0))
        step = (compute(dq, ones) - compute(dq, zeros)).abs()
        for exact in self._float_weights(dq, rounded.shape):
            if ((rounded - exact).abs() <= step).all():
                return self._tap(dq, exact, rounded - exact, torch.zeros(()))
        # The quantizer changed the weight, as by folding a batch norm into it.
        noise = torch.rand(rounded.shape, generator=torch.Generator().manual_seed(0)) - 0.5
        return self._tap(dq, rounded, noise * step, torch.zeros(()))

    def _float_weights(self, dq: Node, shape: torch.Size) -> Iterator[Tensor]:
        origins = filter(None, map(Mark.ORIGIN.of, readers_of(dq)))
        for reader in (node for origin in origins for node in self.by_origin.get(origin, ())):
            for operand in filter(is_float, reader.all_input_nodes):
                is_constant = operand in self.floats.analysis(constants)
                if is_constant and operand.meta["val"].shape == shape:
                    yield constant_value(self.floats, operand)

    def _tap(self, node: Node, exact: Tensor, rounding: Tensor, clipping: Tensor) -> Tensor:
        value = exact.clone() if exact.requires_grad else exact.detach().requires_grad_()
        self.taps[node] = _Tap(value, (rounding, clipping))
        return value


def _by_spread(value: Tensor, generator: torch.Generator) -> Tensor:
    size = (spread_of(value) or 1.0) * max(1, value.numel()) ** 0.5
    return (torch.randn(value.shape, generator=generator) / size).to(value.dtype)
