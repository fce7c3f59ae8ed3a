"""Hold a real backend against eager PyTorch, on one model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import fxmend
from fxmend.diagnostics import FxmendError, InputError, Target, ToolchainError
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.lowered import run_program
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.testing.agreement import Leeway, disagreement, run
from fxmend.testing.recipe import failure_on
from fxmend.troubleshooting.stock import lower_with_stock


def check_backend(
    module: nn.Module, inputs: Sequence[Any], target: str | Target, *, stock: bool = False
) -> None:
    """Raise `AssertionError` unless the model lowers, executes, and agrees with eager PyTorch.

    It is lowered by `fxmend.lower`, or with `stock` by unmodified ExecuTorch. Both work in the
    worker process, so a segfault fails the test and does not end it.
    """
    __tracebackhide__ = True
    target = Target.parse(target)
    if why := backend_of(target).executor.why_not:
        raise InputError(f"Programs for {target.name} cannot be executed: {why}. Choose another.")
    backend_of(target).require_toolchain()
    inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    who = f"{'Unmodified ExecuTorch' if stock else 'fxmend.lower'} on {target}"
    try:
        outputs = (_stock_outputs if stock else _mended_outputs)(module, inputs, target)
    except (InputError, ToolchainError):
        raise
    except (Failure, FxmendError) as error:
        raise failure_on(module, f"{who}: {error}") from None
    if difference := disagreement(module, inputs, outputs, Leeway.of(target)):
        raise failure_on(module, f"{who}: {difference}")


def _mended_outputs(module: nn.Module, inputs: Sequence[Any], target: Target) -> list[Any]:
    return run(fxmend.lower(module, inputs, target).run, inputs)[0]


def _stock_outputs(module: nn.Module, inputs: Sequence[Any], target: Target) -> list[Any]:
    with undisturbed():
        captured = capture(module, inputs)
        flat = captured.inputs or ()
        result = lower_with_stock(open_draft(captured), target)
    outputs = run_program(result.compiled.buffer, flat)
    # A program returns its mutated inputs first.
    return outputs[len(outputs) - captured.program.call_spec.out_spec.num_leaves :]
