"""Normalisations, activations and arithmetic."""

import torch
from torch import nn

from cases._model import Model


def _trained(norm, variance=(0.5, 2.0)):
    """`norm` with statistics and affine weights away from their initial values."""
    if norm.weight is not None:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.normal_(norm.bias, std=0.3)
    if getattr(norm, "running_var", None) is not None:
        norm.running_var.uniform_(*variance)
        norm.running_mean.normal_().mul_(norm.running_var.sqrt())
    return norm


def _image(scale=1.0):
    return (torch.randn(2, 3, 5, 7) * scale,)


def _on(fn, *shapes):
    """`fn` on one random tensor per shape."""
    return Model(lambda m, *xs: fn(*xs)), tuple(torch.randn(shape) for shape in shapes)


def batch_norm_plain():
    """Control: affine batch norm with ordinary statistics."""
    return _trained(nn.BatchNorm2d(3)), _image()


def batch_norm_no_affine():
    """Batch norm without a bias; op_batch_norm.py then never subtracts the mean."""
    return _trained(nn.BatchNorm2d(3, affine=False)), _image()


def batch_norm_tiny_variance():
    """Batch norm with variance near eps; op_batch_norm.py hard-codes eps to 1e-9."""
    return _trained(nn.BatchNorm2d(3), (1e-5, 4e-5)), _image(5e-3)


def batch_norm_large_eps_after_conv():
    """Control: the same eps after a convolution, which absorbs the norm."""
    norm = _trained(nn.BatchNorm2d(4, eps=1e-3), (2e-3, 8e-3))
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm), _image(0.1)


def batch_norm_batch_statistics():
    """Batch statistics; op_batch_norm.py takes momentum and eps for mean and variance."""
    return _trained(nn.BatchNorm2d(3, track_running_stats=False)), _image()


def instance_norm_running_stats():
    """Instance norm with running statistics; op_instance_norm.py ignores them."""
    return _trained(nn.InstanceNorm2d(3, affine=True, track_running_stats=True)), _image()


def instance_norm_1d():
    """Rank-3 instance norm on a batch of two; QNN refuses, yet the operator is kept whole."""
    return _trained(nn.InstanceNorm1d(3, affine=True)), (torch.randn(2, 3, 9),)


def layer_norm_two_dims():
    """Layer norm over two dimensions; op_layer_norm.py takes only the last."""
    return _trained(nn.LayerNorm((5, 7))), _image()


def elu_alpha():
    """Control: ELU with a non-default alpha."""
    return nn.ELU(0.5), _image()


def selu():
    """SELU; op_elu.py ignores elu's scale argument."""
    return nn.SELU(), _image()


def softplus():
    """Softplus on small values; gt.Scalar appears after LiftConstantScalarOperands has run."""
    return nn.Softplus(), _image(3)


def softplus_wide():
    """Softplus past 11; no builder, and the decomposition's exp overflows fp16 below 20."""
    return nn.Softplus(), _image(8)


def gelu_by_erf():
    """GELU written with erf, which has no builder."""
    return _on(lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), (2, 5, 8))


def add_alpha():
    """Control: out-of-place add with alpha."""
    return _on(lambda x, y: torch.add(x, y, alpha=0.2), (3, 5), (3, 5))


def add_inplace_alpha():
    """In-place add with alpha; DecomposeBinaryAlpha misses add_ and op_add.py drops alpha."""
    return _on(lambda x, y: x.relu().add_(y, alpha=0.2), (3, 5), (3, 5))


def rsub_alpha():
    """Number minus scaled tensor; LiftConstantScalarOperands keeps alpha positional."""
    return _on(lambda x: torch.rsub(x, 1.0, alpha=2), (3, 5))
