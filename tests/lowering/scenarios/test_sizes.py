"""A program is right at each size that the user declared, and says which ones export froze."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim

import fxmend
from fxmend import InputError
from fxmend.lowering.recovery.cut import Cutter
from fxmend.lowering.scenarios.samples import GraphSession, Sample
from fxmend.lowering.scenarios.sizes import size_coverage
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from support import FP16, W8, codes, db, first_line, lowered_on, module, run


def along(axis, dim):
    return {"dynamic_shapes": {"inputs": ({axis: dim},)}}


def texts(length, count=8):
    return [(torch.randn(1, length, 16),) for _ in range(count)]


def test_ranges_come_from_the_greatest_size_too():
    model = module(lambda m, x: m.fc(x.abs().sum(1)), fc=nn.Linear(16, 16))
    lowered = lowered_on(model, texts(8), "xnnpack:int8", **along(1, Dim("n", max=256)))
    assert lowered.report.ok and "[1, 256, 16]" in first_line(lowered.report)
    for call in (*texts(3, 1), *texts(100, 1), *texts(256, 1)):
        assert db(run(model, call), lowered.run(*call)) > 15


@pytest.mark.parametrize(("target", "buckets"), [("xnnpack:int8", None), (W8, [256])])
def test_a_maximum_over_a_long_input_passes_those_of_the_samples(target, buckets):
    model = module(lambda m, x: m.fc(x).amax(1), fc=nn.Linear(16, 512))
    options = {"buckets": buckets, "mixed_precision": False, **along(1, Dim("n", max=256))}
    lowered = lowered_on(model, texts(2, 12), target, **options)
    assert db(run(model, call := texts(256, 1)[0]), lowered.run(*call)) > 28


def test_a_dynamic_batch_passes_sixteen_through_a_convolution():
    model, samples = nn.Conv2d(4, 4, 3).eval(), [(torch.randn(2, 4, 6, 6),) for _ in range(4)]
    shapes = ({0: Dim("batch", max=40)},)
    lowered = lowered_on(model, samples, "xnnpack:int8", dynamic_shapes=shapes)
    call = (torch.randn(40, 4, 6, 6),)
    assert not lowered.report.findings and db(run(model, call), lowered.run(*call)) > 25


@pytest.mark.parametrize("target", ["xnnpack", "xnnpack:int8"])
def test_a_derived_dimension_is_tried_only_at_its_own_sizes(target, tmp_path):
    model = module(lambda m, x: m.fc(F.avg_pool2d(x, (4, 1))), fc=nn.Linear(16, 4))
    shapes = along(1, 4 * Dim("n", min=2, max=9))
    torch.export.save(torch.export.export(model, texts(8, 1)[0], **shapes), tmp_path / "m.pt2")
    lowered = lowered_on(torch.export.load(tmp_path / "m.pt2"), texts(8), target)
    assert lowered.report.ok and "[1, 8, 16] to [1, 36, 16]" in first_line(lowered.report)
    assert db(run(model, call := texts(20, 1)[0]), lowered.run(*call)) > 25


def test_a_branch_on_a_size_is_an_assumption_that_run_holds_to():
    model = module(lambda x: F.pad(x, (0, 0, 0, 1)) if x.shape[1] % 4 else x * 2)
    lowered = lowered_on(model, texts(32, 1), "xnnpack", **along(1, Dim.AUTO))
    assert lowered.report.ok
    assert any("is a multiple of 4" in each.text for each in lowered.report.assumptions)
    assert lowered.run(*texts(16, 1)[0]).shape == (1, 16, 16)
    with pytest.raises(InputError, match="multiple of 4"):
        lowered.run(*texts(18, 1)[0])


def test_a_branch_on_a_size_of_one_is_an_assumption():
    model = module(lambda x: x.cumsum(1) if x.shape[1] > 1 else -x)
    report = lowered_on(model, texts(6, 1), "xnnpack", **along(1, Dim("n", min=1, max=16))).report
    assert report.ok and any("is more than 1" in each.text for each in report.assumptions)


def test_verify_finds_a_program_that_is_wrong_only_on_long_inputs():
    def steps(x):
        return torch.arange(x.shape[1])[:, None] + x

    options = along(1, Dim("n", max=100))
    model, clipped = module(steps), module(lambda x: steps(x).clamp(max=50))
    right, wrong = (lowered_on(m, texts(8, 1), "portable", **options) for m in (model, clipped))
    assert fxmend.verify(model, right.buffer, texts(8, 1)).ok
    report = fxmend.verify(model, wrong.buffer, texts(8, 1))
    assert not report.ok and "[1, 100, 16]" in report.findings[0].message


def test_verify_takes_a_program_with_buckets():
    model = module(lambda m, x: m.fc(x), fc=nn.Linear(16, 4))
    options = {**along(1, Dim("n", max=16)), "buckets": [4, 16], "padding": 0}
    buffer = lowered_on(model, texts(6, 1), FP16, **options).buffer
    assert fxmend.verify(model, buffer, texts(6, 2)).ok
    model.fc.weight.data *= 2
    assert not fxmend.verify(model, buffer, texts(6, 2)).ok


def test_a_fault_at_one_size_is_searched_for_at_that_size():
    model = module(lambda x: (x.relu() + 1).flip(1).cumsum(1).tanh() * 2)
    program = torch.export.export(model, texts(4, 1)[0], **along(1, Dim("n", max=9)))
    cutter = Cutter(
        draft := open_draft(capture(program)),
        [Sample(texts(n, 1)[0], f"size {n}") for n in (4, 9, 4, 9, 9)],
    )
    piece, samples = cutter.cut(draft.operations[1:3], like="size 9")
    assert piece.inputs[0].meta["val"].shape == (1, 9, 16) and len(samples) == 3


@pytest.mark.parametrize("target", ["xnnpack", "portable"])
def test_a_transposed_square_keeps_its_dynamic_size(target):
    model, square = module(lambda x: x.relu().transpose(1, 2)), texts(16, 1)[0]
    shapes = along(1, Dim("n", max=64))
    assert "PRG018" in codes(fxmend.diagnose(model, square, target, **shapes))
    assert "PRG018" not in codes(fxmend.diagnose(model, texts(8, 1)[0], target, **shapes))
    lowered = fxmend.lower(model, square, target, **shapes)
    assert lowered.run(*(call := texts(5, 1)[0])).equal(run(model, call))


def test_stock_fixes_the_size_of_a_transposed_square():
    model = module(lambda x: x.relu().transpose(1, 2))
    program = torch.export.export(model, texts(16, 1)[0], **along(1, Dim("n", max=64)))
    (result,) = to_edge(program).exported_program().graph.output_node().args[0]
    assert str(list(result.meta["val"].shape)) == "[1, 16, 16]"


def test_no_check_fixes_a_size_of_the_users_program():
    model = module(
        lambda m, x: m.mha(x, x, x)[0], mha=nn.MultiheadAttention(8, 2, batch_first=True)
    )
    program = torch.export.export(model, (torch.randn(2, 2, 8),), **along(0, Dim("n", max=64)))
    fxmend.diagnose(program, target=FP16)
    assert not program.graph.output_node().args[0][0].meta["val"].shape[0].node.expr.is_number


@pytest.mark.parametrize(
    ("function", "takes_one"),
    [
        (lambda x: x.tanh().squeeze(), False),
        (lambda x: x.tanh().squeeze(0), False),
        (lambda x: x.tanh()[:2], False),
        (lambda x: x.tanh()[1:2].sum(0), False),
        (lambda x: x.tanh().squeeze((0, -2)), False),
        (lambda x: x.tanh().squeeze() + x[:, 0], True),
    ],
)
def test_a_size_of_one_is_right_unless_export_froze_another_shape(function, takes_one):
    model, shapes = module(function), {"inputs": ({0: Dim("batch", min=1, max=9)},)}
    lowered = fxmend.lower(model, torch.randn(3, 1, 4), "xnnpack", dynamic_shapes=shapes)
    assert lowered.report.ok and ("is more than 1" in str(lowered.report)) != takes_one
    for x in (torch.randn(size, 1, 4) for size in (1 if takes_one else 2, 9)):
        assert db(run(model, (x,)), lowered.run(x)) > 100


def test_a_made_call_writes_an_empty_cache_from_its_start():
    def attend(m, x, positions):
        return x @ m.cache.index_copy_(0, positions, x).t()

    model, length = module(attend, cache=nn.Buffer(torch.zeros(64, 4))), Dim("length", max=32)
    spans = [(0, 4), (4, 8), (8, 9), (9, 10)]
    calls = [(torch.randn(end - start, 4), torch.arange(start, end)) for start, end in spans]
    draft = open_draft(capture(model, calls[0], None, {"inputs": ({0: length}, {0: length})}))
    made = [s.inputs[1].tolist() for s in size_coverage(draft, GraphSession(draft), calls).samples]
    assert len(made) >= 4 and made == [list(range(len(each))) for each in made]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(1) / torch.sym_sqrt(x.size(1)),
        lambda x: x.sum(1) / x.size(1) ** 2,
        lambda x: 3 / (x.size(1) + 1) ** 0.5 - x,
        lambda x: torch.add(x, x.size(1) ** 0.5, alpha=2),
        lambda x: F.scaled_dot_product_attention(x.mT[None], x.mT[None], x.mT[None]),
    ],
    ids=["root", "square", "in an expression", "with alpha", "attention's own scale"],
)
def test_a_power_of_a_dynamic_size_is_right_at_other_sizes(function):
    model, dynamic = module(function), along(1, Dim("length", min=2, max=24))
    lowered = fxmend.lower(model, torch.randn(1, 5, 8), "xnnpack", **dynamic)
    assert lowered.report.ok and "OPS013" in codes(lowered.report)
    for x in (torch.randn(1, length, 8) for length in (2, 13, 24)):
        assert db(run(model, (x,)), lowered.run(x)) > 100
