import math
from pathlib import Path

import pytest

from fxmend.diagnostics import Effect, Finding, Report, Source, Status, Target
from fxmend.diagnostics.finding import Remedy
from fxmend.diagnostics.report import (
    CpuOperator,
    GraphNode,
    OutputError,
    Partition,
    Placement,
    Unchecked,
    Verification,
)


def line_of(line, text, module, module_type):
    file = str(Path.cwd() / "stereo.py")
    return Source(
        file=file, line=line, function="forward", text=text, module=module, module_type=module_type
    )


@pytest.fixture
def crash():
    return Finding(
        code="COL002",
        effect=Effect.CRASH,
        message="unfold windows are dilated (dilation=2)",
        help="Use dilation 1.",
        source=line_of(41, "windows = F.unfold(x, 3, dilation=2, padding=2)", "up", "Upsampler"),
        nodes=("im2col",),
        operator="im2col, float32[1, 4, 6, 10] -> [1, 36, 60]",
        fix=Remedy(description="gathers the windows with strided slices"),
    )


@pytest.fixture
def diagnosed(crash):
    return Report(command="diagnose", target=Target.parse("qnn:SM8650@1.6.0"), findings=(crash,))


@pytest.fixture
def lowered(crash):
    """A report with every section filled in."""
    sort = line_of(57, "scores = x.sort().values", "head", "Head")
    conv = line_of(12, "x = self.conv(x)", "stem.conv", "Conv2d")
    fallback = Finding(
        code="CPU001",
        effect=Effect.CPU_FALLBACK,
        message="QNN has no sort",
        help="Use topk.",
        source=sort,
        nodes=("sort", "sort_1"),
    )
    shapes = "float32[1, 4, 6, 10] -> [1, 4, 6, 10]"

    def node(name, op, inputs, source, **facts):
        return GraphNode(name=name, op=op, inputs=inputs, shapes=shapes, source=source, **facts)

    return Report(
        command="lower",
        target=Target.parse("qnn:QCM6490:8a8w@1.6.0"),
        findings=(crash.model_copy(update={"status": Status.REPAIRED}), fallback),
        unchecked=tuple(Unchecked(code=c, reason="no values") for c in ("NUM001", "NUM002")),
        notes=("Calibrated on the example inputs.",),
        placement=Placement(
            delegate_calls={"QnnBackend": 2},
            cpu_kernels={"aten::sort": 2},
            partitions=(
                Partition(
                    backend="QnnBackend",
                    operators=3,
                    multiply_adds=6480,
                    bytes_in=720,
                    bytes_out=8640,
                    bytes_permuted=2_500_000,
                ),
                Partition(backend="QnnBackend", operators=1, bytes_in=8640, bytes_out=8640),
            ),
            cpu_operators=tuple(
                CpuOperator(op="aten.sort", reason="no builder", source=sort, node=name)
                for name in fallback.nodes
            ),
        ),
        verification=Verification(
            executed=True,
            how="executed on the x86 HTP emulator, not on a device",
            outputs=(
                OutputError(name="scores", db=41.26, required_db=20, quantization_db=33.5),
                OutputError(name="order", db=math.inf, required_db=20, quantization_db=18.0),
            ),
        ),
        graph=(
            GraphNode(name="x", op="input", shapes="float32[1, 3, 6, 10]"),
            node("conv2d", "aten.conv2d", ("x",), conv, partition=0, db=55.0),
            node("relu", "aten.relu", ("conv2d",), Source(module="stem"), partition=0, db=54.0),
            node("im2col", "aten.im2col", ("relu",), crash.source, partition=0, db=44.0),
            node("sort", "aten.sort", ("im2col",), sort, on_cpu=True),
            node("sort_1", "aten.sort", ("im2col",), sort, on_cpu=True),
            node("add", "aten.add", ("sort", "sort_1"), Source(), partition=1, db=41.3),
        ),
    )
