"""Run a job in a worker, with a time limit and a captured log."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from fxmend.diagnostics import ToolchainError
from fxmend.lowering.toolchain.find import worker_environment
from fxmend.lowering.toolchain.unfit import explained
from fxmend.lowering.worker.channel import receive, send, socket_of
from fxmend.lowering.worker.failure import Failure, Stage
from fxmend.lowering.worker.scratch import scratch
from fxmend.passes.graph.capture import log
from fxmend.passes.graph.isolation import waiting

T_co = TypeVar("T_co", covariant=True)
_STARTUP_SECONDS = 600
_ANSWER_SECONDS = 60
_SETTINGS = ("QNN_SDK_ROOT", "FLATC_EXECUTABLE", "PATH")
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGSTOP)


class Job(Protocol[T_co]):
    @property
    def stage(self) -> Stage: ...

    def run(self) -> T_co: ...


class Task(Generic[T_co]):
    """A job that calls a function, which the worker imports by its name."""

    def __init__(self, stage: Stage, function: Callable[..., T_co], *arguments: Any) -> None:
        self.stage, self.run = stage, functools.partial(function, *arguments)


class Lost(ToolchainError):
    """The worker or its server was killed or stopped, through no fault of the job."""

    def __init__(self) -> None:
        super().__init__("The worker process is killed. The machine may be out of memory.")


class _Server:
    """The process that forks workers. Forking is what makes a crash cheap to recover from."""

    def __init__(self) -> None:
        self.owner, self.settings = os.getpid(), _settings()
        self.scratch = Path(tempfile.mkdtemp(prefix="server-", dir=scratch()))
        self.control, theirs = Pipe()
        self.idle: list[Worker] = []
        self.lock = threading.Lock()
        self.is_warm = False
        start = "from fxmend.lowering.worker.server import main; main()"
        arguments = [str(theirs.fileno()), str(self.owner), str(self.scratch)]
        paths = [str(Path(entry).absolute()) for entry in sys.path]
        with theirs, (self.scratch / "server.log").open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", start, *arguments, *paths],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.scratch,
                env=worker_environment(self.scratch),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self.stop)

    @property
    def is_usable(self) -> bool:
        mine = self.owner == os.getpid() and self.settings == _settings()
        return mine and not self.control.closed and self.process.poll() is None

    @contextlib.contextmanager
    def talking(self) -> Iterator[Any]:
        """An exchange that is cut short leaves the socket in an unknown state, so it ends all."""
        with self.lock:
            try:
                if not self.is_warm:
                    ready = self.control.poll(_STARTUP_SECONDS)
                    if problem := self.control.recv() if ready else "It did not start in time.":
                        log.debug(problem)
                        raise explained("ExecuTorch cannot be started", problem)
                    self.is_warm = True
                _limit(self.control, _ANSWER_SECONDS)
                yield self.control
            except BaseException as error:
                self.stop()
                if isinstance(error, EOFError | OSError):
                    raise Lost from None
                raise

    def idle_worker(self) -> Worker | None:
        while True:
            with self.lock:
                worker = self.idle.pop() if self.idle else None
            # An idle worker says nothing, so what can be read is its end.
            if worker is None or not worker.jobs.poll():
                return worker
            worker.end()

    def stop(self) -> None:
        if self.owner == os.getpid() and not self.control.closed:
            self.control.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            shutil.rmtree(self.scratch, ignore_errors=True)


class Worker:
    def __init__(self, server: _Server) -> None:
        self.server = server
        self.jobs, theirs = Pipe()
        with theirs, server.talking() as control:
            self.log = tempfile.TemporaryFile("a+b", dir=server.scratch)  # noqa: SIM115
            control.send(None)
            with socket_of(control) as channel:
                socket.send_fds(channel, [b"+"], [theirs.fileno(), self.log.fileno()])
            self.pid = control.recv()

    @waiting()
    def run(self, job: Job[T_co], seconds: float) -> T_co:
        self.log.truncate(0)
        try:
            send(self.jobs, job, seconds)
            outcome = receive(self.jobs, seconds)
        except (EOFError, OSError) as error:
            output, status = self.output(), self.end()
            if isinstance(error, TimeoutError) and status != -signal.SIGSTOP:
                message = f"there was no answer in {round(seconds, 2):g} s"
                raise Failure(job.stage, "hang", message, log=output) from None
            if status in _FROM_OUTSIDE:
                raise Lost from None
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise Failure(job.stage, "abort", f"the process died ({cause})", log=output) from None
        except BaseException:
            with contextlib.suppress(Lost):
                self.end()
            raise
        output = self.output()
        if isinstance(outcome, Failure):
            # A failed lowering leaves state behind in ExecuTorch, so this worker is spent.
            self.end()
            outcome.log += output
            raise outcome
        return outcome

    def release(self) -> None:
        if not self.jobs.closed:
            self.server.idle.append(self)

    def output(self) -> str:
        self.log.seek(0)
        if text := self.log.read().decode(errors="replace"):
            log.debug(text)
        return text

    def end(self) -> int:
        self.jobs.close()
        self.log.close()
        with self.server.talking() as control:
            control.send(self.pid)
            return int(control.recv())


def _limit(connection: Connection, seconds: float) -> None:
    """Have a read or a write that stalls for this long raise `BlockingIOError`."""
    interval = struct.pack("ll", *divmod(int(min(seconds, 1e9) * 1e6) + 1, 10**6))
    with socket_of(connection) as channel:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            channel.setsockopt(socket.SOL_SOCKET, option, interval)


_server: _Server | None = None
_starting = threading.Lock()


def _settings() -> list[str | None]:
    return [os.environ.get(name) for name in _SETTINGS]


def start() -> _Server:
    """Have the server warm up, without waiting for it."""
    global _server
    with _starting:
        if _server is None or not _server.is_usable:
            if _server:
                _server.stop()
            _server = _Server()
        return _server


@waiting()
def lease() -> Worker:
    """A worker that serves nobody else until it is released."""
    server = start()
    return server.idle_worker() or Worker(server)


def end_idle_workers() -> None:
    """Have the next job start in a new worker."""
    while worker := start().idle_worker():
        worker.end()


def retried(work: Callable[[], T_co]) -> T_co:
    """Do `work` again where its worker was lost."""
    for _ in range(2):
        with contextlib.suppress(Lost):
            return work()
    return work()


def submit(job: Job[T_co], seconds: float) -> T_co:
    """The job's result, or its `Failure` raised."""

    def once() -> T_co:
        outcome = (worker := lease()).run(job, seconds)
        if getattr(outcome, "spends_worker", False):
            worker.end()
        worker.release()
        return outcome

    return retried(once)
