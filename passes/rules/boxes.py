"""Non-maximum suppression, with which detectors end."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.suppressing import in_blocks
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CASTS, NMS, aten, family_of, ops
from fxmend.passes.graph.suppression import BATCHED_NMS, SURVIVORS
from fxmend.passes.graph.tensors import largest_size
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_MOST_IN_BLOCKS = 2048
# The nodes of torchvision's shift by class, from the largest coordinate to the sum.
_LONGEST_SHIFT = 8
_MAXIMA = ops("max amax")
_ROUNDED = "which unmodified ExecuTorch delegates, so that overlaps are rounded"


def _suppressed(
    form: Callable[..., Tensor],
    most: int,
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
) -> tuple[Tensor, Tensor]:
    """The places of at most so many boxes by falling score, and which of them stay."""

    def filled(rows: Tensor) -> Tensor:
        """With zeros after it, to a length that does not depend on the data."""
        if isinstance(rows.shape[0], int):
            return rows
        longer = torch.cat([rows, torch.zeros(most, *rows.shape[1:], dtype=rows.dtype)])
        return longer.index_select(0, torch.arange(most))

    exists = filled(torch.ones_like(scores)) > 0
    classes = None if classes is None else filled(classes)
    places = form(filled(boxes), filled(scores), exists, classes, threshold)
    return places, places >= 0


def _shift_by_class(boxes: Node) -> list[Node]:
    """The nodes with which an exported `batched_nms` moves each class's boxes to a place apart."""
    if family_of(boxes.target) is not aten.add:
        return []
    for chain in ([user] for user in boxes.all_input_nodes[0].users):
        while chain[-1] is not boxes and len(chain[-1].users) == 1 and len(chain) < _LONGEST_SHIFT:
            chain += chain[-1].users
        if chain[-1] is boxes and any(family_of(node.target) in _MAXIMA for node in chain):
            operands = (operand for node in chain[1:-1] for operand in node.all_input_nodes)
            return chain + [node for node in operands if family_of(node.target) in CASTS]
    return []


def _corners() -> Tensor:
    importlib.import_module("torchvision")  # which defines the operator
    return torch.randn(8, 2)


def _best_boxes(corners: Tensor, scores: Tensor) -> Tensor:
    return torch.ops.torchvision.nms(torch.cat([corners, corners + 2], 1), scores, 0.3)


class Suppression(Rule):
    """torchvision's `nms` and `batched_nms` have no kernel in ExecuTorch.

    The fix keeps the boxes that torchvision keeps, in float on the CPU, since their areas pass what
    fp16 holds. `fxmend lower` writes a loop for any number of boxes, whose time grows with that
    number times the boxes that stay. Unmodified ExecuTorch cannot take that loop through every
    backend, so `fxmend repair` compares all pairs, and takes up to 2,048 boxes. On an fp16 or
    quantized target your script rounds those comparisons, and the fix counts as approximate.
    """

    code: str = "DAT006"
    effect: Effect = Effect.CRASH
    stops_lowering: bool = True
    remedy: str = "suppresses the boxes in plain operators"
    help: str = (
        "`fxmend lower` takes any number of boxes that has a bound. For `fxmend repair`, take the"
        " best 2,048 or fewer with topk first."
    )
    witness = Witness(_best_boxes, _corners, (8,), target="portable")

    def check(self, call: Call) -> Violation | None:
        if call.node.target is not BATCHED_NMS and str(call.node.target) != NMS:
            return None
        rounds = call.target.quantized or call.target.numbers.float_bits == 16
        limit = _ROUNDED if rounds and not call.has(Feature.EMITTER) else ""
        return Violation(f"{call.name} has no kernel", limit=limit)

    def rewrite(self, call: Call) -> Rewrite:
        most = largest_size(call.scores.shape[0])
        if math.isinf(most):
            raise Declined("the number of boxes has no bound")
        if most > _MOST_IN_BLOCKS and not call.has(Feature.EMITTER):
            raise Declined(f"it may get {most:,.0f} boxes")
        boxes, scores, *classes, threshold = call.arguments.values()
        for node in (call.node, *_shift_by_class(boxes)):
            for mark in (Mark.CPU, Mark.FLOAT):
                mark.set(node, "boxes are suppressed in fp32")
        form = SURVIVORS if call.has(Feature.EMITTER) else in_blocks
        given = boxes, scores, next(iter(classes), None), threshold
        return Rewrite(_suppressed, form, int(most), *given).selecting()
