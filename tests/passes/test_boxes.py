"""Operators on boxes, against torchvision's."""

import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, nms, roi_align

import fxmend
from fxmend.passes.forms.suppressing import in_blocks
from fxmend.runtime import read_pte
from support import FP16, W8, codes, db, module, on_stock, run


def detections(count):
    corners = torch.rand(count, 2) * 400
    return torch.cat([corners, corners + 100 + torch.rand(count, 2) * 300], 1), torch.rand(count)


def chain(count):
    left = torch.arange(float(count))
    return torch.stack([left, left * 0, left + 3, left * 0 + 1], 1), -left


def tied(count):
    boxes, scores = detections(count)
    return boxes.div(100).round(), scores.mul(3).round()


def odd_scores(count):
    boxes, scores = detections(count)
    scores[::3], scores[1::7], scores[2::11] = -torch.inf, torch.nan, torch.inf
    return boxes, scores


KINDS = (detections, chain, tied, odd_scores)


@pytest.mark.parametrize("count", [1, 7, 333, 1203])
@pytest.mark.parametrize("kind", KINDS)
def test_without_a_loop_the_same_boxes_stay_in_the_same_order(kind, count):
    given, exists = kind(count), torch.ones(count, dtype=torch.bool)
    places = in_blocks(*given, exists, None, 0.4)
    assert torch.equal(places[places >= 0], nms(*given, 0.4))
    if kind in (detections, chain):
        places = in_blocks(*given, exists, classes := torch.arange(count) % 3, 0.4)
        assert torch.equal(places[places >= 0], batched_nms(*given, classes, 0.4))


def test_a_detectors_boxes_are_suppressed_in_a_small_program():
    model = module(lambda *given: nms(*given, 0.4))
    lowered = fxmend.lower(model, detections(8400), "xnnpack")
    (finding,) = lowered.report.findings
    assert lowered.report.ok and finding.fix.exact
    assert len(lowered.buffer) < 2**16 and read_pte(lowered.buffer).methods[0].planned_bytes < 2**21
    for given in (kind(8400) for kind in KINDS):
        assert torch.equal(lowered.run(*given), run(model, given))


def test_many_boxes_by_class_with_a_count_from_the_data():
    def forward(boxes, scores, classes):
        sure = scores > 0.5
        return batched_nms(boxes[sure], scores[sure], classes[sure], 0.5)

    (boxes, scores), classes = detections(3000), torch.randint(80, (3000,))
    lowered = fxmend.lower(module(forward), (boxes, scores, classes), "portable")
    for gain in (1, 0.6, 0.1):
        given = boxes, scores * gain, classes
        assert torch.equal(lowered.run(*given), forward(*given))


def test_an_exported_shift_by_class_is_not_rounded():
    model = module(lambda boxes, scores, classes: batched_nms(boxes, scores, classes, 0.5))
    given, later = ((*detections(200), torch.randint(2, (200,)) * 79) for _ in range(2))
    lowered = fxmend.lower(torch.export.export(model, given), target=FP16, budget=0)
    assert lowered.report.ok and torch.equal(lowered.run(*later), run(model, later))


def confident(boxes, scores):
    sure = scores > 0.5
    return boxes[sure][nms(boxes[sure], scores[sure], 0.5)]


def by_class(boxes, scores):
    return batched_nms(boxes, scores, torch.arange(len(scores)) % 3, 0.5)


@pytest.mark.parametrize(("function", "target"), [(by_class, FP16), (confident, "xnnpack")])
def test_boxes_of_pixels_are_suppressed_in_the_program(function, target):
    model = module(function)
    lowered = fxmend.lower(model, detections(60), target)
    later = detections(60)
    assert lowered.report.ok and "DAT006" in codes(lowered.report)
    for given in (later, (later[0], later[1] / 4)):
        assert torch.equal(lowered.run(*given), run(model, given))


def test_the_head_before_it_is_delegated_and_quantized():
    def forward(m, boxes, features):
        return nms(boxes, m.head(features)[:, 0], 0.5)

    inputs = detections(6)[0], torch.eye(6)
    head = nn.Linear(6, 1)
    head.weight.data = torch.tensor([[3.0, 1, 5, 0, 4, 2]])
    model = module(forward, head=head)
    lowered = fxmend.lower(model, inputs, W8)
    assert "linear" not in {operator.op for operator in lowered.report.placement.cpu_operators}
    later = detections(6)[0], torch.eye(6).flip(0)
    assert torch.equal(lowered.run(*later), run(model, later))


def test_repair_for_fp16_holds_pixels_and_says_that_it_rounds():
    model, given = module(lambda *given: nms(*given, 0.5)), detections(25)
    repaired = fxmend.repair(model, given, FP16)
    assert not repaired.report.findings[0].fix.exact
    assert on_stock(repaired.program, given, FP16).effect is fxmend.Effect.CPU_FALLBACK


def test_repair_declines_too_many_boxes_with_the_way_out():
    model = module(lambda *given: nms(*given, 0.5))
    (finding,) = fxmend.repair(model, detections(8400), "xnnpack").report.findings
    assert finding.stands and "8,400 boxes" in finding.help and "fxmend lower" in finding.help


@pytest.mark.parametrize("function", [by_class, confident])
def test_a_repaired_chain_is_exact(function):
    model, (boxes, scores) = module(function), chain(120)
    repaired, given = fxmend.repair(model, detections(120), "xnnpack"), (boxes / 4, scores + 100)
    assert repaired.report.ok and torch.equal(repaired.program.module()(*given), run(model, given))


@pytest.mark.parametrize(
    ("images", "aligned", "target", "least"), [(2, False, "portable", 100), (1, True, FP16, 40)]
)
def test_regions_are_aligned_even_past_the_edge(images, aligned, target, least):
    def draw():
        return torch.randn(images, 3, 9, 11), detections(6)[0] / 25 - 3

    model = module(lambda x, boxes: roi_align(x, [*boxes.chunk(images)], (3, 2), 0.5, 2, aligned))
    lowered, later = fxmend.lower(model, draw(), target, budget=0), draw()
    assert db(run(model, later), lowered.run(*later)) > least
    assert target != FP16 or not lowered.report.placement.cpu_operators


def test_boxes_that_number_their_image_may_be_an_input():
    model = module(lambda x, boxes: roi_align(x, boxes, 2, 0.01, 2))
    boxes = torch.cat([torch.arange(4.0)[:, None] % 2, detections(4)[0]], 1)
    inputs = torch.randn(2, 64, 9, 11), boxes
    assert db(run(model, inputs), fxmend.lower(model, inputs, "xnnpack").run(*inputs)) > 90


def test_one_box_may_be_left():
    model, (boxes, scores) = module(lambda *given: nms(*given, 0.5)), detections(5)
    inputs = boxes[:1].repeat(5, 1), scores
    lowered = fxmend.lower(model, inputs, "portable")
    assert lowered.report.ok and lowered.run(*inputs).tolist() == [scores.argmax()]
