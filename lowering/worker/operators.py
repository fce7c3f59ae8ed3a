"""Operators from outside ATen, which the caller knows and a worker must learn."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.passes.graph.compat import OpOverload, has_meta_kernel
from fxmend.passes.graph.ops import is_custom
from fxmend.passes.graph.tensors import values_of

_MODULES = {"llama": "executorch.extension.llm.custom_ops.custom_ops"}
_defined: dict[str, torch.library.Library] = {}
_latest: dict[str, CustomOperator] = {}


@dataclass(frozen=True)
class _Like:
    shape: tuple[str, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Kernels:
    """The caller's native libraries, which may hold the kernels of these namespaces."""

    namespaces: frozenset[str]
    libraries: tuple[str, ...] = field(default_factory=lambda: tuple(torch.ops.loaded_libraries))

    def load(self) -> None:
        for namespace in self.namespaces & _MODULES.keys():
            importlib.import_module(_MODULES[namespace])
        for path in self.libraries if self.namespaces - _MODULES.keys() else ():
            torch.ops.load_library(path)


@dataclass(frozen=True)
class CustomOperator:
    """Its schemas, and the types of its results for those of each call's operands."""

    name: str
    schemas: tuple[str, ...]
    results: dict[tuple[_Like, ...], Any]
    kernels: Kernels

    def define(self) -> None:
        """Where no library does, as an operator that can be traced and not computed."""
        self.kernels.load()
        namespace, name = self.name.split("::")
        before, _latest[self.name] = _latest.get(self.name), self
        if self.name in _defined and before and before.schemas == self.schemas:
            return  # ExecuTorch caches operators, and would keep one that was destroyed
        if self.name in _defined:
            _defined.pop(self.name)._destroy()
        elif hasattr(getattr(torch.ops, namespace), name):
            if not has_meta_kernel(self.name):
                self._give_shapes(torch.library.Library(namespace, "FRAGMENT"))
            return
        library = torch.library.Library(namespace, "FRAGMENT")
        for schema in self.schemas:
            library.define(schema.partition("::")[2])
        self._give_shapes(library)

    def _give_shapes(self, library: torch.library.Library) -> None:
        _defined[self.name] = library
        for schema in self.schemas:
            if "*, Tensor(" not in schema:
                torch.library.register_fake(schema.partition("(")[0], self._traced, lib=library)

    def _traced(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sizes = {str(size): size for tensor in tensors for size in tensor.shape}

        def made(like: _Like) -> Tensor:
            shape = [sizes[size] if size in sizes else int(size) for size in like.shape]
            return torch.empty(shape, dtype=like.dtype, device=tensors[0].device)

        return tree_map_only(_Like, made, _latest[self.name].results[tuple(map(_like, tensors))])


def custom_operators(graph: Graph) -> tuple[CustomOperator, ...]:
    found: dict[str, CustomOperator] = {}
    for node in graph.nodes:
        # One that writes in place is the first argument of `auto_functionalized`.
        for target in (t for t in (node.target, *node.args[:1]) if isinstance(t, OpOverload)):
            if is_custom(target):
                name, family = target._schema.name, target.overloadpacket
                schemas = tuple(str(getattr(family, each)._schema) for each in family.overloads())
                known = CustomOperator(name, schemas, {}, Kernels(frozenset([target.namespace])))
                operands = tree_leaves(values_of((node.args, node.kwargs)))
                key = tuple(_like(value) for value in operands if isinstance(value, Tensor))
                results = tree_map_only(Tensor, _like, node.meta.get("val"))
                found.setdefault(name, known).results[key] = results
    return tuple(found.values())


def kernels_for(names: Iterable[str]) -> Kernels:
    """For the kernels that a program calls."""
    namespaces = {name.partition("::")[0] for name in names}
    return Kernels(
        frozenset(namespaces - {"aten", "dim_order_ops", "executorch_prim", "quantized_decomposed"})
    )


def without_kernels(operators: tuple[CustomOperator, ...]) -> list[str]:
    """Name, in a worker, the operators that the runtime has no kernel for."""
    from executorch.runtime import Runtime

    for operator in operators:
        operator.kernels.load()
    known = {n.partition(".")[0] for n in Runtime.get().operator_registry.operator_names}
    return [operator.name for operator in operators if operator.name not in known]


def _like(tensor: Tensor) -> _Like:
    return _Like(tuple(map(str, tensor.shape)), tensor.dtype)
