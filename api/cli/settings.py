"""Which rules are checked and what fails: from flags, else `[tool.fxmend]` in pyproject.toml."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
import typer
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import PydanticCustomError

from fxmend.cli.options import split
from fxmend.diagnostics import Effect, FxmendError, InputError, Report, Status

_LEFT_BY = {Status.MOVED_TO_CPU: Effect.CPU_FALLBACK, Status.KEPT_IN_FLOAT: Effect.STAYS_FLOAT}


def _known(name: object) -> object:
    known = [*(effect.value for effect in Effect), "unverified"]
    if name not in known:
        raise PydanticCustomError("unknown", "Choose from {known}", {"known": ", ".join(known)})
    return name


class ProjectSettings(BaseModel, frozen=True, extra="forbid"):
    select: list[str] | None = None
    ignore: list[str] = []
    fail_on: list[Annotated[Effect | Literal["unverified"], BeforeValidator(_known)]] = Field(
        [], alias="fail-on"
    )

    @classmethod
    def gather(
        cls, select: list[str] | None, ignore: list[str] | None, fail_on: list[str] | None = None
    ) -> ProjectSettings:
        """The project's settings, each replaced by its flag where that was given."""
        given = {"select": select, "ignore": ignore, "fail-on": fail_on}
        flags = {key: split(values) for key, values in given.items() if values is not None}
        return cls._checked(_project_settings().model_dump(by_alias=True) | flags, "--")

    @classmethod
    def _checked(cls, values: Any, origin: str) -> ProjectSettings:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = first["loc"][0] if first["loc"] else ""
            unknown = "No such setting. Choose from select, ignore, fail-on"
            problem = unknown if first["type"] == "extra_forbidden" else first["msg"]
            raise InputError(f"{origin}{key} is {first['input']!r}: {problem}.") from None

    def enforce(self, *reports: Report) -> None:
        """End with status 1 if an alarm stands, or an effect that `fail-on` names.

        What a baseline knows does not count.
        """
        met = {effect for report in reports for effect in _effects_left(report)}
        if any(effect and effect.is_alarm for effect in met):
            raise typer.Exit(1)
        shown = {*met, *("unverified" for report in reports if not report.verified)}
        if refused := [str(each) for each in self.fail_on if each in shown]:
            raise FxmendError(f"fail-on refuses what the report shows: {', '.join(refused)}.")


def _effects_left(report: Report) -> set[Effect | None]:
    new = (finding for finding in report.findings if not finding.known)
    effects = {f.effect if f.stands else _LEFT_BY.get(f.status) for f in new}
    on_cpu = report.placement.cpu_operators if report.placement else ()
    # On the portable target the CPU is no fallback.
    if report.target.capabilities.delegates and not all(operator.known for operator in on_cpu):
        effects.add(Effect.CPU_FALLBACK)
    return effects


def _project_settings() -> ProjectSettings:
    """The nearest `[tool.fxmend]`, from the working folder upwards."""
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    for file in filter(Path.is_file, candidates):
        try:
            tools = tomli.loads(file.read_text(encoding="utf-8-sig")).get("tool")
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the settings in {file}: {error}") from None
        if isinstance(tools, dict) and "fxmend" in tools:
            return ProjectSettings._checked(tools["fxmend"], f"In {file}, [tool.fxmend] ")
    return ProjectSettings()
