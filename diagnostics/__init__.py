"""The vocabulary of fxmend, free of torch: targets, findings, reports and errors."""

from fxmend.diagnostics.errors import FxmendError, InputError, ToolchainError
from fxmend.diagnostics.finding import Effect, Finding, Source, Status
from fxmend.diagnostics.report import Report
from fxmend.diagnostics.target import Target

__all__ = [
    "Effect",
    "Finding",
    "FxmendError",
    "InputError",
    "Report",
    "Source",
    "Status",
    "Target",
    "ToolchainError",
]
