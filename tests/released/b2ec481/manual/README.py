import torch

import fxmend

model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Unfold(3, dilation=2)).eval()
inputs = (torch.randn(1, 3, 9, 9),)

report = fxmend.diagnose(model, inputs, target="qnn:SM8650:fp16")  # static; needs no ExecuTorch
fixed = fxmend.repair(model, inputs, target="qnn:SM8650:fp16").program  # for your own script
lowered = fxmend.lower(model, inputs, target="qnn:SM8650:8a8w")  # quantized, executed, compared
lowered.save("model.pte")
