"""The worker under abuse, and lowering from threads, forks and scripts of any kind."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fxmend
from cases.jobs import SignalOnce, Spin, WhoAmI
from fxmend.lowering.toolchain.find import worker_environment
from fxmend.lowering.worker import client
from fxmend.lowering.worker.client import submit
from fxmend.lowering.worker.failure import Failure
from fxmend.lowering.worker.shelf import Shelf, page_out
from support import FP16, db, run


def lowers_right(target="xnnpack", **options):
    model, x = nn.Linear(4, 3).eval(), torch.linspace(-1, 1, 8).view(2, 4)
    lowered = fxmend.lower(model, x, target, **options)
    return not lowered.report.findings and db(run(model, (x,)), lowered.run(x)) > 50


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    return True


def test_an_idle_worker_that_was_killed_is_replaced():
    pid = submit(WhoAmI(), 60)
    os.kill(pid, signal.SIGKILL)
    assert lowers_right()
    assert submit(WhoAmI(), 60) != pid


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_job_is_done_again_where_its_worker_was_killed_or_stopped(sign, tmp_path):
    first = submit(WhoAmI(), 60)
    assert submit(SignalOnce(sign, tmp_path / "sent"), 3) != first
    assert is_gone(first)


def test_a_stopped_worker_does_not_block_a_large_job():
    first = submit(WhoAmI(), 60)
    os.kill(first, signal.SIGSTOP)
    assert submit(WhoAmI(bytes(10**7)), 3) != first


def test_a_segfault_and_a_hang_are_failures(tmp_path):
    with pytest.raises(Failure, match=r"died \(SIGSEGV\)"):
        submit(SignalOnce(signal.SIGSEGV, tmp_path / "sent"), 60)
    pid = submit(WhoAmI(), 60)
    with pytest.raises(Failure, match=r"no answer in 0\.5 s"):
        submit(Spin(tmp_path / "pid"), 0.5)
    assert is_gone(pid)


def test_a_killed_server_is_replaced():
    worker, server = submit(WhoAmI(), 60), client.start()
    server.process.kill()
    server.process.wait()
    assert lowers_right()
    assert is_gone(worker) and not server.scratch.exists()


def test_two_threads_lower_at_once_and_leave_the_warning_filters():
    together = threading.Barrier(2)

    def lower(target):
        together.wait()
        return lowers_right(target)

    assert lowers_right()
    filters = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lower, [FP16, "xnnpack"])) == [True, True]
    assert warnings.filters == filters


@contextlib.contextmanager
def script(source, folder, from_stdin):
    """A process that runs `source`, which has no `__main__` guard, with a temporary folder."""
    (folder / "tmp").mkdir()
    (folder / "script.py").write_text(textwrap.dedent(source))
    imports = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    paths = {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": os.pathsep.join(imports)}
    with (
        (folder / "script.py").open() as stdin,
        subprocess.Popen(
            [sys.executable, "-" if from_stdin else "script.py"],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=os.environ | paths,
            # A test runner in the background may have inherited an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def leftovers(folder):
    return list((folder / "tmp").glob("fxmend-*"))


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_end_of_a_script_leaves_no_process_and_no_file(sign, tmp_path):
    source = """
        from pathlib import Path
        from cases.jobs import Spin
        from fxmend.lowering.worker.client import submit
        from fxmend.lowering.worker.shelf import Shelf
        import torch
        (shelf := Shelf()).put(torch.ones(9))
        submit(Spin(Path("pid").absolute()), 600)
    """
    with script(source, tmp_path, from_stdin=False) as process:
        wait_until(lambda: (tmp_path / "pid").exists() or process.poll() is not None)
        worker = int((tmp_path / "pid").read_text())
        server = os.getpgid(worker)
        assert len(leftovers(tmp_path)) == 1
        process.send_signal(sign)
        errors = process.communicate()[1]
        assert process.returncode != 0
        assert errors.splitlines()[-1:] == (["KeyboardInterrupt"] if sign == signal.SIGINT else [])
    wait_until(lambda: is_gone(worker) and is_gone(server))
    assert leftovers(tmp_path) == []


def test_a_later_run_clears_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    source = """
        import sys, time
        from fxmend.lowering.worker.scratch import scratch
        print(scratch(), flush=True)
        time.sleep(600)
    """
    with script(source, tmp_path, from_stdin=False) as killed:
        folder = Path(killed.stdout.readline().strip())
        command = [sys.executable, "-c", textwrap.dedent(source).replace("600", "0")]
        environment = os.environ | {"TMPDIR": str(folder.parent)}
        subprocess.run(command, env=environment, check=True)
        assert leftovers(tmp_path) == [folder]
        killed.kill()
        killed.wait()
        subprocess.run(command, env=environment, check=True)
    assert leftovers(tmp_path) == []


def test_a_notebook_lowers_silently_with_its_own_rule_beside_another_process(tmp_path):
    source = """
        import socket, torch, fxmend
        socket.setdefaulttimeout(5)

        class NoSilu(fxmend.Rule):
            "Spell SiLU out."
            code: str = "OWN001"
            ops: frozenset = frozenset({torch.ops.aten.silu})
            effect: fxmend.Effect = fxmend.Effect.CRASH
            remedy: str = "spells it out"

            def check(self, call):
                return fxmend.Violation("a SiLU")

            @staticmethod
            def fix(x):
                return x * x.sigmoid()

        class Own(torch.nn.Module):
            def forward(self, x):
                return torch.nn.functional.silu(x)

        x = torch.linspace(-2, 2, 16)
        lowered = fxmend.lower(Own(), x, "qnn:SM8650:8a8w", rules=[NoSilu()])
        print(*(f"{f.code} {f.status}" for f in lowered.report.findings))
        print(torch.allclose(lowered.run(x), Own()(x), atol=0.05))
    """
    with script(source, tmp_path, from_stdin=True) as process:
        wait_until(lambda: leftovers(tmp_path) or process.poll() is not None)
        assert lowers_right(FP16)
        assert process.communicate() == ("OWN001 repaired\nTrue\n", "")
    assert leftovers(tmp_path) == []


def test_the_users_own_qnn_quantizer_and_compiler_specs(tmp_path, monkeypatch):
    source = """
        import torch, fxmend
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils
        from fxmend.runtime import read_pte

        quantizer = QnnQuantizer()
        quantizer.set_default_quant_config(QuantDtype.use_16a8w)
        specs = utils.generate_qnn_executorch_compiler_spec(
            QcomChipset.SM8550, utils.generate_htp_compiler_spec(use_fp16=False)
        )
        lowered = fxmend.lower(
            torch.nn.ReLU(), torch.linspace(-1, 1, 1000), "qnn:SM8550:8a8w",
            quantizer=quantizer, compiler_specs=specs,
        )
        delegate = read_pte(lowered.buffer).methods[0].delegates[0]
        print(delegate.soc, lowered.report.verification.quantization_db > 70)
    """
    environment = worker_environment(tmp_path)
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        for name in ("QNN_SDK_ROOT", "LD_LIBRARY_PATH"):
            patch.setenv(name, environment[name])
        printed, errors = stack.enter_context(script(source, tmp_path, False)).communicate()
    assert printed.splitlines()[-1:] == ["SM8550 True"], errors


def test_mapped_weights_keep_their_values_when_their_memory_is_given_back():
    shelf, weight = Shelf(), torch.randn(2**16)
    kept, written = (shelf.get(shelf.put(weight)) for _ in range(2))
    written += 1
    page_out()
    assert torch.equal(kept, weight)
    assert torch.equal(written, weight + 1)
