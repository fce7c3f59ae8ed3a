"""Everything that one call learnt of a model, as plain data."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.files import write_whole
from fxmend.diagnostics.finding import Finding, Source
from fxmend.diagnostics.needs import AppNeeds
from fxmend.diagnostics.target import Target

Format = Literal["text", "json", "sarif", "html"]
ASKED_SHARE = 0.75
"""The share of multiply-adds that keeps the target's precision, unless the floor needs more."""


class GraphNode(BaseModel, frozen=True):
    """An operator or input of the graph. Weights and q/dq pairs are left out."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    shapes: str = ""
    source: Source = Source()
    partition: int | None = None
    """An index into `Placement.partitions`; None on the CPU, and before lowering."""
    on_cpu: bool = False
    db: float | None = None
    """The q/dq graph against the float model at this node, where fxmend did the quantizing."""
    method: str = "forward"
    milliseconds: float | None = None
    """Its part of `Report.cost`, as estimated."""


class CostlyLine(BaseModel, frozen=True):
    """A line of the model, and the time that its operators take in one call, as estimated."""

    source: Source
    operators: dict[str, int]
    milliseconds: float
    share: float
    on_cpu: bool = False
    method: str = "forward"


class Cost(BaseModel, frozen=True):
    """The time of one call. Of several methods, it is that of the slowest."""

    milliseconds: float
    low: float
    high: float
    """The range in which the true time probably lies. A measurement has none."""
    measured: bool = False
    """Whether the time was measured. Otherwise it is an estimate."""
    basis: str
    """Where it was measured, or what the estimate rests on."""
    crossings: int = 0
    """How often the work passes from the CPU to a delegate and back."""
    lines: tuple[CostlyLine, ...] = ()
    """The lines that cost the most, the costliest first."""
    by_method: dict[str, float] = {}


class Partition(BaseModel, frozen=True):
    """One call of a delegate."""

    backend: str
    operators: int
    multiply_adds: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    bytes_permuted: int = 0
    """What the permutes that LayoutTransform inserted move."""
    method: str = "forward"


class CpuOperator(BaseModel, frozen=True):
    """An operator that runs on the CPU, and why."""

    op: str
    reason: str
    source: Source = Source()
    node: str = ""
    multiply_adds: int = 0
    method: str = "forward"
    known: bool | None = None
    """Whether a baseline holds it."""


class Placement(BaseModel, frozen=True):
    """Where a lowered program's work runs. `delegate_calls` and `cpu_kernels` are read from it."""

    delegate_calls: dict[str, int]
    cpu_kernels: dict[str, int]
    partitions: tuple[Partition, ...] = ()
    cpu_operators: tuple[CpuOperator, ...] = ()

    @property
    def operator_share(self) -> float:
        """The share of operators that is delegated."""
        delegated = sum(partition.operators for partition in self.partitions)
        return delegated / max(1, delegated + len(self.cpu_operators))

    @property
    def multiply_add_share(self) -> float | None:
        """The share of multiply-adds that is delegated; None for a model that has none."""
        delegated = sum(partition.multiply_adds for partition in self.partitions)
        total = delegated + sum(operator.multiply_adds for operator in self.cpu_operators)
        return delegated / total if total else None


class Choices(BaseModel, frozen=True):
    """How often the program chooses as the model does."""

    kind: str
    """The `value` of an integer, a classifier's `top class`, or a row's `largest element`."""
    same: int
    total: int


class OutputError(BaseModel, frozen=True):
    """How near one output came to its reference, as signal-to-noise ratios in dB."""

    name: str
    db: float
    """The program against `Verification.reference`, where it came nearest to its limit."""
    required_db: float
    quantization_db: float | None = None
    """The q/dq graph against the float model, where fxmend did the quantizing."""
    method: str = "forward"
    graph_db: float | None = None
    """The program against that q/dq graph."""
    where: str = ""
    """The region of the output that `db` is for; empty for the whole."""
    sample: str = ""
    agreement: float | None = None
    """The share of equal integers or, for what looks like logits, of equal top classes."""
    choices: Choices | None = None
    """The counts behind `agreement`."""
    is_mean: bool = False
    """Whether `db` is that of the mean noise, and not of the worst sample."""

    @property
    def margin(self) -> float:
        return self.db - self.required_db


class Excused(BaseModel, frozen=True):
    """The elements of an output, over all samples, that were not held to the floor."""

    output: str
    reason: str
    count: int
    total: int
    method: str = "forward"


class HeldOut(BaseModel, frozen=True):
    """The score on samples that neither calibration nor the search for precisions saw."""

    samples: int
    db: float
    """The ratio of the output that does worst, for its mean noise power."""
    least_db: float | None = None
    """The lower end of its 95% confidence interval."""
    choices: Choices | None = None
    score: float | None = None
    """The mean of the user's metric."""
    score_margin: float | None = None
    method: str = "forward"


class Layer(BaseModel, frozen=True):
    """A tensor inside a program, against the model's. Ratios are in dB."""

    node: str
    op: str
    source: Source = Source()
    db: float
    """All its error, inherited or not."""
    own_db: float
    """The error that is made here: against the model's operator on the program's operands."""
    departs: bool = False
    """Whether that is more than the precision allows."""
    method: str = "forward"


class MetricScore(BaseModel, frozen=True):
    """The mean of the user's own measure over the samples."""

    name: str
    score: float
    floor: float
    method: str = "forward"


class Assumption(BaseModel, frozen=True):
    """What later inputs must be like for the program to be right."""

    text: str
    tensor: str = ""
    source: Source = Source()
    method: str = "forward"


class Lifted(BaseModel, frozen=True):
    """A tensor that has more bits than the target's precision gives."""

    node: str
    tensor: str
    """Which of the node's tensors: its `output`, `input` or `weight`."""
    precision: str
    source: Source = Source()
    gain_db: float = 0.0
    """Its share of what the outputs gained."""
    added_bytes: int = 0
    multiply_adds: int = 0
    """The work that left the target's precision with it, and so takes longer."""
    method: str = "forward"


class Quantization(BaseModel, frozen=True):
    """The precisions that a quantized method computes in, and how its weights were rounded."""

    multiply_adds: dict[str, int] = {}
    """By the name of their precision, such as `8a8w`, `16a8w` or `fp16`."""
    lifted_for_floor: bool = False
    """Whether the floor needed some of the work in more bits."""
    rounding: dict[str, int] = {}
    """For each method that beat the nearest codes, the layers or places where it did."""
    method: str = "forward"


class Coded(BaseModel, frozen=True):
    """An input or output of the program in integer codes: value = (code - zero_point) * scale."""

    role: str
    index: int
    dtype: str
    scale: float
    zero_point: int
    method: str = "forward"


class StateBuffer(BaseModel, frozen=True):
    """A buffer that the program keeps from call to call, as one method holds it."""

    name: str
    bytes: int
    in_delegate: bool = False
    bytes_crossing: int = 0
    """What goes between the CPU and delegates for it, in each call."""
    shared_with: tuple[str, ...] = ()
    """The other methods that hold it."""
    method: str = "forward"


class RunnerCheck(BaseModel, frozen=True):
    """What the app's runner generated from a language model's program, against the model."""

    runner: str
    why_not: str | None = None
    """Why the runner was not tried, if so."""
    conversations: int = 0
    tokens: int = 0
    same_tokens: int = 0
    """How many of the tokens are the model's first choice after the same text."""


class Verification(BaseModel, frozen=True):
    """Whether and where the program was executed, and how it compared."""

    executed: bool
    how: str
    outputs: tuple[OutputError, ...] = ()
    reference: str = ""
    """What it was held against. Where this is empty, that was the q/dq graph of a quantized one."""
    samples: int = 0
    """How many of the user's were checked. Those that were not executed were simulated."""
    executed_samples: int = 0
    metrics: tuple[MetricScore, ...] = ()
    call_ms: dict[str, float] = {}
    """By method, the mean time of a few calls after a first one, as a runner measured it."""
    domain: tuple[str, ...] = ()
    """The sizes, positions, streams and values that were checked beyond the user's samples."""
    excused: tuple[Excused, ...] = ()
    is_fitted: bool = False
    """Whether ranges or precisions were chosen on the samples, so that `held_out` is the grade."""
    held_out: tuple[HeldOut, ...] = ()
    runner: RunnerCheck | None = None

    @property
    def deciding(self) -> OutputError | None:
        """The output that came nearest to its limit."""
        return min(self.outputs, key=lambda output: output.margin, default=None)

    @property
    def db(self) -> float | None:
        """The worst output's ratio."""
        return min((output.db for output in self.outputs), default=None)

    @property
    def quantization_db(self) -> float | None:
        losses = (output.quantization_db for output in self.outputs)
        return min((db for db in losses if db is not None), default=None)


class Unchecked(BaseModel, frozen=True):
    """A rule that could not be checked."""

    code: str
    reason: str


class Unfit(BaseModel, frozen=True):
    """A node that did not meet a precondition of a pass."""

    node: str
    code: str
    reason: str


class PassRecord(BaseModel, frozen=True):
    """What one pass or rule set did. Nodes go by their names in `Report.graph`."""

    name: str
    stage: Literal["aten", "edge"] = "aten"
    own: bool = False
    """Whether fxmend's implementation did the work. Otherwise it is left to ExecuTorch's."""
    preconditions: tuple[str, ...] = ()
    """The codes of the rules that were checked on some node."""
    checked: int = 0
    """On how many nodes."""
    transformed: tuple[str, ...] = ()
    """The nodes that met the preconditions, and that the pass worked on."""
    fallbacks: tuple[Unfit, ...] = ()
    """Those that did not, and got the rule's fix or the pass's fallback."""
    tidied: tuple[Unfit, ...] = ()
    """The nodes that were rewritten as a precaution, or after another fix, with no finding."""
    reported: tuple[Unfit, ...] = ()
    """The nodes that break a precondition, and are as they were."""
    method: str = "forward"


class Report(BaseModel, frozen=True):
    """The findings of a call, and the facts of the lowered program."""

    format_version: Literal[1] = 1
    command: Literal["diagnose", "repair", "lower", "verify"]
    target: Target
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    placement: Placement | None = None
    verification: Verification | None = None
    graph: tuple[GraphNode, ...] = ()
    passes: tuple[PassRecord, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    lifted: tuple[Lifted, ...] = ()
    quantization: tuple[Quantization, ...] = ()
    quantized_io: tuple[Coded, ...] = ()
    state: tuple[StateBuffer, ...] = ()
    app: AppNeeds | None = None
    layers: tuple[Layer, ...] = ()
    cost: Cost | None = None
    undone: tuple[str, ...] = ()
    """The work that was cut short, since the budget ran out or the user interrupted it."""
    cached: tuple[str, ...] = ()
    """What came from the cache on disk, and was not computed again."""
    model_file: str | None = None
    """The file that the command line named."""

    @property
    def first_departure(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.departs), None)

    @property
    def ok(self) -> bool:
        """Whether no crash and no wrong result stands."""
        return not any(finding.stands and finding.effect.is_alarm for finding in self.findings)

    @property
    def verified(self) -> bool:
        """Whether the program was executed and compared. `ok` says how that ended."""
        return bool(self.verification and self.verification.executed)

    def save_baseline(self, path: str | os.PathLike[str]) -> None:
        """Write the findings as accepted ones, for `against`."""
        from fxmend.diagnostics.baseline import Baseline

        Baseline.of([self]).write(path)

    def against(self, baseline: str | os.PathLike[str]) -> Report:
        """The report, with `known` set on the findings that the baseline file holds."""
        from fxmend.diagnostics.baseline import Baseline

        return Baseline.read(baseline).marked(self)

    def render(self, format: Format = "text") -> str:
        """The report as `text`, `json`, `sarif` or `html`."""
        return render([self], format)

    def to_json(self) -> str:
        return self.render("json")

    @classmethod
    def from_json(cls, document: str | bytes) -> Report:
        """The report that `to_json` wrote."""
        from fxmend.diagnostics.render.json import parse

        return parse(document)

    def save(self, path: str | os.PathLike[str], format: Format | None = None) -> None:
        """Write the report, in the format that the suffix names; JSON where it names none."""
        write_whole(path, self.render(format or format_of(path) or "json"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that was saved as JSON."""
        from fxmend.diagnostics.render.json import parse

        try:
            document = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        return parse(document, origin=str(path))

    def __str__(self) -> str:
        return self.render("text").removesuffix("\n")

    def _repr_html_(self) -> str:
        from fxmend.diagnostics.render.html import framed

        return framed(self)


def joined(reports: Mapping[str, Report]) -> Report:
    """The reports of a program's methods, by name, as one."""
    every = reports.values()
    update = {
        field: tuple(
            item if name == item.method else item.model_copy(update={"method": name})
            for name, report in reports.items()
            for item in getattr(report, field)
        )
        for field in (
            "findings",
            "graph",
            "passes",
            "assumptions",
            "lifted",
            "quantization",
            "layers",
        )
    }
    for field in ("unchecked", "notes"):
        update[field] = tuple(dict.fromkeys(item for r in every for item in getattr(r, field)))
    costs = {name: report.cost for name, report in reports.items() if report.cost}
    return next(iter(every)).model_copy(update={**update, "cost": _slowest(costs)})


def _slowest(costs: Mapping[str, Cost]) -> Cost | None:
    if not costs:
        return None
    name = max(costs, key=lambda each: costs[each].milliseconds)
    lines = tuple(line.model_copy(update={"method": name}) for line in costs[name].lines)
    by_method = {method: cost.milliseconds for method, cost in costs.items()}
    return costs[name].model_copy(update={"lines": lines, "by_method": by_method})


def render(reports: Sequence[Report], format: Format) -> str:
    """One document that holds `reports`, one for each target."""
    if format not in get_args(Format):
        raise InputError(f"Unknown format {format!r}. Choose from {', '.join(get_args(Format))}.")
    # Lazy: the renderers import this module, and most calls need none of them.
    return importlib.import_module(f"fxmend.diagnostics.render.{format}").render(reports)


def format_of(path: str | os.PathLike[str]) -> Format | None:
    """The format that a file's suffix names."""
    formats: dict[str, Format] = {".txt": "text", **{f".{name}": name for name in get_args(Format)}}
    return formats.get(Path(path).suffix.lower())
