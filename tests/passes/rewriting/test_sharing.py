"""Equal constants are stored once, and folding does not blow a program up."""

import pytest
import torch
import torch.nn.functional as F

import fxmend
from fxmend.passes.checking.witness import IMAGE, conv
from support import FP16, W8, db, module, on_stock, quantized_by_stock, run

MB = 2**20


def stored_bytes(program):
    return sum(t.nbytes for t in (*program.constants.values(), *program.state_dict.values()))


def repeated(layer, times):
    def forward(x):
        for _ in range(times):
            x = x + 0.1 * layer(x)
        return x

    return module(forward)


def masked(x):
    hidden = torch.ones(x.shape[-2], x.shape[-2]).tril() == 0
    return (x @ x.mT * 0.1).masked_fill(hidden, -20.0).softmax(-1) @ x


def causal(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def resampled(x):
    return F.interpolate(F.interpolate(x[0].mT, 700, mode="linear"), 512, mode="linear").mT


def encoded(x):
    return x * (torch.arange(4096.0).reshape(512, 8).tril() * 0.37).sin()


@pytest.mark.parametrize("layer", [masked, causal, resampled, encoded])
def test_twelve_layers_store_what_one_does(layer):
    inputs = (torch.randn(1, 1, 512, 8),)
    one, twelve = (fxmend.repair(repeated(layer, n), inputs, FP16).program for n in (1, 12))
    assert 0 < stored_bytes(twelve) < 1.1 * stored_bytes(one)
    assert db(run(repeated(layer, 12), inputs), run(twelve.module(), inputs)) > 80


def test_the_codes_of_a_quantized_graph_are_shared_too():
    inputs = (torch.randn(1, 3, 2000),)
    layer = lambda x: F.avg_pool1d(x, 2, 2, 1, True).repeat_interleave(2, -1)[..., :2000]  # noqa: E731
    models = [quantized_by_stock(repeated(layer, n), inputs, W8) for n in (1, 4)]
    one, four = (fxmend.repair(model, inputs, W8).program for model in models)
    assert stored_bytes(four) < 1.1 * stored_bytes(one)
    assert db(run(models[1].module(), inputs), run(four.module(), inputs)) > 30


@pytest.mark.parametrize("target", [FP16, W8, "xnnpack"])
def test_the_file_holds_one_copy(target):
    def layer(x):
        return x * (torch.arange(2.0**17).reshape(512, 256) * 0.37).sin()

    inputs = (torch.randn(1, 512, 256),)
    one, six = (fxmend.lower(repeated(layer, n), inputs, target) for n in (1, 6))
    assert six.report.ok
    assert len(six.buffer) < 1.5 * len(one.buffer)


def test_a_constant_that_is_read_in_two_layouts_is_not_shared():
    def forward(m, x, y):
        table = lambda: torch.arange(560.0).reshape(1, 16, 5, 7).tril().sin()  # noqa: E731
        return m.conv(x).repeat(1, 4, 1, 1) + table(), y.flatten(2).view_as(y) + table()

    model, inputs = module(forward, conv=conv()), (torch.randn(IMAGE), torch.randn(1, 16, 5, 7))
    repaired = fxmend.repair(model, inputs, FP16)
    assert repaired.report.ok
    assert on_stock(repaired.program, inputs, FP16).effect is None


def test_constants_that_differ_in_the_sign_of_a_zero_stay_apart():
    def forward(x):
        zeros = lambda sign: torch.ones(300, 300).tril() * 0 * sign  # noqa: E731
        return x / zeros(1), x / zeros(-1), x / torch.cat([zeros(1), zeros(-1)])[150:450]

    model, inputs = module(forward), (torch.ones(300, 300),)
    program = fxmend.repair(model, inputs, FP16).program
    torch.testing.assert_close(run(program.module(), inputs), run(model, inputs))


def test_folding_many_large_tables_does_not_blow_the_file_up():
    def forward(x):
        for slope in range(1, 25):
            places = torch.arange(1024.0)
            x = x + (places[:, None] - places).abs() * slope
        return x

    lowered = fxmend.lower(module(forward), torch.randn(1024, 1024), "xnnpack", verify=False)
    assert len(lowered.buffer) < 33 * MB


def test_a_mask_too_large_to_store_as_floats_is_stored_as_booleans():
    repaired = fxmend.repair(repeated(masked, 2), torch.randn(1, 2100, 2), FP16)
    assert not [finding for finding in repaired.report.findings if finding.stands]
    assert stored_bytes(repaired.program) == 2100 * 2100
