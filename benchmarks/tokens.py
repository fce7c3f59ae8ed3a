"""SmolLM2's tokens a second and file size on XNNPACK: one export, lowered by fxmend and by stock.

python benchmarks/tokens.py [LAYERS] [--optimum-cli PATH]
"""

import argparse
import copy
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from common import best_of
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.integrations.executorch import convert_and_export_with_cache

import fxmend

NAME, ROOM, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 32
STEPS = [(torch.tensor([[100 + 7 * at]]), torch.tensor([at])) for at in range(TOKENS)]


def exported(layers):
    model = AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, num_hidden_layers=layers
    )
    cache = {"batch_size": 1, "max_cache_len": ROOM}
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    return convert_and_export_with_cache(model.eval())


def by_stock(program):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(copy.copy(program), partitioner=[XnnpackPartitioner()])
    return bytes(edge.to_executorch().buffer)


def by_fxmend(program):
    samples = [{"input_ids": ids, "cache_position": at} for ids, at in STEPS[:4]]
    lowered = fxmend.lower(program, samples[0], "xnnpack", calibration=samples)
    assert lowered.report.ok
    return lowered.buffer


def by_optimum(command):
    """Its own export of the whole model, with ExecuTorch's operators for attention and cache."""
    recipe = "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache"
    with tempfile.TemporaryDirectory() as folder:
        options = ["--model", NAME, "--max_seq_len", str(ROOM), "--output_dir", folder]
        subprocess.run(
            [command, "export", "executorch", *recipe.split(), *options],
            check=True,
            capture_output=True,
        )
        return Path(folder, "model.pte").read_bytes()


def decode(method):
    return [method.execute(list(step))[0] for step in STEPS]


if __name__ == "__main__":
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
    from executorch.runtime import Runtime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="?", type=int, default=30)
    parser.add_argument("--optimum-cli", help="of an environment with optimum-executorch")
    given = parser.parse_args()
    program, rows = exported(given.layers), []
    ways = {"fxmend": partial(by_fxmend, program), "stock": partial(by_stock, program)}
    if given.optimum_cli:
        ways["optimum-executorch"] = partial(by_optimum, given.optimum_cli)
    for name, lower in ways.items():
        started = time.perf_counter()
        rows.append((name, lower(), time.perf_counter() - started))
    programs = [Runtime.get().load_program(buffer) for _, buffer, _ in rows]
    methods = [each.load_method("forward") for each in programs]
    for method in methods[1:]:
        torch.testing.assert_close(decode(methods[0]), decode(method), atol=1e-2, rtol=0)
    # In turns, so that other load on the machine meets all.
    timings = [[best_of(1, partial(decode, method)) for method in methods] for _ in range(3)]
    rates = [TOKENS / min(each) for each in zip(*timings, strict=True)]
    print("| lowered | tokens a second | against stock | file | lowering |\n|---|---|---|---|---|")
    for (name, buffer, seconds), rate in zip(rows, rates, strict=True):
        cells = f"{rate:.1f} | {rate / rates[1]:.2f} | {len(buffer) / 1e6:.0f} MB | {seconds:.0f} s"
        print(f"| {name} | {cells} |")
