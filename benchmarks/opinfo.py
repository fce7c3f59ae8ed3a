"""Each operator of torch's OpInfo database that `torch.export` accepts. Needs `expecttest`.

python benchmarks/opinfo.py RESULTS.jsonl [NAME ...]

It goes on where its results end, and runs the named ones again.
"""

import itertools
import json
import re
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fxmend
from fxmend.passes.graph.isolation import undisturbed
from fxmend.runtime.compare import ratios

LEAST_DB = {"portable": 60, "qnn:SM8650:fp16": 25}
SAMPLES, LARGEST = 40, 4096


class Operator(torch.nn.Module):
    """The sample's tensors are its inputs."""

    def __init__(self, op, sample):
        super().__init__()
        self.op = op
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.inputs = tuple(filter(torch.is_tensor, self.leaves))
        self.leaves = [... if torch.is_tensor(leaf) else (leaf,) for leaf in self.leaves]

    def forward(self, *inputs):
        given = iter(inputs)
        leaves = [next(given) if leaf is ... else leaf[0] for leaf in self.leaves]
        first, rest, options = tree_unflatten(leaves, self.structure)
        return self.op(first, *rest, **options)


def exported(op):
    """On its largest small sample. None where there is no real, repeatable result to export."""
    types = op.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float32, torch.int64, torch.bool) if each in types), None)
    models = [Operator(op, s) for s in itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES)]
    sizes = {model: [tensor.numel() for tensor in model.inputs] for model in models}
    fit = [model for model, size in sizes.items() if size and 0 < min(size) <= max(size) <= LARGEST]
    model = max(fit, key=lambda model: sizes[model][0])
    inputs = tuple(tensor.detach().contiguous().clone() for tensor in model.inputs)
    want, again = (tree_leaves(model(*map(torch.clone, inputs))) for _ in range(2))
    is_real = all(
        torch.is_tensor(t) and t.layout is torch.strided and not t.is_complex() for t in want
    )
    if not (want and is_real and min(ratios(want, again)) > 150) or "empty" in op.name:
        return None
    return torch.export.export(model, inputs), inputs, want


def outcome(program, inputs, want, target):
    try:
        lowered = fxmend.lower(program, inputs, target, budget=15)
        if not lowered.report.ok:
            raise fxmend.FxmendError(next(f.message for f in lowered.report.findings if f.stands))
        if not lowered.report.verification.executed:
            return "not executed", lowered.report.verification.how
        db = min(ratios(want, tree_leaves(lowered.run(*map(torch.clone, inputs)))))
    except fxmend.FxmendError as error:
        try:
            is_foreseen = not fxmend.diagnose(program, inputs, target).ok
        except fxmend.FxmendError:
            is_foreseen = True
        return "foreseen" if is_foreseen else "not foreseen", str(error)[:240]
    return ("right", "") if db >= LEAST_DB[target] else ("wrong", f"{db} dB")


if __name__ == "__main__":
    path, again = Path(sys.argv[1]), sys.argv[2:]
    path.touch()
    rows = {row["name"]: row for row in map(json.loads, path.open())}
    for op in op_db:
        name = op.full_name
        if not re.search(r"^_|jiterator|_backward", name) and (
            name in again if again else name not in rows
        ):
            torch.manual_seed(0)
            try:
                with undisturbed():
                    case = exported(op)
            except Exception:
                case = None
            rows[name] = {"name": name} | {t: outcome(*case, t) for t in LEAST_DB if case}
            with path.open("a") as file:
                print(json.dumps(rows[name]), file=file)
    for target in LEAST_DB:
        ends = {name: row[target][0] for name, row in rows.items() if target in row}
        print(target, len(ends), dict(Counter(ends.values())))
        for kind in sorted(set(ends.values()) - {"right"}):
            print(f"  {kind}: {' '.join(name for name, end in ends.items() if end == kind)}")
