"""The ATen operators that a pass's code names. A fuzzer would call them its dictionary."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType

import torch

from fxmend.passes.graph.compat import OpOverload, OpOverloadPacket

_LIBRARIES = ("torch", "pydantic", "builtins", "abc", "typing", "fxmend.passes.checking")


def operator_name(target: object) -> str:
    """The name that all overloads and the in-place form of an operator share."""
    return getattr(target, "__name__", str(target)).partition(".")[0].strip("_")


def mentioned_by(a_pass: object) -> frozenset[str]:
    """Read the pass's code, the helpers in its module, and the tables that these refer to."""
    names: set[str] = set()
    pending, seen = [a_pass], {id(a_pass)}
    for thing in pending:
        if isinstance(thing, OpOverload | OpOverloadPacket):
            names.add(operator_name(thing))
        elif isinstance(thing, str):
            names.update(filter(_is_operator, thing.split(".")))
        else:
            for part in _parts(thing):
                if id(part) not in seen:
                    seen.add(id(part))
                    pending.append(part)
    return frozenset(name.strip("_") for name in names)


@functools.cache
def _is_operator(name: str) -> bool:
    """Whether ATen has an operator of this name that gives tensors."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    return isinstance(packet, OpOverloadPacket) and any(
        "Tensor" in str(result.type)
        for overload in packet.overloads()
        for result in getattr(packet, overload)._schema.returns
    )


def _parts(thing: object) -> Iterator[object]:
    if isinstance(thing, Mapping):
        yield from (*thing, *thing.values())
    elif isinstance(thing, list | tuple | set | frozenset):
        yield from thing
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif inspect.ismethod(thing):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, FunctionType):
        yield from _referred_to(thing, thing.__code__)
        yield from inspect.getclosurevars(thing).nonlocals.values()
    elif isinstance(thing, type):
        for owner in thing.__mro__:
            if not owner.__module__.startswith(_LIBRARIES):
                yield from (getattr(part, "__func__", part) for part in vars(owner).values())
    elif callable(thing):
        yield type(thing)


def _referred_to(function: FunctionType, code: CodeType) -> Iterator[object]:
    before = None
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _referred_to(function, step.argval)
        elif step.opname == "LOAD_CONST" or before == "aten":
            yield step.argval
        elif step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval)
            is_code = isinstance(value, FunctionType | type)
            if not is_code or value.__module__ == function.__module__:
                yield value
        before = step.argval
