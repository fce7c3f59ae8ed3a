"""Known errors are found in logs as people paste them, root cause first."""

import json
import textwrap
from pathlib import Path

import pytest

from fxmend import InputError
from fxmend.diagnostics.log_search import BLOCK_SIZE
from fxmend.diagnostics.logs import MAX_LOG_SIZE, explain_log, signatures
from fxmend.diagnostics.render import logs as render_logs

REPORTS = json.loads(Path(__file__).with_name("reported_logs.json").read_text())
LOGS = {
    **{report["id"] + "-reported": (report["log"], report["signature"]) for report in REPORTS},
    **{signature.id: (signature.example, signature.id) for signature in signatures()},
}
GOOD_RUN = """\
[INFO 2026-01-05 16:11:30,711 qnn_sdk_setup.py:60] [QNN] Using QNN SDK at /sdk (from QNN_SDK_ROOT)
[WARNING] Op aten.unbind.int was requested for preservation by partitioner.
[INFO 2026-01-05 16:11:34,924 qnn_partitioner.py:223] [QnnPartitioner] aten.relu.default | True
[ERROR] [Qnn ExecuTorch]:  <E> unexpected GraphHtpSettings option 66
[INFO] [Qnn ExecuTorch]: Destroy Qnn backend
"""


def ids(text):
    return [explanation.id for explanation in explain_log(text)]


def prefixed(prefix):
    """Wrapped first, so that the prefix lands inside the messages."""
    return lambda log: "\n".join(prefix + line for line in textwrap.wrap(log, 40))


def coloured(start, end):
    return lambda log: log.replace(" ", f"{end} {start}")


PASTES = {
    "plain": str,
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "unindented": lambda log: "\n".join(line.strip() for line in log.splitlines()),
    "one line": lambda log: log.replace("\n", " "),
    "cut mid-word": lambda log: "\n".join(log[i : i + 17] for i in range(0, len(log), 17)),
    "no-break spaces": lambda log: log.replace(" ", "\xa0"),
    "colours": coloured("\x1b[0;31m", "\x1b[m"),
    "colours without escape": coloured("[38;5;241m", "[0m"),
    "notebook file": lambda log: json.dumps(coloured("\x1b[1m", "\x1b[0m")(log).split("\n")),
    "utf-16": lambda log: log.encode("utf-16").decode(errors="replace"),
    "boxed": prefixed("│ "),
    "logcat": prefixed("09-27 03:31:40.854 28552 28862 E [Qnn ExecuTorch]: "),
    "brief logcat": prefixed("E/ExecuTorch( 4211): "),
    "android studio": prefixed("2025-10-25 13:16:45.898 12535-12564 ExecuTorch   com.app   E  "),
    "ci": prefixed("2025-10-25T13:16:45.1234567Z "),
    "pytest": prefixed("E   "),
    "amid a good run": lambda log: f"{GOOD_RUN}{log}\n{GOOD_RUN}",
}


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report["id"])
def test_a_public_report_gets_its_cause_first(report):
    first = explain_log(report["log"])[0]
    assert first.id == report["signature"]
    said = f"{first.cause} {first.remedy}".lower()
    assert any(word in said for word in report["must_mention"])


@pytest.mark.parametrize("paste", PASTES)
def test_every_error_survives_a_paste(paste):
    harmless = {signature.id for signature in signatures() if signature.role == "harmless"}
    missed = {
        name: found
        for name, (log, expected) in LOGS.items()
        if expected not in (found := ids(PASTES[paste](log)))[: None if expected in harmless else 1]
    }
    assert not missed


def test_patterns_keep_the_search_fast():
    for signature in signatures():
        for pattern in signature.patterns + signature.context:
            assert pattern.count("*") <= 1
            assert pattern[0] not in "*#"
            assert pattern.count("{") == pattern.count("}")


def test_a_good_run_is_all_harmless():
    explanations = explain_log(GOOD_RUN)
    assert [each.harmless for each in explanations] == [True, True]
    assert "harmless[qnn-unknown-graph-option]" in render_logs.render(explanations)


def test_harmless_lines_do_not_pass_for_the_cause_of_an_unknown_error():
    log = GOOD_RUN + "ValueError: something new"
    unknown = render_logs.render(explain_log(log), log).partition("not known")[2]
    assert "6 | ValueError: something new" in unknown and "option 66" not in unknown


def test_an_unknown_log_gets_its_likeliest_lines_and_no_request_for_more():
    error = "E 00:00:0{}.1 executorch:novel.cpp:12] Check failed (rank == 3): cannot frobnicate\n"
    log = "I 00:00:00.1 executorch:main.cpp:9] Loading\n" + error.format(1) + error.format(2)
    shown = render_logs.render(explain_log(log), log)
    assert shown.count("cannot frobnicate") == 1 and "\n2 | E 00:00:01" in shown
    assert "fxmend verify" in shown and "2>&1" not in shown and "Loading" not in shown


@pytest.mark.parametrize(
    "log",
    [
        "",
        "KeyError: 6",
        "TypeError: expected str, bytes or os.PathLike object, not NoneType",
        "CalledProcessError: Command '['cmake', '..']' returned non-zero exit status 1.",
        "AttributeError: 'NoneType' object has no attribute 'meta'",
        "ModuleNotFoundError: No module named 'torchvision'",
    ],
)
def test_a_common_error_from_elsewhere_is_not_known(log):
    assert explain_log(log) == ()
    assert render_logs.render(()).startswith("not known")


def test_a_refusal_explains_its_symptom_but_not_another_failure():
    refusal = "<E> Input[0] has incorrect Rank 6.\n<E> Failed to validate op aten_view\n"
    symptom = "RuntimeError: Node aten_view was not decomposed or delegated.\n"
    assert ids(symptom + refusal) == [
        "qnn-rank-too-high",
        "qnn-operator-refused",
        "preserved-but-not-delegated",
    ]
    assert ids(refusal + "No such file or directory: 'flatc'")[0] == "flatc-not-found"


def test_source_quoted_by_a_notebook_is_no_error():
    traceback = (
        '     33     assert stride == size, "im2col can only be converted when stride == size"\n'
        "---> 35     check(x)\n"
        '     36     raise RuntimeError(f"Missing out variants: {names}")\n'
        "AssertionError: block size is not integer"
    )
    assert ids(traceback) == ["unfold-leaves-remainder"]


def test_the_line_is_the_first_that_shows_the_error():
    error = "\x1b[31mBackend QnnBackend is not registered.\x1b[0m\r\n"
    (found,) = explain_log("10%\r20%\r\n\r\n" + error * 2)
    assert (found.line_number, found.line) == (3, "Backend QnnBackend is not registered.")
    assert found.kind == "device"


def test_a_long_line_is_shown_around_the_error():
    (found,) = explain_log("word " * 50_000 + "Missing out variants: x" + " word" * 50_000)
    assert "Missing out variants" in found.line
    assert len(found.line) < 400


@pytest.mark.parametrize("shift", [-30, -10, 0, 10])
def test_an_error_at_the_seam_of_two_blocks_is_found(shift):
    before = ("x" * 63 + "\n") * (BLOCK_SIZE // 32)
    before = (before + "y" * 64)[: 2 * BLOCK_SIZE + shift]
    (found,) = explain_log(before + "Missing out variants: {}\nmore")
    assert found.line_number == before.count("\n") + 1


def test_tens_of_megabytes():
    repeats = 30_000_000 // len(GOOD_RUN)
    first = explain_log(GOOD_RUN * repeats + "Unhandled dtype Half")[0]
    assert (first.id, first.line_number) == ("kernel-lacks-dtype", repeats * 5 + 1)


def test_a_log_over_the_limit_is_refused():
    with pytest.raises(InputError, match="256 MiB"):
        explain_log(" " * (MAX_LOG_SIZE + 1))


def test_a_log_cannot_steer_the_terminal():
    shown = render_logs.render(explain_log("\x1b]0;title\x07 [bold]Unhandled dtype\x9b2J\rHalf"))
    assert "[bold]Unhandled dtype" in shown
    assert shown.replace("\n", "").isprintable()
