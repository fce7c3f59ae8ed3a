"""Dynamic sizes that the example gives the same length as another axis."""

from __future__ import annotations

from torch.export import Dim

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.ops import PERMUTES, RESHAPES, Ops, family_of, ops
from fxmend.passes.graph.qdq import operand_of
from fxmend.passes.graph.tensors import example_shape
from fxmend.passes.rewriting.rewrite import Rewrite

_VIEWS = PERMUTES | RESHAPES | ops("alias detach slice narrow expand")


class ViewOfTheSameShape(Rule):
    """`to_edge` asks whether an output that is a view has the shape of the tensor that it views.

    Where that holds of the example by chance, as for a transposed square, the answer fixes the
    dynamic size. The program then takes the example's size alone, and fails at any other.
    """

    code: str = "PRG018"
    ops: Ops = _VIEWS
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend=("xnnpack", "vulkan", "portable"))
    remedy: str = "returns a copy of the view"
    witness = Witness(
        lambda x: x.relu().transpose(0, 1), (6, 6), dynamic_shapes=(({0: Dim("n", max=16)},),)
    )

    def check(self, call: Call) -> Violation | None:
        if call.draft.output not in call.node.users:
            return None
        base = call.node
        while base.op == "call_function" and family_of(base.target) in _VIEWS:
            base = operand_of(base)
        viewed, shape = base.meta["val"], example_shape(call.result)
        if base.op == "placeholder" or example_shape(viewed) != shape:
            return None
        if str(viewed.shape) == str(call.result.shape):
            return None
        return Violation(f"an output and the tensor that it views are both {shape} in the example")

    def rewrite(self, call: Call) -> Rewrite:
        view = call.node.target
        return Rewrite(lambda *given: view(*given).clone(), *call.node.args)  # type: ignore[operator]
