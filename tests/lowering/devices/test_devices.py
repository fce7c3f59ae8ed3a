"""Programs are executed by a runner, here and through adb."""

import copy
import re
import shlex
import subprocess
import time

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import fxmend
from cases.founding import stereo_upsampler_dilated
from fxmend import FxmendError, InputError, ToolchainError
from fxmend.cli import app
from fxmend.lowering.devices.choice import runner_on
from fxmend.lowering.lowered import run_calls
from support import FP16, build, db, module, run

RUNNERS = {"xnnpack": "executor_runner", FP16: "qnn_executor_runner"}
X = torch.linspace(-1, 1, 6)


@pytest.fixture(scope="module")
def doubling():
    model = module(lambda x: x + x)
    return model, fxmend.lower(model, X, "xnnpack").buffer


@pytest.mark.parametrize("target", RUNNERS)
def test_a_runner_verifies_and_times_a_program(target, runners):
    model, inputs = build(stereo_upsampler_dilated)
    lowered = fxmend.lower(model, inputs, target, device=f"runner:{runners / RUNNERS[target]}")
    verification, later = lowered.report.verification, torch.randn_like(inputs[0])
    assert lowered.report.ok and RUNNERS[target] in verification.how
    assert verification.call_ms["forward"] > 0 and "a call takes" in str(lowered.report)
    assert db(run(model, (later,)), lowered.run(later)) > 50


@pytest.mark.parametrize("target", RUNNERS)
def test_state_lasts_on_a_runner(target, runners):
    model = module(lambda m, x: (m.total.add_(x) * 2, x.argmax()), total=nn.Buffer(torch.ones(6)))
    lowered = fxmend.lower(model, X, target, device=f"runner:{runners / RUNNERS[target]}")
    twin, calls = copy.deepcopy(model), torch.randn(3, 6)
    want = [run(twin, (x,)) for x in calls]
    with lowered.session() as session:
        assert db(want, [session(x) for x in calls]) > 50
        session.reset()
        assert db(want[0], session(calls[0])) > 50


def test_methods_layouts_and_types_reach_the_runner(runners):
    image = torch.randn(1, 3, 4, 5).to(memory_format=torch.channels_last)
    models = {"a $b": module(F.relu), "count": module(lambda i, keep: (i * keep, keep))}
    inputs = {"a $b": (image,), "count": (torch.arange(3), torch.tensor([True, False, True]))}
    lowered = fxmend.lower(models, inputs, "portable", device=f"runner:{runners}/executor_runner")
    for name, model in models.items():
        torch.testing.assert_close(lowered.run_method(name, *inputs[name]), model(*inputs[name]))


def test_a_runner_finds_a_wrong_program(runners, doubling):
    device = f"runner:{runners}/executor_runner"
    assert not fxmend.verify(module(lambda x: x * 3), doubling[1], [(X,)], device=device).ok


def test_only_qnns_runner_takes_a_smaller_dynamic_input(runners):
    shapes = ({0: torch.export.Dim("n", max=9)},)
    buffer = fxmend.lower(nn.ReLU(), X, "portable", dynamic_shapes=shapes).buffer
    with pytest.raises(InputError, match=r"only at its largest size, \[9\]"):
        run_calls(buffer, [("forward", [X])], runner_on(f"runner:{runners}/executor_runner", None))
    device = runner_on(f"runner:{runners}/qnn_executor_runner", None)
    torch.testing.assert_close(run_calls(buffer, [("forward", [X])], device), [[X.relu()]])


def test_the_time_leaves_the_first_call_out(scripted, doubling):
    times = (f"echo Iteration {n} of 4: {ms} ms" for n, ms in enumerate((900, 1, 2, 3), 1))
    device = runner_on(f"runner:{scripted('; '.join(('cp in-0 out-0.bin', *times)))}", None)
    run_calls(doubling[1], [("forward", [X])], device)
    assert device.milliseconds(doubling[1], "forward") == 2


def test_a_stream_is_checked_in_a_few_starts_of_the_runner(runners, scripted, tmp_path):
    real = shlex.quote(f"{runners}/executor_runner")
    counting = scripted(f'echo >> {tmp_path}/starts; exec {real} "$@"')
    model = module(lambda m, x: m.mean.lerp_(x, 0.5) * 2, mean=nn.Buffer(torch.zeros(6)))
    samples = [(x,) for x in torch.randn(40, 6)]
    buffer = fxmend.lower(model, X, "xnnpack", verify=False).buffer
    assert fxmend.verify(model, buffer, samples, device=f"runner:{counting}").ok
    assert len((tmp_path / "starts").read_text()) < 20


def test_a_runner_loads_external_weights(runners):
    model, device = nn.Linear(6, 8).eval(), f"runner:{runners}/executor_runner"
    lowered = fxmend.lower(model, X, "xnnpack", external_weights=True, device=device)
    assert "exactly as the verified program" in lowered.report.notes[-1]


@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        ("echo Backend XnnpackBackend is not registered.; exit 1", ToolchainError, "has no Xnn"),
        (
            "echo unknown command line flag \\'server_mode\\'; exit 1",
            ToolchainError,
            "1.4 or later",
        ),
        ("kill -SEGV $$", FxmendError, r"died \(SIGSEGV\)"),
        (": > out-0.bin", ToolchainError, "wrote 0 bytes of an output of 24"),
        (b"\x7fELF\x02\x01\x01" + bytes(57), ToolchainError, "does not start"),
    ],
)
def test_a_runner_that_fails_is_named(content, error, cause, scripted, doubling):
    with pytest.raises(error, match=cause):
        run_calls(doubling[1], [("forward", [X])], runner_on(f"runner:{scripted(content)}", None))


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ({"device": "phone"}, "Unknown device 'phone'"),
        ({"device": "runner:nowhere"}, "no runner at"),
        ({"device": f"runner:{__file__}"}, "not executable"),
        ({"runner": __file__}, "the device is not adb"),
        ({"device": "adb"}, "needs a runner"),
        ({"device": "adb", "verify": False}, "executes nothing"),
    ],
)
def test_a_bad_device_is_refused(where, cause, phone):
    with pytest.raises(InputError, match=cause):
        fxmend.lower(module(F.relu), X, "xnnpack", **where)


def left_on(phone):
    return sorted(path.name.partition("-")[0] for path in (phone / "tmp").glob("fxmend/*"))


def test_a_phone_gets_the_libraries_once_and_is_cleaned_up(phone, runners, sdk, monkeypatch):
    model, inputs = build(stereo_upsampler_dilated)
    buffer = fxmend.lower(model, inputs, FP16).buffer
    where = {"device": "adb", "runner": runners / "qnn_executor_runner"}
    with pytest.raises(ToolchainError, match="Point QNN_SDK_ROOT"):
        fxmend.verify(model, buffer, [inputs], **where)
    monkeypatch.setenv("QNN_SDK_ROOT", str(sdk))
    for _ in range(2):
        report = fxmend.verify(model, buffer, [inputs], **where)
        assert report.ok and report.verification.call_ms, report.findings
        assert report.verification.how == "executed on Stand-in (R5C1, SM8650)"
    assert (phone / "calls").read_text().count("libQnnHtpV75Skel.so") == 1
    assert left_on(phone) == ["tools"]


def test_the_command_line_runs_on_a_phone(phone, runners, doubling, tmp_path):
    (tmp_path / "a; b.pte").write_bytes(doubling[1])
    torch.save([(X,), (X + 1,)], tmp_path / "calls.pt")
    line = ["run", tmp_path / "a; b.pte", "--sequence", tmp_path / "calls.pt"]
    line += ["--device", "adb:R5C1", "--runner", runners / "executor_runner"]
    result = CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False)
    assert re.findall(r"max (\S+)", result.stdout) == ["2", "4"], result.output
    assert (phone / "calls").read_text().count("sh run.sh") == 2  # once more, to time a call


def test_another_chip_is_refused_before_any_work(phone, runners):
    steps, where = [], {"device": "adb", "runner": runners / "qnn_executor_runner"}
    with pytest.raises(InputError, match="has the chip SM8650, and the program is for SM8550"):
        fxmend.lower(module(F.relu), X, "qnn:SM8550", progress=steps.append, **where)
    assert not steps and not left_on(phone)


@pytest.mark.parametrize(
    ("file", "content", "device", "cause"),
    [
        ("devices", "A\tdevice\nB\tdevice\n", "adb", "several devices: A, B"),
        ("devices", "A\tdevice\n", "adb:B", "no device B. It finds A"),
        ("devices", "A\tunauthorized\r\n", "adb", "allow USB debugging"),
        ("devices", "A\tno permissions (udev); see [x]\n", "adb", "udev rule"),
        ("full", "", "adb", "storage of R5C1 is full"),
        ("vanishes", "", "adb", "R5C1 is gone"),
    ],
)
def test_a_phone_that_fails_is_named(file, content, device, cause, phone, runners, doubling):
    (phone / file).write_text(content)
    with pytest.raises(ToolchainError, match=cause):
        fxmend.verify(*doubling, [(X,)], device=device, runner=runners / "executor_runner")
    assert file == "vanishes" or not left_on(phone)


@pytest.mark.parametrize("on_phone", [False, True])
def test_a_hung_runner_is_ended(on_phone, phone, scripted, doubling, tmp_path):
    runner = scripted(f"echo $$ > {tmp_path}/pid; exec sleep 600")
    device = runner_on("adb", runner) if on_phone else runner_on(f"runner:{runner}", None)
    with pytest.raises(FxmendError, match="no answer in 1 s"):
        run_calls(doubling[1], [("forward", [X])], device, 1)
    pid = int((tmp_path / "pid").read_text())
    for _ in range(100):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            break
        time.sleep(0.1)
    else:
        pytest.fail("the runner still runs")
    assert "run" not in left_on(phone)


def test_real_adb_with_no_device(tmp_path, monkeypatch, doubling):
    """The server is the test's own, and looks for no emulator, USB device or network service."""
    socket = tmp_path / "adb"
    own = {"ADB_SERVER_SOCKET": f"localfilesystem:{socket}", "HOME": str(tmp_path)}
    for name, value in (own | dict.fromkeys(("ADB_EMU", "ADB_USB", "ADB_MDNS"), "0")).items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen(["adb", "nodaemon", "server"], stderr=subprocess.DEVNULL) as server:
        try:
            while not socket.exists():
                assert server.poll() is None
                time.sleep(0.05)
            for device in ("adb", "adb:R5C1"):
                with pytest.raises(ToolchainError, match="adb finds no device"):
                    fxmend.verify(*doubling, [(X,)], device=device, runner=__file__)
        finally:
            server.kill()
