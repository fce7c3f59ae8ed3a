"""Small cases written after a second set of public reports: spectra, data-dependent shapes, control
flow, operators without a kernel, LLM operators, and models that arrive already quantized.

The quantized cases bring their own quantization, so they are run on the float targets.
"""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


def _dynamically_quantized(model, inputs):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from torchao.quantization.pt2e import allow_exported_model_train_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xq.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer = xq.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model.eval(), inputs).module(), quantizer)
    prepared(*inputs)
    converted = convert_pt2e(prepared)
    allow_exported_model_train_eval(converted)
    return Model(lambda m, *args: m.inner(*args), inner=converted), inputs


def _two_linears():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)), (torch.randn(1, 3, 64),)


def power_spectrum():
    """The magnitude of a complex rfft feeds a filter bank.

    After executorch issue 21950.
    """
    return Model(
        lambda m, frames: m.bank(torch.fft.rfft(frames).abs().square()), bank=nn.Linear(9, 4)
    ), (torch.randn(5, 16),)


def fourier_unit():
    """A complex tensor is built from two real ones, between rfftn and irfftn.

    After executorch issue 1362.
    """

    def forward(m, x):
        spectrum = torch.fft.rfftn(x, dim=(2, 3), norm="ortho")
        real, imag = m.mix(torch.cat([spectrum.real, spectrum.imag], 1)).chunk(2, 1)
        return torch.fft.irfftn(torch.complex(real, imag), s=(8, 8), dim=(2, 3), norm="ortho")

    return Model(forward, mix=nn.Conv2d(4, 4, 1)), (torch.randn(1, 2, 8, 8),)


def istft_head():
    """A vocoder ends in polar and istft, which need complex kernels.

    After executorch issue 12344.
    """

    def forward(m, x):
        level, phase = m.conv(x).chunk(2, 1)
        return torch.istft(torch.polar(level.exp(), phase), 16, 4, window=m.window)

    return Model(forward, conv=nn.Conv1d(4, 18, 1), window=nn.Buffer(torch.hann_window(16))), (
        torch.randn(1, 4, 6),
    )


def where_one_argument():
    """`where(condition)` gives indices whose count depends on the data.

    After pytorch issue 140710.
    """

    def forward(m, x):
        (rows,) = torch.where(x[:, 0] > 0)
        return m.fc(x)[rows]

    return Model(forward, fc=nn.Linear(4, 3)), (torch.randn(8, 4),)


def routed_experts():
    """Each expert runs on a data-dependent number of tokens.

    After transformers pull request 46929.
    """

    def forward(m, x):
        share, choice = m.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            token, slot = torch.where(choice == number)
            out = out.index_add(0, token, expert(x[token]) * share[token, slot].unsqueeze(1))
        return out

    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    return Model(forward, router=nn.Linear(8, 3), experts=experts), (torch.randn(6, 8),)


def refine_in_while_loop():
    """A layer is applied in `while_loop`, which cannot be emitted.

    After executorch issue 8769.
    """

    def forward(m, x):
        def body(step, state):
            return step + 1, torch.tanh(m.fc(state))

        return torch.while_loop(lambda step, state: step < 3, body, (torch.tensor(0), x))[1]

    return Model(forward, fc=nn.Linear(4, 4)), (torch.randn(2, 4),)


def cond_with_weights():
    """The branches of a `cond` receive their weights as inputs.

    After executorch pull request 17677.
    """

    def forward(m, x):
        return torch.cond(x.mean() > 0, lambda x: m.a(x).relu(), lambda x: m.b(x), (x,))

    return Model(forward, a=nn.Conv2d(2, 3, 3), b=nn.Conv2d(2, 3, 3)), (torch.randn(1, 2, 5, 5),)


def boxes_through_nms():
    """A detector ends in torchvision's `nms`, which has no ExecuTorch kernel.

    After pytorch issue 118884.
    """
    from torchvision.ops import nms

    def forward(m, x):
        y = m.head(x)
        boxes = torch.cat([y[:, :2], y[:, :2] + 1 + y[:, 2:4].sigmoid()], 1)
        return boxes[nms(boxes, y[:, 4], 0.3)]

    return Model(forward, head=nn.Linear(6, 5)), (torch.randn(8, 6),)


def deformable_conv():
    """torchvision's `deform_conv2d` has no ExecuTorch kernel (BiRefNet issue 127, about ONNX)."""
    from torchvision.ops import DeformConv2d

    return Model(
        lambda m, x: m.conv(x, m.offset(x)),
        offset=nn.Conv2d(2, 18, 3, padding=1),
        conv=DeformConv2d(2, 3, 3, padding=1),
    ), (torch.randn(1, 2, 6, 6),)


def median_of_rows():
    """`median` along an axis has no portable kernel.

    After executorch issue 13971.
    """
    return Model(lambda m, x: m.fc(x).median(-1).values, fc=nn.Linear(4, 7)), (torch.randn(3, 4),)


def bag_of_embeddings():
    """`_embedding_bag` is a core operator without a portable kernel.

    After executorch issue 13971.
    """
    return Model(lambda m, ids: m.fc(m.bag(ids)), bag=nn.EmbeddingBag(20, 8), fc=nn.Linear(8, 3)), (
        torch.randint(20, (2, 5)),
    )


def adaptive_max_pool_indices():
    """Uneven adaptive max pooling also returns its indices.

    After executorch pull request 13242.
    """
    return Model(
        lambda m, x: F.adaptive_max_pool2d(m.conv(x), 3, return_indices=True),
        conv=nn.Conv2d(2, 3, 1),
    ), (torch.randn(1, 2, 7, 7),)


def antialiased_resize():
    """A resize with `antialias` is not a core operator.

    After executorch issue 7031.
    """
    return Model(
        lambda m, x: m.conv(F.interpolate(x, (5, 5), mode="bilinear", antialias=True)),
        conv=nn.Conv2d(3, 4, 3),
    ), (torch.randn(1, 3, 12, 12),)


def llm_cache_and_attention():
    """The kernels of `llama::update_cache` and `custom_sdpa` load apart.

    After executorch issue 18832.
    """
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def forward(m, x, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start <= 5)
        q, k, v = (part.reshape(1, 3, 2, 4) for part in m.qkv(x).chunk(3, -1))
        torch.ops.llama.update_cache(k.contiguous(), m.k, start)
        torch.ops.llama.update_cache(v.contiguous(), m.v, start)
        y = torch.ops.llama.custom_sdpa(q.contiguous(), m.k, m.v, start, None, 0.0, True)
        return m.out(y.flatten(2))

    return Model(
        forward,
        qkv=nn.Linear(8, 24),
        out=nn.Linear(8, 8),
        k=nn.Buffer(torch.zeros(1, 8, 2, 4)),
        v=nn.Buffer(torch.zeros(1, 8, 2, 4)),
    ), (torch.randn(1, 3, 8), torch.tensor([0]))


def dynamic_int8_attention():
    """Three linears read one dynamically quantized activation.

    After executorch issue 11355.
    """

    def forward(m, x):
        return m.out((m.q(x) @ m.k(x).transpose(1, 2)).softmax(-1) @ m.v(x))

    layers = {name: nn.Linear(16, 16) for name in ("q", "k", "v", "out")}
    return _dynamically_quantized(Model(forward, **layers), (torch.randn(1, 4, 16),))


def linears_8da4w():
    """torchao's 8da4w operators have kernels only inside XNNPACK.

    After executorch issue 6975.
    """
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model, inputs = _two_linears()
    config = Int8DynamicActivationIntxWeightConfig(torch.int4, weight_granularity=PerGroup(32))
    quantize_(model, config)
    return model, inputs


def linears_weight_only():
    """Weight-only int4 leaves `dequantize_affine` without a kernel.

    After optimum-executorch issue 182.
    """
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model, inputs = _two_linears()
    quantize_(model, IntxWeightOnlyConfig(torch.int4, granularity=PerGroup(32)))
    return model, inputs


def bidirectional_lstm():
    """An LSTM is unrolled, which fixes its length; here it is static.

    After executorch issue 5176.
    """
    return Model(
        lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(4, 4, batch_first=True, bidirectional=True)
    ), (torch.randn(1, 3, 4),)
