"""The quick forms of the quantizing operators give the operators' own results, bit for bit."""

import pytest
import torch

from fxmend.passes.graph.direct import direct_form
from fxmend.rounding.blocks import torchao_operators

INT8 = (torch.int8, -128, 127)


@pytest.mark.parametrize("shape", [(1, 1, 576), (5, 32), (2, 3, 4, 8), (8,)])
@pytest.mark.parametrize("values", [torch.randn, torch.rand, torch.zeros])
@pytest.mark.parametrize("is_by_row", [True, False])
def test_dynamic_quantization(shape, values, is_by_row):
    operators, x = torchao_operators(), values(shape) * 37
    block = [*[1] * (len(shape) - 1), shape[-1]] if is_by_row else list(shape)

    def both(operator, *arguments):
        expected = operator.default(*arguments)
        given = direct_form(operator.default)(*arguments)
        torch.testing.assert_close(given, expected, rtol=0, atol=0)
        return expected

    how = "ASYMMETRIC", block, *INT8, None, None, torch.int8
    encoding = both(operators.choose_qparams_affine, x, *how)
    codes = both(operators.quantize_affine, x, block, *encoding, *INT8)
    both(operators.dequantize_affine, codes, block, *encoding, *INT8)
