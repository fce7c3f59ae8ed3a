"""The five public ExecuTorch reports that the project starts from, each cut down to its trigger."""

import torch
import torch.nn.functional as F
from torch import nn

from cases._model import Model


def stereo_upsampler():
    """Report 1: overlapping unfold windows. DecomposeColIm asserts on ExecuTorch 1.1 to 1.5."""

    def forward(m, features, disparity):
        weights = m.mask(features).view(1, 9, 4, 6 * 10).softmax(1)
        neighbours = F.unfold(m.refine(disparity), 3, padding=1).view(1, 9, 1, 6 * 10)
        return F.pixel_shuffle((weights * neighbours).sum(1).view(1, 4, 6, 10), 2)

    model = Model(
        forward, mask=nn.Conv2d(8, 36, 3, padding=1), refine=nn.Conv2d(1, 1, 3, padding=1)
    )
    return model, (torch.randn(1, 8, 6, 10), torch.rand(1, 1, 6, 10))


def stereo_upsampler_dilated():
    """Report 1 with dilated windows, which 1.6 cannot lower either."""

    def forward(m, x):
        windows = F.unfold(m.conv(x), 3, dilation=2, padding=2)
        return m.mix(windows.view(1, 36, 6, 10))

    model = Model(forward, conv=nn.Conv2d(3, 4, 3, padding=1), mix=nn.Conv2d(36, 2, 1))
    return model, (torch.randn(1, 3, 6, 10),)


def detector_stack():
    """Report 2: rank-4 maps stacked to rank 5 (8a8w, QCM6490).

    Crashes a build whose LayoutTransform.layout_agnostic_ops holds stack, as 1.0 does.
    """

    def forward(m, x):
        coarse = F.interpolate(m.down(x), size=(8, 12), mode="nearest")
        return m.head(torch.stack([coarse, m.keep(x)]).sum(0))

    parts = {
        "down": nn.Conv2d(3, 6, 3, 2, 1),
        "keep": nn.Conv2d(3, 6, 1),
        "head": nn.Conv2d(6, 5, 1),
    }
    return Model(forward, **parts), (torch.randn(1, 3, 8, 12),)


def detector_rank_drop():
    """Report 2's crash as 1.6 has it: an operator taken for layout-agnostic changes the rank."""

    def forward(m, x):
        return torch.stack([m.a(x).amin(1), m.b(x).amin(1)], 1)

    return Model(forward, a=nn.Conv2d(3, 6, 3), b=nn.Conv2d(3, 6, 3)), (torch.randn(1, 3, 9, 12),)


def vit_patch_embedding():
    """Report 3: a 16x16, stride-16 fp16 convolution (SM8650). SDK 2.29 cannot build it."""

    def forward(m, image):
        return m.norm(m.patches(image).flatten(2).transpose(1, 2))

    model = Model(forward, patches=nn.Conv2d(3, 768, 16, 16), norm=nn.LayerNorm(768))
    return model, (torch.randn(1, 3, 224, 224),)


def llama_norm_and_gate():
    """Report 4: embedding, RMS norm with rank-0 operands and a gated MLP (SM8550, no device)."""

    def forward(m, tokens):
        x = m.embed(tokens)
        x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * m.gain
        return m.down(F.silu(m.gate(x)) * m.up(x))

    parts = {"gate": nn.Linear(16, 24), "up": nn.Linear(16, 24), "down": nn.Linear(24, 16)}
    model = Model(
        forward, embed=nn.Embedding(32, 16), gain=nn.Parameter(torch.tensor(1.5)), **parts
    )
    return model, (torch.tensor([[3, 7, 1, 30]]),)


def vulkan_add():
    """Report 5: x + y for Vulkan. It fails only where ExecuTorch finds an unfit flatc."""
    return Model(lambda m, x, y: x + y), (torch.full((1,), 2.0), torch.full((1,), 3.0))
