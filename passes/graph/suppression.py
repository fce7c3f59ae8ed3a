"""Two operators of fxmend's own for non-maximum suppression. torchvision computes them eagerly.

`batched_nms` stands for torchvision's function, which torch.export cannot trace for many boxes.
`survivors` carries a suppression through the quantizer and the backend as one node of fixed sizes.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from typing import Any

import torch
from torch import Tensor

from fxmend.passes.graph.compat import with_code

_TORCHVISION = "torchvision.ops.boxes"


@torch.library.custom_op("fxmend::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    places: Tensor = _original()(boxes, scores, classes, threshold)
    return places


@_batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.custom_op("fxmend::survivors", mutates_args=())
def survivors(
    boxes: Tensor, scores: Tensor, exists: Tensor, classes: Tensor | None, threshold: float
) -> Tensor:
    """The places of the boxes that stay, by falling score, and then -1. Padding does not exist."""
    if classes is None:
        kept = importlib.import_module(_TORCHVISION).nms(boxes[exists], scores[exists], threshold)
    else:
        kept = _original()(boxes[exists], scores[exists], classes[exists], threshold)
    places = exists.nonzero()[kept, 0]
    return torch.cat([places, places.new_full((len(scores) - len(places),), -1)])


@survivors.register_fake
def _(
    boxes: Tensor, scores: Tensor, exists: Tensor, classes: Tensor | None, threshold: float
) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.int64)


BATCHED_NMS, SURVIVORS = torch.ops.fxmend.batched_nms.default, torch.ops.fxmend.survivors.default


def batched_nms_as_operator() -> Any:
    """While open, torchvision's `batched_nms` is exported as one operator."""
    if _TORCHVISION not in sys.modules:
        return contextlib.nullcontext()
    _original()  # remembered before it is replaced
    return with_code(sys.modules[_TORCHVISION].batched_nms, _as_operator)


def _as_operator(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return torch.ops.fxmend.batched_nms(boxes, scores, idxs, iou_threshold)


@functools.cache
def _original() -> Any:
    function = importlib.import_module(_TORCHVISION).batched_nms
    return types.FunctionType(function.__code__, function.__globals__)
