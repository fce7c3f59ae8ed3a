"""SmolLM2's tokens a second on XNNPACK, as fxmend lowers it and as optimum-executorch does.

python benchmarks/tokens.py [LAYERS] [--optimum-cli PATH] [--target TARGET] [--keep FOLDER]
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import fxmend
from fxmend.runtime import read_pte

NAME, ROOM, PROMPT, STEPS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 128, 16, 5
TEXT = torch.randint(100, 20_000, (1, ROOM), generator=torch.Generator().manual_seed(0))


def by_fxmend(path, given):
    model = AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=given.layers)
    lowered = fxmend.lower(fxmend.LanguageModel(model, max_length=ROOM), target=given.target)
    assert lowered.report.ok
    path.write_bytes(lowered.buffer)


def by_optimum(path, given):
    """Export the whole model, with ExecuTorch's operators for attention and the cache."""
    options = "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache"
    if given.target.endswith("8da4w"):
        options += " --qlinear 8da4w --qembedding 8w"
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        command = [given.optimum_cli, "export", "executorch", *options.split()]
        command += ["--model", NAME, "--max_seq_len", str(ROOM), "--output_dir", folder]
        subprocess.run(command, check=True, capture_output=True)
        Path(folder, "model.pte").rename(path)


def feed(method, start, count):
    """Give the seconds of one call, and the logits after its last token."""
    inputs = [TEXT[:, start : start + count].clone(), torch.arange(start, start + count)]
    started = time.perf_counter()
    (logits,) = method.execute(inputs)
    return time.perf_counter() - started, logits[:, -1].clone()


def rates(methods, calls):
    """Give each method's tokens a second, from the quickest of several tries of each call."""
    # In turns, so that other load on the machine meets all.
    tries = [[[feed(m, *call)[0] for m in methods] for call in calls] for _ in range(ROUNDS)]
    return (sum(count for _, count in calls) / torch.tensor(tries).amin(0).sum(0)).tolist()


def measure(paths, is_float, threads):
    # ExecuTorch's quantized kernels slow XNNPACK down if they are imported first.
    from executorch.runtime import Runtime  # isort: skip
    import executorch.kernels.quantized  # noqa: F401
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(threads)
    programs = [Runtime.get().load_program(path) for path in paths]
    methods = [program.load_method("forward") for program in programs]
    prefill = rates(methods, [(0, PROMPT)])
    start = rates(methods, [(at, 1) for at in range(STEPS)])
    logits = [[feed(m, at, PROMPT)[1] for at in range(0, ROOM, PROMPT)] for m in methods]
    for other in logits[1:] if is_float else ():
        torch.testing.assert_close(logits[0], other, atol=1e-2, rtol=0)
    end = rates(methods, [(at, 1) for at in range(ROOM - STEPS, ROOM)])
    return list(zip(prefill, start, end, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="?", type=int, default=30)
    parser.add_argument("--optimum-cli", help="of an environment with optimum-executorch")
    parser.add_argument("--target", default="xnnpack", choices=["xnnpack", "xnnpack:8da4w"])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the programs for later runs")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    ways = {"fxmend": by_fxmend} | ({"optimum-executorch": by_optimum} if given.optimum_cli else {})
    with tempfile.TemporaryDirectory() as scratch:
        suffix = f"{given.layers}-{given.target.replace(':', '-')}.pte"
        paths = {name: Path(given.keep or scratch, f"{name}-{suffix}") for name in ways}
        for name, path in paths.items():
            if not path.exists():
                started = time.perf_counter()
                ways[name](path, given)
                print(f"{name} lowered it in {time.perf_counter() - started:.0f} s", flush=True)
        rows = measure(paths.values(), given.target == "xnnpack", given.threads)
        print("| lowered by | prefill | decode, start | decode, end | partitions | file |")
        print("|---|---|---|---|---|---|")
        for (name, path), row in zip(paths.items(), rows, strict=True):
            cells = [f"{a:.1f} ({a / b:.2f})" for a, b in zip(row, rows[-1], strict=True)]
            partitions = sum(read_pte(path).calls["delegate_calls"].values())
            size = f"{path.stat().st_size / 1e6:.0f} MB"
            print(f"| {name} | {' | '.join(cells)} | {partitions} | {size} |")
