import itertools
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx import Graph

import fxmend
from cases import layouts, structure
from fxmend.layout import LayoutTransform
from fxmend.layout.demands import Demand, demand_of, laid_out_operands
from fxmend.layout.plan import plan_layout
from fxmend.passes.graph.tensors import bytes_of
from support import FP16, W8, build, codes, db, module, run

aten = torch.ops.aten
# Each step takes two earlier tensors, and may leave one unread.
STEPS = {
    "pool": lambda a, _: (aten.avg_pool2d.default, (a, [1, 1])),
    "reshape": lambda a, _: (aten.reshape.default, (a, list(a.meta["val"].shape))),
    "relu": lambda a, _: (aten.relu.default, (a,)),
    "mean": lambda a, _: (aten.mean.dim, (a, [2], True)),
    "add": lambda a, b: (aten.add.Tensor, (a, b)),
    "channel_max": lambda a, _: (aten.amax.default, (a, [1], True)),
}


def graph_of(steps):
    graph = Graph()
    tensors = [graph.placeholder("x")]
    tensors[0].meta["val"] = torch.empty(1, 3, 5, 2, device="meta")
    for kind, first, second in steps:
        target, args = STEPS[kind](tensors[first % len(tensors)], tensors[second % len(tensors)])
        tensors.append(graph.call_function(target, args))
        tensors[-1].meta["val"] = target(*torch.fx.map_arg(args, lambda n: n.meta["val"]))
    graph.output([tensor for tensor in tensors if not tensor.users])
    return graph


def cost(graph, last):
    """A tensor is permuted once if any reader has the other layout."""
    return sum(bytes_of(t) for t in graph.nodes if any((u in last) != (t in last) for u in t.users))


graphs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 11), st.integers(0, 11)),
    min_size=1,
    max_size=11,
).map(graph_of)


@settings(max_examples=300)
@given(graphs)
def test_a_plan_is_consistent_on_every_edge(graph):
    plan = plan_layout(graph, lambda _: False, ())
    permuted = {
        (p.tensor, reader): p.to_channels_last for p in plan.permutes for reader in p.readers
    }
    assert len({permute.tensor for permute in plan.permutes}) == len(plan.permutes)
    for node in graph.nodes:
        last = node.name in plan.channels_last
        assert demand_of(node) in (Demand.FREE, Demand.CHANNELS_LAST if last else Demand.PYTORCH)
        for operand in laid_out_operands(node):
            assert (
                permuted.get((operand.name, node.name), operand.name in plan.channels_last) == last
            )


@settings(max_examples=300)
@given(graphs)
def test_a_plan_is_as_cheap_as_brute_force(graph):
    fixed = {node for node in graph.nodes if demand_of(node) is Demand.CHANNELS_LAST}
    free = [node for node in graph.nodes if demand_of(node) is Demand.FREE]
    choices = itertools.product((False, True), repeat=len(free))
    least = min(cost(graph, fixed | set(itertools.compress(free, choice))) for choice in choices)
    assert plan_layout(graph, lambda _: False, ()).bytes_permuted == least


def test_a_chain_of_ten_thousand_nodes_needs_two_permutes():
    steps = [("pool", 0, 0), *(("relu", place, 0) for place in range(1, 10_000))]
    assert len(plan_layout(graph_of(steps), lambda _: False, ()).permutes) == 2


def test_the_permute_goes_where_the_tensor_is_small():
    model = module(
        lambda m, x: m.conv(x).relu().mean((2, 3), True).flatten(), conv=torch.nn.Conv2d(3, 4, 1)
    )
    plan = LayoutTransform().plan(torch.export.export(model, (torch.randn(1, 3, 8, 8),)))
    assert [permute.bytes for permute in plan.permutes] == [3 * 64 * 4, 4 * 4]


def test_the_results_of_a_split_share_its_layout():
    model = module(
        lambda m, x: [piece * 2 for piece in m.conv(x).split([1, 3], 1)],
        conv=torch.nn.Conv2d(3, 4, 1),
    )
    program = torch.export.export(model, (torch.randn(1, 3, 4, 4),))
    last = LayoutTransform().plan(program).channels_last
    items = program.graph.find_nodes(op="call_function", target=operator.getitem)
    assert {item.name in last for item in items} == {items[0].args[0].name in last}


@pytest.mark.parametrize("target", [FP16, W8])
@pytest.mark.parametrize(
    "case",
    [
        layouts.amin_drops_dim,
        layouts.masked_fill_lower_rank,
        layouts.bmm_after_group_norm_square,
        layouts.parameter_in_both_layouts,
        structure.stack_same_twice_after_conv,
    ],
)
def test_fxmends_own_pass_needs_no_rule_where_the_stock_one_fails(case, target):
    model, inputs = build(case)
    lowered = fxmend.lower(model, inputs, target=target, select=(), strict=True)
    assert codes(lowered.report) <= {"APP004"}  # Java cannot pass a mask
    assert db(run(model, inputs), lowered.run(*inputs)) > 30


def test_stack_is_a_fault_before_release_1_1():
    model, inputs = build(structure.stack_same_twice_after_conv)
    report = fxmend.diagnose(model, inputs, target=f"{W8}@1.1.0a0+8e8d97e", select=["LAY002"])
    assert [finding.certain for finding in report.findings] == [False]
    assert not codes(fxmend.diagnose(model, inputs, target=f"{W8}@1.1.0", select=["LAY002"]))
