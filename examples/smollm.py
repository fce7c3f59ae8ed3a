"""SmolLM2 answers a prompt, beside eager's answer.

usage: python examples/smollm.py [TARGET [TOKENS]]

Needs the [qnn] and [examples] extras. The weights come from Hugging Face. Try `xnnpack:8da4w`, the
default, or `qnn:SM8650:16a8w`, on whose emulator a token takes seconds.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxmend

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
target, count = [*sys.argv[1:], *["xnnpack:8da4w", "12"][len(sys.argv) - 1 :]]
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
tokenizer = AutoTokenizer.from_pretrained(NAME)


def chat(question, answer=""):
    return tokenizer.encode(
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"
    )


samples = [
    chat("Why is the sky blue?", "Air scatters blue light more than red."),
    chat("Name three fruits.", "Apples, pears and cherries are all fruits."),
]
language = fxmend.LanguageModel(model, samples, max_length=64)
lowered = fxmend.lower(language, target=target, progress=print)
prompt = chat("What is the capital of France?")
found = language.generate(lowered, prompt, int(count))
expected = model.generate(torch.tensor([prompt]), max_new_tokens=int(count), do_sample=False)
print(f"{len(lowered.buffer) / 1e6:.0f} MB, {lowered.report.verification.db} dB")
print(f"eager: {tokenizer.decode(expected[0, len(prompt) :])}\n{target}: {tokenizer.decode(found)}")
assert lowered.report.ok and "Paris" in tokenizer.decode(found)
