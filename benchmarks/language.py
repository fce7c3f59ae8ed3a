"""The file, the time and the memory of lowering a language model, and what its runner generates.

python benchmarks/language.py smollm|llama-1b TARGET ... [--layers N] [--max-length N]
"""

import argparse
import resource
import time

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


def row(model, target, max_length):
    started = time.perf_counter()
    lowered = fxmend.lower(fxmend.LanguageModel(model, max_length=max_length), target=target)
    report, check = lowered.report, lowered.report.verification.runner
    return [
        f"`{target}`",
        "ok" if report.ok else "not ok",
        f"{len(lowered.buffer) / 1e6:.1f} MB",
        str(sum(report.placement.delegate_calls.values())),
        f"{sum(cache.in_delegate for cache in report.state)} of {len(report.state)}",
        f"{check.same_tokens} of {check.tokens}",
        f"{time.perf_counter() - started:.0f} s",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smollm", "llama-1b"])
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--max-length", type=int, default=64)
    given = parser.parse_args()
    model = model_of(given.model, given.layers)
    columns = "target, report, file, partitions, caches in the delegate, first choices, time"
    print(f"| {columns.replace(',', ' |')} | peak without the worker |\n{'|---' * 8}|")
    for target in given.targets:
        print(f"| {' | '.join(row(model, target, given.max_length))} |", flush=True)
