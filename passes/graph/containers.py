"""Dataclasses that a model returns, which torch.export refuses until they are registered."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves


@contextlib.contextmanager
def register_output_dataclasses(model: nn.Module) -> Iterator[None]:
    """While open, each dataclass that `model` returns is registered as it is met."""

    def register(_module: nn.Module, _inputs: Any, output: Any) -> None:
        while unknown := {
            type(leaf)
            for leaf in tree_leaves(output)
            if dataclasses.is_dataclass(leaf) and type(leaf) not in SUPPORTED_NODES
        }:
            for kind in unknown:
                name = f"{kind.__module__}.{kind.__qualname__}"
                torch.export.register_dataclass(kind, serialized_type_name=name)

    with model.register_forward_hook(register):
        yield
