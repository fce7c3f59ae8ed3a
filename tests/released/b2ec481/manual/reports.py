import torch

import fxmend

report = fxmend.diagnose(torch.nn.Unfold(3, dilation=2), torch.randn(1, 3, 9, 9), "qnn:SM8650")
report.save_baseline("fxmend-baseline.json")
assert [finding.known for finding in report.against("fxmend-baseline.json").findings] == [True]
