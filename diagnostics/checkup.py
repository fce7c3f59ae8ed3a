"""What `fxmend doctor` found, and how a terminal shows it."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, computed_field

from fxmend.diagnostics.wording import inert

_INDENT = " " * 9


class Check(BaseModel, frozen=True):
    """`output` is what the failing tool itself printed."""

    name: str
    status: Literal["ok", "failed", "info", "not-run"]
    message: str
    output: str = ""
    remedy: str = ""


class Checkup(BaseModel, frozen=True):
    checks: tuple[Check, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def healthy(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def __str__(self) -> str:
        lines = []
        for check in self.checks:
            lines.append(f"{check.status:9}{check.name}: {inert(check.message, _INDENT)}")
            lines += [f"{_INDENT}| {inert(line)}" for line in check.output.splitlines()]
            if check.remedy:
                lines.append(f"{_INDENT}= remedy: {check.remedy}")
        failed = ", ".join(check.name for check in self.checks if check.status == "failed")
        return "\n".join([*lines, "", f"Failed: {failed}." if failed else "No check failed."])
