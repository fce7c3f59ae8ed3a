"""Graph shape: long chains, indexing, sorting, scattering and high ranks."""

import torch
from torch import nn

from cases._model import Model


def _on(fn, *shapes):
    """`fn` on one random tensor per shape."""
    return Model(lambda m, *xs: fn(*xs)), tuple(torch.randn(shape) for shape in shapes)


def _after_conv(fn, *extra):
    """`fn(y, *extra)` on the (1, 4, 5, 7) output of a convolution."""
    model = Model(lambda m, x, *rest: fn(m.conv(x), *rest), conv=nn.Conv2d(3, 4, 3))
    return model, (torch.randn(1, 3, 7, 9), *extra)


def _max_pooled_head():
    return Model(lambda m, x: m.head(x.max(1).values), head=nn.Linear(8, 4))


def _iterate(y, steps):
    state = y
    for _ in range(steps):
        state = (y - state.sigmoid()).relu()
    return state


def chain_short():
    """Control: 30 elementwise operators after a convolution."""
    return _after_conv(lambda y: _iterate(y, 10))


def chain_deep():
    """520 elementwise operators after a convolution; LayoutTransform recurses along them."""

    def relax(y):
        for _ in range(260):
            y = (-y).abs()
        return y

    return _after_conv(relax)


def stack_same_twice():
    """Control: stacks one tensor twice, away from any convolution."""
    return _on(lambda x: torch.stack([x, x], -1), (3, 5))


def stack_same_twice_after_conv():
    """Stacks one feature map twice; LayoutTransform permutes an operand once per use."""
    return _after_conv(lambda y: torch.stack([y, y], 2))


def max_dim_batch_of_two():
    """Two samples, wrong when quantized; op_max_dim.py takes size 2 for (values, indices)."""
    return _max_pooled_head(), (torch.randn(2, 5, 8),)


def sort_last_dim():
    """Control: sorts the last dimension, away from any convolution."""
    return _on(lambda x: x.sort(-1).values, (3, 7))


def sort_after_conv():
    """Sorts along width; LayoutTransform moves it off the last axis and the CPU has no sort."""
    return _after_conv(lambda y: y.sort(-1).values)


def topk_after_conv():
    """Top 3 along width; LayoutTransform moves it off the last axis and QNN refuses."""
    return _after_conv(lambda y: y.topk(3).values)


def scatter_rows():
    """Control: scatters values without a reduction."""
    index = torch.rand(3, 7).argsort(1)[:, :2].contiguous()
    model = Model(lambda m, x, i, v: x.scatter(1, i, v))
    return model, (torch.randn(3, 7), index, torch.randn(3, 2))


def scatter_add_rows():
    """Scatter-add; QNN refuses the reduction in fp16, yet the operator is kept whole."""
    model = Model(lambda m, x, i, v: x.scatter_add(1, i, v))
    return model, (torch.randn(3, 7), torch.randint(7, (3, 4)), torch.randn(3, 4))


def window_partition():
    """Swin's window partition; QNN refuses the rank-6 view and permute."""

    def forward(m, x):
        windows = x.view(2, 3, 2, 4, 2, 5).permute(0, 1, 3, 2, 4, 5).reshape(-1, 4, 5)
        return m.proj(windows)

    return Model(forward, proj=nn.Linear(5, 7)), (torch.randn(2, 6, 8, 5),)
