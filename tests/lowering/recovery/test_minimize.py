"""The one bisection."""

from hypothesis import given
from hypothesis import strategies as st

from fxmend.lowering.recovery.minimize import minimize


@given(st.sets(st.integers(0, 63), min_size=1, max_size=4))
def test_just_the_needed_items_are_left(needed):
    assert minimize(list(range(64)), needed.issubset) == sorted(needed)


def test_one_item_takes_two_probes_for_each_halving():
    probes = []
    assert minimize(list(range(1024)), lambda part: probes.append(part) or 1023 in part) == [1023]
    assert len(probes) == 20
