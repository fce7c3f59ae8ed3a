"""The smallest graphs that fail the way the architectures in models.py do (QNN HTP)."""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


def pad_channels_with_ones():
    """efficientvit, wrong in fp16 and 8a8w: a pad after the last channel loses its fill value.

    It is right with 32 channels, at the front, on a spatial axis, or written as a concatenation.
    """
    model = Model(lambda m, x: F.pad(m.conv(x), (0, 0, 0, 0, 0, 1), value=1.0), conv=_conv(8, 16))
    return model, (torch.randn(1, 8, 8, 8),)


def pad_channel_slice_with_zeros():
    """efficientvit, wrong in fp16 and 8a8w: after a channel slice even a zero pad is not zero."""
    model = Model(
        lambda m, x: m.after(F.pad(m.conv(x)[:, :8], (0, 0, 0, 0, 0, 8))),
        conv=_conv(8, 16),
        after=_conv(16, 8),
    )
    return model, (torch.randn(1, 8, 8, 8),)


def layer_norm_of_constants():
    """detr, fp16, crash: HTP cannot prepare layer_norm(constant + linear(constant)).

    Each operator passes validation; finalising the graph fails. DETR's first decoder layer sees
    only its object queries. With a real input into the linear, or without the sum, it lowers.
    """
    model = Model(
        lambda m, x: x + m.norm(m.start + m.linear(m.queries)),
        start=nn.Parameter(torch.randn(1, 5, 32)),
        queries=nn.Parameter(torch.randn(1, 5, 32)),
        linear=nn.Linear(32, 32),
        norm=nn.LayerNorm(32),
    )
    nn.init.normal_(model.norm.weight)
    nn.init.normal_(model.norm.bias)
    return model, (torch.randn(1, 5, 32),)


def number_to_a_constant_power():
    """xcit, fp16, wrong: number ** constant gives its first element and then zeros.

    This is the `10000 ** (i / d)` of sine position encodings. An input as exponent is right.
    """
    return Model(lambda m, x: x * 2.0**m.e, e=nn.Parameter(torch.rand(8))), (torch.randn(8),)


def integer_positions_read_as_codes():
    """llama, 8a8w, wrong: constant integers cast to float come out multiplied by the scale.

    Rotary position 1 becomes 7/255. It is right when the positions are an input, are floats from
    the start, or go straight into an operator that also reads an input.
    """
    model = Model(lambda m, x: x * torch.arange(8).view(1, 8, 1).float().sin())
    return model, (torch.randn(1, 8, 4),)


def mask_takes_the_whole_range():
    """llama, 8a8w, lossy: the masked score becomes -255, so real scores get a step of about 1.

    The quantised graph is already at 15 dB before lowering; an additive mask of -16 gives 34 dB.
    """
    model = Model(lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask > 0))
    return model, (*(torch.randn(1, 4, 8, 8) for _ in range(3)), torch.ones(1, 1, 8, 8).tril())


def cache_starts_as_garbage():
    """kv_decoder, fp16, wrong: a mutated buffer starts as arbitrary memory inside the delegate.

    The written slot is right. ExecuTorch promises no initial value, but the CPU runtime happens
    to give zeros, and a mask does not hide the NaNs. How wrong it is varies from run to run.
    """
    model = Model(lambda m, key, position: m.cache.index_copy_(2, position, key) * 2)
    model.register_buffer("cache", torch.zeros(1, 2, 4, 8))
    return model, (torch.randn(1, 2, 1, 8), torch.tensor([2]))


def softmax_inside_rank_six():
    """stereo, crash: LayoutTransform takes on any inner-axis softmax but knows ranks 1 to 5."""
    return Model(lambda m, x: x.softmax(1)), (torch.randn(1, 9, 2, 2, 4, 4),)


def overlapping_fold():
    """volo, crash: col2im is kept from decomposition, yet only stride == kernel is handled."""
    return Model(lambda m, x: F.fold(x, 8, 3, padding=1, stride=2)), (torch.randn(1, 18, 16),)


def weight_normed_conv1d():
    """wav2vec2, crash: CanonicalizeConv takes a computed conv1d weight for a dequantised one."""
    return nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3), dim=2), (torch.randn(1, 4, 8),)


def scaled_conv2d_weight():
    """nfnet, crash: the convolution builder asserts that its weight is a parameter."""
    model = Model(
        lambda m, x: F.conv2d(x, m.weight * m.gain),
        weight=nn.Parameter(torch.randn(8, 4, 3, 3)),
        gain=nn.Parameter(torch.randn(8, 1, 1, 1)),
    )
    return model, (torch.randn(1, 4, 8, 8),)


def softplus():
    """mamba, fallback: softplus decomposes, after scalars are lifted, into a gt.Scalar."""
    return Model(lambda m, x: F.softplus(x)), (torch.randn(1, 8, 4),)


def softmax_over_tokens():
    """coat, fallback: of four axes, only a softmax over the second or the last is delegated."""
    return Model(lambda m, x: x.softmax(2) * 2), (torch.randn(1, 2, 8, 4),)


def repeat_that_adds_an_axis():
    """xcit, fallback: the repeat builder does not raise its input to the rank of the repeats."""
    return Model(lambda m, x: x.repeat(1, 4, 1) * 2), (torch.randn(4),)


def mask_read_with_two_indices():
    """llama, gpt2, bert, t5, fallback: transformers reads its mask with two index tensors."""

    def forward(m, scores, mask):
        rows, columns = torch.arange(1).view(1, 1, 1, 1), torch.arange(8).view(1, 1, 1, 8)
        return torch.where(mask.bool()[rows, columns], scores, -100.0)

    return Model(forward), (torch.randn(1, 2, 8, 8), (torch.arange(8) < 6).long()[None])


def window_partition():
    """swin, maxvit, swin2sr, halonet, fallback: HTP refuses views and permutes of rank six."""
    model = Model(lambda m, x: x.view(1, 2, 4, 2, 4, 8).transpose(2, 3).reshape(4, 16, 8).relu())
    return model, (torch.randn(1, 8, 8, 8),)


def _conv(cin, cout):
    return nn.Conv2d(cin, cout, 1)
