"""A fix that calls itself exact equals eager PyTorch on the values that break arithmetic."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend import Target
from fxmend._catalogue import all_rules
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.functional import open_draft
from support import FP16, module, run, target_of

# Their limits lie beyond the values here.
EXACT_WITHIN_LIMITS = {"RED003", "VLK006"}
RULES = {
    rule.code: rule
    for rule in all_rules()
    if (rule.exact or rule.code in EXACT_WITHIN_LIMITS) and rule.has_fix and rule.witness
}
X = (4, 6)


def ints(most=6, dtype=torch.int64):
    return lambda: torch.randint(most, X, dtype=dtype)


def ordered(x):
    return x.sort(stable=True).indices, x.argsort(dim=0, descending=True, stable=True), x.sort()[0]


# The branches of a fix that its rule's own witness does not take.
MORE = {
    "ARI001": Witness(lambda x: F.celu(x, 0.5), X),
    "ARI002": Witness(lambda x, y: (torch.rsub(x, 1.0, alpha=2), x.clone().sub_(y, alpha=3)), X, X),
    "ARI009": Witness(lambda x, y: (x.lerp(y.t(), 0.25), x.lerp(y.t(), x.sigmoid())), X, X[::-1]),
    "INT002": Witness(
        lambda i: (i // 7, i % 7, i.fmod(7), i.div(300, rounding_mode="trunc")),
        ints(dtype=torch.int32),
    ),
    "OPS001": Witness(ordered, X, target="xnnpack"),
    "OPS002": Witness(
        lambda x, y, i, edges, many: (
            *(x.clamp(y, y + 1), x.exp2(), x.logsumexp(1), torch.logical_xor(x, y), x.tril(), ~i),
            *(torch.bucketize(x, edges), torch.bucketize(x, many, right=True)),
            # PyTorch's softshrink gives either zero, by the element's place in a vector.
            *(F.softshrink(x) + 0, F.hardshrink(x)),
        ),
        *(X, X, ints()),
        edges=lambda: torch.arange(-2.0, 3),
        many=lambda: torch.arange(-20.0, 30) / 4,
    ),
    "QNT003": Witness(lambda i: (i.argmin(0), *i.chunk(2)), ints()),
    "RED002": Witness(lambda x, i: (x.max(), x.mean(), i.sum(), i.min()), X, ints()),
    "RED003": Witness(lambda i, j: (i.sum(1), j.sum(0)), ints(), ints(dtype=torch.int16)),
    "RED004": Witness(ordered, X),
}  # fmt: skip
CASES = [
    *(pytest.param(code, rule.witness, id=code) for code, rule in RULES.items()),
    *(
        pytest.param(code, witness, id=f"{code}-more")
        for code, witness in MORE.items()
        if code in RULES
    ),
]
# PyTorch promises neither zero where 0.0 and -0.0 tie for an extreme, or where a sum gives zero.
EITHER_ZERO = {
    "COL007",
    "MAT009",
    "NRM002",
    "NRM003",
    "OPS001",
    "POL004",
    "POL005",
    "RED002",
    "RSZ002",
    "VLK012",
}
FLOATS = [(torch.nan,), (torch.inf,), (-torch.inf,), (torch.inf, -torch.inf), (0.0, -0.0)]
FLOATS += [(1.0, -1.0), (1e30, -1e30), (1e-30, -1e-30), (-20.0, -40.0, -90.0)]
# A sum of products that overflow both ways is NaN or infinite, by the processor's kernel.
LARGEST = {"MAT009": 1e18}


def spoiled(tensor, floats, share, generator):
    """`tensor` with a share of its elements replaced."""
    if tensor.dtype is torch.bool:
        pool = [True, False]
    elif tensor.is_floating_point():
        pool = list(floats)
    else:
        limits = torch.iinfo(tensor.dtype)
        pool = [limits.min, limits.max, limits.max // 3] if floats[0] == 1e30 else [0, -1, -2]
    picks = torch.tensor(pool).to(tensor.dtype)[
        torch.randint(len(pool), tensor.shape, generator=generator)
    ]
    return torch.where(torch.rand(tensor.shape, generator=generator) < share, picks, tensor)


def assert_equal(want, got, signs):
    if not want.is_floating_point():
        assert torch.equal(want, got)
        return
    # Sums may be taken in another order.
    rounding = 1e-5 * float(want.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(got, want, rtol=1e-4, atol=rounding, equal_nan=True)
    zeros = (want == 0) & (got == 0) & signs
    assert torch.equal(want[zeros].signbit(), got[zeros].signbit()), "the signs of zeros differ"


@pytest.mark.parametrize(("code", "witness"), CASES)
def test_an_exact_fix_equals_eager(code, witness):
    rule, (model, inputs) = RULES[code], witness.build()
    target = Target.parse(witness.target) if witness.target else target_of(rule)
    draft = open_draft(capture(model, inputs, None, witness.dynamic_shapes))
    Engine([rule], target).repair(draft)
    assert draft.changed or rule.stops_lowering or not rule.scope.covers(target)

    @settings(max_examples=2, phases=[Phase.generate])
    @given(st.integers(0, 2**16))
    def holds(seed):
        generator = torch.Generator().manual_seed(seed)
        for floats in FLOATS:
            if floats[0] == 1e30 and code in LARGEST:
                floats = (LARGEST[code], -LARGEST[code])
            for share in (0.03, 0.3, 1):
                given = tuple(spoiled(tensor, floats, share, generator) for tensor in inputs)
                want = None
                with contextlib.suppress(IndexError, RuntimeError):  # an index out of range
                    want = tree_leaves(run(model, given))
                if want:
                    for pair in zip(want, Runner(draft)(given)[-len(want) :], strict=True):
                        assert_equal(*pair, signs=code not in EITHER_ZERO)

    holds()


def test_the_report_states_a_limit():
    report = fxmend.diagnose(module(lambda mask: mask.sum(1)), torch.rand(X) > 0.5, FP16)
    (finding,) = report.findings
    assert not finding.fix.exact and "below 2**24 (approximate" in " ".join(str(report).split())


def test_a_fix_is_not_exact_where_it_leaves_the_rest_to_one_that_is_not():
    model = module(lambda i: torch.floor_divide(i, 7))
    report = fxmend.repair(model, ints()(), FP16).report
    assert "INT003" in {unfit.code for record in report.passes for unfit in record.tidied}
    assert report.findings and not any(finding.fix.exact for finding in report.findings)
