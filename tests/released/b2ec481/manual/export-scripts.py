import torch
import torch.nn.functional as F

import fxmend


class Patches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 4, 3, padding=1)
        self.head = torch.nn.Linear(36, 8)

    def forward(self, x):
        windows = F.unfold(self.stem(x), 3, dilation=2, padding=2)
        return self.head(windows.transpose(1, 2))


model, inputs = Patches().eval(), (torch.randn(1, 3, 8, 8),)
target = "qnn:SM8650:8a8w"

report = fxmend.diagnose(model, inputs, target)
assert not report.ok
print(report)

from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

samples = [inputs, (torch.randn(1, 3, 8, 8),)]


def quantize(module):  # your script's own step; for QNN, with a QnnQuantizer
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(module, quantizer)
    for sample in samples:
        prepared(*sample)
    return convert_pt2e(prepared)


fixed = fxmend.repair(model, inputs, target, calibration=samples)
converted = quantize(fixed.program.module())

converted = quantize(torch.export.export(model, inputs).module())
fixed = fxmend.repair(converted, inputs, target, calibration=samples)
assert all(not finding.stands for finding in fixed.report.findings if finding.code == "COL002")

lowered = fxmend.lower(model, inputs, target, calibration=samples, keep_float=["head"])
print(lowered.report.verification.how)
assert lowered.report.placement.operator_share == 1
assert lowered.run(*inputs).shape == model(*inputs).shape
lowered.save("patches.pte")

methods = {"stem": model.stem, "head": model.head}
examples = {"stem": inputs, "head": torch.randn(2, 36)}
both = fxmend.lower(methods, examples, "xnnpack")
assert both.run_method("head", examples["head"]).shape == (2, 8)
