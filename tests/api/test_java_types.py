"""Inputs and outputs that Android's Java API can pass."""

import torch
from torch import nn

import fxmend
from support import W16, codes, db


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3).bfloat16()

    def forward(self, x, unused, keep):
        y = self.project(x) * keep
        return {"scores": y, "absent": None, "positive": y > 0}


def test_other_types_and_none_are_a_finding_and_an_option():
    model, x, keep = Gate().eval(), torch.randn(2, 4).bfloat16(), torch.rand(2, 3) < 0.5
    plain = fxmend.lower(model, (x, None, keep), "portable", verify=False).report
    (finding,) = plain.findings
    assert finding.code == "APP004" and len(plain.app.not_for_java) == 6

    rows = {0: torch.export.Dim("rows", max=5)}
    options = {"java_types": True, "dynamic_shapes": (rows, None, rows)}
    lowered = fxmend.lower(model, (x, None, keep), "portable", **options)
    (method,) = lowered.report.app.methods
    assert lowered.report.ok and "APP004" not in codes(lowered.report)
    assert (method.input_names, method.output_names) == (("x", "keep"), ("scores", "positive"))
    got, want = lowered.run(x[:1].float(), keep[:1].byte()), model(x[:1], None, keep[:1])
    assert got["positive"].dtype is torch.uint8 and db(want["scores"], got["scores"]) > 35
    assert fxmend.verify(model, lowered.buffer, [(x, None, keep)], java_types=True).ok


def test_codes_of_16_bits_stay_floats():
    model, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    report = fxmend.lower(model, x, W16, quantized_io=True, java_types=True).report
    assert report.ok and not report.app.not_for_java and "8-bit encoding" in " ".join(report.notes)
