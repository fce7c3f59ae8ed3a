"""Graphs that lower in floating point and meet trouble only under PT2E quantization."""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


def _after_conv(fn, *extra, **parts):
    """`fn(m, y, *extra)` on the (1, 4, 5, 7) output of a convolution."""
    model = Model(lambda m, x, *rest: fn(m, m.conv(x), *rest), conv=nn.Conv2d(3, 4, 3), **parts)
    return model, (torch.randn(1, 3, 7, 9), *extra)


def _after_linear(fn, *extra, **parts):
    """`fn(m, y, *extra)` on the (2, 5, 8) output of a linear layer."""
    model = Model(lambda m, x, *rest: fn(m, m.proj(x), *rest), proj=nn.Linear(6, 8), **parts)
    return model, (torch.randn(2, 5, 6), *extra)


def stack_different_scales():
    """Stacks small and large; Stack's shared moving-average observer clips the large."""
    return _after_linear(lambda m, y: torch.stack([y.tanh(), y * 6]))


def split_with_sizes():
    """Control: splits one activation for two differently scaled consumers."""

    def forward(m, y):
        box, score = y.split([6, 2], -1)
        return box * 4, score.sigmoid()

    return _after_linear(forward)


def max_dim_both_outputs():
    """Best score and class; DecomposeMinMaxDim no longer matches, the indices are unbuilt."""
    return _after_linear(lambda m, y: tuple(torch.max(y.flatten(0, 1), -1)))


def argmax_of_ids():
    """Pools at the largest token id; annotate_single_in observes the int64 input."""

    def forward(m, y, ids):
        return y[torch.arange(2), ids.argmax(-1)]

    return _after_linear(forward, torch.randperm(10).view(2, 5))


def cat_with_int_feature():
    """Appends an integer feature; the Cat rule observes the int64 input."""
    return _after_linear(lambda m, y, n: torch.cat([y, n], -1), torch.randint(4, (2, 5, 1)))


def mask_cast_to_float():
    """Control: multiplies by a boolean mask cast to float."""
    return _after_linear(lambda m, y, mask: y * mask.float(), torch.rand(2, 5, 1) > 0.3)


def mask_times_float():
    """Multiplies by a boolean mask; the promoting cast comes after annotation, unquantized."""
    return _after_linear(lambda m, y, mask: y * mask, torch.rand(2, 5, 1) > 0.3)


def divide_by_int_lengths():
    """Divides by integer lengths; the promoting cast comes after annotation, unquantized."""
    return _after_linear(lambda m, y, n: y.sum(1) / n, torch.tensor([[3], [5]]))


def masked_fill_minus_inf():
    """Masked softmax; QnnQuantizer._replace_inf fills -255, which leaves steps of 1."""
    hidden = torch.arange(8).expand(2, 5, 8).contiguous() > 5
    return _after_linear(lambda m, y, hide: y.masked_fill(hide, -torch.inf).softmax(-1), hidden)


def scalar_operands():
    """Control: adds, multiplies and divides by Python numbers."""
    return _after_linear(lambda m, y: (1 - y * 0.5) / 3 + 2)


def inplace_sub_div():
    """Normalises in place; htp_rules.py annotates neither sub_ nor div_."""
    return _after_linear(lambda m, y: m.head(y.sub_(0.5).div_(0.25)), head=nn.Linear(8, 3))


def sum_all():
    """Divides by a total; it becomes a sum over no listed dimension, which QNN refuses."""
    return _after_linear(lambda m, y: y / y.abs().sum())


def slice_assignment():
    """Overwrites a slice in place; PT2E's q/dq pair copies the view and the write is lost."""

    def forward(m, y):
        y[..., :2] = y[..., :2].sigmoid()
        return y

    return _after_linear(forward)


def pad_value_out_of_range():
    """Pads with a value below the input's range; QNN's Pad keeps the input's encoding."""
    return _after_conv(lambda m, y: F.pad(y.sigmoid(), (1, 1, 2, 2), value=-2.0))


def pad_value_in_range():
    """Control: pads with a value inside the input's range."""
    return _after_conv(lambda m, y: F.pad(y, (1, 1, 2, 2), value=0.5))


def conv1d_same_padding():
    """Conv1d with 'same' padding; htp_rules.py omits conv1d.padding, so it stays float."""
    return nn.Conv1d(2, 4, 3, padding="same"), (torch.randn(1, 2, 9),)
