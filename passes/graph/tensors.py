"""What a graph's metadata says of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves


def values_of(argument: Any) -> Any:
    """`argument` with each node replaced by its fake value."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def tensors_of(node: Node) -> list[Tensor]:
    return tensors_in(node.meta.get("val"))


def rank_of(node: Node) -> int:
    """The rank of the node's first tensor; 0 where it has none."""
    return next((tensor.dim() for tensor in tensors_of(node)), 0)


def is_float(node: Node) -> bool:
    return is_float_tensor(node.meta.get("val"))


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are the same memory."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.dtype


def depends_on_data(value: Any) -> bool:
    """Whether a size is known only once the values are, as after `nonzero`."""
    return not is_static(value) and bool(free_unbacked_symbols(tensors_in(value)))


def is_static(value: Any) -> bool:
    return all(isinstance(size, int) for tensor in tensors_in(value) for size in tensor.shape)


def example_size(size: int | torch.SymInt) -> int:
    """A size as the example inputs have it. Unlike `int`, this does not specialize it."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def largest_size(size: int | torch.SymInt) -> float:
    """The most that a size can be, which may be infinite."""
    if isinstance(size, int):
        return size
    shapes: Any = size.node.shape_env
    return float(shapes.bound_sympy(size.node.expr).upper)


def example_shape(tensor: Tensor) -> list[int]:
    return [example_size(size) for size in tensor.shape]


def bytes_of(node: Node) -> int:
    return sum(torch.Size(example_shape(t)).numel() * t.element_size() for t in tensors_of(node))


def describe(value: Any) -> str:
    """As in `float32[1, 4, 6]`."""
    return ", ".join(
        f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors_in(value)
    )


def per_axis(sizes: int | Sequence[int], axes: int) -> tuple[int, ...]:
    """A kernel size, stride or padding, spelt out for each axis."""
    listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return listed * axes if len(listed) == 1 else listed


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the strides say so, even where an axis of size 1 makes the tensor contiguous too."""
    if tensor.dim() != 4 or example_size(tensor.stride(1)) != 1:
        return False
    return tensor.dim_order() == (0, 2, 3, 1)


def dense_like(tensor: Tensor, model: Tensor | None = None) -> Tensor:
    """A copy in a memory format that ExecuTorch's runtime takes: `model`'s, or else its own."""
    last = is_channels_last(tensor if model is None else model)
    layout = torch.channels_last if last else torch.contiguous_format
    return tensor.detach().clone(memory_format=layout)
