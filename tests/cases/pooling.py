"""Pooling, resizing and padding."""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


def _on(fn, *shape):
    """`fn` on one random tensor."""
    return Model(lambda m, x: fn(x)), (torch.randn(shape),)


def avg_pool_padded():
    """Control: padded 3x3 average pooling."""
    return _on(nn.AvgPool2d(3, 2, 1), 1, 3, 8, 10)


def avg_pool_ceil():
    """Average pool in ceil mode; op_avg_pool2d.py trusts QNN with overhanging windows."""
    return _on(nn.AvgPool2d(2, 2, ceil_mode=True), 1, 3, 5, 7)


def avg_pool3d_padded():
    """Padded 3-D average; op_avg_pool3d.py defaults count_include_pad to False."""
    return _on(nn.AvgPool3d(3, 2, 1), 1, 2, 5, 6, 7)


def max_pool_default_stride():
    """F.max_pool2d without a stride; op_max_pool2d.py reads the omitted args[2]."""
    return _on(lambda x: F.max_pool2d(x, 2), 1, 3, 6, 8)


def max_pool_unbatched():
    """Padded max pool on a rank-3 image; RecomposePadMaxPool2d unpacks four sizes."""
    return _on(nn.MaxPool2d(3, 2, 1), 3, 6, 8)


def max_pool_dilated():
    """Dilated max pool; op_max_pool2d.py declines dilation."""
    return _on(nn.MaxPool2d(2, 1, dilation=2), 1, 3, 6, 8)


def adaptive_max_pool_uneven():
    """Uneven adaptive max pool; op_adaptive_max_pool2d.py uses one fixed window."""
    return _on(nn.AdaptiveMaxPool2d((3, 4)), 1, 2, 8, 10)


def adaptive_avg_pool_even():
    """Control: adaptive average pooling to a size that divides the input."""
    return _on(nn.AdaptiveAvgPool2d((4, 5)), 1, 2, 8, 10)


def adaptive_avg_pool_uneven():
    """Uneven adaptive average; its builder declines, yet the operator is kept whole."""
    return _on(nn.AdaptiveAvgPool2d((3, 4)), 1, 2, 8, 10)


def nearest_double():
    """Control: nearest upsampling by two."""
    return _on(lambda x: F.interpolate(x, scale_factor=2), 1, 3, 4, 5)


def nearest_half():
    """Nearest downsampling; op_upsample_nearest2d.py always sets half_pixel_centers."""
    return _on(lambda x: F.interpolate(x, scale_factor=0.5), 1, 3, 8, 10)


def nearest_exact():
    """Nearest-exact resize; no builder, and it decomposes to index with two index tensors."""
    return _on(lambda x: F.interpolate(x, size=(7, 9), mode="nearest-exact"), 1, 3, 4, 5)


def trilinear():
    """Trilinear upsampling; no builder, and it decomposes to eight multi-tensor index calls."""
    return _on(lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), 1, 2, 3, 4, 5)


def bilinear_fractional_scale():
    """Bilinear by 1.5 on odd sizes; op_upsample_bilinear2d.py ignores scale_factor."""
    return _on(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), 1, 3, 5, 7)


def pad_negative():
    """Crops with negative padding; op_pad.py casts the amounts to uint32."""
    return _on(lambda x: F.pad(x, (-1, 2, 1, -2)), 1, 3, 6, 8)


def pad_reflect():
    """Control: reflection padding."""
    return _on(nn.ReflectionPad2d((1, 2, 2, 1)), 1, 3, 6, 8)


def pad_replicate():
    """Replicate-padded convolution; op_index.py takes the last index even when it is None."""
    return nn.Conv2d(3, 4, 3, padding=1, padding_mode="replicate"), (torch.randn(1, 3, 6, 8),)


def pad_circular():
    """Circular-padded convolution; it decomposes to an empty tensor after DecomposeEmpty ran."""
    return nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"), (torch.randn(1, 3, 6, 8),)
