"""One call on XNNPACK of fxmend's programs, beside stock's and onnxruntime's, on one thread.

python benchmarks/latency.py [TIMM_NAME ...]

The models have random weights. All programs of a model are called in turns, and each one's
quickest call counts. It needs timm, onnx, onnxscript and an onnxruntime.
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import onnxruntime
import timm
import torch

import fxmend
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.runtime.session import native_runtime

NAMES = ["mobilenetv3_large_100", "convnext_atto", "vit_tiny_patch16_224", "mobilevit_xxs"]
COLUMNS = ["stock", "fxmend", "stock, int8", "fxmend, int8", "onnxruntime"]
ROUNDS = 15


def by_stock(model, x, target):
    attempt, draft = Attempt(fxmend.Target.parse(target)), open_draft(capture(model, x))
    draft = attempt.quantize(draft) if attempt.target.quantized else draft
    return attempt.lower(draft, []).compiled.buffer


def by_fxmend(model, x, target):
    """Random weights say nothing of accuracy, so no tensor gets more bits."""
    return fxmend.lower(model, x, target, mixed_precision=False, verify=False).buffer


def in_onnxruntime(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (x,), path := Path(folder, "model.onnx"), verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})


def milliseconds(name):
    model = timm.create_model(name).eval()
    x, runtime = torch.randn(1, *model.pretrained_cfg["input_size"]), native_runtime()
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(1)
    buffers = [
        how(model, x, t) for t in ("xnnpack", "xnnpack:int8") for how in (by_stock, by_fxmend)
    ]
    programs = list(map(runtime.load_program, buffers))
    calls = [partial(program.load_method("forward").execute, [x]) for program in programs]
    calls.append(in_onnxruntime(model, x))

    def timed(call):
        started = time.thread_time()
        call()
        return 1000 * (time.thread_time() - started)

    return list(
        map(min, zip(*([timed(call) for call in calls] for _ in range(ROUNDS)), strict=True))
    )


if __name__ == "__main__":
    print("| model |", " | ".join(COLUMNS), "|\n|" + "---|" * (1 + len(COLUMNS)))
    ratios = []
    for name in sys.argv[1:] or NAMES:
        stock, *others = milliseconds(name)
        ratios.append([other / stock for other in others])
        print(
            "",
            name,
            f"{stock:.1f} ms",
            *(f"{r:.2f}" for r in ratios[-1]),
            "",
            sep=" | ",
            flush=True,
        )
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print("", "geometric mean", "", *means, "", sep=" | ")
