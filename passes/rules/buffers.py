"""Buffers that the model writes to."""

from __future__ import annotations

import torch
from torch.export.graph_signature import InputKind

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.engine import PLACEHOLDER
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import live_nodes, written_placeholders
from fxmend.passes.graph.ops import Ops, aten
from fxmend.passes.graph.qdq import operand_of
from fxmend.passes.graph.tensors import place_of, tensors_in


class MutatedBuffer(Rule):
    """ExecuTorch stores only the shape of a buffer that the model writes to, such as a KV cache.

    On the CPU it happens to start as zeros. Inside the QNN delegate it starts as arbitrary memory.
    Where methods get one arena, as in Python's runtime, another method overwrites it. No rewrite of
    the graph can change that; `fxmend lower` stores the initial value, or masks the first call's
    reads, and keeps state apart.
    """

    code: str = "PRG001"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    handled_by: Feature | None = Feature.EMITTER
    help: str = (
        "Use `fxmend lower`, which stores the initial value; or lower with skip_mutable_buffer=True"
        " and InitializedMutableBufferPass; or pass the state in as an input."
    )
    witness = Witness(lambda x, total: total.add_(x) * 2, (2, 4), total=(2, 4))

    def check(self, call: Call) -> Violation | None:
        if not call.is_stored or call.node not in written_placeholders(call.draft):
            return None
        if call.node not in call.analysis(live_nodes):
            return None  # such as a batch norm's count of batches
        if all(user.op is aten.copy or "norm" in user.name for user in call.users):
            return None
        value, name = call.draft.stored[call.node], call.draft.specs[call.node].target
        if call.target.backend == "qnn" or (not value.is_meta and bool(value.any())):
            return Violation(f"the buffer {name} is written to, and loses its initial value")
        for method, program in call.draft.model.other_methods.items():
            held = tensors_in([*program.state_dict.values(), *program.constants.values()])
            if not value.is_meta and place_of(value) not in map(place_of, held):
                message = f"the buffer {name} lies where the method {method} has its activations"
                return Violation(message)
        return None


class CopiedBuffer(Rule):
    """ExecuTorch drops a write whose value is another buffer, as in `state.copy_(self.initial)`.

    It takes any buffer among the results for one that was written in place.
    """

    code: str = "PRG017"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("xnnpack", "vulkan", "portable"))
    handled_by: Feature | None = Feature.EMITTER
    help: str = "Use `fxmend lower`, or copy `self.initial * 1`."
    witness = Witness(
        lambda x, state, initial: (x + state, state.copy_(initial))[0],
        (2, 4),
        state=lambda: torch.zeros(2, 4),
        initial=(2, 4),
        target="portable",
    )

    def check(self, call: Call) -> Violation | None:
        specs = call.draft.specs
        if specs[call.node].kind is not InputKind.BUFFER:
            return None
        for write in (user for user in call.node.users if user.target is aten.copy_.default):
            state = operand_of(write)
            if state is not call.node and state in call.draft.stored:
                names = specs[call.node].target, specs[state].target
                return Violation("the copy of the buffer {} into {} is lost".format(*names))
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
