"""Values are matched by their names and keys, and a `.pte` keeps those names."""

import dataclasses
from collections import UserDict

import pytest
import torch
from torch import Tensor, nn

import fxmend
from fxmend import InputError, Target
from fxmend.diagnostics.names import order_by_name
from fxmend.lowering.backends.backend import LoweringOptions
from fxmend.lowering.backends.labels import BucketPadding
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.toolchain.resolve import resolve_toolchain
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.tensors import values_of
from fxmend.runtime import read_pte
from fxmend.runtime.pte.render import render
from support import FP16, db

LEFT, RIGHT, SHIFT = torch.rand(2, 4), torch.rand(2, 4) * 100, torch.rand(1, 4)


class Stereo(nn.Module):
    def forward(self, views, shift):
        views["near"]["left"].add_(1)
        return {"sum": views["near"]["left"] + views["near"]["right"] / 100, "far": shift * 2}


class Pair(nn.Module):
    def forward(self, views):
        return views["left"] * 2 - views["right"] / 100


class Keywords(nn.Module):
    def forward(self, **given):
        return {name: value * len(name) for name, value in given.items()}


@dataclasses.dataclass
class Scores:
    logits: Tensor
    extra: tuple[Tensor, Tensor]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, mode, *, bias):
        return Scores(y := self.head(x + bias), (y.relu(), y * 2))


def by_stock(model, args, kwargs):
    from executorch.exir import to_edge

    return to_edge(torch.export.export(model, args, kwargs)).to_executorch().buffer


def compiled(model, *given, **options):
    options.setdefault("toolchain", resolve_toolchain(Target.parse("portable"), ()))
    with undisturbed():
        attempt = Attempt(Target.parse("portable"), LoweringOptions(**options))
        return attempt.lower(open_draft(capture(model.eval(), *given)), []).compiled.buffer


@pytest.fixture(scope="module")
def stereo():
    views = {"near": {"left": LEFT, "right": RIGHT}}
    return fxmend.lower(Stereo().eval(), (views, SHIFT), "portable")


@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_a_call_is_matched_by_key_and_writes_to_the_right_tensor(stereo, mapping):
    left, right = LEFT.clone(), RIGHT.clone()
    got = stereo.run(shift=SHIFT, views={"near": mapping({"right": right, "left": left})})
    torch.testing.assert_close(got, {"sum": LEFT + 1 + RIGHT / 100, "far": SHIFT * 2})
    assert torch.equal(left, LEFT + 1) and torch.equal(right, RIGHT)


@pytest.mark.parametrize(
    ("near", "message"),
    [
        ({"left": LEFT, "rigth": RIGHT}, "'right' is missing and 'rigth' is unknown"),
        ({"left": LEFT}, r"`views.near` has the keys \['left', 'right'\], and 'right' is missing"),
        ([LEFT, RIGHT], "`views.near` is a list, not a dict"),
    ],
)
def test_wrong_keys_are_refused(stereo, near, message):
    with pytest.raises(InputError, match=message):
        stereo.run({"near": near}, SHIFT)


def test_the_file_and_the_report_have_the_names(stereo):
    (signature,) = stereo.report.app.methods
    assert signature.input_names == ("views.near.left", "views.near.right", "shift")
    assert signature.output_names == ("views.near.left", "sum", "far")
    assert "named views.near.left, views.near.right" in " ".join(str(stereo.report).split())
    assert "input 2         float32[1, 4], named shift" in render(read_pte(stereo.buffer))


def test_the_names_are_no_method(stereo):
    from executorch.exir._serialize import _deserialize_pte_binary

    plans = _deserialize_pte_binary(stereo.buffer).program.execution_plan
    assert [plan.name for plan in plans] == ["forward"]


@pytest.mark.parametrize("target", ["xnnpack:int8", FP16])
def test_names_outlast_quantizing_and_delegating(target):
    lowered = fxmend.lower(Classifier().eval(), (LEFT, "fast"), target, kwargs={"bias": SHIFT})
    (method,) = read_pte(lowered.buffer).methods
    assert method.names == (("x", "bias"), ("logits", "extra.0", "extra.1"))


def test_reordered_samples_give_ranges_to_the_right_input():
    views = {"left": LEFT, "right": RIGHT}
    samples = [({"right": RIGHT, "left": LEFT},)]
    lowered = fxmend.lower(Pair().eval(), (views,), "xnnpack:int8", calibration=samples)
    assert db(Pair()(views), lowered.run(views)) > 30


@pytest.mark.parametrize("make", [compiled, by_stock])
def test_verify_matches_inputs_and_outputs_by_name(make):
    program = make(Keywords(), (), {"a": LEFT, "bb": SHIFT, "ccc": RIGHT})
    samples = [{"ccc": RIGHT, "a": LEFT, "bb": SHIFT}, {"bb": SHIFT, "ccc": LEFT, "a": RIGHT}]
    report = fxmend.verify(Keywords().eval(), program, samples, layers=True)
    assert report.ok and report.verification.db > 100
    assert report.layers and not report.first_departure


def test_verify_matches_the_keys_of_a_stock_program():
    program = by_stock(Pair(), ({"left": LEFT, "right": RIGHT},), {})
    assert read_pte(program).methods[0].names.inputs == ("0.left", "0.right")
    assert fxmend.verify(Pair().eval(), program, [({"right": RIGHT, "left": LEFT},)]).ok


@pytest.mark.parametrize(
    ("given", "wanted", "order"),
    [
        (["b", "a"], ["batch.a", "batch.b"], [1, 0]),
        (["x", "y"], ["y", "z"], [0, 1]),
        (["x", "c", "b"], ["input", "b", "c"], [0, 2, 1]),
        (["mask", "ids"], [None, "mask"], [1, 0]),
        (["0.b", "0.a", "1.b", "1.a"], ["p.a", "p.b", "q.a", "q.b"], [1, 0, 3, 2]),
    ],
)
def test_names_that_agree_only_in_part(given, wanted, order):
    assert order_by_name(given, wanted) == order


def test_the_file_states_a_padding():
    shapes = ({0: torch.export.Dim("n", max=8)},)
    dynamic = open_draft(capture(nn.Linear(4, 3), LEFT, None, shapes))
    fakes = values_of((dynamic.inputs, dynamic.output.args[0]))
    padding = {"forward": BucketPadding.of(*fakes, {0: -torch.inf})}
    file = read_pte(compiled(nn.Linear(4, 3), LEFT, padding=padding))
    (given,), (result,) = file.methods[0].inputs, file.methods[0].outputs
    assert (given.padding, given.padded_axes) == (-torch.inf, (0,))
    assert (result.padding, result.padded_axes) == (None, (0,))
    assert "float32[2, 4], padded with -inf along axis 0, named input" in render(file)


@pytest.mark.parametrize("call", [fxmend.diagnose, fxmend.repair, fxmend.lower])
def test_an_unknown_keyword_is_the_callers_mistake(call):
    with pytest.raises(fxmend.InputError, match=r"calibraton.*calibration") as error:
        call(torch.nn.ReLU(), torch.ones(2), "xnnpack", calibraton=[])
    assert "a bug in fxmend" not in str(error.value)
