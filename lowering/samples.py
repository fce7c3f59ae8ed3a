"""Models of one operator, with which the doctor asks a backend what it can do."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fxmend.diagnostics import Target
from fxmend.diagnostics.target import PRECISIONS
from fxmend.lowering.failure import Failure
from fxmend.lowering.trial import Lowering, Trial
from fxmend.lowering.unfit import UnfitToolchain
from fxmend.passes.capture import capture
from fxmend.passes.functional import open_draft


class _Product(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y


def try_one_operator(target: Target) -> str:
    lowering = _lower(nn.Conv2d(2, 2, 1), target)
    if target.backend != "portable" and (refusal := _refusal(lowering)):
        problem = f"The backend refuses even a 1x1 convolution in {target.precision}."
        others = [name for name in PRECISIONS[target.backend] if name != target.precision]
        raise UnfitToolchain(
            problem, f"Choose {' or '.join(others) or 'another backend'}.", refusal
        )
    if not lowering.outputs:
        return "A convolution was lowered, not executed: ExecuTorch's wheel has no Vulkan runtime."
    where = "the x86 HTP emulator" if target.backend == "qnn" else "this machine's CPU"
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


def _lower(module: nn.Module, target: Target, operands: int = 1) -> Lowering:
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1, torch.Generator().manual_seed(0))
    inputs = tuple((torch.arange(128.0) + i).sin().reshape(1, 2, 8, 8) for i in range(operands))
    trial, draft = Trial(target), open_draft(capture(module.eval(), inputs))
    if target.quantized:
        draft = trial.quantize(draft)
    return trial.lower(draft, [] if target.backend == "vulkan" else [inputs])


def _refusal(lowering: Lowering) -> str | None:
    return next((operator.reason for operator in lowering.survey.cpu_operators), None)
