import torch

import fxmend

model, x = torch.nn.Linear(8, 4).eval(), torch.randn(1, 8)
lowered = fxmend.lower(model, x, "qnn:SM8650:fp16", app_qnn="2.37")
needs = lowered.report.app
assert needs.libraries == ("qnn_executorch_backend",) and needs.operators == ()
assert needs.methods[0].inputs == ("float32[1, 8]",)
assert [finding.code for finding in lowered.report.findings] == ["APP001"]
