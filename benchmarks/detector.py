"""A detector with the blocks and widths of YOLOv9-t, and seeded weights."""

import torch
import torch.nn.functional as F
from common import Model
from real_inputs import photographs
from torch import nn

BINS, CLASSES = 16, 80


def _normed(a, b, size, stride=1, groups=1):
    return nn.Sequential(
        nn.Conv2d(a, b, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(b, 1e-3)
    )


def _unit(*shape, **options):
    return _normed(*shape, **options).append(nn.SiLU())


def _halving(a, b):
    return nn.Sequential(nn.AvgPool2d(2, 1), _unit(a, b, 3, 2))


def _residual(c):
    parts = {"wide": _normed(c, c, 3), "point": _normed(c, c, 1), "last": _unit(c, c, 3)}
    return Model(lambda m, x: x + m.last(F.silu(m.wide(x) + m.point(x))), **parts)


def _cross_stage(c):
    deep = nn.Sequential(_unit(c, c // 2, 1), *[_residual(c // 2) for _ in range(3)])
    parts = {
        "deep": deep,
        "short": _unit(c, c // 2, 1),
        "last": nn.Sequential(_unit(c, c, 1), _unit(c, c, 3)),
    }
    return Model(lambda m, x: m.last(torch.cat([m.deep(x), m.short(x)], 1)), **parts)


def _gathered(first, steps, last, pieces):
    """Each step works on the newest map, and all the maps are joined."""

    def forward(m, x):
        maps = list(m.first(x).chunk(pieces, 1))
        for step in m.steps:
            maps.append(step(maps[-1]))
        return m.last(torch.cat(maps, 1))

    return Model(forward, first=first, steps=nn.ModuleList(steps), last=last)


def _stage(a, b, step=_cross_stage):
    return _gathered(_unit(a, b, 1), [step(b // 2), step(b // 2)], _unit(2 * b, b, 1), 2)


def _head(c):
    def forward(m, x):
        bins = m.boxes(x).unflatten(1, (4, BINS)).transpose(1, 2)
        return m.classes(x), bins, m.mean(bins.softmax(1))[:, 0]

    mean = nn.Conv3d(BINS, 1, 1, bias=False)
    mean.weight.data = torch.arange(float(BINS)).view_as(mean.weight)
    boxes = nn.Sequential(
        _unit(c, 64, 3), _unit(64, 64, 3, groups=4), nn.Conv2d(64, 4 * BINS, 1, groups=4)
    )
    classes = nn.Sequential(_unit(c, 128, 3), _unit(128, 128, 3), nn.Conv2d(128, CLASSES, 1))
    return Model(forward, boxes=boxes, classes=classes, mean=mean)


def _detector():
    def forward(m, image):
        def joined(name, *maps):
            return m.neck[name](torch.cat(maps, 1))

        fine = m.fine(image)
        middle = m.middle(fine)
        coarse = m.coarse(middle)
        middle = joined("up", F.interpolate(coarse, scale_factor=2.0), middle)
        fine = joined("top", F.interpolate(middle, scale_factor=2.0), fine)
        middle = joined("down", m.halvings[0](fine), middle)
        coarse = joined("bottom", m.halvings[1](middle), coarse)
        return tuple(
            y for head, x in zip(m.heads, (fine, middle, coarse), strict=True) for y in head(x)
        )

    stem = _unit(3, 16, 3, 2), _unit(16, 32, 3, 2), _stage(32, 32, lambda c: _unit(c, c, 3))
    pools = _gathered(_unit(128, 64, 1), [nn.MaxPool2d(5, 1, 2)] * 3, _unit(256, 128, 1), 1)
    neck = {
        "up": _stage(224, 96),
        "top": _stage(160, 64),
        "down": _stage(144, 96),
        "bottom": _stage(192, 128),
    }
    return Model(
        forward,
        fine=nn.Sequential(*stem, _halving(32, 64), _stage(64, 64)),
        middle=nn.Sequential(_halving(64, 96), _stage(96, 96)),
        coarse=nn.Sequential(_halving(96, 128), _stage(128, 128), pools),
        neck=nn.ModuleDict(neck),
        halvings=nn.ModuleList([_halving(64, 48), _halving(96, 64)]),
        heads=nn.ModuleList(map(_head, (64, 96, 128))),
    )


def detector(gain, shift):
    """The norms' `gain` and `shift` set how fast rounding errors grow from layer to layer."""
    torch.manual_seed(0)
    model = _detector().train()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            norm.weight.data.fill_(gain)
            norm.bias.data.fill_(shift)
    with torch.no_grad():
        model(torch.cat([x for (x,) in photographs(128)]))
    return model.eval()
