"""The program as a whole: its inputs, state and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.diagnostics.wording import size
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.engine import PLACEHOLDER
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import IMAGE, Witness, conv
from fxmend.passes.forms.folding import with_own_constants
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import (
    CASTS,
    CONVOLUTIONS,
    RESHAPES,
    Ops,
    is_kept_whole,
    ops,
)
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.tensors import (
    describe,
    is_channels_last,
    is_float,
    is_static,
    rank_of,
    tensors_of,
)
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rules.buffers import CopiedBuffer, MutatedBuffer, UnreadBuffer
from fxmend.passes.rules.coincidence import ViewOfTheSameShape
from fxmend.passes.rules.custom import CustomKernel, CustomOperator
from fxmend.passes.rules.frozen import ChangingAttribute, TrainingBranch, TrainingMode

_CONTEXT_BYTES = 2**32


class DynamicDimension(Rule):
    """QNN refuses every operator that has a dynamic dimension.

    All that depends on it lands on the CPU, or the lowering ends at the first operator that was
    kept whole for QNN. `fxmend lower` refuses such a model, unless it gets `buckets=`.
    """

    code: str = "PRG003"
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    stops_lowering: bool = True
    help: str = "Give `buckets=`, which lowers it at several sizes, or export with static shapes."
    witness = Witness(
        F.linear, (3, 5), weight=(4, 5), dynamic_shapes={"inputs": ({0: Dim("n", max=8)},)}
    )

    def check(self, call: Call) -> Violation | None:
        if call.node is not call.analysis(_first_dynamic):
            return None
        message = f"{call.name} has the dynamic shape {describe(call.result)}, which QNN refuses"
        return Violation(message, _effect_of_refusal(call))


def _first_dynamic(draft: Draft) -> Node | None:
    if all(is_static(node.meta.get("val")) for node in draft.inputs):
        return None
    return _worst_refused(node for node in draft.operations if not is_static(node.meta.get("val")))


def _worst_refused(refused: Iterable[Node]) -> Node | None:
    """One finding speaks for all the nodes that QNN refuses for one reason."""
    return max((n for n in refused if n.users and not is_qdq(n)), key=is_kept_whole, default=None)


def _effect_of_refusal(call: Call) -> Effect:
    return Effect.CRASH if is_kept_whole(call.node) else Effect.CPU_FALLBACK


class TooLargeForOneContext(Rule):
    """HTP loads at most 4 GB in one context, and each partition is one context.

    Source: "Memory Limit Errors" in ExecuTorch's `examples/qualcomm/oss_scripts/llama/README.md`.
    Weights and state are counted, at the target's precision.
    """

    code: str = "PRG013"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.DEVICE_RISK
    scope: Scope = QNN
    handled_by: Feature | None = Feature.PARTITIONER
    help: str = (
        "`fxmend lower` splits the model into several contexts. In your own script, use fewer bits"
        " or export the model in parts."
    )

    def check(self, call: Call) -> Violation | None:
        elements, numbers = call.analysis(_stored_elements), call.target.numbers
        bits = numbers.weight_bits or numbers.float_bits or 32
        after = elements.get(call.node, 0) * bits // 8
        if after <= _CONTEXT_BYTES or after - call.result.numel() * bits // 8 > _CONTEXT_BYTES:
            return None
        total = max(elements.values()) * bits // 8
        return Violation(
            f"the weights take {size(total)} in {numbers.name}, so they need"
            f" {-(-total // _CONTEXT_BYTES)} contexts;"
            f" the first is full at {call.draft.specs[call.node].target}"
        )


def _stored_elements(draft: Draft) -> dict[Node, int]:
    """For each stored tensor in the order of use, its elements and those of all before it."""
    used = sorted(
        (n for n in draft.stored if n.users and tensors_of(n)), key=lambda n: min(n.users)
    )
    return dict(zip(used, itertools.accumulate(n.meta["val"].numel() for n in used), strict=True))


class ChannelsLastInput(Rule):
    """A delegate is handed a tensor's memory, and takes it for contiguous.

    QNN reads a channels-last input in the wrong order. XNNPACK and Vulkan can tell, except where
    there is one channel. A program of `fxmend lower` takes contiguous inputs, whatever the example
    was.
    """

    code: str = "PRG005"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("qnn", "xnnpack", "vulkan"))
    handled_by: Feature | None = Feature.EMITTER
    help: str = "Export and run with contiguous inputs, or use `fxmend lower`."
    witness = Witness(
        lambda x, conv: conv(x),
        lambda: torch.randn(IMAGE).to(memory_format=torch.channels_last),
        conv=conv,
    )

    def check(self, call: Call) -> Violation | None:
        value = call.result
        if call.is_stored or not isinstance(value, Tensor) or not is_channels_last(value):
            return None
        if all(map(Mark.CPU.of, call.node.users)):
            return None
        message = f"the input {call.node.target} is in channels-last memory format"
        if call.target.backend == "qnn":
            return None if value.is_contiguous() else Violation(message)
        effect = Effect.CRASH if call.target.backend == "xnnpack" else None
        return Violation(message, effect) if value.shape[1] == 1 else None


class ChannelsLastInside(Rule):
    """Channels-last weights, or a cast to that format, make PyTorch's results channels-last.

    ExecuTorch declares the delegate's outputs so, and QNN writes them contiguously.
    """

    code: str = "PRG006"
    ops: Ops = CONVOLUTIONS | CASTS | ops("contiguous clone")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "keeps the tensor contiguous; the backend chooses its own layout"
    witness = Witness(
        F.conv2d,
        IMAGE,
        weight=lambda: torch.randn(4, 3, 3, 3).to(memory_format=torch.channels_last),
    )

    def check(self, call: Call) -> Violation | None:
        if call.op in CONVOLUTIONS:
            chosen = (
                call.producer("weight").is_constant
                and is_channels_last(call.weight)
                and not call.weight.is_contiguous()
            )
        else:
            chosen = call.get("memory_format") is torch.channels_last
        if not chosen:
            return None
        results: Any = call.draft.output.args[0]
        shows = any(
            is_channels_last(t) and not t.is_contiguous()
            for r in results
            if isinstance(r, Node)
            for t in tensors_of(r)
        )
        return Violation(f"{call.name} makes a tensor channels-last in memory", quiet=not shows)

    def rewrite(self, call: Call) -> Rewrite:
        if call.op in CONVOLUTIONS:
            return with_own_constants(call)
        return Rewrite(Tensor.to, call["input"], call.result.dtype)


class OutputTwice(Rule):
    """XNNPACK drops a clone, and cannot then name one value as two of a partition's outputs."""

    code: str = "PRG007"
    ops: Ops = ops("clone")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="xnnpack", since="1.1")
    remedy: str = "makes the copy by multiplying with one"
    witness = Witness(lambda x: (y := x.relu(), y.clone()), (2, 4))

    def check(self, call: Call) -> Violation | None:
        results: Any = call.draft.output.args[0]
        if (
            call.node not in results
            or not is_float(call.node)
            or call.producer().node.op == "placeholder"
        ):
            return None
        source = call.producer().node
        if (
            sum(
                isinstance(r, Node) and call.source_of(r).node is source
                for r in dict.fromkeys(results)
            )
            > 1
        ):
            return Violation("a tensor and its clone are both outputs")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(torch.mul, call["input"], 1.0)


class ChipWithoutFp16(Rule):
    """Some chips' NPUs have no float arithmetic, and QNN refuses every float operator for them.

    ExecuTorch does not check. The whole model lands on the CPU, or the lowering ends at the first
    operator that was kept whole for QNN. `fxmend lower` refuses the target.
    """

    code: str = "PRG008"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN_FLOAT
    stops_lowering: bool = True
    help: str = "Use 8a8w or 16a8w on this chip."
    witness = Witness(torch.relu, (2, 4), target="qnn:QCM6490:fp16")

    def check(self, call: Call) -> Violation | None:
        if call.target.has_floats or call.is_quantized:
            return None
        if call.node is not call.analysis(_first_float):
            return None
        effect = _effect_of_refusal(call)
        return Violation(
            f"{call.target.soc} has no fp16, so QNN refuses all float operators", effect
        )


def _first_float(draft: Draft) -> Node | None:
    return _worst_refused(filter(is_float, draft.operations))


class DoubleInput(Rule):
    """The builders declare a float64 tensor to QNN as float32, and hand it the memory as it is."""

    code: str = "PRG009"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    help: str = (
        "Convert the model and its inputs with .float(). The NPU computes in 16 bits at most."
    )
    witness = Witness(lambda x: x * 2, lambda: torch.randn(3, 4, dtype=torch.float64))

    def check(self, call: Call) -> Violation | None:
        if is_float(call.node) and call.result.dtype is torch.float64 and call.result.dim():
            casts = all(user.op in CASTS for user in call.users)
            if all(Mark.CPU.of(user.node) for user in call.users):
                return None
            return None if casts and call.is_stored else Violation(f"{call.node.target} is float64")
        return None


class LongIntegersOfRankFive(Rule):
    """I64toI32 casts each int64 input to int32, and HTP cannot prepare that cast at rank 5.

    `fxmend lower` leaves the cast to the CPU.
    """

    code: str = "PRG010"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    handled_by: Feature | None = Feature.SUPPORT_CHECK
    help: str = "Pass the input as int32 or with fewer axes, or use `fxmend lower`."
    witness = Witness(lambda x: x.flatten() + 1, lambda: torch.randint(4, (2, 3, 2, 3, 2)))

    def check(self, call: Call) -> Violation | None:
        if call.is_stored or rank_of(call.node) != 5 or call.result.dtype is not torch.int64:
            return None
        if not call.users:
            return None
        return Violation(f"the input {call.node.target} is int64 and has rank 5")


class LongResultOfRankFive(Rule):
    """I64toI32 casts each integer output back to int64, and at rank 5 HTP segfaults on that.

    `fxmend lower` leaves the cast to the CPU.
    """

    code: str = "PRG011"
    ops: Ops = RESHAPES | ops("argmax argmin")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    handled_by: Feature | None = Feature.SUPPORT_CHECK
    help: str = "Return it as int32 or with fewer axes, or use `fxmend lower`."
    witness = Witness(lambda x: x.argmax(1).reshape(2, 1, 1, 5, 3), (2, 8, 15))

    def check(self, call: Call) -> Violation | None:
        if rank_of(call.node) != 5 or call.result.dtype is not torch.int64:
            return None
        if call.draft.output not in call.node.users:
            return None
        return Violation("an output is int64 and has rank 5")


class Program(RuleSet):
    preconditions: tuple[Rule, ...] = (
        MutatedBuffer(),
        CopiedBuffer(),
        UnreadBuffer(),
        TrainingMode(),
        TrainingBranch(),
        ChangingAttribute(),
        DynamicDimension(),
        CustomOperator(),
        CustomKernel(),
        TooLargeForOneContext(),
        ChannelsLastInput(),
        ChannelsLastInside(),
        OutputTwice(),
        ViewOfTheSameShape(),
        ChipWithoutFp16(),
        DoubleInput(),
        LongIntegersOfRankFive(),
        LongResultOfRankFive(),
    )
