"""Record on each node that QNN does not take the reason that the backend gave."""

from __future__ import annotations

import re
import warnings
from typing import Any
from unittest import mock

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnOperatorSupport
from torch.fx import Node

from fxmend.lowering.worker import blame
from fxmend.partition.survey import REFUSAL, writes_back
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.tensors import rank_of

_PREFIXES = re.compile(r"\[(?:ERROR|Qnn ExecuTorch|QNN Delegate Op Builder|\d+)\]:?|<E>|QnnDsp")
_SUMMARIES = (
    "validateOpConfig failed",
    "Failed to validate op",
    "Op validation failed",
    "option 66",
)


def _is_unpreparable_cast(node: Node) -> bool:
    """ExecuTorch adds these casts itself, so no rewrite avoids them, and validation passes them."""
    if "_to_" not in op_name(node) or rank_of(node) != 5:
        return False
    return any(n.meta["val"].dtype is torch.int64 for n in (node, *node.all_input_nodes))


def recording_refusals() -> Any:
    is_supported = QnnOperatorSupport.is_node_supported

    def is_supported_else_why(support: Any, submodules: Any, node: Node) -> bool:
        if node.op != "call_function" or (Mark.CPU.of(node) and "_pinned" in node.target.__name__):  # type: ignore[union-attr]
            return False
        if isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool):
            return False  # arithmetic on sizes, at which the partitioner raises an error
        if writes_back(node):
            return False  # the builder takes it, and then declares no output for it
        if _is_unpreparable_cast(node):
            node.meta[REFUSAL] = "HTP cannot prepare a cast of int64 at rank 5"
            return False
        if op_name(node) == "isinf":
            node.meta[REFUSAL] = "HTP cannot prepare isinf"
            return False
        start = blame.log_size()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            if is_supported(support, submodules, node):
                return True
        native = [line for line in blame.log_since(start).splitlines() if "[ERROR]" in line]
        lines = [str(w.message) for w in said if "Op Builder" in str(w.message)] + native
        causes = [line for line in lines if not any(summary in line for summary in _SUMMARIES)]
        if node.target.__name__ not in support.node_visitors:  # type: ignore[union-attr]
            causes = [f"QNN has no builder for {node.target.__name__}"]  # type: ignore[union-attr]
        reason = next(iter(causes or lines), f"QNN does not take this {op_name(node)}")
        node.meta[REFUSAL] = " ".join(_PREFIXES.sub("", reason).split())
        return False

    return mock.patch.object(QnnOperatorSupport, "is_node_supported", is_supported_else_why)
