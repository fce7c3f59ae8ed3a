from hypothesis import given
from hypothesis import strategies as st

from fxmend.diagnostics import Source
from fxmend.diagnostics.render.outline import MAX_CHILDREN, Box, outline
from fxmend.diagnostics.report import GraphNode


def nodes_in(*modules, method="forward"):
    return [
        GraphNode(name=f"n{i}", op="relu", source=Source(module=module), method=method)
        for i, module in enumerate(modules)
    ]


def shape(box):
    return [(c.label, shape(c)) if isinstance(c, Box) else c for c in box.children]


def test_boxes_follow_the_modules():
    nodes = nodes_in("", "a.conv", "a.b.c", "a.b.c", "d", "a.b.c", "a.b.c")
    assert shape(outline(nodes)) == [0, ("a", [1, ("a.b.c", [2, 3])]), 4, ("a.b.c", [5, 6])]


def test_methods_get_a_box_each():
    nodes = nodes_in("", "", method="prefill") + nodes_in("", "", method="decode")
    assert shape(outline(nodes)) == [("prefill", [0, 1]), ("decode", [2, 3])]


@given(st.lists(st.tuples(st.sampled_from(["", "a", "a.b", "a.c", "d"]), st.integers(1, 120))))
def test_every_node_is_in_one_small_box_in_order(runs):
    def leaves(box):
        assert len(box.children) <= MAX_CHILDREN
        held = [i for c in box.children for i in (leaves(c) if isinstance(c, Box) else [c])]
        assert held == list(range(box.start, box.stop))
        return held

    modules = [module for module, length in runs for _ in range(length)]
    assert len(leaves(outline(nodes_in(*modules)))) == len(modules)
