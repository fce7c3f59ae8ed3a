"""The file, the time and the memory of lowering a language model, and what its runner generates.

python benchmarks/language.py smollm|llama-1b TARGET ... [--layers N] [--max-length N]
"""

import argparse
import contextlib
import math
import sys
import threading
import time

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fxmend

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def model_of(name, layers):
    fewer = {"num_hidden_layers": layers} if layers else {}
    if name == "smollm":
        return AutoModelForCausalLM.from_pretrained(SMOLLM, **fewer)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B | fewer), dtype=torch.bfloat16)


def memory_in_use():
    """Add up this process and its descendants: with mapped files, and what cannot be paged out."""
    mapped, held, own = 0, 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            mapped, held = mapped + memory.pss, held + memory.rss - memory.shared
    return mapped, held


@contextlib.contextmanager
def memory_readings():
    """Give a list that gets a reading of the memory every other second."""
    readings, done = [], threading.Event()

    def watch():
        while not done.wait(2):
            readings.append(memory_in_use())

    threading.Thread(target=watch, daemon=True).start()
    yield readings
    done.set()


def row(model, target, max_length):
    started = time.perf_counter()
    with memory_readings() as readings:

        def progress(step):
            peak = max(readings, default=[0])[0] / 1e9
            print(f"{time.perf_counter() - started:.0f} s, {peak:.1f} GB: {step}", file=sys.stderr)

        language = fxmend.LanguageModel(model, max_length=max_length)
        lowered = fxmend.lower(language, target=target, budget=math.inf, progress=progress)
    report, check = lowered.report, lowered.report.verification.runner
    print(*str(report).splitlines()[:3], *report.quantization, sep="\n", file=sys.stderr)
    return [
        f"`{target}`",
        "ok" if report.ok else "not ok",
        f"{len(lowered.buffer) / 1e6:.1f} MB",
        str(sum(report.placement.delegate_calls.values())),
        f"{sum(cache.in_delegate for cache in report.state)} of {len(report.state)}",
        str(len(report.lifted)),
        f"{report.verification.db:.1f} dB",
        f"{check.same_tokens} of {check.tokens}",
        f"{time.perf_counter() - started:.0f} s",
        *(f"{max(peaks) / 1e9:.1f} GB" for peaks in zip(*readings, strict=True)),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smollm", "llama-1b"])
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--max-length", type=int, default=64)
    given = parser.parse_args()
    model = model_of(given.model, given.layers)
    columns = (
        "target, report, file, partitions, caches in the delegate, lifts, SQNR, first choices, time"
    )
    print(f"| {columns.replace(',', ' |')} | peak memory | unmapped |\n{'|---' * 11}|")
    for target in given.targets:
        print(f"| {' | '.join(row(model, target, given.max_length))} |", flush=True)
