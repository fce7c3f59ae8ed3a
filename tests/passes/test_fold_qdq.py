import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule

import fxmend
from fxmend.passes import FoldQDQ
from fxmend.passes.fold_qdq.plan import apply_fold
from fxmend.passes.graph.qdq import Encoding, is_qdq
from support import W8, codes, db, module

aten = torch.ops.aten
PER_TENSOR = [
    Encoding(0.05, 128, 0, 255, torch.uint8),
    Encoding(0.01, 30, 0, 255, torch.uint8),
    Encoding(0.001, 30000, 0, 65535, torch.int32),
]


def through(x, written, read=None):
    quantize, dequantize = written.operators
    return dequantize(quantize(x, *written.arguments), *(read or written).arguments)


@st.composite
def qdq_modules(draw):
    """Pairs that are plain, per channel, shared, chained and mismatched, and a stored weight."""
    graph, root = Graph(), torch.nn.Module()
    root.scales, root.zeros = torch.tensor([0.02, 0.05, 0.1]), torch.zeros(3, dtype=torch.int64)
    root.codes = torch.randint(-127, 128, (3, 4), dtype=torch.int8)
    tensors = [graph.placeholder("x")]
    per_channel = Encoding(
        graph.get_attr("scales"), graph.get_attr("zeros"), -127, 127, torch.int8, 0
    )
    tensors.append(
        graph.call_function(
            per_channel.operators[1], (graph.get_attr("codes"), *per_channel.arguments)
        )
    )
    for kind in draw(
        st.lists(
            st.sampled_from(["pair"] * 3 + ["shared", "mismatched", "add", "sin"]), max_size=10
        )
    ):
        x = draw(st.sampled_from(tensors[::-1]))
        if kind == "add":
            tensors.append(
                graph.call_function(aten.add.Tensor, (x, draw(st.sampled_from(tensors))))
            )
        elif kind == "sin":
            tensors.append(graph.call_function(aten.sin.default, (x,)))
        else:
            written = (
                PER_TENSOR[0]
                if kind == "mismatched"
                else draw(st.sampled_from([*PER_TENSOR, per_channel]))
            )
            read = PER_TENSOR[1] if kind == "mismatched" else written
            quantized = graph.call_function(written.operators[0], (x, *written.arguments))
            for _ in range(2 if kind == "shared" else 1):
                tensors.append(graph.call_function(read.operators[1], (quantized, *read.arguments)))
    graph.output([tensor for tensor in tensors if not tensor.users])
    return GraphModule(root, graph)


def put_pair_after(node, encoding):
    readers, (quantize, dequantize) = list(node.users), encoding.operators
    with node.graph.inserting_before(min(readers)):
        quantized = node.graph.call_function(quantize, (node, *encoding.arguments))
        restored = node.graph.call_function(dequantize, (quantized, *encoding.arguments))
    for reader in readers:
        reader.replace_input_with(node, restored)


@settings(max_examples=300)
@given(qdq_modules())
def test_folding_and_putting_back_changes_no_bit(graph_module):
    x, graph = torch.randn(3, 4) * 3, graph_module.graph
    before = graph_module(x)
    plan, _ = FoldQDQ().planned(graph, lambda node: node.op == "get_attr", fxmend.Target.parse(W8))
    nodes = apply_fold(
        graph, plan, lambda tensor, _: graph.call_function(aten.clone.default, (tensor,))
    )
    for left in (node for node in graph.nodes if is_qdq(node) and node.name not in plan.weights):
        assert Encoding.of(left) in PER_TENSOR[:2], "only mismatched pairs may stay"
    for name, encoding in (plan.encodings | plan.requantizations).items():
        put_pair_after(nodes[name], encoding)
    graph_module.recompile()
    assert all(map(torch.equal, before, graph_module(x)))


def test_a_repeated_pair_folds_and_another_encoding_is_a_requantization():
    wide, narrow = PER_TENSOR[:2]
    model = module(lambda x: through(through(through(x.sin(), wide), wide), narrow))
    plan = FoldQDQ().plan(torch.export.export(model, (torch.randn(4),)))
    assert plan.encodings == {"sin": wide}
    assert list(plan.requantizations.values()) == [narrow]


def test_mending_a_mismatched_pair_changes_no_bit():
    model, x = module(lambda x: through(x, *PER_TENSOR[:2])), torch.randn(64) * 4
    repaired = FoldQDQ()(torch.export.export(model, (x,)))
    assert codes(repaired.report) == {"QDQ001"}
    assert torch.equal(repaired.program.module()(x), model(x))


@pytest.mark.parametrize("select", [None, ()])
def test_requantizations_clip_on_the_npu_as_in_the_graph(select):
    wide, narrow = PER_TENSOR[:2]

    def forward(x):
        y = through(through(x, wide).abs(), wide)
        return through(through(y, narrow) + y, wide), through(-through(x, narrow), wide)

    model, x = module(forward), torch.randn(8, 8) * 2
    lowered = fxmend.lower(model, x, target=W8, select=select, strict=True)
    assert not [code for code in codes(lowered.report) if code.startswith("RUN")]
    assert db(model(x), lowered.run(x)) > 25
