"""Models of one operator, with which the doctor asks a backend what it can do."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fxmend.diagnostics import Target
from fxmend.layout import LayoutTransform
from fxmend.lowering.backends.backend import LoweringOptions, backend_of
from fxmend.lowering.compiler.attempt import Attempt, Result
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.toolchain.resolve import resolve_toolchain
from fxmend.lowering.toolchain.unfit import UnfitToolchain
from fxmend.lowering.worker.failure import Failure
from fxmend.passes import FoldQDQ
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft


class _Product(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y


def try_one_operator(target: Target) -> str:
    result = _lower(nn.Conv2d(2, 2, 1), target)
    if target.capabilities.delegates and (refusal := _refusal(result)):
        problem = f"The backend refuses even a 1x1 convolution in {target.precision}."
        others = [p.name for p in target.capabilities.precisions if p is not target.numbers]
        raise UnfitToolchain(
            problem, f"Choose {' or '.join(others) or 'another backend'}.", refusal
        )
    executor = backend_of(target).executor
    if executor.why_not:
        return f"A convolution was lowered, not executed: {executor.why_not}."
    where = executor.description
    return f"A convolution was lowered and executed on {where}, and its result is right."


def try_16_bit_operators(target: Target) -> str:
    """What becomes of two operators whose 16-bit forms need a newer HTP than v68."""
    lines = [f"What the backend says for {target.soc}:"]
    for name, module, operands in (("matmul", _Product(), 2), ("layer_norm", nn.LayerNorm(8), 1)):
        try:
            refusal = _refusal(_lower(module, target, operands))
            answer = f"stays on the CPU ({refusal})" if refusal else "runs on the NPU"
        except Failure as failure:
            answer = f"does not lower as it is ({failure})"
        lines.append(f"{name} {answer}.")
    return "\n".join(lines)


def _lower(module: nn.Module, target: Target, operands: int = 1) -> Result:
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1, torch.Generator().manual_seed(0))
    inputs = tuple((torch.arange(128.0) + i).sin().reshape(1, 2, 8, 8) for i in range(operands))
    options = LoweringOptions(resolve_toolchain(target, (LayoutTransform(), FoldQDQ())))
    attempt, draft = Attempt(target, options), open_draft(capture(module.eval(), inputs))
    if target.quantized:
        draft = attempt.quantize(draft)
    return attempt.lower(draft, [Sample(inputs)])


def _refusal(result: Result) -> str | None:
    return next((operator.reason for operator in result.survey.cpu_operators), None)
