"""The arguments that several commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fxmend.diagnostics import InputError
from fxmend.diagnostics.report import Format
from fxmend.diagnostics.target import FORMS

TARGET_HELP = f"{FORMS}."
SAMPLES_HELP = (
    ".pt, .npy or .npz; for hf: and timm:, also a folder or a text file. Repeat for more."
)

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A .pt2; hf:NAME or timm:NAME of a pretrained model; or file.py:name or "
        "package.module:name of a function that returns (module, inputs).",
    ),
]
OneTarget = Annotated[str, Option("--target", "-t", metavar="TARGET", help=TARGET_HELP)]
Inputs = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="Input tensors: .pt, .npy or .npz. Repeat for more inputs."),
]
Calibration = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help=f"Samples for value ranges: {SAMPLES_HELP}"),
]
Validation = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help=f"Samples that only check: {SAMPLES_HELP}"),
]
Tolerance = Annotated[
    float | None, Option(metavar="DB", help="The least signal-to-noise ratio to accept.")
]
Metric = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Your own score of the model's and the program's outputs."),
]
Floor = Annotated[
    float | None, Option(metavar="SCORE", help="The least mean of --metric to accept.")
]
Buckets = Annotated[
    str | None,
    Option(metavar="SIZES", help="Lower at these sizes: 32,128, or 224x320,480x640 for two axes."),
]
Padding = Annotated[
    list[str] | None,
    Option(metavar="[INPUT=]VALUE", help="Fill inputs up to their bucket. Repeat for each input."),
]
Select = Annotated[
    list[str] | None,
    Option(metavar="CODES", help="Check only these rule codes or prefixes, as in COL,LAY001."),
]
Ignore = Annotated[
    list[str] | None, Option(metavar="CODES", help="Leave out these rule codes or prefixes.")
]
FailOn = Annotated[
    list[str] | None,
    Option(metavar="EFFECTS", help="Exit 1 on these too, such as cpu-fallback or unverified."),
]
ReportFormat = Annotated[
    Format | None,
    Option("--format", help="The report's format. By default, its file's suffix, or text."),
]
ReportFile = Annotated[
    Path | None, Option("--report", metavar="FILE", help="Write the report here.")
]
Budget = Annotated[
    float, Option(metavar="SECONDS", min=0, help="The time allowed. Searches end in time for it.")
]
Device = Annotated[
    str | None,
    Option("--device", metavar="DEVICE", help="Execute on runner:PATH, adb or adb:SERIAL."),
]
Runner = Annotated[
    Path | None, Option(metavar="FILE", help="For adb: an ExecuTorch runner built for Android.")
]
JavaTypes = Annotated[
    bool, Option("--java-types", help="The program takes and gives only types that Java has.")
]
Weights = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="A .ptd with the program's weights. By default, that beside it."),
]
AppQnn = Annotated[
    str | None, Option(metavar="VERSION", help="The QNN that the app ships, such as 2.37.")
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", min=0.001, help="When one step counts as hung.")
]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Show the log of ExecuTorch and QNN, and tracebacks.")
]


def split(values: list[str]) -> tuple[str, ...]:
    """The items of an option that may be repeated, or hold commas."""
    return tuple(filter(None, (item.strip() for value in values for item in value.split(","))))


def named(items: list[str]) -> dict[str, Any]:
    return {name: _parsed(value) for name, _, value in (item.partition("=") for item in items)}


def bucketing(buckets: str | None, padding: list[str] | None) -> dict[str, Any]:
    """`--buckets` and `--padding` as the library takes them."""
    fills = None
    if padding:
        fills = named(padding) if "=" in padding[0] or padding[1:] else _parsed(padding[0])
    sizes = [_parsed(f"[{size.replace('x', ',')}]") for size in split([buckets or ""])]
    listed = [size[0] if len(size) == 1 else size for size in sizes]
    return {"buckets": listed or None, "padding": fills}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise InputError(f"{text!r} is not a number or other JSON value.") from None
