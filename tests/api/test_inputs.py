"""Models and inputs as people give them, each with a fault that needs a rewrite."""

import copy
import dataclasses
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves, tree_structure
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import fxmend
from fxmend import FxmendError, InputError
from fxmend.diagnostics import Status
from fxmend.passes.graph.isolation import undisturbed
from support import (
    FP16,
    W8,
    codes,
    db,
    in_order,
    module,
    on_stock,
    operators,
    quantized_by_stock,
    run,
)


@pytest.fixture(autouse=True)
def silent(capfd, recwarn):
    """The library prints nothing unasked."""
    yield
    assert tuple(capfd.readouterr()) == ("", "")
    assert [str(warning.message) for warning in recwarn] == []


def windows(x):
    return F.unfold(x, 2, dilation=2)


WINDOWS_LINE = inspect.getsourcelines(windows)[1] + 1


def image(batch=1, **options):
    return torch.randn(batch, 2, 6, 6, **options)


def convolving(**parts):
    return module(lambda m, x: windows(m.conv(x)), conv=nn.Conv2d(2, 2, 1), **parts)


def assert_alike(want, got, least):
    assert tree_structure(got) == tree_structure(want)
    assert [getattr(v, "dtype", v) for v in tree_leaves(got)] == [
        getattr(v, "dtype", v) for v in tree_leaves(want)
    ]
    assert db(want, got) >= least


def assert_mended(model, args, kwargs=None, target=FP16, least=40, line=WINDOWS_LINE, **options):
    """The fault is found at its line, rewritten and lowered, and the results are the model's."""
    given = {"kwargs": kwargs, **options}
    kwargs = kwargs or {}
    with torch.no_grad():
        want = (model.module() if hasattr(model, "module") else model)(*args, **kwargs)
    found = [
        f for f in fxmend.diagnose(model, args, target, **given).findings if f.code == "COL002"
    ]
    assert [(f.source.file, f.source.line) for f in found] == [(__file__, line)]
    fixed = fxmend.repair(model, args, target, **given)
    assert "aten.im2col.default" not in operators(fixed.program)
    assert_alike(want, fixed.program.module()(*args, **kwargs), least)
    lowered = fxmend.lower(model, args, target, **given)
    assert lowered.report.ok and lowered.report.verification.executed
    assert_alike(want, lowered.run(*args, **kwargs), least)
    return lowered


class Keywords(nn.Module):
    def forward(self, x, *, gain, shift, twice=False):
        return windows(x * gain - shift) * (2 if twice else 1)


def test_keywords_beside_positional_inputs():
    x, kwargs = image(), {"shift": image(), "gain": image(), "twice": True}
    lowered = assert_mended(Keywords(), (x,), kwargs)
    assert db(Keywords()(x, **kwargs), lowered.run(x, **dict(reversed(kwargs.items())))) > 40
    with pytest.raises(InputError, match=r"takes the keywords \['shift', 'gain', 'twice'\]"):
        lowered.run(x)
    with pytest.raises(InputError, match="does not fit"):
        lowered.run(x, **kwargs | {"twice": False})


def test_calibration_samples_with_keywords():
    x, kwargs = image(), {"shift": image(), "gain": image(), "twice": True}
    wide = {"gain": 4 * image(), "shift": image()}
    samples = [(x,), ((x,), wide)]
    lowered = fxmend.lower(Keywords(), x, W8, kwargs=kwargs, calibration=samples)
    assert db(Keywords()(x, **wide, twice=True), lowered.run(x, **wide, twice=True)) > 25


def test_a_dictionary_of_inputs_is_keywords():
    given = {"x": image(), "gain": image(), "shift": image()}
    lowered = fxmend.lower(Keywords(), given, "xnnpack:int8", calibration=given)
    assert db(Keywords()(**given), lowered.run(**given)) > 25


@dataclasses.dataclass
class Features:
    patches: torch.Tensor
    total: torch.Tensor
    absent: torch.Tensor | None = None


@pytest.mark.parametrize(("target", "least"), [(FP16, 40), (W8, 25)])
def test_containers_and_values_that_are_not_tensors(target, least):
    def forward(pair, scale, mode, nothing):
        x = pair["a"] * scale + pair["b"][0] if mode == "add" else nothing
        return {"features": Features(windows(x), x.relu()), "rest": (None, 3, 0.5, True, [x])}

    inputs = ({"a": image(), "b": [image()]}, 1.5, "add", None)
    fxmend.diagnose(module(forward), inputs, target)  # `Features` is not registered yet
    assert_mended(module(forward), inputs, target=target, least=least)


def test_the_output_of_transformers():
    config = BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    model = BertModel(config).eval()
    given = {"input_ids": torch.randint(20, (1, 6)), "attention_mask": torch.ones(1, 6).long()}
    want = model(**given)
    assert_alike(want, fxmend.repair(model, given, FP16).program.module()(**given), 60)
    assert_alike(want, fxmend.lower(model, given, "xnnpack").run(**given), 60)


def branching():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: x + windows(m.conv(x)).amax(), lambda x: -x, (x,))

    return module(forward, conv=nn.Conv2d(2, 2, 1))


def test_a_fault_inside_a_branch():
    model, x = branching(), image() + 0.5
    # torch records no line inside a branch, only that of the `cond`.
    lowered = assert_mended(model, (x,), line=inspect.getsourcelines(branching)[1] + 2)
    assert any("Both branches" in note for note in lowered.report.notes)
    assert db(run(model, (-x,)), lowered.run(-x)) > 40


@pytest.mark.parametrize(
    ("target", "least"), [(FP16, 40), (W8, 20), ("xnnpack", 60), ("xnnpack:int8", 20)]
)
def test_both_sides_of_a_sound_branch(target, least):
    model = module(
        lambda m, x: torch.cond(x.sum() > 0, lambda x: m.conv(x), lambda x: x.relu(), (x,)),
        conv=nn.Conv2d(2, 2, 1),
    )
    x = image() + 0.5
    lowered = fxmend.lower(model, x, target, calibration=[x, -x])
    assert min(db(run(model, (v,)), lowered.run(v)) for v in (x, -x)) > least
    assert lowered.report.placement.multiply_add_share == 1


def test_a_branch_that_guards_an_index_is_reported_and_kept():
    def forward(x, at):
        return torch.cond(
            at.max() < 2, lambda x: x[:, at] + windows(x).amax(), lambda x: x.flip(1), (x,)
        )

    model, x = module(forward), image()
    fixed = fxmend.repair(model, (x, torch.tensor([0, 1])), FP16)
    (finding,) = (f for f in fixed.report.findings if f.code == "COL002")
    assert finding.stands and "torch.cond" in finding.help
    assert torch.equal(fixed.program.module()(x, torch.tensor([5, 5])), x.flip(1))


def test_a_region_without_gradients():
    def forward(m, x):
        with torch.no_grad():
            patches = windows(m.conv(x))
        return patches + 1

    assert_mended(module(forward, conv=nn.Conv2d(2, 2, 1)), (image(),))


@pytest.mark.parametrize("enabled", [False, True])
def test_an_autocast_region(enabled):
    def forward(m, x):
        with torch.autocast("cpu", torch.float16, enabled):
            return windows(m.conv(x)).float() + 1

    assert_mended(module(forward, conv=nn.Conv2d(2, 2, 1)), (image(),))


BATCH = {"inputs": ({0: Dim("batch", max=8)},)}


@pytest.mark.parametrize(
    ("target", "least"), [("portable", 60), ("xnnpack", 60), ("xnnpack:int8", 25)]
)
def test_dynamic_shapes_stay(target, least):
    model = module(lambda m, x: m.conv(x).relu().flatten(1), conv=nn.Conv2d(2, 2, 3))
    samples = [image(1), image(8)]
    lowered = fxmend.lower(model, image(3), target, dynamic_shapes=BATCH, calibration=samples)
    for x in samples:
        assert db(run(model, (x,)), lowered.run(x)) > least
    with pytest.raises(InputError, match="<= 8"):
        lowered.run(image(9))


def test_qnn_refuses_dynamic_shapes():
    with pytest.raises(FxmendError, match="dynamic shape") as refusal:
        fxmend.lower(convolving(), image(3), FP16, dynamic_shapes=BATCH)
    assert "PRG003" in codes(refusal.value.report)


@pytest.mark.parametrize("axis", [0, 2])
def test_a_fix_never_specializes_a_dimension(axis):
    model, shapes = convolving(), {"inputs": ({axis: Dim.DYNAMIC},)}
    fixed = fxmend.repair(model, image(3), FP16, dynamic_shapes=shapes)
    other = torch.cat([image(3)] * 2, axis)
    assert db(run(model, (other,)), fixed.program.module()(other)) > 100
    (finding,) = (f for f in fixed.report.findings if f.code == "COL002")
    assert finding.status is Status.REPAIRED or "dynamic dimension" in finding.help


@pytest.mark.parametrize(
    ("dtype", "target", "least"),
    [
        (torch.float16, FP16, 40),
        (torch.float64, FP16, 40),
        (torch.bfloat16, FP16, 30),
        (torch.float16, W8, 25),
    ],
)
def test_other_float_types(dtype, target, least):
    assert_mended(convolving().to(dtype), (image(dtype=dtype),), target=target, least=least)


@pytest.mark.parametrize(("target", "least"), [(FP16, 40), (W8, 25)])
def test_channels_last_weights_and_inputs(target, least):
    model = module(lambda m, x: (y := m.conv(x), windows(y)), conv=nn.Conv2d(2, 3, 3))
    model, x = (v.to(memory_format=torch.channels_last) for v in (model, image()))
    lowered = assert_mended(model, (x,), target=target, least=least)
    assert db(run(model, (x,)), lowered.run(x.contiguous())) > least


def test_a_bare_tensor_and_no_parameters():
    x = image()
    lowered = fxmend.lower(module(windows), x, FP16)
    assert db(windows(x), lowered.run(x)) > 60
    assert db(windows(x), lowered.run(x.to(memory_format=torch.channels_last))) > 60


def test_training_mode_is_a_finding_and_leaves_the_statistics():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Dropout())
    before = copy.deepcopy(model.state_dict())
    assert "PRG002" in codes(fxmend.diagnose(model, image(), W8))
    fxmend.repair(model, image(), W8).program.module()(image())
    with pytest.raises(FxmendError, match="training mode") as refusal:
        fxmend.lower(model, image(), "portable")
    assert "PRG002" in codes(refusal.value.report)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", image())

    def forward(self, x):
        self.total.add_(x.mul_(0.5))
        return windows(self.total)


@pytest.mark.parametrize(("target", "least"), [(FP16, 40), (W8, 20), ("xnnpack", 60)])
@pytest.mark.parametrize("functionalized", [False, True])
def test_mutated_state_over_several_calls(target, least, functionalized):
    model, calls = Accumulating(), [(image(),) for _ in range(3)]
    before, twin = copy.deepcopy((model.total, calls)), copy.deepcopy(model)
    want = [run(twin, call) for call in calls]
    given = model
    if functionalized:
        with undisturbed():
            given = export(model, copy.deepcopy(calls[0])).run_decompositions({})
    repaired = fxmend.repair(given, calls[0], target, calibration=calls).program.module()
    assert db(want, [run(repaired, call) for call in calls]) > 100
    lowered = fxmend.lower(given, calls[0], target, calibration=calls)
    assert db(want[0], run(lowered.run, calls[0])) > least
    got = in_order(lowered, calls)
    assert db(want, [outputs[-1] for outputs in got]) > least
    torch.testing.assert_close((model.total, calls), before, rtol=0, atol=0)


@pytest.mark.parametrize(("target", "least"), [(FP16, 40), (W8, 25)])
def test_a_core_aten_program(target, least):
    model, x = convolving(), image()
    with undisturbed():
        program = export(model, (x,)).run_decompositions()
    before = str(program)
    assert db(run(model, (x,)), fxmend.repair(program, target=target).program.module()(x)) > 100
    assert db(run(model, (x,)), fxmend.lower(program, target=target).run(x)) > least
    assert str(program) == before


def test_a_module_that_pt2e_converted():
    x = image()
    converted = quantized_by_stock(convolving(), (x,), W8).module()
    assert "COL002" in codes(fxmend.diagnose(converted, x, W8))
    assert db(converted(x), fxmend.repair(converted, x, W8).program.module()(x)) > 30
    assert db(converted(x), fxmend.lower(converted, x, W8).run(x)) > 30
    with pytest.raises(InputError, match="already quantized"):
        fxmend.lower(converted, x, W8, keep_float="conv")


def test_a_program_without_example_inputs():
    model, x = convolving(), image()
    program = export(model, (x,))
    program.example_inputs = None
    assert db(run(model, (x,)), fxmend.repair(program, target=FP16).program.module()(x)) > 100
    lowered = fxmend.lower(program, target=FP16)
    assert lowered.report.verification.how == "lowered, not executed: there are no example inputs"
    assert db(run(model, (x,)), lowered.run(x)) > 40
    with pytest.raises(InputError, match="needs example inputs or calibration"):
        fxmend.lower(program, target=W8)
    calibrated = fxmend.lower(program, target=W8, calibration=[x])
    assert calibrated.report.verification.executed
    assert db(run(model, (x,)), calibrated.run(x)) > 25


@pytest.mark.parametrize(("target", "least"), [(FP16, 40), (W8, 25)])
def test_several_methods(target, least):
    models = {"encode": convolving(), "decode": nn.Linear(4, 3).eval()}
    inputs = {"encode": image(), "decode": torch.randn(5, 4)}
    found = fxmend.diagnose(models, inputs, target).findings
    assert [f.method for f in found if f.code == "COL002"] == ["encode"]
    lowered = fxmend.lower(models, inputs, target)
    for name, model in models.items():
        assert db(run(model, (inputs[name],)), lowered.run_method(name, inputs[name])) > least
    assert [part.method for part in lowered.report.placement.partitions] == ["encode", "decode"]
    assert {n.partition for n in lowered.report.graph if n.op == "linear"} == {1}
    with pytest.raises(InputError, match="There are: encode, decode"):
        lowered.run_method("forward")


@torch.library.custom_op("fxmend_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.mark.parametrize("target", [FP16, "xnnpack:int8"])
def test_a_custom_operator_is_named_without_a_search(target):
    steps = []
    with pytest.raises(FxmendError, match="fxmend_tests::halve is a custom operator") as refusal:
        fxmend.lower(module(lambda x: halve(x) + 1), image(), target, progress=steps.append)
    assert steps == ["repairing"]
    assert [f.source.file for f in refusal.value.report.findings if f.stands] == [__file__]


def test_a_llama_of_7b_width_on_the_meta_device():
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False)).eval()
        ids = torch.zeros(1, 16, dtype=torch.long)
    report = fxmend.diagnose(model, ids, FP16)
    assert sum(node.op == "linear" for node in report.graph) == 15
    assert all("meta device" in rule.reason for rule in report.unchecked), report.unchecked
    with pytest.raises(InputError, match="meta device"):
        fxmend.lower(module(windows), image(device="meta"), FP16)


class Layer(nn.Module):
    def gather(self, x):
        return F.unfold(x, 2, dilation=2)

    def forward(self, x):
        return x + self.gather(x).mean()


def test_twelve_layers_give_one_finding_at_the_helpers_line():
    report = fxmend.diagnose(nn.Sequential(*(Layer() for _ in range(12))), image(), FP16)
    (finding,) = (f for f in report.findings if f.code == "COL002")
    assert len(finding.nodes) == 12
    assert (finding.source.function, finding.source.module) == ("gather", "0")
    assert finding.source.line == inspect.getsourcelines(Layer.gather)[1] + 1


def test_a_repaired_program_is_saved_loaded_and_lowered_by_stock(tmp_path):
    model, x = convolving(), image()
    torch.export.save(fxmend.repair(model, x, FP16).program, tmp_path / "fixed.pt2")
    with undisturbed():
        loaded = torch.export.load(tmp_path / "fixed.pt2")
    assert db(run(model, (x,)), loaded.module()(x)) > 100
    assert on_stock(loaded, None, FP16).effect is None


@pytest.mark.parametrize("call", [fxmend.diagnose, fxmend.repair, fxmend.lower])
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": nn.Linear(2, 2).state_dict()}, "state dict"),
        ({"model": "model.pt"}, "is a str"),
        ({"model": nn.Linear}, "Give an nn.Module"),
        ({"inputs": None}, "needs example inputs"),
        ({"inputs": 3}, "inputs are a int"),
        ({"inputs": torch.ones(5)}, "torch.export refuses"),
        ({"inputs": (np.array(["a", "b"]),)}, "ndarray"),
        ({"model": module(lambda x: x if x.sum() > 0 else -x)}, "test_inputs.py:.*data-dependent"),
        ({"kwargs": [1]}, "kwargs is a list"),
        ({"dynamic_shapes": {"wrong": None}}, "dynamic_shapes"),
        ({"calibration": 5}, "calibration data is a int"),
        ({"calibration": []}, "is empty"),
        ({"calibration": [torch.ones(3)]}, "sample 1 does not fit"),
        ({"calibration": [torch.ones(2).long()]}, "int64"),
        ({"target": "xnpack"}, "xnnpack"),
        ({"target": ""}, "target"),
        ({"target": None}, "target"),
        ({"select": ["NOPE"]}, "NOPE"),
        ({"ignore": [1]}, "code"),
        ({"ignore": 1}, "code"),
        ({"rules": [len]}, "fxmend.Rule"),
        ({"passes": 1}, "fxmend.Pass"),
    ],
)
def test_bad_arguments_name_their_cause(call, given, cause):
    usual = {"model": nn.Linear(2, 2), "inputs": torch.ones(2), "target": "xnnpack"}
    with pytest.raises(InputError, match=cause):
        call(**usual | given)


def test_an_unexpected_exception_becomes_an_fxmend_error():
    def samples():
        yield image()
        raise OSError("the disk is gone")

    with pytest.raises(FxmendError, match=r"unexpected error at .*OSError: the disk") as raised:
        fxmend.diagnose(convolving(), image(), W8, calibration=samples())
    assert isinstance(raised.value.__cause__, OSError)
