"""Hold outputs against eager PyTorch, apart from the comparison that `lower` makes itself."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.diagnostics import Target
from fxmend.runtime.compare import sqnr

_NUDGED_RUNS = 24


@dataclass(frozen=True)
class Leeway:
    least_db: float
    nudge: float
    """The size of honest rounding errors, as a share of an input's magnitude."""

    @classmethod
    def of(cls, target: Target) -> Leeway:
        if target.quantized:
            return cls(15, 0.03)
        return cls(30, 0.003) if target.numbers.float_bits == 16 else cls(50, 1e-5)


def run(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The flat outputs on a copy of the inputs, and that copy as the run left it."""
    copies = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tuple(inputs))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return tree_leaves(function(*copies)), tree_leaves(copies)


def disagreement(
    module: nn.Module, inputs: Sequence[Any], outputs: Sequence[Any], leeway: Leeway
) -> str | None:
    """How `outputs` differ from the module's, if they do by more than rounding explains."""
    wanted, _ = run(copy.deepcopy(module), inputs)
    if len(wanted) != len(outputs):
        return f"there are {len(outputs)} outputs, not {len(wanted)}"
    for place, (want, got) in enumerate(zip(wanted, outputs, strict=True)):
        if kind_of(want) != kind_of(got):
            return f"output {place} is {kind_of(got)}, not {kind_of(want)}"
        if not isinstance(want, Tensor) or _is_near(want, got, leeway):
            continue
        excused = _unsteady(module, inputs, place, want, got, leeway.nudge)
        if not _is_near(want, got := torch.where(excused, want, got), leeway):
            return f"output {place} {_difference(want, got)}"
    return None


def kind_of(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _is_near(want: Tensor, got: Tensor, leeway: Leeway) -> bool:
    if want.is_floating_point() or want.is_complex():
        return sqnr(want, got) >= leeway.least_db
    return torch.equal(want, got)


def _unsteady(
    module: nn.Module, inputs: Sequence[Any], place: int, want: Tensor, got: Tensor, nudge: float
) -> Tensor:
    """The elements that a nudge of the inputs moves as far, as at a step of `floor` or `argmax`."""
    generator = torch.Generator().manual_seed(0)

    def nudged(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        magnitude = tensor.nan_to_num(0, 0, 0).square().mean().sqrt()
        return tensor + nudge * magnitude * torch.randn(tensor.shape, generator=generator).to(
            tensor
        )

    excused = torch.zeros(want.shape, dtype=torch.bool)
    for _ in range(_NUDGED_RUNS):
        moved = run(copy.deepcopy(module), tree_map_only(Tensor, nudged, tuple(inputs)))[0][place]
        if moved.shape == want.shape:
            excused |= _distance(want, got) <= 1.5 * _distance(want, moved)
    return excused


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs() if a.is_complex() else (a.double() - b.double()).abs()


def _difference(want: Tensor, got: Tensor) -> str:
    same = (want == got) | (want != want) & (got != got)
    errors = torch.where(same, 0, _distance(want, got).nan_to_num(torch.inf))
    worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), want.shape))
    return (
        f"differs ({sqnr(want, got):.1f} dB): at {list(worst)} it is {got[worst].item():.6g},"
        f" not {want[worst].item():.6g}"
    )
