"""The warm parent of all workers: it pays for the imports once, and forks a worker on request."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn


def main() -> None:
    control, caller, scratch = Connection(int(sys.argv[1])), int(sys.argv[2]), Path(sys.argv[3])
    sys.path += [entry for entry in sys.argv[4:] if entry not in sys.path]

    def leave(*_: object) -> NoReturn:
        # The caller's socket closes a moment before the caller is gone.
        time.sleep(0.2)
        is_orphan = os.getppid() != caller
        shutil.rmtree(scratch.parent if is_orphan else scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
        raise SystemExit

    # The caller's own forks may hold the socket open after its death, so watch for that too.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == caller or leave())
    signal.signal(signal.SIGTERM, leave)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    try:
        _serve(control)
    finally:
        leave()


def _serve(control: Connection) -> None:
    try:
        from fxmend.lowering.compiler.jobs import warm_up

        warm_up()
    except Exception:
        control.send(traceback.format_exc())
        control.poll(None)
        return
    gc.freeze()
    control.send(None)
    with contextlib.suppress(EOFError):
        while True:
            if (pid := control.recv()) is not None:
                control.send(_end(pid))
                continue
            with socket.fromfd(control.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                jobs, log = socket.recv_fds(channel, 1, 2)[1]
            if (pid := os.fork()) == 0:
                control.close()
                _work(Connection(jobs), log)
            os.close(jobs)
            os.close(log)
            control.send(pid)


def _end(pid: int) -> int:
    """The worker's exit code; that of SIGSTOP where someone had stopped it."""
    state = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return -signal.SIGSTOP if state and state.si_code == os.CLD_STOPPED else code


def _work(jobs: Connection, log: int) -> NoReturn:
    from fxmend.lowering.compiler.jobs import outcome_of
    from fxmend.lowering.worker.channel import receive, send

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for stream in (1, 2):
            os.dup2(log, stream)
        while True:
            outcome = outcome_of(receive(jobs))
            ctypes.CDLL(None).fflush(None)
            send(jobs, outcome)
            del outcome
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # native teardown prints pages of leak warnings
