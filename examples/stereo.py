"""A model that crashes unmodified ExecuTorch: fxmend lower examples/stereo.py:upsampler ..."""

import torch
import torch.nn.functional as F
from torch import nn


class Upsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 4, 3, padding=1)
        self.mix = nn.Conv2d(36, 2, 1)

    def forward(self, image):
        windows = F.unfold(self.features(image), 3, dilation=2, padding=2)
        return self.mix(windows.view(1, 36, 6, 10))


def upsampler():
    torch.manual_seed(0)
    return Upsampler().eval(), (torch.randn(1, 3, 6, 10),)
