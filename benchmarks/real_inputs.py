"""Real inputs that need no data set: sentences written for this project, photographs and speech."""

from pathlib import Path

import torch
import torch.nn.functional as F

SENTENCES = """\
The ferry was late again this morning.
What a delightful little restaurant.
Turn the heating down before you leave.
The plot is thin and the acting is worse.
How far is it to the nearest station?
My laptop keeps losing its connection.
Two cats are asleep on the sofa.
Prices of fuel fell sharply last year.
Her singing moved the whole audience.
I regret buying this chair.
Wake me at half past six.
The road floods after every storm.
Easily the finest album of the decade!
Glaciers carve valleys over centuries.
They won the final by a single point.
See you soon.
The hotel room was dirty and loud.
Which bus goes to the airport?
A boy flies a red kite on the hill.
This camera takes gorgeous pictures.
Frost is likely in the north tonight.
Support never called me back.
Put milk and apples on the list.
A tender, witty and wise novel.""".splitlines()
SPEECH = Path("/usr/share/sounds/alsa")
"""Debian's alsa-utils has eight spoken phrases here."""
RATE = 16_000


def sentences(checkpoint, length=16):
    from transformers import AutoTokenizer

    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    batch = AutoTokenizer.from_pretrained(checkpoint)(SENTENCES, max_length=length, **options)
    return list(zip(batch.input_ids.split(1), batch.attention_mask.split(1), strict=True))


def photographs(size, share=0.9, places=((0, 0), (1, 1))):
    """Square crops of eight of scikit-image's photographs, normalized as for ImageNet.

    Each takes a `share` of the shorter side, at one of the `places` from 0 to 1 down and across.
    """
    from skimage import data

    names = ["astronaut", "coffee", "camera", "brick", "rocket", "chelsea", "clock", "coins"]
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    crops = []
    for name in names:
        pixels = torch.tensor(getattr(data, name)()) / 255
        image = torch.atleast_3d(pixels).permute(2, 0, 1).expand(3, -1, -1)
        side = int(min(image.shape[1:]) * share)
        for down, across in places:
            top, left = int(down * (image.shape[1] - side)), int(across * (image.shape[2] - side))
            crop = image[:, top : top + side, left : left + side]
            crops.append(((F.interpolate(crop[None], size, mode="area") - mean) / spread,))
    return [(crop.contiguous(),) for (crop,) in crops]


def phrases(seconds=1.5):
    """Each phrase after four lengths of silence, since chance decides much of one's error."""
    from scipy import signal
    from scipy.io import wavfile

    waves = []
    for path in sorted(SPEECH.glob("*_*.wav")):
        rate, samples = wavfile.read(path)
        wave = torch.tensor(signal.resample_poly(samples / 2**15, RATE, rate)).float()
        wave = F.pad(wave, (0, int(seconds * RATE) - len(wave)))
        waves += [F.pad(wave, (RATE * tenths // 10, 0)).numpy() for tenths in range(4)]
    return waves
