import operator

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from fxmend.lowering.worker import wire
from fxmend.passes.graph.lifting import is_liftable, lifted


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.Block = nn.Sequential(nn.Linear(4, 6), nn.SiLU())
        self.register_buffer("total", torch.zeros(2, 3))
        self.offset = torch.arange(3.0)

    def forward(self, input, gain):
        first, second = self.Block(input).chunk(2, 1)
        self.total.copy_(self.total + first * gain)
        return self.total + self.offset, second


def flat(model, inputs, **options):
    program = torch.export.export(model, inputs, **options)
    program.module_call_graph[:] = wire.flat_calls(program.graph_signature)
    program.example_inputs = None
    return program


def test_a_lifted_module_is_the_program_that_export_gives():
    inputs = torch.randn(2, 4), torch.randn(2, 3)
    program = flat(Stream(), inputs)
    module = program.module(check_guards=False)
    assert is_liftable(module, program)
    own, exported = lifted(module, inputs, program), torch.export.export(module, inputs)

    def kind(value):
        return value.shape, value.stride(), value.dtype

    def rows(each):
        nodes = (node for node in each.graph.nodes if node.op != "output")
        return [(n.name, n.target, str(n.args), tree_map(kind, n.meta["val"])) for n in nodes]

    assert rows(own) == rows(exported)
    assert own.graph_signature == exported.graph_signature
    assert operator.getitem in {node.target for node in own.graph.nodes}


class Branching(nn.Module):
    def forward(self, x):
        return (torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),)


@pytest.mark.parametrize(
    ("model", "sizes"), [(Branching(), None), (nn.ReLU(), ({0: torch.export.Dim("rows")},))]
)
def test_branches_and_dynamic_sizes_are_left_to_export(model, sizes):
    program = flat(model, (torch.randn(3, 2),), dynamic_shapes=sizes)
    assert not is_liftable(program.module(check_guards=False), program)
