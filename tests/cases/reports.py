"""Small cases written after public ExecuTorch bug reports, and near variants of them."""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


class _Cache(nn.Module):
    """A module whose forward is `fn(self, *inputs)` and which owns the buffer `cache`."""

    def __init__(self, fn, start: torch.Tensor) -> None:
        super().__init__()
        self.fn = fn
        self.register_buffer("cache", start)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def layer_scale_residual():
    """A rank-3 scale multiplies a feature map between convolutions (executorch issue 14049)."""

    def forward(m, x):
        x = m.stem(x)
        y = m.fc(m.norm(m.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return F.adaptive_avg_pool2d(m.scale * y + x, 1)

    return Model(
        forward,
        stem=nn.Conv2d(3, 8, 1),
        depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        norm=nn.LayerNorm(8),
        fc=nn.Linear(8, 8),
        scale=nn.Parameter(torch.randn(8, 1, 1)),
    ), (torch.randn(1, 3, 6, 6),)


def window_partition_rank6():
    """Attention windows are cut through a rank-6 view (executorch issue 14052)."""

    def forward(m, x):
        y = m.fc(x).view(1, 2, 4, 2, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(4, 16, 8)
        return y.softmax(-1)

    return Model(forward, fc=nn.Linear(8, 8)), (torch.randn(1, 8, 8, 8),)


def window_pad_by_nothing():
    """A zero-width pad and a roll come before rank-6 windows (executorch issue 14052)."""

    def forward(m, x):
        y = torch.roll(F.pad(x, (0, 0, 0, 0, 0, 0)), (-2, -2), (1, 2))
        y = m.fc(y.view(1, 2, 4, 2, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(4, 16, 8))
        y = y.view(1, 2, 2, 4, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(1, 8, 8, 8)
        return y[:, :8, :8, :].contiguous()

    return Model(forward, fc=nn.Linear(8, 8)), (torch.randn(1, 8, 8, 8),)


def patch_embedding():
    """A 16x16 stride-16 convolution is flattened into tokens (executorch issue 14051)."""
    return Model(
        lambda m, x: m.conv(x).flatten(2).transpose(1, 2), conv=nn.Conv2d(3, 32, 16, 16)
    ), (torch.randn(1, 3, 32, 32),)


def dilated_transposed_conv_unbatched():
    """The same on an input without a batch axis (executorch issue 13611)."""
    return nn.ConvTranspose2d(3, 4, 3, dilation=2), (torch.randn(3, 5, 5),)


def amax_of_everything():
    """A maximum is taken without naming an axis (executorch issue 13608)."""
    return Model(lambda m, x: torch.amax(x)), (torch.randn(4, 6),)


def matmul_of_inputs():
    """Two inputs of different rank are multiplied as matrices (executorch issue 8139)."""
    return Model(lambda m, a, b: a @ b), (torch.randn(2, 3, 4), torch.randn(4, 5))


def inverted_causal_mask():
    """A triangular mask is inverted with `~` (executorch issue 21607)."""

    def forward(m, x):
        keep = torch.tril(torch.ones(4, 4, dtype=torch.bool))
        return m.fc(x).masked_fill(~keep, 0.0)

    return Model(forward, fc=nn.Linear(4, 4)), (torch.randn(2, 4, 4),)


def conv1d_log_softmax():
    """One-dimensional convolutions end in a log-softmax over channels (executorch issue 1342)."""
    layers = nn.Conv1d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv1d(8, 6, 1), nn.LogSoftmax(1)
    return nn.Sequential(*layers), (torch.randn(2, 1, 20),)


def accumulating_buffer():
    """A buffer that starts at zero is added to in place (executorch issue 4075)."""
    return _Cache(lambda m, x: m.cache.add_(x) * 2, torch.zeros(2, 4)), (torch.randn(2, 4),)


def dilated_strided_transposed_conv():
    """Dilation meets stride, groups and output padding (executorch issue 13611)."""
    conv = nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=2, dilation=2)
    return conv, (torch.randn(1, 4, 5, 5),)


def conv_then_amax():
    """A maximum drops an axis of a convolution's result (executorch issue 13381)."""
    model = Model(lambda m, x: m.conv(x).amax(-1).relu(), conv=nn.Conv2d(3, 4, 1))
    return model, (torch.randn(1, 3, 5, 6),)


def conv_then_amin():
    """A minimum drops an axis of a convolution's result (executorch issue 13381)."""
    model = Model(lambda m, x: m.conv(x).amin(-1).relu(), conv=nn.Conv2d(3, 4, 1))
    return model, (torch.randn(1, 3, 5, 6),)


def scalar_counter_input():
    """A rank-0 input is broadcast and then advanced in place (executorch issue 21583)."""

    def forward(m, x, count):
        y = x + count
        count.add_(4)
        return y

    return Model(forward), (torch.randn(4), torch.tensor(3.0))


def two_index_tensors():
    """A feature map is read with a row index and a column index (executorch issue 19900)."""
    model = Model(lambda m, x, i, j: m.conv(x)[:, :, i, j].relu(), conv=nn.Conv2d(3, 4, 1))
    return model, (torch.randn(1, 3, 5, 6), torch.tensor([0, 4, 2]), torch.tensor([5, 1, 1]))


def conv_then_lstm():
    """Convolution features feed a bidirectional LSTM (executorch issue 12270)."""

    def forward(m, x):
        return m.head(m.lstm(m.conv(x).mean(2).transpose(1, 2))[0])

    return Model(
        forward,
        conv=nn.Conv2d(1, 4, 3),
        lstm=nn.LSTM(4, 4, batch_first=True, bidirectional=True),
        head=nn.Linear(8, 3),
    ), (torch.randn(1, 1, 4, 5),)


def wide_patch_embedding():
    """Patches are embedded at ViT's real width of 768 (executorch issue 14051)."""
    return Model(
        lambda m, x: m.conv(x).flatten(2).transpose(1, 2), conv=nn.Conv2d(3, 768, 16, 16)
    ), (torch.randn(1, 3, 32, 32),)


def constant_filled_like_feature_map():
    """A `full_like` of a feature map is chosen by `where` (executorch issue 19359)."""

    def forward(m, x):
        y = m.first(x)
        return m.last(torch.where(y > 0, y, torch.full_like(y, 0.5)))

    model = Model(forward, first=nn.Conv2d(3, 4, 1), last=nn.Conv2d(4, 2, 3))
    return model, (torch.randn(1, 3, 5, 6),)


def scalar_to_tensor_power():
    """A Python number is raised to a tensor power (executorch issue 18993)."""
    return Model(lambda m, x: 2.0 ** m.fc(x), fc=nn.Linear(4, 4)), (torch.randn(2, 4),)


def layer_norm_without_affine():
    """LayerNorm has neither weight nor bias (executorch issue 18989)."""
    layers = nn.Linear(8, 8), nn.LayerNorm(8, elementwise_affine=False)
    return nn.Sequential(*layers), (torch.randn(1, 4, 8),)


def index_put_of_integers():
    """A permutation is inverted by writing an `arange` through it (executorch issue 21608)."""

    def forward(m, x, order):
        inverse = torch.zeros_like(order)
        inverse[order] = torch.arange(4)
        return m.fc(x)[inverse]

    return Model(forward, fc=nn.Linear(4, 4)), (torch.randn(4, 4), torch.tensor([2, 0, 3, 1]))


def weight_as_output():
    """A quantized parameter is also returned by the model (executorch issue 17732)."""
    return Model(lambda m, x: (m.fc(x), m.fc.weight), fc=nn.Linear(4, 4)), (torch.randn(2, 4),)


def transposed_conv_decoder():
    """A transposed convolution upsamples between convolutions (executorch issue 5199)."""
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.LeakyReLU(0.2), nn.ConvTranspose2d(4, 3, 2, 2)
    return nn.Sequential(*layers), (torch.randn(1, 3, 8, 8),)


def cache_with_initial_values():
    """One row is written into a cache that starts non-zero (executorch issue 11309)."""
    model = _Cache(lambda m, at, x: m.cache.index_copy_(1, at, x) * 2, torch.ones(1, 6, 4))
    return model, (torch.tensor([2]), torch.randn(1, 1, 4))


def norm_then_attention_scores():
    """LayerNorm and a matmul of activations, wanted in 16 bits on V68 (executorch issue 16427)."""

    def forward(m, x):
        y = m.norm(m.fc(x))
        return y @ y.transpose(1, 2)

    return Model(forward, fc=nn.Linear(8, 8), norm=nn.LayerNorm(8)), (torch.randn(1, 4, 8),)


def gated_conv1d():
    """A GLU halves the channels between 1-D convolutions (executorch issue 14378)."""
    layers = nn.Conv1d(4, 8, 1), nn.GLU(1), nn.Conv1d(4, 4, 3, groups=4), nn.BatchNorm1d(4)
    return nn.Sequential(*layers, nn.SiLU()), (torch.randn(1, 4, 8),)


def rms_norm_without_affine():
    """RMSNorm has no weight (executorch issue 18989)."""
    layers = nn.Linear(8, 8), nn.RMSNorm(8, eps=1e-5, elementwise_affine=False)
    return nn.Sequential(*layers), (torch.randn(1, 4, 8),)


def conv_weight_as_output():
    """A per-channel quantized filter is also returned (executorch issue 17732)."""
    model = Model(lambda m, x: (m.conv(x), m.conv.weight), conv=nn.Conv2d(3, 4, 3))
    return model, (torch.randn(1, 3, 5, 5),)


def grouped_transposed_conv_decoder():
    """The upsampling transposed convolution has two groups (executorch issue 5199)."""
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.LeakyReLU(0.2), nn.ConvTranspose2d(4, 6, 2, 2, groups=2)
    return nn.Sequential(*layers), (torch.randn(1, 3, 8, 8),)


def permute_with_two_users():
    """One permute feeds both a reshape and a sum (executorch issue 19152)."""

    def forward(m, x):
        y = x.transpose(1, 2)
        return y.flatten(1), y.sum(1)

    return Model(forward), (torch.randn(2, 4, 3),)


def channels_last_spatial_mean():
    """A channels-last input goes through a convolution and a mean (executorch issue 19139)."""
    x = torch.randn(2, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    return Model(lambda m, x: m.conv(x).sigmoid().mean((2, 3)), conv=nn.Conv2d(3, 4, 3)), (x,)


def channels_last_single_channel():
    """A channels-last input has one channel (executorch issue 19153)."""
    return nn.Conv2d(1, 4, 1), (torch.randn(1, 1, 6, 4).to(memory_format=torch.channels_last),)


def add_with_alpha():
    """An addition scales its second operand with `alpha` (executorch issue 11683)."""
    return Model(lambda m, a, b: a.add(b, alpha=3)), (torch.randn(2, 4), torch.randn(2, 4))


def sub_with_alpha():
    """A subtraction scales its second operand with `alpha` (executorch issue 11684)."""
    return Model(lambda m, a, b: a.sub(b, alpha=3)), (torch.randn(2, 4), torch.randn(2, 4))


def max_pool_ceil_mode():
    """Max pooling rounds its output size up (executorch issue 3567)."""
    return nn.MaxPool2d(2, 2, ceil_mode=True), (torch.randn(1, 4, 7, 7),)


def slice_assignment():
    """A result is assigned into a slice of a fresh tensor (executorch issue 4475)."""

    def forward(m, x):
        out = torch.zeros(2, 8)
        out[:, ::2] = m.fc(x)
        return out + 1

    return Model(forward, fc=nn.Linear(4, 4)), (torch.randn(2, 4),)


def integer_index_plus_scalar():
    """A Python integer is added to an index before it is used (executorch issue 22062)."""
    model = Model(lambda m, x: m.fc(x)[:, torch.arange(3) + 1], fc=nn.Linear(4, 4))
    return model, (torch.randn(2, 4),)


def bucketize():
    """Values are sorted into buckets (executorch issue 20270)."""
    return Model(lambda m, x, edges: torch.bucketize(x, edges)), (
        torch.randn(2, 4),
        torch.tensor([-1.0, 0.0, 1.0]),
    )


def unfold_frames():
    """A signal is cut into overlapping frames with `unfold` (executorch issue 5381)."""
    return Model(lambda m, x: m.fc(x.unfold(-1, 4, 2)), fc=nn.Linear(4, 4)), (torch.randn(2, 12),)


def permuted_constant():
    """A constant that is a permuted view is added to the input (executorch issue 14735)."""
    model = Model(lambda m, x: x + m.offset, offset=torch.randn(3, 4, 2).permute(2, 0, 1))
    return model, (torch.randn(2, 3, 4),)


def negative_padding():
    """A pad crops one side and extends the other (executorch issue 12456)."""
    return Model(lambda m, x: F.pad(x, (-1, 2)) * 2), (torch.randn(2, 5),)


def padding_of_zero():
    """A pad adds nothing (executorch issue 17377)."""
    return Model(lambda m, x: F.pad(x, (0, 0)) * 2), (torch.randn(2, 5),)


def batch_norm_alone():
    """A BatchNorm has no convolution in front to be folded into (executorch issue 1340)."""
    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)
    return nn.Sequential(*layers), (torch.randn(1, 3, 4, 4),)


def max_of_everything():
    """`torch.max` reduces a whole tensor (executorch issue 3516)."""
    return Model(lambda m, x: torch.max(x)), (torch.randn(3, 4),)


def same_padding_even_kernel_1d():
    """An even 1-D kernel with `padding="same"` sits between ReLUs (executorch issue 20517)."""
    layers = nn.Conv1d(2, 4, 1), nn.ReLU(), nn.Conv1d(4, 4, 4, padding="same"), nn.ReLU()
    return nn.Sequential(*layers), (torch.randn(1, 2, 12),)


def same_value_returned_twice():
    """A permute and its clone are both outputs (executorch issue 19152)."""

    def forward(m, x):
        y = m.fc(x).transpose(1, 2)
        return y, y.clone()

    return Model(forward, fc=nn.Linear(3, 3)), (torch.randn(2, 4, 3),)


def permuted_constant_as_filter():
    """A filter that is a permuted view is convolved with (executorch issue 14735)."""
    kernel = torch.randn(3, 3, 2, 4).permute(3, 2, 0, 1)
    return Model(lambda m, x: F.conv2d(x, m.kernel), kernel=kernel), (torch.randn(1, 2, 5, 5),)


def slices_concatenated():
    """Slices of two convolutions' results are joined (executorch issue 21829)."""

    def forward(m, x):
        return m.last(torch.cat([m.left(x)[:, :2], m.right(x).relu()[:, 2:]], 1))

    convs = {name: nn.Conv2d(4, 4, 1) for name in ("left", "right", "last")}
    return Model(forward, **convs), (torch.randn(1, 4, 4, 4),)


def replication_pad():
    """A feature map is padded by repeating its border (executorch issue 12228)."""
    return nn.ReplicationPad2d(1), (torch.randn(1, 2, 4, 4),)


def masks_concatenated():
    """Three boolean masks are concatenated (executorch issue 16823)."""
    return Model(lambda m, x: torch.cat([x > 0, x > 1, x < -1], 1)), (torch.randn(2, 4),)
