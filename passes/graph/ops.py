"""Operators by what they compute, whether the node is ATen or Edge, in place or not."""

from __future__ import annotations

import functools
import json
from importlib.resources import files
from typing import Any

import torch
from torch.fx import Node

from fxmend.passes.graph.compat import OpOverload, OpOverloadPacket

aten: Any = torch.ops.aten
Ops = frozenset[Any]


def ops(names: str) -> Ops:
    """The ATen operators of these space-separated names."""
    return frozenset(getattr(aten, name) for name in names.split())


RESHAPES = ops(
    "view _unsafe_view reshape reshape_as view_as flatten unflatten squeeze unsqueeze ravel"
)
IDENTITIES = ops("alias clone contiguous detach lift_fresh dropout feature_dropout")
PERMUTES = ops("permute transpose t movedim mT numpy_T")
BROADCASTS = ops("expand expand_as broadcast_to repeat tile")
FILLS = ops("full zeros ones empty scalar_tensor")
FILLS_LIKE = ops("full_like zeros_like ones_like empty_like new_full new_zeros new_ones new_empty")
SPLITS = ops("split split_with_sizes chunk")
CASTS = ops("to _to_copy type_as")
# Each element of the result is an element of the first operand.
MOVES = (RESHAPES | IDENTITIES | PERMUTES | BROADCASTS | SPLITS) | ops(
    "slice select narrow unbind flip index_select gather pixel_shuffle pixel_unshuffle"
)
CONVOLUTIONS = ops(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
)

_ALIASES = {
    "__and__": "bitwise_and",
    "__iand__": "bitwise_and",
    "__ilshift__": "__lshift__",
    "__irshift__": "__rshift__",
    "__ior__": "bitwise_or",
    "__ixor__": "bitwise_xor",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "moveaxis": "movedim",
    "multiply": "mul",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
}


def overload_of(target: object) -> OpOverload | None:
    """The operator behind a node's target; None for Python functions such as `getitem`."""
    unwrapped = target if isinstance(target, OpOverload) else getattr(target, "_op", None)
    return unwrapped if isinstance(unwrapped, OpOverload) else None


@functools.cache
def family_of(target: object) -> Any:
    """One name for all overloads, aliases, in-place and `_copy` forms of an operator."""
    overload = overload_of(target)
    if overload is None:
        return target
    packet: OpOverloadPacket = overload.overloadpacket
    if overload.namespace != "aten":
        return packet
    name = packet.__name__ if packet.__name__.endswith("__") else packet.__name__.removesuffix("_")
    if torch.Tag.view_copy in overload.tags:
        name = name.removesuffix("_copy")
    return getattr(aten, _ALIASES.get(name, name), packet)


def op_name(node: Node) -> str:
    if node.op != "call_function":
        return "input" if node.op == "placeholder" else node.op
    return str(getattr(family_of(node.target), "__name__", node.target))


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result comes from the same element of each operand."""
    return node.op == "call_function" and _is_elementwise(node.target)


_UNTAGGED_ELEMENTWISE = CASTS | ops(
    "where masked_fill hardswish hardsigmoid hardtanh leaky_relu elu gelu relu6 softplus mish silu"
    " floor_divide rsub square clamp log_sigmoid threshold _to_copy"
)


@functools.cache
def _is_elementwise(target: object) -> bool:
    overload, family = overload_of(target), family_of(target)
    if overload is None or overload is aten.where.default:
        return False
    if overload in (aten.max.other, aten.min.other) or family in _UNTAGGED_ELEMENTWISE:
        return True
    overloads = (getattr(family, name) for name in family.overloads())
    return family not in ops("max min") and any(torch.Tag.pointwise in o.tags for o in overloads)


@functools.cache
def parameters_of(target: object) -> tuple[tuple[str, Any, bool], ...]:
    """Each parameter's name, default and whether it is keyword-only. `self` is called `input`."""
    overload = overload_of(target)
    return tuple(
        ("input" if a.name == "self" else a.name, a.default_value, a.kwarg_only)
        for a in (overload._schema.arguments if overload else ())
    )


def arguments_of(node: Node) -> dict[str, Any]:
    """A node's arguments by their schema names, with defaults filled in."""
    return {
        name: node.args[place] if place < len(node.args) else node.kwargs.get(name, default)
        for place, (name, default, _) in enumerate(parameters_of(node.target))
    }


def call_by_name(target: Any, arguments: dict[str, Any]) -> Any:
    """Call an operator with arguments as `arguments_of` names them."""
    keywords = {name for name, _, keyword in parameters_of(target) if keyword}
    positional = (arguments[name] for name, _, keyword in parameters_of(target) if not keyword)
    return target(*positional, **{name: arguments[name] for name in keywords})


@functools.cache
def supported(table: str) -> frozenset[str]:
    """One of the operator tables that scripts/generate_tables.py reads from ExecuTorch."""
    return frozenset(json.loads(files(__package__).joinpath("operators.json").read_text())[table])


def is_kept_whole(node: Node) -> bool:
    """Whether ExecuTorch saves the node from decomposition for QNN, so that a refusal is fatal."""
    return str(node.target) in supported("qnn_kept_whole")


# By name, since torchvision may not be installed.
NMS = "torchvision.nms.default"


def is_custom(overload: Any) -> bool:
    return overload.namespace not in ("aten", "quantized_decomposed", "torchao", "fxmend")
