import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fxmend
from fxmend.passes import DecomposeColIm
from fxmend.passes.col_im import col2im, im2col
from support import FP16, codes, db, module, operators


@st.composite
def windows(draw):
    """An image's shape, and a kernel, dilation, padding and stride that fit it."""
    pair = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * 2))  # noqa: E731
    kernel, dilation, padding, stride = pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 4)
    if draw(st.booleans()):
        dilation, padding, stride = (1, 1), (0, 0), kernel
    least = [
        max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    size = [n + extra for n, extra in zip(least, pair(0, 6), strict=True)]
    leading = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    return (*leading, *size), (kernel, dilation, padding, stride)


@settings(max_examples=400)
@given(windows())
def test_the_functions_equal_eager(drawn):
    shape, sliding = drawn
    image = torch.randn(shape)
    columns = F.unfold(image, *sliding)
    assert torch.equal(im2col(image, *sliding), columns)
    columns = torch.randn_like(columns)
    folded = F.fold(columns, shape[-2:], *sliding)
    torch.testing.assert_close(col2im(columns, shape[-2:], *sliding), folded)


@settings(max_examples=15)
@given(windows())
def test_the_pass_leaves_no_unfold_or_fold_and_equals_eager(drawn):
    shape, sliding = drawn
    model = module(lambda x: F.fold(F.unfold(x, *sliding).tanh(), shape[-2:], *sliding))
    image = torch.randn(shape)
    program = DecomposeColIm()(torch.export.export(model, (image,))).program
    assert not [name for name in operators(program) if "im2col" in name or "col2im" in name]
    torch.testing.assert_close(program.module()(image), model(image))


def test_the_node_count_does_not_grow_with_the_image():
    def count(size):
        model = module(lambda x: F.fold(F.unfold(x, 3, 2, 2), (size, size), 3, 2, 2))
        exported = torch.export.export(model, (torch.randn(1, 2, size, size),))
        return len(operators(DecomposeColIm()(exported).program))

    assert count(8) == count(96)


def test_tiles_are_a_reshape():
    exported = torch.export.export(
        module(lambda x: F.unfold(x, 2, stride=2)), (torch.randn(1, 3, 4, 6),)
    )
    repaired = DecomposeColIm()(exported)
    assert set(operators(repaired.program)) == {"aten.reshape.default", "aten.permute.default"}
    assert not repaired.report.findings


@pytest.mark.parametrize(("version", "found"), [("1.4.1", {"COL001"}), ("1.6.0", set())])
def test_overlap_is_a_fault_of_older_releases(version, found):
    model, inputs = module(lambda x: F.unfold(x, 3, padding=1)), (torch.randn(1, 2, 5, 7),)
    assert codes(fxmend.diagnose(model, inputs, target=f"{FP16}@{version}")) == found


@pytest.mark.parametrize("precision", ["fp16", "8a8w", "16a8w"])
def test_odd_windows_run_whole_on_the_npu(precision):
    sliding = (2, 3), (2, 1), (1, 2), (3, 2)
    model = module(lambda x: F.fold(F.unfold(x, *sliding), (7, 8), *sliding))
    image = torch.randn(2, 3, 7, 8)
    lowered = fxmend.lower(model, image, target=f"qnn:SM8650:{precision}", strict=True)
    assert lowered.report.placement.delegate_calls == {"QnnBackend": 1}
    assert db(model(image), lowered.run(image)) > 30
