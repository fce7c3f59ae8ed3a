"""Hold a real backend against eager PyTorch, on one model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import fxmend
from fxmend.diagnostics import FxmendError, InputError, Target, ToolchainError
from fxmend.lowering.failure import Failure
from fxmend.lowering.lowered import run_program
from fxmend.lowering.stock import lower_with_stock
from fxmend.lowering.toolchain import require_toolchain
from fxmend.passes.capture import capture
from fxmend.passes.functional import open_draft
from fxmend.passes.isolation import undisturbed
from fxmend.testing.agreement import Precision, disagreement, run
from fxmend.testing.recipe import failure_on


def check_backend(
    module: nn.Module, inputs: Sequence[Any], target: str | Target, *, stock: bool = False
) -> None:
    """Raise `AssertionError` unless the model lowers, executes, and agrees with eager PyTorch.

    It is lowered by `fxmend.lower`, or with `stock` by unmodified ExecuTorch. Both work in the
    worker process, so a segfault fails the test and does not end it.
    """
    __tracebackhide__ = True
    target = Target.parse(target)
    if target.backend == "vulkan":
        raise InputError("Vulkan programs cannot be executed here. Choose another target.")
    require_toolchain(target)
    inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    who = f"{'Unmodified ExecuTorch' if stock else 'fxmend.lower'} on {target}"
    try:
        outputs = (_stock_outputs if stock else _mended_outputs)(module, inputs, target)
    except (InputError, ToolchainError):
        raise
    except (Failure, FxmendError) as error:
        raise failure_on(module, f"{who}: {error}") from None
    if difference := disagreement(module, inputs, outputs, Precision.of(target)):
        raise failure_on(module, f"{who}: {difference}")


def _mended_outputs(module: nn.Module, inputs: Sequence[Any], target: Target) -> list[Any]:
    return run(fxmend.lower(module, inputs, target).run, inputs)[0]


def _stock_outputs(module: nn.Module, inputs: Sequence[Any], target: Target) -> list[Any]:
    with undisturbed():
        subject = capture(module, inputs)
        flat = subject.inputs or ()
        lowering = lower_with_stock(open_draft(subject), [flat], target)
    outputs = run_program(lowering.compiled.buffer, flat)
    # A program returns its mutated inputs first.
    return outputs[len(outputs) - subject.program.call_spec.out_spec.num_leaves :]
