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
from fxmend.diagnostics.finding import Effect, Finding, Source, Status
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


class Accepted(Entry, frozen=True):
    """An entry, and where its fault was seen. One line may call any number of modules."""

    modules: tuple[str, ...] | None = None
    """Each as its path and its class. A file that lacks this accepts the fault in any module."""
    sound: tuple[str, ...] = ()
    """The other layers of the same stacks, which did not have the fault."""

    @property
    def entry(self) -> Entry:
        return Entry(**self.model_dump(include=set(Entry.model_fields)))

    def covers(self, module: str) -> bool:
        """A layer that was added to a stack is known by the like layers before it."""
        if self.modules is None or module in self.modules:
            return True
        return module not in self.sound and _stack(module) in map(_stack, self.modules)


class Baseline(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    accepted: tuple[Accepted, ...]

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
        return cls(accepted=tuple(sorted(entries, key=Accepted.model_dump_json)))

    def write(self, path: str | os.PathLike[str]) -> None:
        write_whole(path, self.model_dump_json(indent=2) + "\n")

    def marked(self, report: Report) -> Report:
        """`report`, in which each finding and CPU operator says whether it is known."""
        accepted: dict[Entry, list[Accepted]] = {}
        for each in self.accepted:
            accepted.setdefault(each.entry, []).append(each)
        left = Counter({entry: len(same) for entry, same in accepted.items()})
        modules = _Modules(report)

        def is_covered(item: Finding | CpuOperator) -> bool:
            same = accepted.get(Entry.of(item, report), ())
            return all(any(each.covers(module) for each in same) for module in modules.of(item))

        def is_known(finding: Finding) -> bool:
            # The same text on a further line is a further finding.
            left[entry := Entry.of(finding, report)] -= finding.status not in _SETTLED
            return is_covered(finding) and left[entry] >= 0

        update: dict[str, object] = {
            "findings": tuple(f.model_copy(update={"known": is_known(f)}) for f in report.findings)
        }
        if placement := report.placement:
            operators = tuple(
                op.model_copy(update={"known": is_covered(op)}) for op in placement.cpu_operators
            )
            update["placement"] = placement.model_copy(update={"cpu_operators": operators})
        return report.model_copy(update=update)


class _Modules:
    """The modules of a report's graph."""

    def __init__(self, report: Report) -> None:
        self._by_node = {(node.method, node.name): node.source for node in report.graph}
        self._all = {_module(source) for source in self._by_node.values()}

    def of(self, item: Finding | CpuOperator) -> set[str]:
        """A finding stands for all the nodes on its line. An input lies in no module."""
        nodes = item.nodes if isinstance(item, Finding) else ()
        sources = (self._by_node.get((item.method, node)) for node in nodes)
        return {_module(item.source), *(_module(s) for s in sources if s and s.module_type)}

    def beside(self, modules: set[str]) -> set[str]:
        stacks = set(map(_stack, modules))
        return {module for module in self._all - modules if _stack(module) in stacks}


def _module(source: Source) -> str:
    """The model's own class is left out, so that it can be renamed."""
    return f"{source.module} ({source.module_type})" if source.module else ""


def _stack(module: str) -> str:
    """The same for `layers.0.norm` and `layers.1.norm` of one class."""
    return re.sub(r"(?<![^.])\d+(?=[. ])", "*", module)


def _entries(report: Report) -> Iterator[Accepted]:
    modules = _Modules(report)
    found = [
        (Entry.of(finding, report), modules.of(finding))
        for finding in report.findings
        if finding.status not in _SETTLED
    ]
    on_cpu: dict[Entry, set[str]] = {}
    for operator in report.placement.cpu_operators if report.placement else ():
        on_cpu.setdefault(Entry.of(operator, report), set()).update(modules.of(operator))
    for entry, own in (*found, *on_cpu.items()):
        sound = tuple(sorted(modules.beside(own)))
        yield Accepted(**entry.model_dump(), modules=tuple(sorted(own)), sound=sound)


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))
