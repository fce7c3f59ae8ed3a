"""DETR, whose architecture crashes unmodified ExecuTorch, finds eager's objects in a photograph.

Needs the [qnn] and [examples] extras. The weights come from Hugging Face. The photograph is scaled
to 256 pixels, not DETR's usual 800, since the emulator is slow.
"""

import torch
from skimage import data
from transformers import AutoImageProcessor, DetrForObjectDetection

import fxmend

NAME = "facebook/detr-resnet-50"
model = DetrForObjectDetection.from_pretrained(NAME).eval()
processor = AutoImageProcessor.from_pretrained(NAME, size={"height": 256, "width": 256})
pixels = processor(data.coffee(), return_tensors="pt").pixel_values


def detections(outputs):
    (found,) = processor.post_process_object_detection(outputs, 0.9, [(256, 256)])
    return [model.config.id2label[label] for label in found["labels"].tolist()], found["boxes"]


lowered = fxmend.lower(model, pixels, target="qnn:SM8650:fp16", progress=print)
print(lowered.report)
with torch.no_grad():
    labels, boxes = detections(model(pixels))
found_labels, found_boxes = detections(lowered.run(pixels))
print(f"eager: {labels}\nQNN:   {found_labels}")
assert labels and found_labels == labels
print(f"The boxes differ by at most {(found_boxes - boxes).abs().max():.2f} pixels.")
assert (found_boxes - boxes).abs().max() < 2
assert (lowered.report.placement.delegate_calls, lowered.report.placement.cpu_kernels) == (
    {"QnnBackend": 1},
    {},
)
