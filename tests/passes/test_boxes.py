"""Operators on boxes, against torchvision's."""

import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, nms, roi_align

import fxmend
from fxmend.passes.rules.boxes import survivors
from support import FP16, W8, codes, db, module, run


def detections(count):
    corners = torch.rand(count, 2) * 400
    return torch.cat([corners, corners + 100 + torch.rand(count, 2) * 300], 1), torch.rand(count)


def chain(count):
    left = torch.arange(float(count))
    return torch.stack([left, left * 0, left + 3, left * 0 + 1], 1), -left


def tied(count):
    boxes, scores = detections(count)
    return boxes.div(100).round(), scores.mul(3).round()


@pytest.mark.parametrize("boxes", [detections, chain, tied])
def test_the_same_boxes_stay_in_the_same_order(boxes):
    given = boxes(33 if boxes is chain else 500)
    places, stays = survivors(len(given[0]), *given, 0.4)
    assert torch.equal(places[stays], nms(*given, 0.4))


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


def test_too_many_boxes_are_refused_with_the_way_out():
    with pytest.raises(fxmend.FxmendError, match="nms has no kernel") as refusal:
        fxmend.lower(module(lambda *given: nms(*given, 0.5)), detections(8400), "xnnpack")
    assert any("8,400 boxes" in f.help and "topk" in f.help for f in refusal.value.report.findings)


def test_the_most_boxes_are_taken():
    model = module(lambda *given: nms(*given, 0.5))
    assert fxmend.repair(model, detections(2048), "xnnpack").report.ok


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
