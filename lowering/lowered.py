"""A lowered program, and running one."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.export._tree_utils import reorder_kwargs
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from fxmend.diagnostics import FxmendError, InputError, Report
from fxmend.diagnostics.errors import only_own_errors
from fxmend.diagnostics.files import write_whole
from fxmend.diagnostics.logs import explain_log
from fxmend.diagnostics.recipe import Recipe
from fxmend.diagnostics.wording import counted
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile, LowerToEdge
from fxmend.lowering.verification.samples import Sample, answers
from fxmend.lowering.worker.client import retried, submit
from fxmend.lowering.worker.host import Host
from fxmend.passes.graph.capture import flat_inputs
from fxmend.passes.graph.draft import Draft, without_strings, written_placeholders
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.tensors import dense_like
from fxmend.runtime.codes import from_codes, to_codes
from fxmend.runtime.pte.reader import Method, read_pte

_RUN_SECONDS = 3600


@dataclass(frozen=True)
class Lowered:
    """A `.pte`, and the report of how it was made."""

    buffer: bytes = field(repr=False)
    report: Report = field(repr=False)
    _drafts: Mapping[str, Draft] = field(repr=False)
    _compilation: Compile = field(repr=False)
    _recipe: Recipe = field(repr=False)

    @property
    def recipe(self) -> dict[str, Any]:
        """Every decision, as a JSON document that `lower(recipe=)` replays."""
        return self._recipe.model_dump(mode="json")

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps(self.recipe, indent=2)
        # One line for each range, so that a change to one is a change to one line.
        write_whole(path, re.sub(r"\[\s+([-\d.e+]+),\s+([-\d.e+]+)\s+\]", r"[\1, \2]", text) + "\n")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(path, self.buffer)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Execute the first method, from its initial state. It is called as the model is."""
        return self.run_method(next(iter(self._drafts)), *args, **kwargs)

    @only_own_errors()
    def run_method(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method not in self._drafts:
            raise InputError(f"No method {method!r}. There are: {', '.join(self._drafts)}.")
        draft = self._drafts[method]
        program = draft.model.program
        inputs = without_strings(flat_inputs(program, args, kwargs))
        in_file = next(each for each in read_pte(self.buffer).methods if each.name == method)
        outputs = from_codes(run_program(self.buffer, to_codes(inputs, in_file), method), in_file)
        keywords = reorder_kwargs(kwargs, program.call_spec.in_spec)
        given = zip(draft.inputs, without_strings(tree_leaves((args, keywords))), strict=True)
        # A program returns what it wrote to its inputs first.
        for tensor in (value for node, value in given if node in written_placeholders(draft)):
            tensor.detach().copy_(outputs.pop(0))
        return tree_unflatten(outputs, program.call_spec.out_spec)

    @functools.cached_property
    @only_own_errors()
    def edge_programs(self) -> dict[str, ExportedProgram]:
        """Each method in the Edge dialect, delegates in place. The first use lowers them again."""
        from executorch import exir

        with _explained("The Edge program cannot be made"):
            saved = submit(LowerToEdge(self._compilation), _RUN_SECONDS)
        with undisturbed():
            return {name: exir.load(io.BytesIO(data)) for name, data in saved.items()}

    @property
    def edge_program(self) -> ExportedProgram:
        return next(iter(self.edge_programs.values()))


@only_own_errors()
def run_program(buffer: bytes, inputs: Sequence[Any], method: str = "forward") -> list[Any]:
    """Execute a `.pte` in the worker, on flat inputs."""
    methods = {each.name: each for each in read_pte(bytes(buffer)).methods}
    if method not in methods:
        raise InputError(f"The program has no method {method!r}. Choose from {', '.join(methods)}.")
    check_fit(inputs, methods[method])
    samples = [Sample(tree_map_only(Tensor, dense_like, tuple(inputs)))]
    with _explained("The program cannot be executed"):
        session = functools.partial(Host().open, bytes(buffer), _RUN_SECONDS)
        return retried(lambda: answers(session(), samples, method))[0]


def check_fit(values: Sequence[Any], method: Method) -> None:
    way_out = "`fxmend inspect` lists what it takes."
    if len(values) != len(method.inputs):
        takes = counted(len(method.inputs), "input")
        raise InputError(f"{method.name} takes {takes}, not {len(values)}. {way_out}")
    for index, (value, wanted) in enumerate(zip(values, method.inputs, strict=True)):
        if wanted.shape is None:
            continue
        dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
        shape = list(getattr(value, "shape", ()))
        fits = operator.le if wanted.dynamic else operator.eq
        alike = dtype == wanted.dtype and len(shape) == len(wanted.shape)
        if not (alike and all(map(fits, shape, wanted.shape))):
            raise InputError(
                f"Input {index} is {dtype}{shape}, and {method.name} takes "
                f"{'at most ' * wanted.dynamic}{wanted.dtype}{list(wanted.shape)}. {way_out}"
            )


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        known = [e for e in explain_log(failure.log) if not e.harmless]
        cause = f"\n{known[0].cause} {known[0].remedy}" if known else ""
        raise FxmendError(f"{what}: {failure}{cause}") from None
