"""wav2vec 2.0, whose architecture crashes unmodified ExecuTorch, gives eager's transcript.

usage: python examples/wav2vec2.py SPEECH.wav

Needs the [qnn] and [examples] extras. The weights come from Hugging Face. Only the first two
seconds are used, since the emulator is slow. Debian's alsa-utils has recorded speech, such as
/usr/share/sounds/alsa/Front_Center.wav.
"""

import sys

import torch
from scipy import signal
from scipy.io import wavfile
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import fxmend

NAME, RATE = "facebook/wav2vec2-base-960h", 16_000
model = Wav2Vec2ForCTC.from_pretrained(NAME).eval()
processor = Wav2Vec2Processor.from_pretrained(NAME)
rate, samples = wavfile.read(sys.argv[1])
mono = samples.reshape(len(samples), -1).mean(1)
speech = signal.resample_poly(mono, RATE, rate)[: 2 * RATE]
values = processor(speech, sampling_rate=RATE, return_tensors="pt").input_values


def transcript(outputs):
    return processor.batch_decode(outputs.logits.argmax(-1))[0]


lowered = fxmend.lower(model, values, target="qnn:SM8650:fp16", progress=print)
print(lowered.report)
with torch.no_grad():
    expected = transcript(model(values))
found = transcript(lowered.run(values))
print(f"eager: {expected}\nQNN:   {found}")
assert expected and found == expected
assert (lowered.report.placement.delegate_calls, lowered.report.placement.cpu_kernels) == (
    {"QnnBackend": 1},
    {},
)
