"""What export froze of the user's module, so that the program answers otherwise."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.fx import Node

from fxmend.diagnostics import Effect, Source
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.engine import PLACEHOLDER
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import Draft, state_of
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.frozen import Frozen, first_outside_torch
from fxmend.passes.graph.ops import Ops, arguments_of, family_of, ops
from fxmend.passes.graph.source import source_of

_MOST_NAMED = 8
_WITH_MODES = ops(
    "dropout feature_dropout alpha_dropout native_dropout scaled_dot_product_attention"
    " batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"
)


class TrainingMode(Rule):
    """The model was exported in training mode, so its dropout drops and its batch norm adapts."""

    code: str = "PRG002"
    ops: Ops = _WITH_MODES
    effect: Effect = Effect.WRONG_RESULT
    stops_lowering: bool = True
    help: str = "Call model.eval() before exporting."
    witness = Witness(lambda x: torch.nn.functional.dropout(x, 0.5, training=True), (4, 8))

    def check(self, call: Call) -> Violation | None:
        return Violation(f"{call.name} is in training mode") if _trains(call.node) else None


def _trains(node: Node) -> bool:
    if family_of(node.target) not in _WITH_MODES:
        return False
    arguments = arguments_of(node)
    adapts = arguments.get("training") and arguments.get("running_mean") is not None
    return is_random(node) or bool(adapts)


class _Classifier(nn.Module):
    def train(self, mode: bool = True) -> _Classifier:
        return self  # a witness is put in eval mode

    def forward(self, logits: Tensor) -> Tensor:
        return logits * 1 if self.training else logits.softmax(-1)


class TrainingBranch(Rule):
    """A module in training mode takes another path than after `eval()`, and export keeps that path.

    Where `forward` reads `training`, the model is exported again with no module in training mode,
    and the graphs are compared. PRG002 speaks for a model whose dropout or batch norm trains. An
    `ExportedProgram` no longer shows this, so give the module.
    """

    code: str = "PRG015"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    stops_lowering: bool = True
    help: str = "Call model.eval() before exporting."
    witness = Witness(lambda x, head: head(x), (2, 4), head=_Classifier)

    def check(self, call: Call) -> Violation | None:
        frozen = _frozen_at(call)
        if not frozen or not any(module.training for module in frozen.module.modules()):
            return None
        if any(n.users and _trains(n) for n in call.draft.operations):
            return None
        if not frozen.differs_from_eval:
            return None
        source = first_outside_torch(frozen.training_reads)
        which = f"`{source.module}`" if source and source.module else "the model"
        message = f"{which} is in training mode, and computes something else after model.eval()"
        return Violation(message, source=source)


class _Counter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * self.calls


class ChangingAttribute(Rule):
    """`forward` changes a Python attribute, and each call of the program starts from its old value.

    Such an attribute is a counter, a list that is appended to, or a tensor that changes and is no
    buffer. Where export sees one change, the model is called several times with and without
    those changes, and with counters and lists as they would be much later. A cache or a stored
    activation that changes no answer is no fault. Global variables and the attributes of classes
    are not watched. An `ExportedProgram` no longer shows this, so give the module.
    """

    code: str = "PRG016"
    ops: Ops = frozenset({PLACEHOLDER})
    effect: Effect = Effect.WRONG_RESULT
    stops_lowering: bool = True
    help: str = (
        "Make it a tensor of a fixed shape with `register_buffer`, and update that in place. The"
        " program then keeps it from call to call."
    )
    witness = Witness(lambda x, counter: counter(x), (2, 4), counter=_Counter)

    def check(self, call: Call) -> Violation | None:
        if call.node is not call.analysis(_first_input):
            return None
        written, frozen = _written_attributes(call.draft), call.draft.model.frozen
        if not (names := written or (frozen.attributes if frozen else [])):
            return None
        listed = ", ".join(f"`{name}`" for name in names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += f" and {len(names) - _MOST_NAMED} more"
        return Violation(
            f"forward changes {listed}, which later calls depend on; export freezes a Python"
            " attribute, and keeps only a buffer",
            Effect.CRASH if written else None,
            source=_line_in_owner(call.draft, names[0]),
        )


def _frozen_at(call: Call) -> Frozen | None:
    """One finding speaks for the whole model, at its first input."""
    return call.draft.model.frozen if call.node is call.analysis(_first_input) else None


def _written_attributes(draft: Draft) -> list[str]:
    """The tensors that are written in place and are no buffers. ExecuTorch refuses those."""
    state = state_of(draft).items()
    return [name for name, node in state if draft.specs[node].kind is InputKind.CONSTANT_TENSOR]


def _first_input(draft: Draft) -> Node | None:
    return next(iter([*draft.inputs, *draft.stored]), None)


def _line_in_owner(draft: Draft, attribute: str) -> Source | None:
    """A line of the innermost module that holds the attribute, at best one that names it."""
    sources = [
        source
        for source in map(source_of, draft.operations)
        if not source.module or attribute.startswith(f"{source.module}.")
    ]
    word = attribute.partition("[")[0].rpartition(".")[2]
    return max(sources, key=lambda source: (len(source.module), word in source.text), default=None)
