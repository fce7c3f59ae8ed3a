"""Where a command's report goes, and in what format."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import typer
from rich.console import Console

from fxmend.cli.terminal import tell
from fxmend.diagnostics import FxmendError, Report
from fxmend.diagnostics.files import write_whole
from fxmend.diagnostics.render.text import styled
from fxmend.diagnostics.report import Format, format_of, render


@dataclass(frozen=True)
class Reporter:
    format: Format | None = None
    file: Path | None = None
    read: Sequence[Path] = ()
    """The files that the command reads, the model's first."""

    def publish(self, *reports: Report) -> None:
        """Write the reports. Where they go to a file, standard output gets them as text."""
        model = next(
            (path.as_posix() for path in self.read if path.suffix in (".py", ".pt2")), None
        )
        reports = tuple(report.model_copy(update={"model_file": model}) for report in reports)
        if self.file is None and self.format not in (None, "text"):
            typer.echo(render(reports, self.format), nl=False)
            return
        Console().print(styled(reports), soft_wrap=True)
        if self.file is not None:
            write_whole(self.file, render(reports, self.format or format_of(self.file) or "text"))
            tell("wrote", str(self.file))

    @contextlib.contextmanager
    def publishing_failures(self) -> Iterator[None]:
        """An error that carries a report gets it published on its way out."""
        try:
            yield
        except FxmendError as error:
            if error.report is not None:
                self.publish(error.report)
            raise
