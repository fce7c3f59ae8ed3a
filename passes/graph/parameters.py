"""Match a call's arguments with those of the example by name and by key, and name each value."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import TreeSpec, tree_flatten, tree_structure, tree_unflatten

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.names import (
    Name,
    Names,
    Path,
    keys_in,
    mismatch,
    name_of,
    order_by_name,
    require_names,
)
from fxmend.diagnostics.wording import counted


@dataclass(frozen=True)
class Parameters:
    """What a model takes. `spec` is the structure of its example's `(args, kwargs)`."""

    spec: TreeSpec
    positional: tuple[Name, ...]
    """The names of those parameters that the example gives by position."""

    @classmethod
    def of_program(cls, program: ExportedProgram) -> Parameters:
        spec, signature = program.call_spec.in_spec, program.module_call_graph[0].signature
        return cls._of(spec, (signature and signature.forward_arg_names) or [])

    @classmethod
    def of_module(
        cls, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Parameters:
        names: list[str] = []
        for name, parameter in inspect.signature(module.forward).parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                # torch.export spells them so.
                names += [f"{name}_{place}" for place in range(len(args))]
            else:
                names.append(name)
        return cls._of(tree_structure((tuple(args), dict(kwargs))), names)

    @classmethod
    def _of(cls, spec: TreeSpec, names: Sequence[str]) -> Parameters:
        count = _children(spec)[0].num_children
        return cls(spec, (*names, *[None] * count)[:count])

    @property
    def keywords(self) -> list[str]:
        return list(_children(self.spec)[1].context)

    @property
    def names(self) -> list[Name]:
        """The name of each flat value."""
        return [name_of(path) for root, spec in self._roots for path in _paths(spec, (root,))]

    @property
    def _roots(self) -> list[tuple[Any, TreeSpec]]:
        roots = [name or place for place, name in enumerate(self.positional)] + self.keywords
        specs = [spec for part in _children(self.spec) for spec in _children(part)]
        return list(zip(roots, specs, strict=True))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The call's own values in the example's order, or an `InputError`.

        The values may also come flat: all by position, or all by their `names`.
        """
        roots = self._roots
        is_flat = all(tree_structure(value).is_leaf() for value in args)
        if is_flat and len(args) == self.spec.num_leaves and not (kwargs or self.keywords):
            return list(args)
        if len(args) > len(self.positional):
            takes = counted(len(self.positional), "argument")
            keywords = f", and takes the keywords {self.keywords}" if self.keywords else ""
            raise InputError(f"it takes {takes} by position, not {len(args)}{keywords}.")
        wanted = [root for root, _ in roots[len(args) :]]
        if kwargs and not args and set(kwargs) != set(wanted):
            return in_order_of(self.names, dict(kwargs), "it takes the inputs")
        takes = "it takes the keywords" if wanted == self.keywords else "it also takes"
        values = [*args, *_by_key(kwargs, wanted, takes)]
        pairs = zip(values, roots, strict=True)
        return [leaf for value, (root, spec) in pairs for leaf in _leaves(value, spec, (root,))]

    def arranged(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, in the containers and the order of the example."""
        return self.unflatten(self.flatten(args, kwargs))

    def unflatten(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Put flat values into the containers of the example."""
        call: tuple[tuple[Any, ...], dict[str, Any]] = tree_unflatten(values, self.spec)
        return call


def names_of(program: ExportedProgram) -> Names:
    """Those of the values that its `.pte` takes and gives. That takes no strings."""
    specs = [s for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    inputs = zip(Parameters.of_program(program).names, specs, strict=True)
    return Names(
        tuple(name for name, spec in inputs if not isinstance(getattr(spec.arg, "value", 0), str)),
        tuple(map(name_of, _paths(program.call_spec.out_spec, ()))),
    )


def in_order_of(names: Sequence[Name], values: Any, takes: str) -> list[Any]:
    """The flat values of nested containers, in the order of `names`. `takes` begins an error."""
    leaves, spec = tree_flatten(values)
    given = list(map(name_of, _paths(spec, ())))
    if any(given):
        require_names(given, names, takes)
    return [leaves[place] for place in order_by_name(given, names)]


def _keys(spec: TreeSpec) -> list[Any] | None:
    """The keys of a dictionary, or the fields of a dataclass or a named tuple."""
    keys = keys_in(getattr(spec.context, "_fields", spec.context), spec.num_children)
    are_fields = keys is not None and all(isinstance(key, str) for key in keys)
    return keys if are_fields or _is_mapping(spec) else None


def _is_mapping(spec: TreeSpec) -> bool:
    return isinstance(spec.type, type) and issubclass(spec.type, Mapping)


def _children(spec: TreeSpec) -> list[TreeSpec]:
    """torch 2.9 has an attribute in place of the method."""
    return spec.children() if hasattr(spec, "children") else spec.children_specs


def _paths(spec: TreeSpec, path: Path) -> Iterator[Path]:
    if spec.is_leaf():
        yield path
        return
    keys = _keys(spec)
    for place, child in enumerate(_children(spec)):
        yield from _paths(child, (*path, place if keys is None else str(keys[place])))


def _leaves(value: Any, spec: TreeSpec, path: Path) -> Iterator[Any]:
    if spec.is_leaf():
        yield value
        return
    name, keys = f"`{name_of(path) or 'an argument'}`", _keys(spec)
    if isinstance(value, Mapping):
        parts, own_keys = list(value.values()), list(value) or None
    else:
        parts, own = tree_flatten(value, is_leaf=lambda item: item is not value)
        if own.is_leaf() or (_is_mapping(spec) and _keys(own) is None):
            raise InputError(f"{name} is a {type(value).__name__}, not a {spec.type.__name__}.")
        own_keys = _keys(own)
    if own_keys is not None and keys is None:
        raise InputError(f"{name} is a {type(value).__name__}, not a {spec.type.__name__}.")
    if own_keys is not None and keys is not None:
        parts = _by_key(dict(zip(own_keys, parts, strict=True)), keys, f"{name} has the keys")
    if len(parts) != spec.num_children:
        raise InputError(f"{name} has {counted(len(parts), 'item')}, not {spec.num_children}.")
    for key, part, child in zip(keys or range(len(parts)), parts, _children(spec), strict=True):
        yield from _leaves(part, child, (*path, key))


def _by_key(given: Mapping[Any, Any], keys: Sequence[Any], takes: str) -> list[Any]:
    missing = [key for key in keys if key not in given]
    unknown = [key for key in given if key not in keys]
    if missing or unknown:
        raise InputError(mismatch(takes, keys, missing, unknown))
    return [given[key] for key in keys]
