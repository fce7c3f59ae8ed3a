"""DecomposeColIm: unfold (im2col) and fold (col2im), for all their arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.pieces import over_windows, take
from fxmend.passes.forms.windows import Sliding
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.graph.tensors import per_axis
from fxmend.passes.rewriting.rewrite import Rewrite

# The stock pass gives up where the gathered windows would be this many times the image.
_STOCK_GROWTH_LIMIT = 16


class _Axis(NamedTuple):
    """How windows slide along one axis of an image."""

    size: int
    kernel: int
    dilation: int
    padding: int
    stride: int

    @property
    def windows(self) -> int:
        span = self.dilation * (self.kernel - 1) + 1
        return (self.size + 2 * self.padding - span) // self.stride + 1

    @property
    def places(self) -> list[int]:
        """Where in the padded axis each window reads, ordered by tap and then by window."""
        starts = range(0, self.windows * self.stride, self.stride)
        return [start + tap * self.dilation for tap in range(self.kernel) for start in starts]

    def taps(self, padded: Tensor, dim: int) -> Tensor:
        """`places` of one axis."""
        size = int(padded.shape[dim])
        if self.windows == 1 or self.kernel == 1:
            return take(padded, dim, self.places)
        windows = Sliding(size, int(self.windows), self.kernel, self.stride, 0, self.dilation)
        return windows.taps(padded, dim)

    @property
    def tiles(self) -> bool:
        plain = (self.stride, self.dilation, self.padding) == (self.kernel, 1, 0)
        return plain and self.size % self.kernel == 0


def _axes(size: Sequence[int], *sliding: Sequence[int]) -> list[_Axis]:
    return list(map(_Axis, size, *(per_axis(values, 2) for values in sliding)))


def im2col(x: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """A reshape where the windows tile the image; otherwise one gather for each axis."""
    rows, columns = _axes(x.shape[-2:], kernel_size, dilation, padding, stride)
    planes = x.reshape(-1, rows.size, columns.size)
    if rows.tiles and columns.tiles:
        tiles = planes.reshape(-1, rows.windows, rows.kernel, columns.windows, columns.kernel)
        taps = tiles.permute(0, 2, 4, 1, 3)
    else:
        if rows.padding or columns.padding:
            planes = F.pad(planes, [columns.padding] * 2 + [rows.padding] * 2)
        grid = columns.taps(rows.taps(planes, 1), 2)
        taps = grid.reshape(-1, rows.kernel, rows.windows, columns.kernel, columns.windows)
        taps = taps.transpose(2, 3)
    depth = x.shape[-3] * rows.kernel * columns.kernel
    return taps.reshape(*x.shape[:-3], depth, rows.windows * columns.windows)


def col2im(
    x: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    """A reshape where the windows tile the image; otherwise each pixel gathers what lands on it."""
    rows, columns = _axes(per_axis(output_size, 2), kernel_size, dilation, padding, stride)
    taps = x.reshape(-1, rows.kernel, columns.kernel, rows.windows, columns.windows)
    if rows.tiles and columns.tiles:
        planes = taps.permute(0, 3, 1, 4, 2)
    else:
        grid = taps.transpose(2, 3).reshape(-1, len(rows.places), len(columns.places))
        planes = _overlap_add(_overlap_add(grid, 1, rows), 2, columns)
    channels = x.shape[-2] // (rows.kernel * columns.kernel)
    return planes.reshape(*x.shape[:-2], channels, rows.size, columns.size)


def _overlap_add(grid: Tensor, dim: int, axis: _Axis) -> Tensor:
    sources: list[list[int]] = [[] for _ in range(axis.size)]
    for source, place in enumerate(axis.places):
        if 0 <= place - axis.padding < axis.size:
            sources[place - axis.padding].append(source)
    most = max(1, *map(len, sources))
    if any(len(some) < most for some in sources):
        # Pixels with fewer sources read a zero, which goes in front: HTP mishandles one at the end.
        grid = F.pad(grid, (1, 0) if dim == 2 else (0, 0, 1, 0))
        sources = [[source + 1 for source in some] + [0] * (most - len(some)) for some in sources]
    return over_windows(grid, dim, sources, torch.sum)


def _sliding(call: Call) -> list[_Axis]:
    size = call.input.shape[-2:] if call.op is aten.im2col else per_axis(call.output_size, 2)
    return _axes(size, call.kernel_size, call.dilation, call.padding, call.stride)


def _growth(call: Call) -> float:
    return math.prod(axis.kernel / axis.stride for axis in _sliding(call))


def _are_square_tiles(call: Call) -> bool:
    rows, columns = _sliding(call)
    return rows[1:] == columns[1:] == (rows.kernel, 1, 0, rows.kernel)


def _described(call: Call) -> str:
    return f"kernel_size={call.kernel_size}, stride={call.stride}, padding={call.padding}"


class _UnfoldRule(Rule):
    ops: Ops = ops("im2col")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "gathers the windows with one index_select for each axis"
    fix = staticmethod(im2col)


class OverlappingWindows(_UnfoldRule):
    """Before 1.6, DecomposeColIm lowers an unfold only where square windows tile the image.

    For any other it raises an assertion, such as "im2col can only be converted when stride ==
    kernel_size".
    """

    code: str = "COL001"
    scope: Scope = Scope(backend="qnn", until="1.6")
    witness = Witness(lambda x: F.unfold(x, 3, padding=1), (1, 2, 5, 7))

    def check(self, call: Call) -> Violation | None:
        if not _are_square_tiles(call) and set(call.dilation) == {1}:
            return Violation(
                f"unfold windows do not tile the image in squares ({_described(call)})"
            )
        return None


class DilatedWindows(_UnfoldRule):
    """DecomposeColIm reads windows as contiguous blocks, so it cannot lower a dilated unfold.

    The operator is kept whole for the backend all the same, and lowering ends in "was not
    decomposed or delegated".
    """

    code: str = "COL002"
    witness = Witness(lambda x: F.unfold(x, 3, dilation=2, padding=2), (1, 2, 6, 7))

    def check(self, call: Call) -> Violation | None:
        if set(call.dilation) != {1}:
            return Violation(
                f"unfold windows are dilated (dilation={call.dilation}),"
                " and DecomposeColIm needs dilation 1"
            )
        return None


class DenseWindows(_UnfoldRule):
    """DecomposeColIm skips an unfold whose windows hold over 16 times as much as the image."""

    code: str = "COL003"
    scope: Scope = Scope(backend="qnn", since="1.6")
    witness = Witness(lambda x: F.unfold(x, 5, padding=2), (1, 2, 6, 7))

    def check(self, call: Call) -> Violation | None:
        if (growth := _growth(call)) > _STOCK_GROWTH_LIMIT:
            return Violation(f"unfold reads each pixel {growth:g} times ({_described(call)})")
        return None


class UnbatchedUnfold(_UnfoldRule):
    """DecomposeColIm takes only images that have a batch axis."""

    code: str = "COL004"
    witness = Witness(lambda x: F.unfold(x, 2, stride=2), (2, 4, 6))

    def check(self, call: Call) -> Violation | None:
        return (
            Violation("unfold reads an image without a batch axis")
            if call.input.dim() == 3
            else None
        )


class UnfoldRemainder(_UnfoldRule):
    """DecomposeColIm turns tiles into SpaceToDepth, and does not crop the pixels left over.

    The builder then asserts that the "block size is not integer".
    """

    code: str = "COL005"
    witness = Witness(lambda x: F.unfold(x, 2, stride=2), (1, 3, 7, 9))

    def check(self, call: Call) -> Violation | None:
        for axis in _sliding(call):
            if axis.kernel == axis.stride and (axis.size + 2 * axis.padding) % axis.kernel:
                return Violation(
                    f"tiles of {axis.kernel} leave a remainder of an axis of {axis.size}"
                )
        return None


class _FoldRule(Rule):
    ops: Ops = ops("col2im")
    scope: Scope = QNN
    remedy: str = "lets each pixel gather and sum the window elements that land on it"

    def rewrite(self, call: Call) -> Rewrite:
        overlaps = any(len(set(axis.places)) < len(axis.places) for axis in _sliding(call))
        return call.rewritten(col2im if overlaps else _added_to_zeros)


def _added_to_zeros(*arguments: Any) -> Tensor:
    """Fold adds its windows to zeros, which makes a negative zero positive."""
    return col2im(*arguments) + 0.0


class FoldNeedsTiles(_FoldRule):
    """DecomposeColIm lowers a fold as a pixel shuffle: square tiles, no padding, and a batch axis.

    Any other fold is kept whole and then refused.
    """

    code: str = "COL006"
    effect: Effect = Effect.CRASH
    witness = Witness(lambda x: F.fold(x, (5, 7), 3, padding=1), (1, 18, 35))

    def check(self, call: Call) -> Violation | None:
        if call.input.dim() == 2:
            return Violation("fold makes an image without a batch axis")
        if not _are_square_tiles(call):
            shown = f"{_described(call)}, dilation={call.dilation}"
            return Violation(f"fold windows do not tile the image in squares ({shown})")
        return None


class FoldRemainder(_FoldRule):
    """Where tiles do not fill the image, DecomposeColIm drops the border and the shape is wrong."""

    code: str = "COL007"
    effect: Effect = Effect.WRONG_RESULT
    witness = Witness(lambda x: F.fold(x, (9, 11), 2, stride=2), (1, 12, 20))

    def check(self, call: Call) -> Violation | None:
        if _are_square_tiles(call) and not all(axis.tiles for axis in _sliding(call)):
            return Violation(f"tiles of {call.kernel_size} leave a border of {call.output_size}")
        return None


class DecomposeColIm(Pass):
    """Leaves no im2col or col2im, in a number of nodes that does not grow with the image."""

    preconditions: tuple[Rule, ...] = (
        OverlappingWindows(),
        DilatedWindows(),
        DenseWindows(),
        UnbatchedUnfold(),
        UnfoldRemainder(),
        FoldNeedsTiles(),
        FoldRemainder(),
    )

    def transform(self, call: Call) -> Rewrite | None:
        if call.op not in (aten.im2col, aten.col2im):
            return None
        return call.rewritten(im2col if call.op is aten.im2col else col2im)

    def postcondition(self, call: Call) -> Violation | None:
        is_left = call.op in (aten.im2col, aten.col2im)
        return Violation(f"{call.name} is left in the graph") if is_left else None
