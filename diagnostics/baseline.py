"""The findings that a project has accepted, so that its CI fails on new ones only."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.files import write_whole
from fxmend.diagnostics.finding import Effect, Finding, Status
from fxmend.diagnostics.report import CpuOperator, Report
from fxmend.diagnostics.wording import short_path

_SETTLED = (Status.REPAIRED, Status.NOT_SEEN)


class Entry(BaseModel, frozen=True):
    """What stays the same of a finding when lines move, sizes change or layers are added."""

    target: str
    code: str
    effect: str
    method: str
    file: str
    owner: str
    line: str
    """The line's text."""

    @classmethod
    def of(cls, item: Finding | CpuOperator, report: Report) -> Entry:
        source = item.source
        said = item.message if isinstance(item, Finding) else item.reason
        path = short_path(source.file)
        file = path.as_posix().rpartition("site-packages/")[2]
        return cls(
            target=report.target.name,
            code=item.code if isinstance(item, Finding) else item.op,
            effect=str(item.effect if isinstance(item, Finding) else Effect.CPU_FALLBACK),
            method=item.method,
            file=path.name if Path(file).is_absolute() else file,
            owner=source.function,
            line=" ".join(source.text.split()) or re.sub(r"\d+", "N", said),
        )


class Baseline(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    accepted: tuple[Entry, ...]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Baseline:
        try:
            return cls.model_validate_json(_decoded(Path(path).read_bytes()))
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. `--write-baseline` makes a baseline."
            ) from None
        except (ValidationError, UnicodeError):
            raise InputError(f"{path} is not a baseline of this or an earlier fxmend.") from None

    @classmethod
    def of(cls, reports: Sequence[Report]) -> Baseline:
        entries = (entry for report in reports for entry in _entries(report))
        return cls(accepted=tuple(sorted(entries, key=Entry.model_dump_json)))

    def write(self, path: str | os.PathLike[str]) -> None:
        write_whole(path, self.model_dump_json(indent=2) + "\n")

    def marked(self, report: Report) -> Report:
        """`report`, in which each finding and CPU operator says whether it is known."""
        left = Counter(self.accepted)

        def is_known(finding: Finding) -> bool:
            # The same text on a further line is a further finding.
            left[entry := Entry.of(finding, report)] -= finding.status not in _SETTLED
            return entry in self.accepted and left[entry] >= 0

        update: dict[str, object] = {
            "findings": tuple(f.model_copy(update={"known": is_known(f)}) for f in report.findings)
        }
        if placement := report.placement:
            operators = tuple(
                op.model_copy(update={"known": Entry.of(op, report) in self.accepted})
                for op in placement.cpu_operators
            )
            update["placement"] = placement.model_copy(update={"cpu_operators": operators})
        return report.model_copy(update=update)


def _entries(report: Report) -> Iterator[Entry]:
    yield from (Entry.of(f, report) for f in report.findings if f.status not in _SETTLED)
    on_cpu = report.placement.cpu_operators if report.placement else ()
    yield from dict.fromkeys(Entry.of(operator, report) for operator in on_cpu)


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))
