import chex
import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxbatch as jb
from tests import reference
from tests.helpers import KEY
from tests.reference import real_rows

remainders = st.sampled_from(["drop", "pad", "keep", "wrap"])
steps = st.integers(0, 50) | st.integers(0, 2**31 - 1)


@given(st.sampled_from([KEY, None]), st.integers(1, 70), st.integers(1, 90), remainders, steps)
def test_matches_the_reference(key, n, size, remainder, step):
    assume(size <= n or remainder != "drop")
    indices = jb.indices_at(key, n, size, step, remainder=remainder)
    assert real_rows(indices) == reference.epochs_step(key, n, size, remainder, step)


@pytest.mark.parametrize("remainder", ["drop", "pad", "wrap"])
@pytest.mark.parametrize("n", [1000, 2**31 - 1])
def test_positions_beyond_32_bits_are_exact_traced_or_not(n, remainder):
    def at(step):
        return jb.indices_at(KEY, n, 512, step, remainder=remainder)

    traced = jax.jit(at)
    for step in 2**22 - 1, 2**23, 10**9, 2**31 - 1:
        assert real_rows(at(step)) == reference.epochs_step(KEY, n, 512, remainder, step)
        chex.assert_trees_all_equal(traced(step), at(step))


def test_padding_counts_every_example_once():
    data, mask = jb.epoch_batches(KEY, np.arange(10), 4, remainder="pad")
    assert mask.sum() == 10
    assert data[mask].sum() == 45
    assert isinstance(jb.batch_at(KEY, np.arange(8), 4, 0, remainder="pad"), jb.Masked)


def test_a_batch_belongs_to_the_epoch_of_its_first_example():
    sampler = jb.Epochs(3, 10, remainder="wrap")
    assert [sampler.num_steps(e) for e in range(8)] == [0, 1, 1, 1, 2, 2, 2, 3]
    chex.assert_shape(jb.permutation_table(KEY, 3, sampler, epoch=1), (0, 10))


def test_epoch_zero_is_the_public_permutation():
    chex.assert_trees_all_equal(jb.permutation_table(KEY, 12, 4).ravel(), jb.permutation(KEY, 12))


def test_in_order_needs_a_chosen_remainder_only_if_there_is_one():
    chex.assert_shape(jb.permutation_table(None, 8, 4), (2, 4))
    with pytest.raises(ValueError, match='last 2 of 10.*remainder="pad"'):
        jb.permutation_table(None, 10, jb.Epochs(10, 4))


@pytest.mark.parametrize(
    ("size", "options", "error", "message"),
    [
        (0, {}, ValueError, "batch_size .*at least 1"),
        (-2, {}, ValueError, "got -2"),
        (2.5, {}, TypeError, "integer, got 2.5"),
        (True, {}, TypeError, "integer"),
        (11, {}, ValueError, "larger than the 10"),
        (2, {"remainder": "padded"}, ValueError, "one of 'drop'"),
        (jb.Epochs(10, 2), {"remainder": "pad"}, ValueError, "plain batch size"),
        (jb.Epochs(12, 2), {}, ValueError, "built for 12.*has 10"),
        ("4", {}, TypeError, "sampler must be"),
    ],
)
def test_bad_arguments_are_refused(size, options, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(KEY, np.arange(10), size, **options)
