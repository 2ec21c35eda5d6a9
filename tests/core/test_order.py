"""The keyed order: it is a permutation, is the same everywhere, and passes for uniform."""

import math
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxbatch as jb
from jaxbatch._core.rng import bits, from_key
from tests import reference
from tests.helpers import KEY, assert_same


def many_orders(n, positions, keys):
    """Return the values at `positions` in the orders of `keys` epochs, as (keys, positions)."""
    rng = from_key(KEY)
    orders = jax.jit(lambda epochs: rng.fold(epochs).permute(n, jnp.array([positions])))
    return np.asarray(orders(np.arange(keys, dtype=np.uint32)[:, None])).astype(np.int64)


@pytest.mark.parametrize("n", [1, 2, 3, 257, 65_536, 65_537, 2**18 + 1])
def test_is_a_bijection_and_the_same_in_numpy_and_jax(n):
    order = jb.permutation(KEY, n, np.arange(n))
    assert isinstance(order, np.ndarray)
    chex.assert_shape(order, (n,))
    chex.assert_type(order, np.int32)
    assert_same(np.sort(order), np.arange(n))
    assert_same(jb.permutation(KEY, n), order)


def test_is_a_bijection_at_every_small_size():
    for n in range(1, 300):
        assert sorted(jb.permutation(KEY, n, np.arange(n))) == list(range(n))


@given(st.integers(1, 2**31 - 1) | st.integers(1, 2000), st.integers(0, 2**31 - 1))
def test_matches_the_reference(n, seed):
    key = jax.random.key(seed)
    positions = [0, n // 3, n - 1]
    expected = list(map(reference.stream(key, n), positions))
    assert jb.permutation(key, n, positions).tolist() == expected


@pytest.mark.parametrize("n", [2_000_000_000, 2**31 - 1])
def test_positions_of_a_huge_order_need_no_array(n):
    positions = np.array([0, 1, 2, 3, n // 2, n - 3, n - 2, n - 1])
    tracemalloc.start()
    values = jb.permutation(KEY, n, positions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
    assert values.tolist() == list(map(reference.stream(KEY, n), positions.tolist()))
    assert_same(jax.jit(jb.permutation, static_argnums=1)(KEY, n, positions), values)


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6, 7])
def test_all_orders_of_a_tiny_size_are_equally_likely(n):
    codes = many_orders(n, list(range(n)), 2_000_000) @ n ** np.arange(n)
    counts = np.bincount(codes)
    assert np.count_nonzero(counts) == math.factorial(n)
    assert stats.chisquare(counts[counts > 0]).pvalue > 1e-4


@pytest.mark.parametrize("n", [9, 16, 17, 64, 65, 257, 1024, 1025, 2**18, 2**18 + 1])
def test_gaps_between_neighbours_are_uniform(n):
    width = 2 ** math.ceil((n - 1).bit_length() / 2)  # neighbours in the grid's rows and columns
    first, beside, below, before_last, last = many_orders(
        n, [0, 1, width, n - 2, n - 1], 2_000_000
    ).T
    for a, b in (first, beside), (first, below), (before_last, last):
        assert stats.chisquare(np.bincount((b - a) % n, minlength=n)[1:]).pvalue > 1e-4
    assert stats.chisquare(np.bincount(last, minlength=n)).pvalue > 1e-4


def test_seeds_and_epochs_are_independent():
    tables = [
        jb.permutation_table(jax.random.key(seed), 1000, 1000, epoch=epoch)[0]
        for seed in range(3)
        for epoch in range(3)
    ]
    assert np.abs(np.corrcoef(tables) - np.eye(9)).max() < 0.15


def test_does_not_depend_on_the_kind_of_key_or_on_flags():
    expected = jb.permutation(KEY, 50)
    traced = jax.jit(lambda key: jb.permutation(key, 50))
    assert_same(jb.permutation(jax.random.PRNGKey(7), 50), expected)
    for flag in (
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
    ):
        with flag:
            assert_same(traced(KEY), expected)


def test_four_word_keys_agree_under_vmap():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    orders = jax.vmap(lambda key: jb.permutation(key, 20))(keys)
    assert_same(orders, np.stack([jb.permutation(key, 20, np.arange(20)) for key in keys]))
    assert len(np.unique(orders, axis=0)) == 3


@given(st.integers(0, 2**31 - 1), st.integers(0, 2**32 - 1))
def test_numpy_threefry_equals_fold_in(seed, data):
    key = jax.random.key(seed)
    assert tuple(bits(from_key(key).fold(data))) == reference.words(key, data)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 5), TypeError, r"jax.random.key\(0\)"),
        ((np.ones(5), 5), TypeError, "before the data"),
        ((jax.random.split(KEY), 5), ValueError, "vmap"),
        ((KEY, 0), ValueError, "at least 1"),
        ((KEY, 2**31), ValueError, "at most 2,147,483,647"),
        ((KEY, 5, [5]), ValueError, "out of range"),
        ((KEY, 5, [0.5]), TypeError, "integers"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        jb.permutation(*arguments)
