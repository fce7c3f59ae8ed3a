"""The conditions on sizes that torch.export recorded where the model branches on one."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

_SIZE = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_AXIS = r"(\w+)\.shape\[(\d+)\]"
# Export adds these for any computed size, whatever the model does with it.
_NOT_ZERO_OR_ONE = re.compile(r" (!= [01]|>= [012]|> [01])$")
_SENTENCES = {
    r" % (\d+) == 0": "is a multiple of {}",
    r" % (\d+) != 0": "is not a multiple of {}",
    r" > (\d+)": "is more than {}",
    r" >= (\d+)": "is at least {}",
    r" < (\d+)": "is less than {}",
    r" <= (\d+)": "is at most {}",
    r" != (\d+)": "is not {}",
}


@dataclass(frozen=True)
class Guard:
    """A Python expression over the flat inputs, as in `x.shape[1] % 4 == 0`."""

    expression: str
    names: tuple[str, ...]
    """Those of all the program's inputs, in order."""

    def __str__(self) -> str:
        for pattern, sentence in _SENTENCES.items():
            if match := re.fullmatch(_AXIS + pattern, self.expression):
                return f"{length_of(match[1], int(match[2]))} {sentence.format(match[3])}"
        return f"`{self.expression}` holds"

    @property
    def input(self) -> str:
        """The name of the first input whose size it reads."""
        return re.findall(_AXIS, self.expression)[0][0]

    def holds(self, inputs: Sequence[Any]) -> bool:
        named = dict(zip(self.names, inputs, strict=True))
        return bool(eval(self.expression, {"math": math, "torch": torch}, named))


def length_of(name: str, axis: int) -> str:
    return f"the length of `{name}` along axis {axis}"


def guards_of(program: ExportedProgram) -> list[Guard]:
    """The guards that stand for a choice of the model's. String inputs are not counted."""
    names = tuple(
        spec.arg.name
        for spec in program.graph_signature.input_specs
        if spec.kind is InputKind.USER_INPUT
        if not isinstance(getattr(spec.arg, "value", None), str)
    )
    return [Guard(each, names) for each in dict.fromkeys(_expressions(program, names))]


def _expressions(program: ExportedProgram, names: tuple[str, ...]) -> Iterator[str]:
    def by_name(size: re.Match[str]) -> str:
        keys = re.findall(r"\w+", size[1].lower())
        # A placeholder is named after its path, or the end of it. A strict export numbers them.
        spellings = ["_".join(keys[start:]) for start in range(len(keys))]
        if keys[0] in ("flat_args", "args") and keys[-1].isdigit():
            spellings += names[int(keys[-1]) :]
        name = next((each for each in spellings if each in names), None)
        return f"{name}.shape[{size[2]}]" if name else size[0]

    for code in getattr(program, "_guards_code", ()):
        named = _SIZE.sub(by_name, code)
        if named != code and "L[" not in named:
            expression = ast.unparse(ast.parse(named))
            if not _NOT_ZERO_OR_ONE.search(expression):
                yield expression
