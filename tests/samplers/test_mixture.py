import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY
from tests.samplers.draws import draws

parts = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 50)), min_size=1, max_size=9)


@given(parts.filter(lambda parts: any(weight for _, weight in parts)))
def test_counts_follow_the_weights_and_each_part_has_whole_epochs(parts):
    sizes, weights = np.array(parts).T
    starts = np.cumsum(sizes) - sizes
    sampler = jb.Mixture(sizes, weights / 7, 150)
    rows = np.concatenate([jb.indices_at(KEY, sizes.sum(), sampler, step) for step in range(3)])
    part = np.searchsorted(starts, rows, side="right") - 1
    for i, (size, weight) in enumerate(parts):
        share = np.arange(1, len(rows) + 1) * weight / weights.sum()
        assert np.abs(np.cumsum(part == i) - share).max() <= math.ceil(math.log2(len(parts)))
        own = rows[part == i] - starts[i]
        assert weight or not len(own)
        for first in range(0, len(own), size):
            assert len(set(own[first : first + size])) == len(own[first : first + size])


def test_counts_stay_exact_however_long_the_run():
    sizes = [10**9, 10**9, 10**8]
    weights = [0.29, 0.7, 0.01]
    step = 2**31 - 1
    size = 4096
    rows = draws(jb.Mixture(sizes, weights, size), 1, step, key=None)[0].tolist()
    for start, n, percent in zip([0, 10**9, 2 * 10**9], sizes, [29, 70, 1], strict=True):
        # In order, a part's next row is its count so far, modulo its size.
        first = next(row for row in rows if start <= row < start + n) - start
        assert abs(first - step * size * percent // 100 % n) <= 2


def test_parts_are_shuffled_anew_and_apart():
    rows = draws(jb.Mixture([30, 30], [1, 1], 60), 2)
    orders = [epoch[epoch // 30 == part] % 30 for epoch in rows for part in (0, 1)]
    assert len(np.unique(orders, axis=0)) == 4


@pytest.mark.parametrize(
    ("sizes", "weights", "message"),
    [
        ([3, 4], [1], "must match"),
        ([3, 0], [1, 1], "Part 1 is empty"),
        ([3], [-1], "negative"),
    ],
)
def test_bad_arguments_are_refused(sizes, weights, message):
    with pytest.raises(ValueError, match=message):
        jb.Mixture(sizes, weights, 2)
