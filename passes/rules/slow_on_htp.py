"""Spellings that Qualcomm's guidelines for HTP call slow.

A rule has a rewrite only where QNN's own count of the bytes that it moves falls with it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import (
    RESHAPES,
    Ops,
    aten,
    call_by_name,
    family_of,
    is_elementwise,
    ops,
)
from fxmend.passes.graph.tensors import is_float, is_static, per_axis
from fxmend.passes.rewriting.rewrite import Rewrite

# A smaller tensor stays in VTCM even with its padding, and the spelling costs little.
_MANY_PLACES, _LONG_AXIS = 2**15, 2**10
_FEW_CHANNELS = 16


def _is_image(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and is_static(value)


def _is_tall(node: Node) -> bool:
    value = node.meta.get("val")
    return _is_image(value) and value.shape[3] == 1 and value.shape[2] > 1  # type: ignore[union-attr]


def _on_tall_images(draft: Draft) -> set[Node]:
    """Find the convolutions of long, tall images, and the norms and activations that follow."""
    found: set[Node] = set()
    for node in filter(_is_tall, draft.operations):
        op, operands = family_of(node.target), node.all_input_nodes
        if node.target is aten.conv2d.default and all(map(_is_tall, operands[:1])):
            is_long = operands[0].meta["val"].shape[2] >= _LONG_AXIS
            if operands[1].meta["val"].shape[3] == 1 and (is_long or operands[0] in found):
                found.add(node)
        elif not found.isdisjoint(operands):
            is_alike = is_elementwise(node) and all(map(_is_tall, operands))
            found |= {node} if is_alike or op is aten.batch_norm else set()
    return found


def _sideways(target: Any, arguments: dict[str, Any]) -> Tensor:
    """Call the operator with height and width exchanged. One of the two has size 1."""

    def turned(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dim() == 4 and value.shape[2] > 1:
            return value.reshape(*value.shape[:2], 1, -1)
        return per_axis(value, 2)[::-1] if name in ("stride", "padding", "dilation") else value

    wide = call_by_name(target, {name: turned(name, value) for name, value in arguments.items()})
    return wide.reshape(*wide.shape[:2], -1, 1)


def _before_turning_back(operand: Any) -> Any:
    """Take an operand as it was while wide, so that a chain of operators is turned only once."""
    if isinstance(operand, Node) and family_of(operand.target) in RESHAPES and _is_tall(operand):
        batch, channels, height, _ = operand.meta["val"].shape
        source = operand.all_input_nodes[0]
        return source if source.meta["val"].shape == (batch, channels, 1, height) else operand
    return operand


class LongAxisAsHeight(Rule):
    """A sequence is convolved as an image of width 1, which HTP pads to a tile's width.

    Source: Qualcomm AI Engine Direct SDK, HTP Network Design Recommendations, "Other Performance
    and Energy Guidelines": a long axis is best as the width.
    """

    code: str = "SLW001"
    effect: Effect = Effect.SLOW
    scope: Scope = QNN
    remedy: str = "makes the long axis the width"
    witness = Witness(
        lambda x, first, second: second(first(x).relu()),
        (1, 32, 8000, 1),
        first=lambda: torch.nn.Conv2d(32, 32, (3, 1)),
        second=lambda: torch.nn.Conv2d(32, 32, (3, 1)),
    )

    def check(self, call: Call) -> Violation | None:
        if call.is_quantized or call.node not in call.analysis(_on_tall_images):
            return None
        message = (
            f"the long axis of {list(call.input.shape)} is the height, and HTP tiles the width"
        )
        return Violation(message, quiet=call.op is not aten.conv2d)

    def rewrite(self, call: Call) -> Rewrite:
        arguments = {name: _before_turning_back(value) for name, value in call.arguments.items()}
        return Rewrite(_sideways, call.node.target, arguments)


def _channel_behind(part: Call) -> tuple[Node, int, float, float] | None:
    """Read a tensor as `image[:, channel] * scale + shift`, if it is that."""
    scale, shift = 1.0, 0.0
    while part.node.op == "call_function":
        number = part.node.args[1] if len(part.node.args) == 2 and not part.node.kwargs else None
        if part.op in ops("select slice") and part.dim == 1 and _is_image(part.input):
            picked = range(part.input.shape[1])
            if part.op is aten.slice and len(picked := picked[part.start : part.end]) != 1:
                return None
            return part["input"], picked[part.get("index", 0)], scale, shift
        if part.op in ops("add sub") and isinstance(number, int | float):
            shift += scale * (number if part.op is aten.add else -number)
        elif part.op in ops("mul div") and isinstance(number, int | float) and number:
            scale *= number if part.op is aten.mul else 1 / number
        elif part.op is not aten.unsqueeze or part.dim != 1:
            return None
        part = part.at(part["input"])
    return None


def _scaled(image: Tensor, scales: Sequence[float], shifts: Sequence[float]) -> Tensor:
    scale, shift = torch.tensor([scales, shifts], dtype=image.dtype)[..., None, None]
    return image * scale + shift


class ChannelByChannel(Rule):
    """An image is cut into its channels, each is scaled, and they are joined again.

    HTP pads each of those single channels to 32. Source: Qualcomm AI Engine Direct SDK, HTP Network
    Design Recommendations, "Avoid low depth Activations".
    """

    code: str = "SLW002"
    ops: Ops = ops("cat stack")
    effect: Effect = Effect.SLOW
    scope: Scope = QNN
    remedy: str = "scales all channels at once"
    witness = Witness(
        lambda x, conv: conv(torch.cat([x[:, c : c + 1] * (c + 0.5) - 0.1 for c in range(3)], 1)),
        (1, 3, 480, 640),
        conv=lambda: torch.nn.Conv2d(3, 8, 4, stride=4),
    )

    def check(self, call: Call) -> Violation | None:
        if call.is_quantized or not (_is_image(call.result) and is_float(call.node)):
            return None
        is_large = math.prod(call.result.shape[2:]) >= _MANY_PLACES
        if call.dim % 4 == 1 and is_large and self._parts(call):
            return Violation(f"the {call.result.shape[1]} channels are scaled one by one")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        images, _, scales, shifts = zip(*self._parts(call), strict=True)
        return Rewrite(_scaled, images[0], scales, shifts)

    @staticmethod
    def _parts(call: Call) -> list[tuple[Node, int, float, float]]:
        parts = list(filter(None, (_channel_behind(call.at(node)) for node in call["tensors"])))
        image = parts[0][0].meta["val"] if parts else None
        if image is None or (image.shape, image.dtype) != (call.result.shape, call.result.dtype):
            return []
        in_order = [(parts[0][0], channel) for channel in range(image.shape[1])]
        return parts if [part[:2] for part in parts] == in_order else []


class FewChannels(Rule):
    """A convolution reads and writes a large image of few channels, which HTP pads to 32.

    Source: Qualcomm AI Engine Direct SDK, HTP Network Design Recommendations, "Avoid low depth
    Activations". There is no rewrite, since QNN moves more bytes with space-to-depth around it.
    """

    code: str = "SLW003"
    ops: Ops = ops("conv2d")
    effect: Effect = Effect.SLOW
    scope: Scope = QNN
    help: str = (
        "Up to 32 channels take the same time. In a new model, use them, or begin with"
        " pixel_unshuffle and work at a lower resolution."
    )
    witness = Witness(
        lambda x, conv: conv(x), (1, 8, 256, 256), conv=lambda: torch.nn.Conv2d(8, 8, 3)
    )

    def check(self, call: Call) -> Violation | None:
        if not _is_image(call.result) or math.prod(call.result.shape[2:]) < _MANY_PLACES:
            return None
        read, written = call.input.shape[1], call.result.shape[1]
        if max(read, written) >= _FEW_CHANNELS:
            return None
        return Violation(f"it reads {read} channels and writes {written}, and HTP pads both to 32")


class SlowOnHtp(RuleSet):
    preconditions: tuple[Rule, ...] = (LongAxisAsHeight(), ChannelByChannel(), FewChannels())
