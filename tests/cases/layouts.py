"""Rank changes and broadcasting next to operators that QNN runs channels-last."""

import torch
from torch import nn

from cases._model import Model


def _after_conv(fn, *extra, **parts):
    """`fn(m, y, *extra)` on the (1, 4, 5, 7) output of a convolution."""
    model = Model(lambda m, x, *rest: fn(m, m.conv(x), *rest), conv=nn.Conv2d(3, 4, 3), **parts)
    return model, (torch.randn(1, 3, 7, 9), *extra)


def amin_drops_dim():
    """Minimum over channels; LayoutTransform's keepdim check forgets amin."""
    return _after_conv(lambda m, y: y.amin(1))


def max_dim_keepdim():
    """Control: gates by the channel maximum, values only."""
    return _after_conv(lambda m, y: y * torch.max(y, dim=1, keepdim=True)[0].sigmoid())


def max_dim_with_indices():
    """Tensor.max with indices; DecomposeMinMaxDim matches only torch.max, so none are built."""
    return _after_conv(lambda m, y: tuple(y.max(1, keepdim=True)))


def repeat_same_rank():
    """Tiles a feature map; op_repeat.py leaves the multiples in NCHW order and QNN refuses."""
    return _after_conv(lambda m, y: y.repeat(1, 2, 1, 3))


def repeat_adds_rank():
    """Repeats into rank 5; LayoutTransform assumes that repeat keeps the rank."""
    return _after_conv(lambda m, y: y.repeat(2, 1, 1, 1, 1))


def add_lower_rank():
    """Control: adds a rank-2 map to a feature map."""
    return _after_conv(lambda m, y, bias: y + bias, torch.randn(5, 7))


def maximum_lower_rank():
    """Per-channel floor of rank 3; ExpandBroadcastTensorShape covers only + - * /."""
    floor = nn.Parameter(torch.randn(4, 1, 1))
    return _after_conv(lambda m, y: torch.maximum(y, m.floor), floor=floor)


def masked_fill_lower_rank():
    """Fills by a rank-2 mask; ExpandBroadcastTensorShape does not cover where."""
    return _after_conv(lambda m, y, hole: y.masked_fill(hole, 0.0), torch.rand(5, 7) > 0.5)


def bmm_after_group_norm_square():
    """Square bmm after a norm; LayoutTransform calls bmm agnostic and transposes it."""
    model = Model(lambda m, x, v: torch.bmm(m.norm(x), v), norm=_group_norm(2, 6))
    return model, (torch.randn(1, 6, 6), torch.randn(1, 6, 6))


def _group_norm(groups, channels):
    norm = nn.GroupNorm(groups, channels)
    nn.init.uniform_(norm.weight, 0.5, 1.5)
    nn.init.normal_(norm.bias)
    return norm


def softmax_channels():
    """Control: softmax over channels, which are last on the device."""
    return _after_conv(lambda m, y: y.softmax(1))


def softmax_height():
    """Softmax over height; op_softmax.py takes only the device's last axis."""
    return _after_conv(lambda m, y: y.softmax(2))


def parameter_in_both_layouts():
    """One map read in both layouts; define_tensor caches a constant's first layout."""

    def forward(m, y):
        return y + m.position, y.flatten(2) @ m.position.flatten(2).transpose(1, 2)

    return _after_conv(forward, position=nn.Parameter(torch.randn(1, 4, 5, 7)))


def parameter_added_and_permuted():
    """One map added and permuted; define_tensor caches its first layout and QNN rejects it."""

    def forward(m, y):
        return (y + m.position).permute(0, 2, 3, 1) * m.position.permute(0, 2, 3, 1)

    return _after_conv(forward, position=nn.Parameter(torch.randn(1, 4, 5, 7)))
