"""Every fix, at a hundred times its witness's size and under a cap on memory."""

import contextlib
import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_catalogue import target_of
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend._catalogue import all_rules
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.qdq import quantized
from support import db, run

# An odd factor keeps what a size leaves over when divided by 2, 4 or 5.
TIMES = 101
HEADROOM = 512 * 2**20
FIXED = [r for r in all_rules() if r.witness and r.has_fix and not r.stops_lowering]


def pair(x, scale, zero_point=128):
    encoding = scale, zero_point, 0, 255, torch.uint8
    return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *encoding), *encoding)


# These witnesses spell their sizes out, so that stretching an axis breaks or barely tries them.
LARGE = {
    "COL006": Witness(lambda x: F.fold(x, (5, 707), 3, padding=1), (1, 18, 3535)),
    "COL007": Witness(lambda x: F.fold(x, (9, 1111), 2, stride=2), (1, 12, 2220)),
    "CST005": Witness(lambda x: x * torch.arange(808).view(1, -1, 1).float().sin(), (1, 808, 4)),
    "MSK003": Witness(
        F.scaled_dot_product_attention,
        *[(1, 2, 60, 80)] * 3,
        lambda: torch.ones(60, 60).tril(-2).bool(),
    ),
    "POL005": Witness(lambda x: F.adaptive_max_pool2d(x, (3, 404)), (1, 2, 8, 1011)),
    "POL006": Witness(lambda x: F.adaptive_avg_pool2d(x, (3, 404)), (1, 2, 8, 1011)),
    "PRG018": Witness(
        lambda x: x.relu().t(), (300, 300), dynamic_shapes=(({0: torch.export.Dim("n", max=900)},),)
    ),
    "QDQ005": Witness(
        lambda x: pair(pair(pair(pair(x, 0.03).abs(), 0.1).view(-1, 4), 0.03, 100).t(), 0.03, 100),
        (4, 8 * TIMES),
    ),
    "RNK001": Witness(
        lambda x: x.view(1, 20, 4, 20, 4, 8).transpose(2, 3).reshape(400, 16, 8).relu(),
        (1, 80, 80, 8),
    ),
    "RNK002": Witness(
        lambda x: x.view(1, 3, 40, 2, 40, 2).permute(0, 3, 5, 1, 2, 4).reshape(1, 12, 40, 40),
        (1, 3, 80, 80),
    ),
    "OPS013": Witness(
        lambda x: x * x.size(0) ** -0.5,
        (300, 512),
        dynamic_shapes=(({0: torch.export.Dim("n", max=512)},),),
    ),
    "RSZ004": Witness(
        lambda x: F.interpolate(x, (64, 48), mode="bilinear", antialias=True),
        (2, 3, 150, 170),
        dynamic_shapes=(({0: torch.export.Dim("n", max=8)},),),
    ),
}


@contextlib.contextmanager
def memory_cap():
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    cap = min(limit for limit in (used + HEADROOM, *before) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def stretched(tensor, size, most):
    """The tensor with its last axes of this size repeated, up to `most` of them."""
    axes = [dim for dim, each in enumerate(tensor.shape) if each == size][-most:]
    return tensor.repeat([TIMES if dim in axes else 1 for dim in range(tensor.dim())])


def larger(rule):
    """Ways to stretch the witness, with its weights or without, the last axis first."""
    if rule.code in LARGE:
        yield LARGE[rule.code].build()
        return
    model, inputs = rule.witness.build()
    if rule.effect is fxmend.Effect.SLOW:  # only a large tensor breaks such a rule
        yield model, inputs
    if not inputs[0].dim():
        pytest.skip("a scalar has one size")
    for most, size in itertools.product((1, 2), dict.fromkeys(reversed(inputs[0].shape))):
        longer = tuple(stretched(tensor, size, most) for tensor in inputs)
        yield model, longer
        wider = copy.deepcopy(model)
        for name, buffer in model.named_buffers(recurse=False):
            setattr(wider, name, stretched(buffer, size, most))
        yield wider, longer


def in_scope(rule):
    """The witness's target, at a release that has the fault."""
    target = target_of(rule)
    return (
        target if rule.scope.covers(target) else target.model_copy(update={"executorch": "1.0.0"})
    )


def size_of(tensors):
    return sum(t.nbytes for t in tree_leaves(tensors) if isinstance(t, torch.Tensor))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set through /proc")
@pytest.mark.parametrize("rule", FIXED, ids=lambda rule: rule.code)
def test_a_fix_costs_what_its_operator_costs(rule):
    shapes = LARGE[rule.code].dynamic_shapes if rule.code in LARGE else None
    for model, inputs in larger(rule):
        try:
            want = run(model, inputs)
        except (RuntimeError, IndexError, ValueError):
            continue
        with memory_cap():
            repaired = fxmend.repair(
                model, inputs, in_scope(rule), select=[rule.code], dynamic_shapes=shapes
            )
            got = run(repaired.program.module(), inputs)
        if findings := [f for f in repaired.report.findings if f.code == rule.code]:
            break
    else:
        pytest.fail("no stretched witness breaks the rule: give it an entry in LARGE")
    assert [finding.help for finding in findings if finding.stands] == []
    assert db(want, got) >= (60 if rule.exact else 30)
    stored = size_of([dict(repaired.program.state_dict), repaired.program.constants])
    assert stored <= 4 * size_of([inputs, want, dict(model.state_dict())])
