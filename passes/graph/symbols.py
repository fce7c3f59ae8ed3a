"""Mend what `torch.export.load` makes of a derived dimension, such as `4 * n`."""

from __future__ import annotations

from typing import Any

import sympy
from torch import SymInt
from torch.export import ExportedProgram

from fxmend.passes.graph.tensors import tensors_of


def restore_symbols(program: ExportedProgram) -> None:
    """It takes the whole expression for a symbol, and forgets the example's value of `n`."""
    inputs = (t for node in program.graph.find_nodes(op="placeholder") for t in tensors_of(node))
    sizes: list[Any] = [size for tensor in inputs for size in tensor.shape]
    for size in (size.node for size in sizes if isinstance(size, SymInt)):
        shapes: Any = size.shape_env
        for expression in [each for each in shapes.var_to_range if not each.is_Symbol]:
            del shapes.var_to_range[expression]
        for symbol in size.expr.free_symbols - shapes.backed_var_to_val.keys():
            for value in sympy.solve(size.expr - size.hint, symbol) if size.hint else ():
                shapes.add_backed_var_to_val(symbol, int(value))
