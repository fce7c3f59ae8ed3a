"""The models that the kit draws."""

import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend.testing import models, operator_names, seeded_models, single_operators

aten = torch.ops.aten
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def assert_valid(module, inputs):
    before = copy.deepcopy((inputs, module.state_dict()))
    outputs = tree_leaves(module(*inputs))
    assert inputs and outputs and not module.training, module
    for output in outputs:
        assert output.numel() and output.float().abs().max() < 1000, module
    torch.testing.assert_close((inputs, module.state_dict()), before, rtol=0, atol=0)
    return outputs


def assert_exports(module, inputs):
    program = torch.export.export(module, inputs)
    exported = tree_leaves(program.module()(*inputs))
    torch.testing.assert_close(exported, assert_valid(module, inputs), msg=repr(module))
    return program


def test_the_table_is_large():
    assert len(operator_names()) >= 150


@pytest.mark.parametrize("name", operator_names())
def test_every_operator_builds_runs_and_exports(name):
    first, *others = seeded_models(1, 8, [name], max_operators=1, corners=True)
    assert_exports(*first)
    for case in others:
        assert_valid(*case)


def test_graphs_are_valid_and_evenly_spread():
    cases = list(seeded_models(2, 300))
    for case in cases:
        assert_valid(*case)
    recipes = [module.recipe for module, _ in cases]
    lengths = [len(recipe.operators) for recipe in recipes]
    assert all(lengths.count(length) > 25 for length in range(1, 7))
    assert len({name for recipe in recipes for name in recipe.operators}) > 130
    assert 75 < sum(recipe.operators[0].startswith("conv") for recipe in recipes) < 180
    assert sum(len(recipe.outputs) > 1 for recipe in recipes) > 40


@settings(SEEDED, max_examples=25)
@given(models(min_operators=2, max_operators=4))
def test_drawn_graphs_export(case):
    assert 2 <= len(case[0].recipe.operators) <= 4
    assert_exports(*case)


@settings(SEEDED, max_examples=8)
@given(models(quantized=True, max_operators=3))
def test_quantized_graphs_have_qdq_pairs(case):
    targets = [str(node.target) for node in assert_exports(*case).graph.nodes]
    quantized = targets.count("quantized_decomposed.quantize_per_tensor.default")
    assert 0 < quantized == targets.count("quantized_decomposed.dequantize_per_tensor.default")


def test_single_operators_reach_every_rank_and_form():
    ranks, sources = set(), []

    @settings(SEEDED, max_examples=200)
    @given(single_operators("sum"))
    def draw(case):
        ranks.add(case[1][0].dim())
        sources.append(repr(case[0]))

    draw()
    assert ranks == set(range(7))
    for form in ("torch.sum(", ".sum()", "dim=-", "dim=(", "keepdim=True", ", True)"):
        assert any(form in source for source in sources), form


def test_a_seed_gives_the_same_models_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (list(seeded_models(seed, 5)) for seed in (3, 3, 4))
    assert torch.equal(state, torch.get_rng_state())
    assert [repr(m) for m, _ in first] == [repr(m) for m, _ in again] != [repr(m) for m, _ in other]
    for (one, inputs), (two, same_inputs) in zip(first, again, strict=True):
        torch.testing.assert_close(one(*inputs), two(*same_inputs), rtol=0, atol=0)


def test_a_failure_shrinks_and_prints_as_a_program_that_runs():
    @settings(SEEDED, max_examples=500, phases=[Phase.generate, Phase.shrink])
    @given(models())
    def has_no_softmax(case):
        module, _ = case
        drawn.append(module)
        assert "softmax" not in module.recipe.operators

    drawn = []
    with pytest.raises(AssertionError) as caught:
        has_no_softmax()
    smallest = drawn[-1]
    assert smallest.recipe.operators == ("softmax",)
    assert repr(smallest) in "\n".join(caught.value.__notes__)
    scope = {}
    exec(repr(smallest), scope)
    module, inputs = scope["build"]()
    torch.testing.assert_close(module(*inputs), smallest(*inputs), rtol=0, atol=0)


def test_findings_show_a_drawn_models_lines():
    class AnyTanh(fxmend.Rule):
        code: str = "OWN001"
        effect: fxmend.Effect = fxmend.Effect.CRASH

        def check(self, call):
            return fxmend.Violation("tanh") if call.op is aten.tanh else None

    module, inputs = next(seeded_models(0, 1, ["tanh"], max_operators=1))
    report = fxmend.diagnose(module, inputs, "xnnpack", rules=[AnyTanh()], select=["OWN"])
    assert report.findings[0].source.text.strip() == module.recipe.steps[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"operators": ["conv2"]}, "Did you mean conv2d"),
        ({"operators": []}, "empty"),
        ({"min_operators": 3, "max_operators": 2}, "min_operators <= max_operators"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(fxmend.InputError, match=message):
        models(**arguments)


def test_only_the_strategies_need_hypothesis():
    script = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "from fxmend.testing import check_pass, seeded_models\n"
        "print(len(list(seeded_models(0, 2))))\n"
        "from fxmend.testing import models"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2\n"
    assert "fxmend[testing]" in done.stderr.splitlines()[-1]
