import math

import pytest

from fxmend.diagnostics import InputError, Source, Status
from fxmend.diagnostics.finding import Remedy
from fxmend.diagnostics.needs import AppNeeds
from fxmend.diagnostics.report import Assumption, OutputError, Partition, Verification, render


def with_finding(report, **changes):
    return report.model_copy(update={"findings": (report.findings[0].model_copy(update=changes),)})


def test_a_finding_shows_the_users_line_and_the_way_out(diagnosed):
    assert str(diagnosed).splitlines() == [
        "will fail: by the rules alone; nothing was executed",
        "",
        "crash[COL002]: unfold windows are dilated (dilation=2)",
        "  --> stereo.py:41, in Upsampler (model.up)",
        "   |",
        "41 |     windows = F.unfold(x, 3, dilation=2, padding=2)",
        "   |",
        "   = node: im2col, float32[1, 4, 6, 10] -> [1, 36, 60]",
        "   = fix: `fxmend repair` gathers the windows with strided slices (exact)",
        "   = help: Use dilation 1.",
        "",
        "failed: diagnose for qnn:SM8650:fp16@1.6.0: 1 crash",
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"nodes": tuple(f"n{i}" for i in range(12))}, "12 nodes in all (n1, n2, n3, ...)"),
        ({"certain": False}, "this may happen"),
        ({"certain": False}, "possible crash[COL002]"),
        ({"fix": Remedy(description="clamps", exact=False)}, "clamps (approximate"),
        ({"status": Status.NOT_REPAIRED}, "crash[COL002] (not repaired)"),
        ({"status": Status.MOVED_TO_CPU}, ": 1 moved to the CPU"),
        ({"method": "decode"}, "(model.up), method decode"),
        ({"message": "[red]x[/] \x1b[2J"}, r"[red]x[/] \x1b[2J"),
    ],
)
def test_details_of_a_finding(diagnosed, changes, expected):
    assert expected in str(with_finding(diagnosed, **changes))


def test_a_help_that_repeats_the_fix_is_left_out(diagnosed, crash):
    text = str(with_finding(diagnosed, help=f"`fxmend repair` {crash.fix.description}."))
    assert text.count("strided slices") == 1


def test_a_finding_without_a_source_points_nowhere(diagnosed):
    assert "-->" not in str(with_finding(diagnosed, source=Source()))


def test_the_facts_of_a_lowered_program(lowered):
    lines = [" ".join(line.split()) for line in str(lowered).splitlines()]
    assert lines[lines.index("= help: Use topk.") + 2 :] == [
        "placement: 66.6% of operators and 100% of multiply-adds delegated, in 2 partitions",
        "# method backend operators multiply-adds in out permuted",
        "0 forward QnnBackend 3 6,480 720 B 8.6 kB 2.5 MB",
        "1 forward QnnBackend 1 0 8.6 kB 8.6 kB 0 B",
        "on the CPU: aten.sort x2: no builder",
        "--> stereo.py:57, in Head (model.head)",
        "CPU kernels in the program: aten::sort x2",
        "",
        "verification: executed on the x86 HTP emulator, not on a device",
        "output program vs q/dq graph required q/dq graph vs float model",
        "scores 41.3 dB 20.0 dB 33.5 dB",
        "order identical 20.0 dB 18.0 dB",
        "",
        "not checked: NUM001, NUM002: no values",
        "note: Calibrated on the example inputs.",
        "",
        "ok: lower for qnn:QCM6490:8a8w@1.6.0: 1 cpu-fallback; 1 repaired",
    ]


def test_nearly_all_is_not_shown_as_all(lowered):
    partitions = (Partition(backend="QnnBackend", operators=100_000),)
    placement = lowered.placement.model_copy(update={"partitions": partitions})
    assert "99.9% of operators" in str(lowered.model_copy(update={"placement": placement}))


def test_an_output_of_nans_is_marked(diagnosed):
    output = OutputError(name="y", db=math.nan, required_db=40)
    verification = Verification(executed=True, how="executed", outputs=(output,))
    text = str(diagnosed.model_copy(update={"verification": verification}))
    assert "program vs model" in text
    assert "no match (too low)" in text


def test_several_targets_end_in_a_table(diagnosed, lowered):
    assert render([diagnosed, lowered], "text").splitlines()[-3:] == [
        "target                  outcome  findings",
        "qnn:SM8650:fp16@1.6.0   failed   1 crash",
        "qnn:QCM6490:8a8w@1.6.0  ok       1 cpu-fallback; 1 repaired",
    ]


def test_an_unknown_format_is_refused(diagnosed):
    with pytest.raises(InputError, match="Choose from text, json, sarif, html"):
        diagnosed.render("pdf")


def test_the_verdict_comes_first(lowered):
    verification = lowered.verification.model_copy(update={"samples": 8})
    report = lowered.model_copy(update={"verification": verification, "app": AppNeeds(size=61_700)})
    assert str(report).splitlines()[:2] == [
        "right: 41.3 dB at worst on 8 samples; executed on the x86 HTP emulator, not on a device",
        "  66.6% of operators and 100% of multiply-adds delegated, in 2 partitions; 61.7 kB",
    ]
    unchecked = Verification(executed=False, how="lowered, not executed: no runtime")
    assert str(report.model_copy(update={"verification": unchecked})).startswith("not verified: ")


def test_what_repeats_in_each_layer_is_shown_once(lowered, crash):
    assumptions = [
        Assumption(text=f"`t{i}` is below {i}.5", source=crash.source) for i in range(30)
    ]
    placement = lowered.placement.model_copy(
        update={"partitions": lowered.placement.partitions * 30}
    )
    text = str(lowered.model_copy(update={"assumptions": assumptions, "placement": placement}))
    assert text.count("assumes") == 1 and "and 29 more on this line" in text
    assert text.count("QnnBackend") == 8 and "and 52 more" in text
