"""State lasts from call to call and across methods, on each backend and precision."""

import copy

import pytest
import torch
from torch import nn

import fxmend
from fxmend import InputError
from fxmend.lowering import run_program
from fxmend.runtime import read_pte
from support import FP16, W8, codes, db, module, run

W16, ROOM, WIDTH = "qnn:SM8650:16a8w", 6, 8


def by_index(m, x, at):
    m.rows[at] = m.fc(x)
    return m.rows.sum(0)


def ring(m, x, at):
    m.rows.index_copy_(0, m.next, m.fc(x))
    m.next.copy_((m.next + 1) % 3)
    return m.rows.sum(0)


def shifted(m, x, at):
    m.rows[:-1] = m.rows[1:].clone()
    m.rows[-1:] = m.fc(x)
    return m.rows[0] + m.rows[-2]


def recurrent(m, x, at):
    m.rows.copy_((m.fc(m.rows) + x).tanh())
    return m.rows * 2


def stateful(step, width=WIDTH):
    rows, start = nn.Buffer(torch.randn(ROOM, width) / 2), nn.Buffer(torch.tensor([0]))
    return module(step, fc=nn.Linear(width, width), rows=rows, next=start)


def steps(width=WIDTH):
    return [(torch.randn(1, width), torch.tensor([at])) for at in range(ROOM)]


@pytest.mark.parametrize(("target", "least"), [(FP16, 45), (W16, 35), ("xnnpack", 100)])
@pytest.mark.parametrize("step", [by_index, ring, shifted, recurrent])
def test_state_starts_at_its_first_value_and_lasts(step, target, least):
    model, samples, later = stateful(step), steps(), steps()
    lowered, twin = (
        fxmend.lower(model, samples[0], target, calibration=samples),
        copy.deepcopy(model),
    )
    want = [run(twin, call) for call in later]
    with lowered.session() as session:
        assert lowered.report.ok and db(want, [session.run(*call) for call in later]) > least
        session.reset()
        assert db(want[0], session(*later[0])) > least
    (rows,) = (each for each in lowered.report.state if each.name == "rows")
    assert rows.in_delegate == (target != "xnnpack" and step in (by_index, ring))
    assert (rows.bytes_crossing == 0) == rows.in_delegate or target == "xnnpack"
    with pytest.raises(InputError, match="closed"):
        session.reset()


def test_a_cache_of_small_values_starts_empty_inside_the_delegate():
    def step(m, x, at):
        return m.rows.index_copy_(0, at, x / 64) * 64

    model, samples = module(step, rows=nn.Buffer(torch.zeros(ROOM, WIDTH))), steps()
    lowered = fxmend.lower(model, samples[0], W16, calibration=samples)
    assert lowered.report.ok and lowered.report.state[0].in_delegate
    assert db(run(model, samples[3]), lowered.run(*samples[3])) > 60


@pytest.mark.parametrize("target", [W8, "xnnpack:int8", "xnnpack:8da8w"])
def test_a_cache_survives_in_8_bits(target):
    model, samples = stateful(by_index), steps()
    lowered = fxmend.lower(model, samples[0], target, calibration=samples)
    with lowered.session() as session:
        got = [session.run(*call) for call in samples]
    assert lowered.report.ok and db([run(model, call) for call in samples], got) > 25


def test_the_cpu_updates_a_cache_in_place_and_from_the_end():
    model, (x, _) = stateful(by_index), steps()[0]
    lowered = fxmend.lower(model, steps()[0], "portable")
    kernels, last = lowered.report.placement.cpu_kernels, (x, torch.tensor([-1]))
    assert "aten::index_put_" in kernels and "aten::copy_" not in kernels
    assert db(lowered.run(*last), run(model, last)) > 100


def writer_and_reader(width=WIDTH):
    writer = stateful(by_index, width)
    reader = module(lambda m, x: m.inner.fc(m.inner.rows).repeat(1, 8) * x, inner=writer)
    samples = {"read": [(torch.rand(1),)], "write": steps(width)}
    return {"read": reader, "write": writer}, {k: v[0] for k, v in samples.items()}, samples


@pytest.mark.parametrize(("target", "least"), [(FP16, 45), (W16, 35), ("xnnpack", 100)])
def test_a_method_reads_what_another_wrote(target, least):
    models, inputs, samples = writer_and_reader()
    lowered = fxmend.lower(models, inputs, target, calibration=samples)
    assert lowered.report.ok and "share_memory_arenas" in str(lowered.report)
    assert "APP003" in codes(lowered.report)
    places = {
        (s.name, s.arena, s.offset) for m in read_pte(lowered.buffer).methods for s in m.state
    }
    assert places == {("rows", 2, 0)}
    assert fxmend.verify(models, lowered.buffer, samples, target).ok
    with lowered.session() as session:
        for name, call in [
            ("read", inputs["read"]),
            ("write", steps()[2]),
            ("read", inputs["read"]),
        ]:
            assert db(run(models[name], call), session.run_method(name, *call)) > least


def test_state_as_inputs_and_outputs_needs_no_shared_arena():
    models, inputs, samples = writer_and_reader()
    first = models["write"].rows.clone()
    lowered = fxmend.lower(models, inputs, "xnnpack", calibration=samples, state_as_io=True)
    assert lowered.report.ok and "APP003" not in codes(lowered.report)
    assert "write takes rows after its inputs, and gives rows" in lowered.report.notes[-1]
    (rows,), twins = run_program(lowered.buffer, [], "initial_state"), copy.deepcopy(models)
    assert torch.equal(rows, first) and torch.equal(models["write"].rows, first)
    # Each call loads the program anew, so nothing but `rows` is carried over.
    for call in steps()[:2]:
        written, rows = run_program(lowered.buffer, [*call, rows], "write")
        assert db(twins["write"](*call), written) > 100
    (read,) = run_program(lowered.buffer, [*inputs["read"], rows], "read")
    assert db(twins["read"](*inputs["read"]), read) > 100
    assert fxmend.verify(models, lowered.buffer, samples, inputs=inputs, state_as_io=True).ok


def test_two_buffers_of_one_name_stay_apart_and_verify_sees_it():
    models, call = {"a": stateful(recurrent), "b": stateful(recurrent)}, steps()[0]
    lowered = fxmend.lower(models, dict.fromkeys(models, call), "xnnpack")
    as_one = fxmend.verify(
        dict.fromkeys(models, models["a"]), lowered.buffer, {"a": [call], "b": [call]}
    )
    assert lowered.report.ok and not as_one.ok and "APP003" not in codes(lowered.report)
    with lowered.session() as session:
        for name in "abab":
            assert db(run(models[name], call), session.run_method(name, *call)) > 100


def test_qnn_shares_weights_on_request_and_says_what_was_executed():
    model = nn.Linear(512, 512).eval()
    arguments = (
        {"one": model, "four": model},
        {"one": torch.randn(1, 512), "four": torch.randn(4, 512)},
    )
    apart, shared = (fxmend.lower(*arguments, FP16, share_weights=on) for on in (False, True))
    assert len(shared.buffer) < 0.7 * len(apart.buffer) and "share_weights" in str(apart.report)
    assert shared.report.ok and "without shared weights" in shared.report.verification.how
    x = arguments[1]["four"]
    assert db(run(model, (x,)), shared.run_method("four", x)) > 50


@pytest.mark.parametrize(("target", "share"), [("xnnpack", 1.05), ("xnnpack:8da4w", 0.32)])
def test_a_tied_embedding_is_stored_once(target, share):
    model = nn.Sequential(nn.Embedding(2000, 128), nn.Linear(128, 2000, bias=False)).eval()
    model[1].weight, ids = model[0].weight, torch.randint(2000, (1, 5))
    lowered = fxmend.lower(model, ids, target, constant_methods={"get_eos_ids": [2, 7]})
    assert lowered.report.ok and len(lowered.buffer) < share * model[0].weight.nbytes
    assert db(run(model, (ids,)), lowered.run(ids)) > 35
    assert fxmend.lowering.run_program(lowered.buffer, [], "get_eos_ids") == [2, 7]


@pytest.mark.parametrize("target", [FP16, W16])
def test_a_rotary_embedding_holds_far_past_the_samples(target):
    def rotate(m, x, at):
        return m.fc(x) * (at[:, None].float() @ m.speeds).cos()

    model = module(rotate, fc=nn.Linear(WIDTH, WIDTH), speeds=torch.rand(1, WIDTH))
    lowered, late = (
        fxmend.lower(model, steps()[0], target, calibration=steps()),
        torch.tensor([3001]),
    )
    assert db(run(model, (x := torch.randn(1, WIDTH), late)), lowered.run(x, late)) > 35
    assert lowered.report.placement.multiply_add_share == 1


def test_large_buffers_that_start_equal_stay_apart():
    def step(m, x):
        return m.keys.add_(x).sum(0) - m.values.sub_(x).sum(0)

    model = module(step, **{name: nn.Buffer(torch.zeros(256, 256)) for name in ("keys", "values")})
    x = torch.randn(256)
    with fxmend.lower(model, (x,), "xnnpack").session() as session:
        assert db([512 * x, 1024 * x], [session(x), session(x)]) > 100


def test_state_is_no_fault_of_a_program_that_was_not_executed():
    model = module(lambda m, x: m.total.add_(x) * 2, total=nn.Buffer(torch.ones(4)))
    lowered = fxmend.lower(model, torch.ones(4), "xnnpack", verify=False)
    assert lowered.report.ok and lowered.run(torch.ones(4)).tolist() == [4] * 4
