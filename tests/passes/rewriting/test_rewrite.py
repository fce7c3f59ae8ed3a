"""The one mechanism: what it carries over, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import Effect, Pass, Rule, Violation
from fxmend.passes.graph.ops import ops
from fxmend.passes.graph.qdq import is_dq, is_q, is_qdq
from fxmend.passes.graph.source import source_of
from fxmend.passes.rewriting.rewrite import Rewrite
from support import FP16, W8, db, module, operators, quantized_by_stock, run


def tanh_rule(function):
    class NoTanh(Rule):
        """There is no tanh."""

        code: str = "MY001"
        ops: frozenset = ops("tanh")
        effect: Effect = Effect.CRASH
        fix = staticmethod(function)

        def check(self, call):
            return Violation("tanh")

    return NoTanh()


def by_sigmoid(x):
    return (x * 2).sigmoid() * 2 - 1


def repaired_with(function, model, inputs, **options):
    options = {"target": "portable", **options}
    return fxmend.repair(model, inputs, rules=[tanh_rule(function)], select=["MY"], **options)


def test_a_fix_keeps_the_line_the_signature_and_the_weights():
    model = module(lambda m, x: m.linear(x).tanh_(), linear=nn.Linear(3, 3))
    exported = torch.export.export(model, inputs := (torch.randn(2, 3),))
    before = exported.graph_module.code
    repaired = repaired_with(by_sigmoid, exported, inputs)
    assert "aten.sigmoid.default" in operators(repaired.program)
    assert db(run(model, inputs), run(repaired.program.module().eval(), inputs)) > 100
    lines = {source_of(n).line for n in repaired.program.graph.nodes if n.op == "call_function"}
    assert lines == {repaired.report.findings[0].source.line}
    assert repaired.program.graph_signature.user_inputs == exported.graph_signature.user_inputs
    assert repaired.program.state_dict["linear.weight"].data_ptr() == model.linear.weight.data_ptr()
    assert exported.graph_module.code == before


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.sigmoid, "computes something else"),
        (lambda x: by_sigmoid(x).flatten(), "gives float32[6]"),
        (lambda x: by_sigmoid(x).double(), "gives float64"),
        (lambda x: x.no_such_method(), "cannot be traced"),
        (lambda x: (x * 2).sigmoid_() * 2 - 1, "writes in place"),
    ],
)
def test_a_faulty_fix_leaves_the_graph_as_it_was(function, reason):
    repaired = repaired_with(function, module(torch.tanh), torch.randn(2, 3))
    (finding,) = repaired.report.findings
    assert finding.status == "not-repaired" and reason in finding.help
    assert operators(repaired.program) == ["aten.tanh.default"]


def test_a_fix_keeps_a_dynamic_dimension_or_declines():
    shapes = {"inputs": ({0: torch.export.Dim("n", max=9)},)}
    model, x = module(torch.tanh), torch.randn(4, 3)
    kept = repaired_with(
        lambda x: by_sigmoid(x.reshape(x.shape[0], 1, 3))[:, 0], model, x, dynamic_shapes=shapes
    )
    assert kept.report.ok
    torch.testing.assert_close(kept.program.module()(other := torch.randn(7, 3)), other.tanh())
    by_rows = lambda x: torch.stack([by_sigmoid(x[i]) for i in range(len(x))])  # noqa: E731
    declined = repaired_with(by_rows, model, x, dynamic_shapes=shapes)
    assert "specialize a dynamic dimension" in declined.report.findings[0].help
    assert declined.program.module()(other).shape == (7, 3)


def test_new_tensors_of_a_quantized_graph_get_encodings():
    model = module(lambda m, x: m.linear(x).tanh(), linear=nn.Linear(8, 8))
    quantized = quantized_by_stock(model, inputs := (torch.randn(16, 8),), W8)
    program = repaired_with(by_sigmoid, quantized, inputs, target=W8).program
    work = [node for node in program.graph.nodes if node.op == "call_function" and not is_qdq(node)]
    assert len(work) == 5
    assert [len(node.all_input_nodes) for node in work] == [3, 2, 1, 2, 2]
    assert all(all(map(is_dq, n.all_input_nodes)) and all(map(is_q, n.users)) for n in work)
    assert db(run(quantized.module(), inputs), run(program.module(), inputs)) > 30


def test_a_pass_works_only_on_nodes_that_meet_its_preconditions():
    class OnlyMatrices(Rule):
        code: str = "MY002"
        ops: frozenset = ops("tanh")
        effect: Effect = Effect.CRASH

        def check(self, call):
            return None if call.input.dim() == 2 else Violation("not a matrix")

    class Respell(Pass):
        preconditions: tuple[Rule, ...] = (OnlyMatrices(),)

        def transform(self, call):
            return Rewrite(by_sigmoid, call["input"]) if call.name == "tanh" else None

    model = module(lambda x: x.tanh().flatten().tanh())
    result = Respell()(torch.export.export(model, (torch.randn(2, 3),)))
    assert operators(result.program).count("aten.tanh.default") == 1
    assert [(f.code, f.status) for f in result.report.findings] == [("MY002", "not-repaired")]


def test_a_small_constant_is_not_blown_up():
    def forward(m, x):
        return F.conv2d(x + (m.row * 2).expand(1, 3, 512, 512).sin(), m.kernel.flip(2))

    model = module(
        forward, row=nn.Parameter(torch.randn(512)), kernel=nn.Parameter(torch.randn(1, 3, 2, 2))
    )
    inputs = (torch.randn(1, 3, 512, 512),)
    program = fxmend.repair(model, inputs, target=FP16).program
    assert (
        sum(t.numel() for t in (*program.constants.values(), *program.state_dict.values())) < 1000
    )
    assert db(run(model, inputs), run(program.module(), inputs)) > 100


def test_writes_through_views_survive_a_rewrite():
    def forward(x):
        y = x * 2
        seen_later = y.transpose(0, 1)
        y[1:, ::2].mul_(3)
        y.view(-1)[0] = 7.0
        y.chunk(2, 1)[1].add_(y[:, :2].tanh())
        return seen_later + 1, y.unbind(0)[2]

    model, inputs = module(forward), (torch.randn(3, 4),)
    program = repaired_with(by_sigmoid, model, inputs).program
    assert not [name for name in operators(program) if "_." in name]
    torch.testing.assert_close(run(program.module(), inputs), run(model, inputs))
