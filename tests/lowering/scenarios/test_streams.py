"""A program with state is right at each position of its cache, and late in a stream."""

import pytest
import torch
from torch import nn

import fxmend
from fxmend import InputError
from support import FP16, W8, W16, db, first_line, lowered_on, module, pairs


def zeros(*shape, **options):
    return nn.Buffer(torch.zeros(shape, **options))


def frames(count):
    return [(torch.rand(1, 8) + 0.5,) for _ in range(count)]


def is_heavy_on_the_cpu(report):
    return any("mm." in kernel for kernel in report.placement.cpu_kernels)


def test_a_cache_is_right_past_the_positions_of_its_samples():
    def step(m, x, at):
        return m.fc(m.rows.index_copy_(0, at, x).sum(0))

    model = module(step, fc=nn.Linear(8, 32), rows=zeros(64, 8))
    calls = [(x, torch.tensor([at])) for at, (x,) in enumerate(frames(64))]
    lowered = lowered_on(model, calls[:6], "xnnpack:int8")
    want, got = pairs(model, lowered, calls)
    assert "from 0 to 63" in first_line(lowered.report) and db(want[-8:], got[-8:]) > 25


def test_a_moving_average_reaches_its_level_in_8_bits():
    def step(m, x):
        return m.level.mul_(0.98).add_(0.02 * m.fc(x).abs()) * 1.0

    model = module(step, fc=nn.Linear(8, 8), level=zeros(1, 8))
    lowered = lowered_on(model, frames(8), W8)
    want, got = pairs(model, lowered, frames(300))
    assert "the state settles" in first_line(lowered.report) and db(want[-1], got[-1]) > 28


def test_a_count_passes_what_fp16_holds_and_its_layer_stays_on_the_npu():
    def step(m, x):
        return m.fc(m.total.add_(x)) / m.count.add_(1)

    model = module(step, fc=nn.Linear(8, 8), total=zeros(1, 8), count=zeros(1))
    lowered = lowered_on(model, frames(4), FP16)
    want, got = pairs(model, lowered, frames(4500))
    assert "keeps growing" in first_line(lowered.report) and db(want[-1], got[-1]) > 45
    assert not is_heavy_on_the_cpu(lowered.report)


def test_a_stream_goes_on_without_the_reset_that_its_samples_have():
    def step(m, x, reset):
        return m.level.copy_(m.level * 0.97 * (1 - reset) + m.fc(x).abs()) * 1.0

    model = module(step, fc=nn.Linear(8, 8), level=zeros(1, 8))
    calls = [(x, torch.tensor([float(at in (0, 4))])) for at, (x,) in enumerate(frames(200))]
    want, got = pairs(model, lowered_on(model, calls[:8], W16), calls)
    assert db(want[-1], got[-1]) > 30


def test_verify_finds_a_program_that_is_wrong_only_late():
    def counter(most):
        return module(lambda m, x: m.count.add_(1).clamp(max=most) * x, count=zeros(1))

    buffer = lowered_on(counter(40), frames(2), "portable", verify=False).buffer
    report = fxmend.verify(counter(1e9), buffer, frames(2))
    assert not report.ok and "of a stream" in report.findings[0].message


def test_a_view_of_a_buffer_that_another_method_writes_is_refused_by_name():
    table, one = torch.ones(2, 4), (torch.ones(4),)
    write = module(lambda m, x: m.table.add_(x) * 1, table=nn.Buffer(table))
    read = module(lambda m, x: m.row * x, row=nn.Buffer(table[1]))
    with pytest.raises(InputError, match=r"\brow\b"):
        fxmend.lower({"write": write, "read": read}, {"write": one, "read": one}, "xnnpack")


def test_small_partitions_are_given_back_beside_a_cache_inside_the_delegate():
    def step(m, x, at):
        rows = m.rows.index_copy_(0, at, m.fc(x))
        return m.middle((rows * 2).sum(0)).relu()

    model = module(step, fc=nn.Linear(8, 8), middle=nn.Tanh(), rows=zeros(8, 8))
    options = {"keep_on_cpu": "middle", "min_partition_operators": 2}
    report = fxmend.lower(model, (*frames(1)[0], torch.tensor([0])), FP16, **options).report
    assert report.ok and len(report.placement.partitions) == 1
    assert "in the delegate" in str(report)
