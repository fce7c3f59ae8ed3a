"""The model of the files beside this one, which were written with it in the working folder."""

import torch
import torch.nn.functional as F
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.classes = nn.Linear(18, 4), nn.Linear(18, 3)

    def forward(self, image):
        windows = F.unfold(image, 3, dilation=2).transpose(1, 2)
        return torch.cat([self.box(windows).sigmoid() * 640, self.classes(windows).sigmoid()], -1)


def build():
    torch.manual_seed(0)
    return Detector().eval(), (torch.randn(1, 2, 10, 10),)
