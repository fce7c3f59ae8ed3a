"""Read the ranges that calibration chose, or put others in their place."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxmend.rounding.saturation import unsaturated_range

Ranges = Mapping[str, tuple[float, float]]
"""By a tensor's name and bits, as in `linear_2@8`."""
_searched: dict[Any, tuple[Tensor, Tensor]] = {}


def ignore_saturated_values(prepared: GraphModule) -> None:
    """Spend no codes on values that their only reader, such as a ReLU, maps to a constant."""
    nodes = prepared.graph.find_nodes(op="call_module")
    uses = Counter(prepared.get_submodule(str(node.target)) for node in nodes)
    for node in nodes:
        observer, (reader, *others) = prepared.get_submodule(str(node.target)), node.users or [node]
        is_ours = getattr(observer, "is_fxmends", False)
        if is_ours and uses[observer] == 1 and not others and (ends := unsaturated_range(reader)):
            observer.register_forward_pre_hook(lambda _, given, e=ends: given[0].clamp(*e))


def settle_ranges(prepared: GraphModule, given: Ranges) -> Ranges:
    """Fix each calibrated activation's range, to the `given` one if any, and give them all."""
    ranges = {}
    for name, observer in _observers(prepared):
        scale, zero_point = _chosen_by(observer)
        least, most = observer.quant_min, observer.quant_max
        if name in given:
            low, high = given[name]
            scale = torch.full_like(scale, step := (high - low) / (most - least))
            if observer.qscheme is torch.per_tensor_affine:
                zero_point = torch.full_like(zero_point, least - round(low / step))
        observer.calculate_qparams = functools.partial(tuple, (scale, zero_point))
        # Nine digits give the same float32 scale again.
        low, high = (float(f"{(c - int(zero_point)) * float(scale):.9g}") for c in (least, most))
        ranges[name] = low, high
    return ranges


def _chosen_by(observer: Any) -> tuple[Tensor, Tensor]:
    """Give an observer's scale and zero point. A histogram's slow search is remembered."""
    if not hasattr(observer, "histogram"):
        return observer.calculate_qparams()
    seen = torch.cat([observer.histogram, observer.min_val.view(1), observer.max_val.view(1)])
    codes = observer.quant_min, observer.quant_max, observer.qscheme, float(observer.eps)
    if (key := (hashlib.sha256(seen.numpy().data).digest(), codes)) not in _searched:
        _searched[key] = observer.calculate_qparams()
    return _searched[key]


def tensor_of(name: str) -> str:
    return name.partition("@")[0]


def _observers(prepared: GraphModule) -> Iterator[tuple[str, Any]]:
    seen, names = set(), set()
    for node in prepared.graph.find_nodes(op="call_module"):
        observer: Any = prepared.get_submodule(str(node.target))
        tensor = node
        while tensor.op == "call_module" and tensor.all_input_nodes:
            tensor = tensor.all_input_nodes[0]
        is_calibrated = hasattr(observer, "min_val") and not hasattr(observer, "ch_axis")
        if is_calibrated and tensor.op != "get_attr" and observer not in seen:
            name = f"{tensor.name}@{(observer.quant_max - observer.quant_min).bit_length()}"
            while name in names:
                name += "'"
            seen.add(observer)
            names.add(name)
            yield name, observer
