"""Linear layers and convolutions, each seen as rows of inputs times one matrix of weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constant_value, constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of, ops
from fxmend.passes.graph.tensors import is_float, is_static, per_axis, place_of, rank_of

_CONVOLUTIONS = ops("conv1d conv2d conv3d convolution")
_BATCH_NORMS = ops("batch_norm _native_batch_norm_legit_no_training")


@dataclass(frozen=True)
class Product:
    """An operator that multiplies `x` with `weight`. Transposed convolutions are none."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None = None
    is_transposed: bool = False
    """Whether the weight has a column for each output, as in `x @ weight`."""
    groups: int = 1

    @classmethod
    def of(cls, node: Node) -> Product | None:
        op, given = family_of(node.target), arguments_of(node)
        if op is aten.linear or (op in _CONVOLUTIONS and not given.get("transposed")):
            operands = given["input"], given["weight"], given["bias"]
            found = cls(node, *operands, groups=given.get("groups", 1))
        elif op in ops("mm matmul"):
            found = cls(node, *node.args[:2], is_transposed=True)  # type: ignore[arg-type, misc]
        elif op is aten.addmm and given["alpha"] == given["beta"] == 1:
            found = cls(node, given["mat1"], given["mat2"], given["input"], is_transposed=True)
        else:
            return None
        shape = found.weight.meta["val"].shape
        if len(shape) < 2 or (found.is_transposed and len(shape) > 2):
            return None
        outputs = shape[1:] if found.is_transposed else shape[:1]
        return found if not found.bias or found.bias.meta["val"].shape == outputs else None

    @property
    def axis(self) -> int:
        """The axis of the channels in the input and the result, counted from the end."""
        return 1 - rank_of(self.weight)

    @property
    def columns(self) -> int:
        """The length of a row of inputs, over all groups."""
        return self.groups * self.matrix(self.weight.meta["val"]).shape[1]

    def matrix(self, weight: Tensor) -> Tensor:
        """View a tensor of the weight's shape with one row for each output channel."""
        return weight.t() if self.is_transposed else weight.flatten(1)

    def shaped(self, matrix: Tensor) -> Tensor:
        """Give a matrix the weight's shape again."""
        shaped = matrix.t() if self.is_transposed else matrix.reshape(self.weight.meta["val"].shape)
        return shaped.contiguous()

    def rows(self, x: Tensor, most: int, generator: torch.Generator) -> Tensor:
        """Draw up to `most` rows of inputs. Those of a convolution are its windows."""
        windows = self._windows(x.reshape(-1, *x.shape[self.axis :]))
        places = windows.shape[: -self.axis]
        chosen = torch.randperm(math.prod(places), generator=generator)[:most]
        rows = windows[torch.unravel_index(chosen, places) if places[1:] else chosen].flatten(1)
        return rows.nan_to_num(0, 0, 0)

    def _windows(self, x: Tensor) -> Tensor:
        if not (kernel := self.weight.meta["val"].shape[2:]):
            return x
        given, count = arguments_of(self.node), len(kernel)
        strides, dilations = (per_axis(given[key], count) for key in ("stride", "dilation"))
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        if given["padding"] == "same":
            margins = [((span - 1) // 2, span // 2) for span in spans]
        else:
            padding = 0 if given["padding"] == "valid" else given["padding"]
            margins = [(size, size) for size in per_axis(padding, count)]
        x = F.pad(x, [size for pair in margins[::-1] for size in pair])
        for axis in range(count):
            x = x.unfold(2 + axis, spans[axis], strides[axis])[..., :: dilations[axis]]
        return x.movedim(1, 1 + count)


def float_products(draft: Draft) -> dict[Node, Product]:
    """Find the products whose weight is a float32 constant, and whose input is not constant."""
    fixed = draft.analysis(constants)
    return {
        product.node: product
        for product in filter(None, map(Product.of, draft.operations))
        if product.weight in fixed and product.x not in fixed
        if (value := product.weight.meta["val"]).dtype is torch.float32
        if is_static(value) and value.numel()
    }


def tied_weights(draft: Draft) -> set[Node]:
    """Find the stored tensors that have several readers, under one name or more."""
    tensors = {node: value for node, value in draft.stored.items() if isinstance(value, Tensor)}
    readers: Counter[Any] = Counter()
    for node, value in tensors.items():
        readers[place_of(value)] += len(node.users)
    return {node for node, value in tensors.items() if readers[place_of(value)] > 1}


def nodes_by_origin(draft: Draft) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in draft.operations:
        found.setdefault(Mark.ORIGIN.of(node), []).append(node)
    return found


def float_operands(floats: Draft, reader: Node) -> Iterator[Tensor]:
    """Give each constant that `reader` has in float, also as the quantizer folds a batch norm."""
    fixed = floats.analysis(constants)
    for operand in filter(is_float, reader.all_input_nodes):
        if operand in fixed:
            yield from forms_of(floats, reader, operand)


def forms_of(floats: Draft, reader: Node, weight: Node) -> Iterator[Tensor]:
    """Give a weight as it is, and with the batch norm folded in that follows its reader."""
    yield (value := constant_value(floats, weight))
    factors = batch_norm_factors(floats, reader)
    if factors is not None and value.shape[:1] == factors.shape:
        yield value * factors.view(-1, *[1] * (value.dim() - 1))


def batch_norm_factors(floats: Draft, layer: Node) -> Tensor | None:
    """Give the factor for each channel of a batch norm that follows the layer."""
    for norm in layer.users:
        given = arguments_of(norm) if family_of(norm.target) in _BATCH_NORMS else {}
        gain, variance = given.get("weight"), given.get("running_var")
        if variance and floats.analysis(constants).issuperset(filter(None, (gain, variance))):
            factors: Tensor = (constant_value(floats, variance) + given["eps"]).rsqrt()
            return factors * constant_value(floats, gain) if gain else factors
    return None
