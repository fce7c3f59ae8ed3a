"""A lowered program, and running one."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only, tree_unflatten

from fxmend.diagnostics import FxmendError, InputError, Report
from fxmend.diagnostics.errors import only_own_errors
from fxmend.diagnostics.files import check_writable, write_whole
from fxmend.diagnostics.logs import explain_log
from fxmend.diagnostics.recipe import Recipe
from fxmend.lowering.backends.vulkan import BACKEND as VULKAN
from fxmend.lowering.compiler.jobs import Compile
from fxmend.lowering.worker.client import Lost, Task, retried, submit
from fxmend.lowering.worker.failure import Failure
from fxmend.lowering.worker.host import Host
from fxmend.lowering.worker.operators import kernels_for
from fxmend.passes.graph.capture import flat_inputs
from fxmend.passes.graph.draft import Draft, without_strings, written_placeholders
from fxmend.passes.graph.isolation import undisturbed, waiting
from fxmend.passes.graph.parameters import Parameters
from fxmend.passes.graph.tensors import dense_like
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Calls, Executor, Session, check_fit

_RUN_SECONDS = 3600


@dataclass(frozen=True)
class Lowered:
    """A `.pte`, and the report of how it was made."""

    buffer: bytes = field(repr=False)
    report: Report = field(repr=False)
    _drafts: Mapping[str, Draft] = field(repr=False)
    _compilation: Callable[[], Compile] = field(repr=False)
    _recipe: Recipe = field(repr=False)
    _open: Callable[[float], Session] = field(repr=False)
    companions: Mapping[str, str | bytes] = field(default_factory=dict, repr=False)
    """The files that the app needs with the program, such as `tokenizer.json`, by name."""

    @property
    def recipe(self) -> dict[str, Any]:
        """Every decision, as a JSON document that `lower(recipe=)` replays."""
        return self._recipe.model_dump(mode="json")

    @property
    def examples(self) -> dict[str, tuple[Any, ...]]:
        """The flat example inputs of each method that has some."""
        return {n: d.model.inputs for n, d in self._drafts.items() if d.model.inputs is not None}

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps(self.recipe, indent=2)
        # One line for each range, so that a change to one is a change to one line.
        write_whole(path, re.sub(r"\[\s+([-\d.e+]+),\s+([-\d.e+]+)\s+\]", r"[\1, \2]", text) + "\n")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program, and the files that `files_beside` names."""
        beside = self.files_beside(path)
        for each in beside:
            check_writable(each)
        write_whole(path, self.buffer)
        for each, content in beside.items():
            write_whole(each, content)

    def files_beside(self, path: str | os.PathLike[str]) -> dict[Path, str | bytes]:
        """Give the companions by their paths: for `model.pte`, `model.tokenizer.json` and so on."""
        return {Path(path).with_suffix(f".{name}"): text for name, text in self.companions.items()}

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Execute the first method, from its initial state. It is called as the model is."""
        return self.run_method(next(iter(self._drafts)), *args, **kwargs)

    def run_method(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        def once() -> Any:
            with self.session() as session:
                return session.run_method(method, *args, **kwargs)

        return retried(once)

    @only_own_errors
    def session(self) -> LoadedProgram:
        """The program, loaded once, so that its state lasts from call to call."""
        with _explained("The program cannot be loaded"):
            return LoadedProgram(self._open(_RUN_SECONDS), self._drafts)

    @functools.cached_property
    @only_own_errors
    def edge_programs(self) -> dict[str, ExportedProgram]:
        """Each method in the Edge dialect, delegates in place. The first use lowers them again."""
        from executorch import exir

        with _explained("The Edge program cannot be made"):
            saved = submit(Task("lower", self._compilation().saved_edge_programs), _RUN_SECONDS)
        kernels_for(read_pte(self.buffer).calls["cpu_kernels"]).load()
        with undisturbed():
            return {name: exir.load(io.BytesIO(data)) for name, data in saved.items()}

    @property
    def edge_program(self) -> ExportedProgram:
        return next(iter(self.edge_programs.values()))


class LoadedProgram:
    """Called as the model is. It holds a worker until it is closed, or collected.

    Threads may share it: their calls are made one after the other.
    """

    def __init__(self, session: Session, drafts: Mapping[str, Draft]) -> None:
        self._session, self._drafts = session, drafts
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _close_quietly, session)
        self._finalizer.atexit = False

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Execute the first method."""
        return self.run_method(next(iter(self._drafts)), *args, **kwargs)

    __call__ = run

    @only_own_errors
    def run_method(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method not in self._drafts:
            raise InputError(f"No method {method!r}. There are: {', '.join(self._drafts)}.")
        draft = self._drafts[method]
        program = draft.model.program
        inputs = without_strings(flat_inputs(program, args, kwargs))
        with self._in_use():
            outputs = self._session.call(method, inputs)
        own = without_strings(Parameters.of_program(program).flatten(args, kwargs))
        given = zip(draft.inputs, own, strict=True)
        # A program returns what it wrote to its inputs first.
        for tensor in (value for node, value in given if node in written_placeholders(draft)):
            tensor.detach().copy_(outputs.pop(0))
        return tree_unflatten(outputs, program.call_spec.out_spec)

    @only_own_errors
    def reset(self) -> None:
        """Give all state its first value again."""
        with self._in_use():
            self._session.reset()

    def close(self) -> None:
        """Give the worker back, once a call that is under way has ended."""
        with waiting(), self._lock:
            self._finalizer()

    def __enter__(self) -> LoadedProgram:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        # A thread that waits for the lock must not keep its holder from the graphs.
        with waiting(), self._lock, _explained("The program cannot be executed"):
            if not self._finalizer.alive:
                raise InputError(
                    "The session is closed, or a call has failed in it. Open a new one."
                )
            try:
                yield
            except (Failure, Lost, KeyboardInterrupt):
                self._finalizer()
                raise


def _close_quietly(session: Session) -> None:
    with contextlib.suppress(Failure, FxmendError):
        session.close()


def run_program(buffer: bytes, inputs: Sequence[Any], method: str = "forward") -> list[Any]:
    """Execute a `.pte` in the worker, on flat inputs."""
    return run_calls(buffer, [(method, inputs)])[0]


@only_own_errors
def run_calls(
    buffer: bytes, calls: Calls, device: Executor | None = None, seconds: float | None = None
) -> list[list[Any]]:
    """Execute methods in order on one loaded program."""
    file = read_pte(buffer := buffer if isinstance(buffer, bytes) else bytes(buffer))
    methods = {each.name: each for each in file.methods}
    for name, inputs in calls:
        if name not in methods:
            raise InputError(
                f"The program has no method {name!r}. Choose from {', '.join(methods)}."
            )
        check_fit(inputs, methods[name])
    dense = tree_map_only(Tensor, dense_like, list(calls))
    executor = device or (VULKAN.executor if "VulkanBackend" in file.backends else Host())
    if executor.why_not:
        raise FxmendError(f"The program cannot be executed: {executor.why_not}.")
    with _explained("The program cannot be executed"):
        return executor.run(buffer, dense, seconds or _RUN_SECONDS)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        known = [e for e in explain_log(failure.log) if not e.harmless]
        cause = f"\n{known[0].cause} {known[0].remedy}" if known else ""
        raise FxmendError(f"{what}: {failure}{cause}") from None
