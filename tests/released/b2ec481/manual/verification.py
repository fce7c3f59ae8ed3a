import torch

import fxmend

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 5)).eval()
samples = [(torch.randn(4, 16),) for _ in range(12)]

lowered = fxmend.lower(
    model, samples[0], "qnn:SM8650:8a8w", calibration=samples[:8], validation=samples[8:]
)
assert lowered.report.ok and lowered.report.verification.samples == 12
for assumption in lowered.report.assumptions:
    print(assumption.text)  # right for `input` from -3.6 to 3.9

def same_class(want, got):
    return (want.argmax(-1) == got.argmax(-1)).float().mean()


lowered = fxmend.lower(
    model, samples[0], "xnnpack:int8", calibration=samples, metric=(same_class, 0.9)
)
assert lowered.report.verification.metrics[0].score >= 0.9

lowered.save("model.pte")
report = fxmend.verify(model, "model.pte", samples, target="xnnpack:int8")
assert report.ok and report.verification.executed_samples == 12

fxmend.lower(model, samples[0], "xnnpack").save("float.pte")
model[2].weight.data *= 2  # the model is no longer the program's
report = fxmend.verify(model, "float.pte", samples, layers=True)
assert not report.ok and report.first_departure.source.module == "2"
