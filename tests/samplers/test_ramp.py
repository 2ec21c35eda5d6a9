import itertools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests import reference
from tests.helpers import KEY

sizes = st.integers(1, 40)


@given(sizes, sizes, sizes, st.integers(1, 6), st.integers(1, 4))
def test_follows_the_formula_and_skips_no_example(n, start, end, epochs, shapes):
    ramp = jb.Ramp(n, start, end, epochs=epochs, shapes=shapes, multiple_of=2)
    assert len(ramp.shapes) <= shapes
    expected = list(itertools.islice(reference.ramp_sizes(start, end, n * epochs), 300))
    assert ramp.size_at(np.arange(300)).tolist() == expected
    positions = np.cumsum([0, *expected])
    for epoch in range(epochs + 2):
        assert ramp.num_steps(epoch) == (positions < epoch * n).sum()
    row = reference.stream(KEY, n)
    for step in 0, 1, ramp.num_steps(epochs) - 1, ramp.num_steps(epochs):
        indices = jb.indices_at(KEY, n, ramp, step)
        assert len(indices.data) % 2 == 0
        wanted = range(positions[step], positions[step + 1])
        assert reference.real_rows(indices) == list(map(row, wanted))


def test_is_exact_at_scale_with_small_tables():
    n = 2_000_000_000
    ramp = jb.Ramp(n, 100_000, 100_100, epochs=5, shapes=1)
    assert sum(table.nbytes for table in jax.tree.leaves(ramp)) < 5000
    expected = list(itertools.islice(reference.ramp_sizes(100_000, 100_100, 5 * n), 90_001))
    chex.assert_trees_all_equal(jax.jit(ramp.size_at)(np.arange(90_001)), np.int32(expected))
    rows, mask = jax.jit(lambda step: jb.indices_at(KEY, n, ramp, step))(90_000)
    assert mask.sum() == expected[-1]
    assert rows[0] == reference.stream(KEY, n)(sum(expected[:-1]))


def test_a_state_moves_between_paddings():
    rows = np.arange(50)
    first = jb.Loader(KEY, rows, jb.Ramp(50, 2, 9, epochs=2), start=7)
    second = jb.Loader(KEY, rows, jb.Ramp(50, 2, 9, epochs=2, shapes=2, multiple_of=8))
    second.set_state(first.get_state())
    assert reference.real_rows(second.peek()) == reference.real_rows(first.peek())


@pytest.mark.parametrize("name", ["start_size", "end_size", "epochs", "shapes", "multiple_of"])
def test_sizes_must_be_positive(name):
    with pytest.raises(ValueError, match=f"{name} must be at least"):
        jb.Ramp(10, **{"start_size": 1, "end_size": 2, "epochs": 1} | {name: 0})
