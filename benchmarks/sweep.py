"""Stock, `diagnose` and `lower` on many architectures. It goes on where its results end.

python benchmarks/sweep.py RESULTS.jsonl [--unopened] [--again] [--table] [NAME ...]
"""

import argparse
import json
import time
from pathlib import Path

import architectures
import torch
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend.diagnostics.errors import summarize
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.tensors import bytes_of
from fxmend.runtime.compare import ratios
from fxmend.troubleshooting.stock import stock_outcome

TARGETS = FP16, W8, XNNPACK = "qnn:SM8650:fp16", "qnn:SM8650:8a8w", "xnnpack"
# On inputs that fxmend never saw.
LEAST_DB = {FP16: 25, W8: 10, XNNPACK: 50}
BUDGET, MOST_NODES, MOST_BYTES, FAILS = 60, 2000, 1e8, ("crash", "wrong-result")


def attempt(program, model, draw, target):
    started, inputs = time.monotonic(), program.example_inputs[0]
    with undisturbed():
        stock = stock_outcome(capture(program, inputs), fxmend.Target.parse(target))
    alarms = {
        f.code for f in fxmend.diagnose(program, inputs, target).findings if f.effect.is_alarm
    }
    row = {
        "stock": str(stock.effect or "whole"),
        "why": stock.detail[:200],
        "alarms": sorted(alarms),
    }
    try:
        samples = [draw() for _ in range(8)] if target == W8 else None
        lowered = fxmend.lower(program, inputs, target, calibration=samples, budget=BUDGET)
        later, report = draw(), lowered.report
        with torch.no_grad():
            db = min(ratios(tree_leaves(model(*later)), tree_leaves(lowered.run(*later))))
        on_cpu = sorted({operator.op for operator in report.placement.cpu_operators})
        outcome = "not ok" if not report.ok else "wrong" if db < LEAST_DB[target] else "right"
        row |= {"lower": outcome, "db": db, "cpu": on_cpu}
    except fxmend.FxmendError as error:
        row, report = row | {"lower": "refused", "error": str(error)[:300]}, error.report
    met = [f for f in report.findings if f.code.startswith("RUN")] if report else []
    row["met"] = [f"{f.message[:160]} ({f.source.text.strip()[:80]})" for f in met]
    return row | {"seconds": round(time.monotonic() - started)}


def rows_of(name, wanted):
    try:
        model, draw = architectures.build(name)
        # Not inside: that would restore the seed, and the next draw would repeat this one.
        example = draw()
        with undisturbed():
            program = torch.export.export(model, example)
        if len(program.graph.nodes) > MOST_NODES:
            raise ValueError(f"it has {len(program.graph.nodes):,} nodes")
        if (size := sum(map(bytes_of, program.graph.nodes))) > MOST_BYTES:
            raise ValueError(f"its tensors have {size:,} bytes")
    except Exception as error:
        yield {"name": name, "target": FP16, "skipped": summarize(error)[:120]}
    else:
        for target in wanted:
            yield {"name": name, "target": target, **attempt(program, model, draw, target)}


def is_right(row):
    return row["lower"] == "right"


def summary(rows):
    print(
        "| models | target | runs | stock right | stock whole | `lower` right | `lower` whole",
        end="",
    )
    print(" | failures foreseen | false alarms |\n" + "|---" * 9 + "|")
    for unopened in (False, True):
        for target in TARGETS:
            some = [r for r in rows if r["target"] == target]
            some = [r for r in some if architectures.is_unopened(r["name"]) == unopened]
            fails, works = ([r for r in some if (r["stock"] in FAILS) == f] for f in (True, False))
            cells = (
                *("unopened" if unopened else "opened", f"`{target}`", len(some), len(works)),
                sum(r["stock"] == "whole" for r in some),
                *(sum(map(is_right, some)), sum(is_right(r) and not r["cpu"] for r in some)),
                *(f"{sum(bool(r['alarms']) for r in s)} of {len(s)}" for s in (fails, works)),
            )
            print(*[f"| {' | '.join(map(str, cells))} |\n"] * bool(some), end="")


def table(rows):
    print(
        "| architecture | target | stock | `diagnose` | `lower` | on the CPU |\n" + "|---" * 6 + "|"
    )
    for r in sorted(rows, key=lambda r: (r["name"], TARGETS.index(r["target"]))):
        cells = r["name"], r["target"].rpartition(":")[2], r["stock"], " ".join(r["alarms"])
        print(f"| {' | '.join((*cells, r['lower'], ' '.join(r.get('cpu', ()))))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--unopened", action="store_true", help="run the fifth that is kept back")
    parser.add_argument("--again", action="store_true", help="also run what has a result")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--table", action="store_true", help="only print the results")
    given = parser.parse_intermixed_args()
    given.results.touch()

    def results():
        return {(r["name"], r["target"]): r for r in map(json.loads, given.results.open())}

    listed = [n for n in architectures.names() if architectures.is_unopened(n) == given.unopened]
    for name in () if given.table else given.names or listed:
        done = {} if given.again else results()
        wanted = [t for t in given.targets if t == FP16 or architectures.is_fourth(name)]
        wanted = [target for target in wanted if (name, target) not in done]
        if wanted and "skipped" not in done.get((name, FP16), ()):
            for row in rows_of(name, wanted):
                with given.results.open("a") as file:
                    print(json.dumps(row), file=file)
    measured = [row for row in results().values() if "skipped" not in row]
    summary(measured)
    if given.table:
        print()
        table(measured)
