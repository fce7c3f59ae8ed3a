import torch

import fxmend


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = torch.nn.Linear(16, 4), torch.nn.Linear(16, 3)

    def forward(self, x):
        return torch.cat([self.boxes(x) * 640, self.scores(x).sigmoid()], -1)


model, samples = Detector().eval(), [(torch.randn(20, 16),) for _ in range(8)]
target = "qnn:SM8650:8a8w"
lowered = fxmend.lower(model, samples[0], target, calibration=samples)
assert lowered.report.ok
for lifted in lowered.report.lifted:
    print(lifted.source, lifted.tensor, lifted.precision, lifted.gain_db, lifted.added_bytes)

lowered.save_recipe("detector.recipe.json")
again = fxmend.lower(model, samples[0], target, calibration=samples, recipe="detector.recipe.json")
assert again.report.ok and again.recipe == lowered.recipe

coded = fxmend.lower(model.boxes, samples[0], target, calibration=samples, quantized_io=True)
assert [each.dtype for each in coded.report.quantized_io] == ["uint8", "uint8"]
