"""Convert between floats and the integer codes of a program with quantized inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxmend.runtime.pte.contents import Method, ProgramFile, Value
from fxmend.runtime.session import Session, check_fit


def to_codes(inputs: Sequence[Any], method: Method) -> list[Any]:
    def coded(value: Any, wanted: Value) -> Any:
        if wanted.scale is None or not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        limits = torch.iinfo(dtype := getattr(torch, str(wanted.dtype)))
        codes = (value / wanted.scale).round() + (wanted.zero_point or 0)
        return codes.clamp(limits.min, limits.max).to(dtype)

    return [*map(coded, inputs, method.inputs), *inputs[len(method.inputs) :]]


def from_codes(outputs: Sequence[Any], method: Method) -> list[Any]:
    return [
        value if given.scale is None else (value.float() - given.zero_point) * given.scale
        for value, given in zip(outputs, method.outputs, strict=True)
    ]


@dataclass(frozen=True)
class FloatSession:
    """A session that takes and gives floats, as the model does."""

    session: Session
    file: ProgramFile
    checks: bool = False
    """Whether inputs that do not fit are the caller's mistake."""

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        known = next(each for each in self.file.methods if each.name == method)
        inputs = to_codes(inputs, known)
        if self.checks:
            check_fit(inputs, known)
        return from_codes(self.session.call(method, inputs), known)

    def reset(self) -> None:
        self.session.reset()

    def close(self) -> None:
        self.session.close()
