"""Buffers that the model writes to."""

from __future__ import annotations

import torch

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.engine import PLACEHOLDER
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import written_placeholders
from fxmend.passes.graph.ops import (
    Ops,
    aten,
)


class MutatedBuffer(Rule):
    """ExecuTorch stores only the shape of a buffer that the model writes to, such as a KV cache.

    On the CPU it happens to start as zeros. Inside the QNN delegate it starts as arbitrary memory.
    No rewrite of the graph can change that; `fxmend lower` stores the initial value, or masks the
    first call's reads.
    """

    code: str = "PRG001"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    help: str = (
        "Use `fxmend lower`, which stores the initial value; or lower with skip_mutable_buffer=True"
        " and InitializedMutableBufferPass; or pass the state in as an input."
    )
    witness = Witness(lambda x, total: total.add_(x) * 2, (2, 4), total=(2, 4))

    def check(self, call: Call) -> Violation | None:
        if not call.is_stored or call.node not in written_placeholders(call.draft):
            return None
        if all(user.op is aten.copy or "norm" in user.name for user in call.users):
            return None
        value = call.draft.stored[call.node]
        if call.target.backend == "qnn" or (not value.is_meta and bool(value.any())):
            return Violation(
                f"the buffer {call.draft.specs[call.node].target} is"
                " written to, and loses its initial value"
            )
        return None


class UnreadBuffer(Rule):
    """QNN's partitioner takes a buffer that is written and never read for a used-up weight.

    Lowering ends in "Buffer output ... does not point to a buffer that exists". The static cache of
    transformers has such a buffer in each layer.
    """

    code: str = "PRG014"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    handled_by: Feature | None = Feature.PARTITIONER
    help: str = "Use `fxmend lower`, which drops the buffer or keeps it on the CPU."
    witness = Witness(
        lambda x, last: (last.copy_(x.sum(0)), x.relu())[1], (2, 4), last=lambda: torch.zeros(4)
    )

    def check(self, call: Call) -> Violation | None:
        if not call.is_stored or not call.users:
            return None
        if all(u.op is aten.copy and u.node.args[1] is not call.node for u in call.users):
            return Violation(f"the buffer {call.draft.specs[call.node].target} is never read")
        return None
