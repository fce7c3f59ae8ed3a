"""Warm `lower` beside unmodified ExecuTorch, without and with execution; and bytes permuted.

python benchmarks/lowering.py
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import FP16, best_of, runs
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend.lowering.toolchain.find import worker_environment
from fxmend.passes.graph.tensors import bytes_of


def stock(model, inputs, permuted):
    """As a user's export script does it. `permuted` gets each partition's bytes."""
    from unittest import mock

    from executorch.backends.qualcomm._passes import LayoutTransform
    from executorch.backends.qualcomm.utils import utils as qnn
    from executorch.backends.qualcomm.utils.constants import QCOM_INSERTED_PERMUTE

    def counting(layout, module, call=LayoutTransform.call):
        result = call(layout, module)
        inserted = [n for n in module.graph.nodes if n.meta.get(QCOM_INSERTED_PERMUTE) and n.users]
        permuted.append(sum(map(bytes_of, inserted)))
        return result

    permuted.clear()
    options = qnn.generate_htp_compiler_spec(use_fp16=True)
    specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.SM8650, options)
    with mock.patch.object(LayoutTransform, "call", counting):
        return qnn.to_edge_transform_and_lower_to_qnn(model, inputs, specs).to_executorch().buffer


def execute(buffer, inputs):
    from executorch.runtime import Runtime

    Runtime.get().load_program(bytes(buffer)).load_method("forward").execute(tree_leaves(inputs))


def own(model, inputs, permuted):
    placement = fxmend.lower(model, inputs, target=FP16, verify=False).report.placement
    permuted[:] = [partition.bytes_permuted for partition in placement.partitions]


def verified(model, inputs):
    report = fxmend.lower(model, inputs, target=FP16).report
    assert report.ok and report.verification.executed


def measured(model, inputs):
    theirs, ours = [], []
    started = time.perf_counter()
    buffer = stock(model, inputs, theirs)
    lowering = time.perf_counter() - started
    execute(buffer, inputs)
    both = time.perf_counter() - started
    seconds = (
        best_of(1, partial(f, model, inputs)) for f in (partial(own, permuted=ours), verified)
    )
    return lowering, both, *seconds, sum(theirs), sum(ours)


def main(table):
    chosen = [r for r in runs(architectures=True) if (r.target, r.outcome) == (FP16, "ok")]
    model, inputs = chosen[0].build()
    measured(model, inputs)
    print(
        "| model | stock, s | unverified | verified | stock's bytes permuted | fxmend's |",
        file=table,
    )
    print("|---|---|---|---|---|---|", file=table)
    rows = []
    for run in chosen:
        rows.append(measured(*run.build()))
        print(row(run.case, *rows[-1]), file=table, flush=True)
    print(row("total", *map(sum, zip(*rows, strict=True))), file=table)


def row(name, lowering, both, unverified, checked, stock_bytes, own_bytes):
    times = f"{lowering:.1f} | {unverified / lowering:.2f} | {checked / both:.2f}"
    return f"| {name} | {times} | {stock_bytes:,} | {own_bytes:,} |"


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-qnn-environment"]:
        with os.fdopen(os.dup(1), "w") as results, tempfile.TemporaryFile() as chatter:
            os.dup2(chatter.fileno(), 1)
            main(results)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, __file__, "--in-qnn-environment"]
            subprocess.run(command, env=worker_environment(Path(scratch)), check=True)
