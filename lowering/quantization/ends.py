"""Inputs and outputs that the app hands over as integer codes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxmend.diagnostics.report import Coded
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import Encoding, behind_qdq, is_dq, is_q, operand_of, readers_of
from fxmend.passes.graph.tensors import is_float


@dataclass(frozen=True)
class Ends:
    """The encodings of a method's inputs and outputs. Outputs count from the last one."""

    inputs: dict[int, Encoding]
    outputs: dict[int, Encoding]
    arguments: int
    results: int
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, draft: Draft, on_cpu: Collection[str], takes_wide: bool = True) -> Ends:
        """Find those that have one encoding, and that only the delegate reads or writes."""

        def is_delegated(node: Node) -> bool:
            is_quantized = node.op == "call_function" and not Mark.FLOAT.of(node)
            return is_quantized and Mark.NODE.of(node) not in on_cpu

        def fits(encoding: Encoding) -> bool:
            return encoding.is_plain and (takes_wide or not encoding.is_wide)

        inputs, written = {}, written_placeholders(draft)
        for place, node in enumerate(draft.inputs):
            encodings = {Encoding.of(user) if is_q(user) else None for user in node.users}
            encoding = encodings.pop() if len(encodings) == 1 and node not in written else None
            if encoding and fits(encoding) and all(map(is_delegated, readers_of(node))):
                inputs[place] = encoding
        listed: Any = draft.output.args[0]
        outputs = {
            place - len(listed): Encoding.of(node)
            for place, node in enumerate(listed)
            if isinstance(node, Node) and is_dq(node) and is_q(operand_of(node))
            if fits(Encoding.of(node)) and is_delegated(behind_qdq(node))
        }
        floats = [
            f"input {i}" for i, n in enumerate(draft.inputs) if is_float(n) and i not in inputs
        ]
        floats += [
            f"output {place}"
            for place, node in enumerate(listed)
            if isinstance(node, Node) and is_float(node) and place - len(listed) not in outputs
        ]
        codes = "encoding" if takes_wide else "8-bit encoding"
        note = f"Left in float, as no one {codes} in the delegate holds it: {', '.join(floats)}."
        results = len(listed) + len(written.intersection(draft.inputs))
        return cls(inputs, outputs, len(draft.inputs), results, (note,) if floats else ())

    def coded(self, method: str) -> list[Coded]:
        outputs = {self.results + place: encoding for place, encoding in self.outputs.items()}
        return [
            Coded(
                role=role,
                index=index,
                dtype=str(dtype_of(encoding)).removeprefix("torch."),
                scale=encoding.scale,
                zero_point=encoding.zero_point,
                method=method,
            )
            for role, each in (("input", self.inputs), ("output", outputs))
            for index, encoding in each.items()
        ]

    def without_conversions(self, draft: Draft) -> Draft:
        """Give a copy of the draft that takes and gives integer codes."""
        draft = draft.fork()
        for place in self.inputs:
            for quantize in list((node := draft.inputs[place]).users):
                node.meta["val"] = quantize.meta["val"]
                quantize.replace_all_uses_with(node)
                draft.graph.erase_node(quantize)
        listed: list[Any] = list(draft.output.args[0])  # type: ignore[arg-type]
        conversions = [listed[place] for place in self.outputs]
        for place in self.outputs:
            listed[place] = operand_of(listed[place])
        draft.output.args = (tuple(listed),)
        draft.sweep(conversions)
        return draft


def dtype_of(encoding: Encoding) -> torch.dtype:
    """PT2E holds codes of 16 bits in int32."""
    if encoding.dtype is not torch.int32:
        return encoding.dtype
    return torch.uint16 if encoding.quant_min == 0 else torch.int16
