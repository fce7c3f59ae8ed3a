"""HTP's RMS norm is wrong on tall tensors, in each spelling that QNN fuses into it."""

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import fxmend
from support import FP16, W8, db, module


@pytest.mark.parametrize(("target", "least"), [(FP16, 60), (W8, 25)])
@pytest.mark.parametrize("kind", [Qwen3RMSNorm, nn.RMSNorm])
def test_the_norm_of_queries_is_right_past_eight_tokens(kind, target, least):
    model = module(lambda m, x, y: (m.norm(x).transpose(1, 2) * 2, m.norm(y)), norm=kind(16))
    nn.init.uniform_(model.norm.weight, 0.5, 1.5)
    inputs = torch.randn(1, 12, 4, 16), torch.randn(33, 1, 16)
    assert {f.code for f in fxmend.diagnose(model, inputs, target).findings} == {"NRM008"}
    lowered = fxmend.lower(model, inputs, target, verify=False, strict=True)
    assert db(model(*inputs), lowered.run(*inputs)) > least


@pytest.mark.parametrize("shape", [(1, 8, 4, 16), (1, 4, 12, 16), (12, 1, 4, 16), (48, 16)])
def test_a_short_tensor_raises_no_alarm(shape):
    assert not fxmend.diagnose(Qwen3RMSNorm(16), torch.randn(shape), FP16).findings


def test_a_layer_norm_that_centres_twice_is_no_gated_norm():
    model, x = CohereLayerNorm(16), torch.randn(1, 6, 16) + 2
    assert not fxmend.diagnose(model, x, FP16).findings
    assert db(model(x), fxmend.lower(model, x, FP16, budget=0, strict=True).run(x)) > 50
