"""Weights that are computed, shared or otherwise not one plain parameter per layer."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from cases._model import Model


def _image():
    return (torch.randn(1, 3, 7, 9),)


def conv_applied_twice():
    """Control: one convolution applied twice."""
    return Model(lambda m, x: m.conv(m.conv(x).relu()), conv=nn.Conv2d(3, 3, 3)), _image()


def conv_tied_to_transpose():
    """Tied autoencoder; define_tensor caches the filter in the first convolution's order."""

    def forward(m, x):
        return F.conv_transpose2d(m.conv(x).relu(), m.conv.weight)

    return Model(forward, conv=nn.Conv2d(3, 3, 3)), _image()


def conv_weight_norm():
    """Weight-normalised convolution; op_conv.py asserts that the filter is a parameter."""
    conv = weight_norm(nn.Conv2d(3, 4, 3))
    nn.init.uniform_(conv.parametrizations.weight.original0, 0.5, 1.5)
    return conv, _image()


def linear_weight_norm():
    """Weight-normalised linear; its pow appears after LiftConstantScalarOperands has run."""
    linear = weight_norm(nn.Linear(5, 3))
    nn.init.uniform_(linear.parametrizations.weight.original0, 0.5, 1.5)
    return linear, (torch.randn(2, 5),)


def linear_vector_weight():
    """Scores rows with a rank-1 weight; QNN refuses, yet linear is kept whole."""
    model = Model(lambda m, x: F.linear(x, m.query), query=nn.Parameter(torch.randn(7)))
    return model, (torch.randn(3, 7),)


def conv_flipped_kernel():
    """True convolution by a flipped kernel; op_conv.py asserts that it is a parameter."""
    kernel = nn.Parameter(torch.randn(4, 3, 2, 5))
    return Model(lambda m, x: F.conv2d(x, m.kernel.flip(2, 3)), kernel=kernel), _image()


def conv_kernel_from_input():
    """Correlates with a template input; op_conv.py asserts that it is a parameter."""
    return Model(lambda m, x, template: F.conv2d(x, template)), (*_image(), torch.randn(1, 3, 2, 4))


def layer_norm_one_plus_weight():
    """Layer norm scaled by 1 + weight; op_layer_norm.py asserts that it is a parameter."""

    def forward(m, x):
        return F.layer_norm(x, (8,), 1 + m.weight, m.bias)

    weight, bias = nn.Parameter(torch.randn(8) / 4), nn.Parameter(torch.randn(8))
    return Model(forward, weight=weight, bias=bias), (torch.randn(2, 5, 8),)


def conv_same_odd_kernel():
    """Control: padding="same" with a 3x3 kernel."""
    return nn.Conv2d(3, 4, 3, padding="same"), _image()


def conv_same_even_kernel():
    """Even kernel with 'same' padding; op_pad.py reads the omitted pad value, args[2]."""
    return nn.Conv2d(3, 5, 4, padding="same"), _image()
