"""A pretrained ResNet-18 names a real photograph as eager does, in fp16 and in 8 bits.

usage: python examples/resnet18.py [TARGET ...]

Needs the [qnn] and [examples] extras. The weights come from Hugging Face.
"""

import sys

import timm
import torch
from PIL import Image
from skimage import data

import fxmend

model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
cat, *others = (
    prepare(Image.fromarray(photo()))[None]
    for photo in (data.chelsea, data.coffee, data.astronaut, data.rocket)
)
describe = timm.data.ImageNetInfo().index_to_description
with torch.no_grad():
    expected = int(model(cat).argmax())
print(f"eager: {describe(expected)}")

for target in sys.argv[1:] or ("qnn:SM8650:fp16", "qnn:QCM6490:8a8w"):
    # The 8-bit program is calibrated on other photographs than the one that it is tried on.
    lowered = fxmend.lower(model, cat, target=target, calibration=others)
    found, report = int(lowered.run(cat).argmax()), lowered.report
    print(
        f"{target}: {describe(found)}, {report.verification.db}"
        f" dB, {report.placement.delegate_calls}"
    )
    assert found == expected
