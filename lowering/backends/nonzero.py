"""Trace `nonzero` as ExecuTorch's kernel writes it: by rows."""

from __future__ import annotations

from typing import Any
from unittest import mock

from torch._subclasses import fake_impls

from fxmend.passes.graph.ops import aten


def nonzero_by_rows() -> Any:
    table = fake_impls.op_implementations_dict
    by_columns = table[aten.nonzero.default]

    def by_rows(*arguments: Any) -> Any:
        indices = by_columns(*arguments)
        return indices.new_empty(indices.shape)

    return mock.patch.dict(table, {aten.nonzero.default: by_rows})
