"""What the recovery loop met, in the words of a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch.fx import Node

from fxmend.diagnostics import Effect, Finding, Status
from fxmend.diagnostics.finding import Remedy
from fxmend.lowering.recovery.search import Recovery
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.findings import finding_at
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import op_name

# Faults that were met and not foreseen. These codes name no rule, so nothing can switch them off.
MET = {
    "exception": ("RUN001", Effect.CRASH, "The toolchain raised an error."),
    "abort": ("RUN002", Effect.CRASH, "Native code killed the worker process."),
    "hang": ("RUN003", Effect.CRASH, "The toolchain gave no answer within the time limit."),
    "mismatch": (
        "RUN004",
        Effect.WRONG_RESULT,
        "The program's result is off by more than rounding.",
    ),
    "precision": ("RUN005", Effect.WRONG_RESULT, "fp16 or quantization alone ruins the result."),
    "fallback": ("RUN006", Effect.CPU_FALLBACK, "The backend refused an operator."),
}
_STAGES = {"quantize": "quantizing", "lower": "lowering", "execute": "executing"}
_STATUS = {None: Status.REPAIRED, Mark.CPU: Status.MOVED_TO_CPU, Mark.FLOAT: Status.KEPT_IN_FLOAT}
_REPORT_IT = "`fxmend reduce` writes a reproducer for an upstream bug report."


def fixed(recoveries: Mapping[Node, Recovery]) -> list[Finding]:
    return [
        met(
            node,
            recovery.failure,
            status=_STATUS[recovery.fix.mark],
            fix=Remedy(description=recovery.fix.description),
            help=f"`fxmend lower` {recovery.fix.description}. {_REPORT_IT}",
        )
        for node, recovery in recoveries.items()
    ]


def unfixed(failure: Failure, units: Sequence[Node] = ()) -> Finding:
    by_name = {unit.name: unit for unit in units}
    node = next((by_name[name] for name in failure.suspects if name in by_name), None)
    lossy = failure.kind == "precision"
    way_out = (
        "Calibrate on more inputs, use a wider precision, or keep sensitive modules in float."
        if lossy
        else f"Write this part of the model another way. {_REPORT_IT}"
    )
    help_text = f"Not fixed: {failure.why_unfixed}. {way_out}"
    return met(node, failure, status=Status.NOT_REPAIRED, help=help_text)


def met(node: Node | None, failure: Failure, **fields: object) -> Finding:
    code, effect, about = MET[failure.kind]
    name = op_name(node) if node else "the model"
    if failure.kind == "fallback":
        message = f"the backend refused {name}: {failure}"
    elif failure.is_wrong_result:
        message = f"results first diverge at {name}: {failure}" if node else str(failure)
    else:
        message = f"{_STAGES[failure.stage]} {name} failed: {failure}"
    fields |= {"code": code, "effect": effect, "message": message, "about": about}
    return finding_at(node, **fields) if node else Finding.model_validate(fields)
