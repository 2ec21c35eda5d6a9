"""The 64-bit arithmetic on pairs of uint32, against Python's integers."""

import bisect

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbatch._core.wide import Wide

wide = st.integers(0, 2**64 - 1) | st.sampled_from([2**32 - 1, 2**32, 2**63, 2**64 - 1])


def value(x):
    return int(x.high[0]) << 32 | int(x.low[0])


def everything(a, b, n):
    return a.plus(b), a.minus(b), *a.times(b), a.below(b), *a.divmod(n.low)


@pytest.mark.parametrize("run", [everything, jax.jit(everything)], ids=["numpy", "jax"])
@given(a=wide, b=wide, n=st.integers(1, 2**31 - 1))
def test_arithmetic_equals_python_integers(run, a, b, n):
    total, difference, upper, lower, less, quotient, rest = run(*(Wide.of([x]) for x in (a, b, n)))
    assert value(total) == (a + b) % 2**64
    assert value(difference) == (a - b) % 2**64
    assert (value(upper), value(lower)) == divmod(a * b, 2**64)
    assert bool(less[0]) == (a < b)
    assert int(quotient[0]) == a // n % 2**32
    assert int(rest[0]) == a % n


@given(st.lists(wide, max_size=20), wide)
def test_search_equals_bisect(entries, other):
    table = sorted([0, *entries, *entries[:2]])
    wanted = [other, *table]
    expected = [bisect.bisect_right(table, x) - 1 for x in wanted]
    assert Wide.of(table).search(Wide.of(wanted)).tolist() == expected
