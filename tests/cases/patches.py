"""Patch extraction and reassembly: unfold (im2col) and fold (col2im)."""

import torch
from torch import nn

from cases._model import Model


def unfold_3x3_overlap():
    """Control: padded 3x3 neighbourhoods at stride 1."""
    return nn.Unfold(3, padding=1), (torch.randn(1, 2, 5, 7),)


def unfold_remainder():
    """Tiles an odd-sized image; DecomposeColIm never crops the remainder for SpaceToDepth."""
    return nn.Unfold(2, stride=2), (torch.randn(1, 3, 7, 9),)


def unfold_5x5_overlap():
    """5x5 neighbourhoods; DecomposeColIm skips over 16x growth, yet im2col is kept whole."""
    return nn.Unfold(5, padding=2), (torch.randn(1, 2, 6, 7),)


def unfold_dilated():
    """Dilated neighbourhoods; DecomposeColIm skips dilation, yet im2col is kept whole."""
    return nn.Unfold(3, dilation=2, padding=2), (torch.randn(1, 2, 6, 7),)


def fold_tiles():
    """Control: 2x2 tiles that fill the canvas exactly."""
    return nn.Fold((8, 10), 2, stride=2), (torch.randn(1, 12, 20),)


def fold_remainder():
    """Tiles leave a border; DecomposeColIm's pixel_shuffle drops it and the shape is wrong."""
    return nn.Fold((9, 11), 2, stride=2), (torch.randn(1, 12, 20),)


def fold_rectangular():
    """Folds 2x3 tiles; DecomposeColIm needs square ones, yet col2im is kept whole."""
    return nn.Fold((8, 15), (2, 3), stride=(2, 3)), (torch.randn(1, 12, 20),)


def fold_padded():
    """Folds padded tiles; DecomposeColIm skips padding, yet col2im is kept whole."""
    return nn.Fold((6, 8), 2, stride=2, padding=1), (torch.randn(1, 12, 20),)


def fold_unbatched():
    """Folds to a rank-3 image; DecomposeColIm skips it, yet col2im is kept whole."""
    return nn.Fold((8, 10), 2, stride=2), (torch.randn(12, 20),)


def fold_overlap():
    """Overlap-add; DecomposeColIm needs stride == kernel, yet col2im is kept whole."""
    return nn.Fold((5, 7), 3, padding=1), (torch.randn(1, 18, 35),)


def tensor_unfold_frames():
    """Frames a signal with Tensor.unfold; unfold_copy has no builder."""
    model = Model(lambda m, x: m.proj(x.unfold(-1, 6, 4)), proj=nn.Linear(6, 3))
    return model, (torch.randn(2, 22),)
