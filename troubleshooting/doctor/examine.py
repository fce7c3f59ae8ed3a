"""Check what a lowering needs, by doing it. A check runs only if those that it rests on passed."""

from __future__ import annotations

import importlib.metadata
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fxmend.diagnostics import Target, ToolchainError
from fxmend.diagnostics.checkup import Check, Checkup
from fxmend.diagnostics.target import installed_executorch
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.toolchain import find
from fxmend.lowering.toolchain.resolve import probe_notes, resolve_toolchain
from fxmend.lowering.toolchain.unfit import UnfitToolchain, explained, version_mismatch
from fxmend.lowering.worker.client import submit
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.rule import NEWEST_CHECKED
from fxmend.passes.graph.isolation import undisturbed
from fxmend.troubleshooting.doctor import checks, one_operator

_CHECK_SECONDS = 120
_LEFT_TO_THE_DEVICE = (
    "The emulator is not the chip. Only a device can tell whether its own QNN libraries load a "
    "program, whether the model fits its memory, and how fast it runs."
)


def examine(target: Target | None, progress: Callable[[str], None]) -> Checkup:
    """Without a target: XNNPACK, and QNN where there are libraries for it."""
    targets = [target] if target else [Target.parse("xnnpack")]
    if not target and find.qnn_libraries():
        targets.append(Target.parse("qnn:SM8650:fp16"))
    visit = _Visit(progress)
    with undisturbed():
        visit.check("versions", True, _versions, targets[0])
        # A build from source may work beside a torch that it does not declare, so go on.
        installed = installed_executorch() is not None
        started = visit.check("runtime", installed, _in_worker(checks.LoadRuntime), targets[0])
        for each in targets:
            _examine_backend(visit, each, started)
    if not target and not find.qnn_libraries():
        visit.inform("QNN libraries", "None are installed. Only QNN targets need them.")
    if not target and started:
        vulkan = backend_of(Target.parse("vulkan")).executor
        visit.inform(
            "Vulkan",
            f"Programs are not executed: {vulkan.why_not}."
            if vulkan.why_not
            else f"Programs are executed on {vulkan.description}.",
        )
    adb = shutil.which("adb") or "It is not on PATH"
    visit.inform("adb", f"{adb}. Only `--device adb` needs it.")
    return Checkup(checks=tuple(visit.checks))


@dataclass
class _Visit:
    progress: Callable[[str], None]
    checks: list[Check] = field(default_factory=list)

    def check(self, name: str, ready: bool, test: Callable[[Target], str], target: Target) -> bool:
        """Record how `test` ends, and return whether it passed."""
        self.progress(f"checking {name}")
        if not ready:
            check = Check(name=name, status="not-run", message="It needs what failed above.")
        else:
            try:
                check = Check(name=name, status="ok", message=test(target))
            except Failure as failure:
                check = _failed(name, explained(failure.message, failure.log))
            except UnfitToolchain as error:
                check = _failed(name, error)
            except ToolchainError as error:
                check = _failed(name, explained("The worker does not answer", str(error)))
        self.checks.append(check)
        return check.status == "ok"

    def inform(self, name: str, message: str) -> None:
        self.checks.append(Check(name=name, status="info", message=message))


def _failed(name: str, error: UnfitToolchain) -> Check:
    return Check(
        name=name, status="failed", message=error.problem, output=error.output, remedy=error.remedy
    )


def _examine_backend(visit: _Visit, target: Target, started: bool) -> None:
    ready = started
    if started and (notes := probe_notes(resolve_toolchain(target, ()))):
        visit.inform(f"patches for {target.backend}", "\n".join(notes))
    if backend_of(target).schema:
        name = f"flatc for {target.backend}"
        ready = visit.check(name, started, _in_worker(checks.CompileSchema), target)
    if target.backend == "qnn":
        loaded = visit.check("QNN libraries", started, _qnn_libraries, target)
        known = visit.check("SoC", started, _soc, target)
        ready = visit.check(
            "QNN backend", ready and loaded and known, _in_worker(checks.OpenQnn), target
        )
    ready = visit.check(
        f"one operator on {target.name}", ready, one_operator.try_one_operator, target
    )
    if ready and target.numbers.activation_bits == 16:
        visit.inform("16-bit operators", one_operator.try_16_bit_operators(target))
    if ready and target.backend == "qnn":
        visit.inform("device", _LEFT_TO_THE_DEVICE)


def _in_worker(kind: type[checks.CheckJob]) -> Callable[[Target], str]:
    return lambda target: submit(kind(target), _CHECK_SECONDS)


def _versions(target: Target) -> str:
    find.require_executorch(backend_of(target).extra)
    if mismatch := version_mismatch():
        raise mismatch
    return (
        f"ExecuTorch {installed_executorch()}, torch {torch.__version__} and "
        f"fxmend {importlib.metadata.version('fxmend')}."
    )


def _qnn_libraries(target: Target) -> str:
    find.require_qnn_libraries()
    return _in_worker(checks.ReadQnnVersion)(target)


def _soc(target: Target) -> str:
    assert target.chip
    if target.soc not in _in_worker(checks.ListSocs)(target).split():
        raise UnfitToolchain(
            f"ExecuTorch {installed_executorch()} does not know {target.soc}.",
            f"Move to ExecuTorch {NEWEST_CHECKED}, which does.",
        )
    return f"{target.soc} has HTP v{target.chip.htp} and {target.chip.vtcm_mb} MB of VTCM."
