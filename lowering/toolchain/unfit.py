"""Why a toolchain fails and what to do, in the same words for `lower` and for `doctor`."""

from __future__ import annotations

import importlib.metadata
import re

from packaging.requirements import Requirement

from fxmend.diagnostics import ToolchainError
from fxmend.diagnostics.logs import explain_log, signatures
from fxmend.diagnostics.target import installed_executorch

_UNKNOWN = "Install fxmend with its extra into a fresh environment, and let it choose torch."
_FLATC_CALL = re.compile(r"Command '\['([^']*)', '--(?:binary|json)'.*")
# Signatures send their reader to the doctor, who must not do the same.
_REFERRAL = re.compile(r" `fxmend doctor[^`]*`[^.]*\.$")
_OUTPUT_LINES = 8


class UnfitToolchain(ToolchainError):
    """`output` is what the failing tool itself printed."""

    def __init__(self, problem: str, remedy: str = "", output: str = "") -> None:
        quoted = [f"  | {line}" for line in output.splitlines()]
        super().__init__("\n".join(filter(None, (problem, *quoted, remedy))))
        self.problem, self.remedy, self.output = problem, remedy, output


def explained(what_failed: str, log: str) -> UnfitToolchain:
    """The error for a failure that no model is to blame for. It starts no worker."""
    causes = [e for e in explain_log(log) if e.kind == "toolchain" and e.role == "cause"]
    if call := _FLATC_CALL.search(log):
        causes = [e for e in causes if e.id.startswith("flatc")] + causes
        output = _flatc_output(log, call)
    else:
        output = causes[0].line.strip() if causes else _last_lines(log)
    if causes:
        cause, remedy = causes[0].cause, _REFERRAL.sub("", causes[0].remedy)
    elif mismatch := version_mismatch():
        cause, remedy = mismatch.problem, mismatch.remedy
    else:
        cause, remedy = "fxmend does not know this error.", _UNKNOWN
    return UnfitToolchain(f"{what_failed.rstrip('.')}.\n{cause}", remedy, output)


def version_mismatch() -> UnfitToolchain | None:
    """Where the installed ExecuTorch declares another torch or torchao than is installed."""
    declared = importlib.metadata.requires("executorch") if installed_executorch() else None
    needed = [r for r in map(Requirement, declared or ()) if r.name in ("torch", "torchao")]
    unmet = []
    for wanted in needed:
        if wanted.marker and not wanted.marker.evaluate():
            continue
        found = next(iter(importlib.metadata.distributions(name=wanted.name)), None)
        if found is None or not wanted.specifier.contains(found.version, prereleases=True):
            installed = found.version if found else "none"
            unmet.append(f"{wanted.name}{wanted.specifier} ({installed} is installed)")
    if not unmet:
        return None
    problem = f"ExecuTorch {installed_executorch()} needs {' and '.join(unmet)}."
    remedy = next(s.remedy for s in signatures() if s.id == "torch-version-mismatch")
    return UnfitToolchain(problem, _REFERRAL.sub("", remedy))


def _flatc_output(log: str, call: re.Match[str]) -> str:
    """A failure's log is a traceback that ends in the call, then what the process printed."""
    printed = _last_lines(log.rpartition(call[0])[2])
    return f"$ {call[1]} ...\n{printed or '(it printed nothing)'}"


def _last_lines(text: str) -> str:
    return "\n".join([line[:300] for line in text.splitlines() if line.strip()][-_OUTPUT_LINES:])
