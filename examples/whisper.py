"""Whisper transcribes speech, beside eager's transcript.

usage: python examples/whisper.py SPEECH.wav [TARGET]

Needs the [executorch] and [examples] extras. The weights come from Hugging Face. Debian's
alsa-utils has recorded speech, such as /usr/share/sounds/alsa/Front_Center.wav.
"""

import sys

from scipy import signal
from scipy.io import wavfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import fxmend

NAME, RATE = "openai/whisper-tiny", 16_000
target = sys.argv[2] if sys.argv[2:] else "xnnpack"
model = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
processor = WhisperProcessor.from_pretrained(NAME)
rate, samples = wavfile.read(sys.argv[1])
speech = signal.resample_poly(samples.reshape(len(samples), -1).mean(1) / 2**15, RATE, rate)
features = processor(speech, sampling_rate=RATE, return_tensors="pt").input_features

language = fxmend.LanguageModel(model, [features], max_length=32, tokenizer=processor)
lowered = fxmend.lower(language, target=target, progress=print)
# As the speech runner calls it: from the start token alone, so the model names the language.
found = language.generate(lowered, features, 27)
expected = model.generate(features, language="en", max_new_tokens=24)[0]
texts = [processor.decode(tokens, skip_special_tokens=True) for tokens in (expected, found)]
print(f"{len(lowered.buffer) / 1e6:.0f} MB, {lowered.report.verification.db} dB")
print(f"eager: {texts[0]}\n{target}: {texts[1]}")
assert lowered.report.ok and texts[0] == texts[1]
