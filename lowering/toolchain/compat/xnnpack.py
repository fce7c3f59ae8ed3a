"""Patches of XNNPACK's passes."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from executorch.backends.xnnpack._passes import ChannelsLastTaggedReshapePass
from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from torch.fx import Node

from fxmend.passes.graph.tensors import rank_of


@contextlib.contextmanager
def scalars_without_layout() -> Iterator[None]:
    """The pass reads a quantized input's layout from its first row, which a scalar lacks."""

    def answering(name: str, for_a_scalar: bool) -> Any:
        original = getattr(ChannelsLastTaggedReshapePass, name)

        def answer(node: Node) -> Any:
            is_scalar = "val" in node.meta and not rank_of(node)
            return for_a_scalar if is_scalar else original(node)

        return mock.patch.object(ChannelsLastTaggedReshapePass, name, staticmethod(answer))

    with answering("is_nhwc_node", False), answering("is_nchw_node", True):
        yield


@contextlib.contextmanager
def without_dead_patterns(upsamples: bool) -> Iterator[None]:
    """Two passes export six graphs to look for. Attention's have operators of no partition."""
    patterns = bilinear_2d.get_graphs_dict if upsamples else dict
    with (
        mock.patch.object(bilinear_2d, "get_graphs_dict", patterns),
        mock.patch.object(sdpa, "get_graphs", list),
    ):
        yield
