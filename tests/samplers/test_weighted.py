import jax
import numpy as np
import pytest
from scipy import stats

import jaxbatch as jb
from tests.helpers import KEY, compilations
from tests.samplers.draws import draws


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
def test_draws_independently_in_proportion(scale):
    weights = np.array([0, 1, 2, 0, 0, 4, 9, 0])
    rows = draws(jb.Weighted(weights * scale, 2), 40_000)
    pairs = np.bincount(rows @ [8, 1], minlength=64)
    expected = np.outer(weights, weights).ravel() / 16**2 * 40_000
    assert not pairs[expected == 0].any()
    assert stats.chisquare(pairs[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_small_weights_among_millions_keep_their_share():
    weights = np.full(4_000_001, 1e-8, np.float32)
    weights[0] = 1  # a float32 sum would never move from here
    rows = draws(jb.Weighted(weights, 1000), 200).ravel()
    small = rows[rows > 0] - 1
    assert len(small) / len(rows) == pytest.approx(0.04 / 1.04, rel=0.04)
    assert stats.chisquare(np.bincount(small // 100_000, minlength=40)).pvalue > 1e-4


def test_an_epoch_is_rounded_up():
    assert jb.Weighted(np.ones(10), 4).num_steps(2) == 6


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "entry 1 is -1"),
        ([np.nan, 1], "entry 0 is nan"),
        ([0, 0], "all zero"),
        ([[1]], "flat"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        jb.Weighted(weights, 2)


def test_needs_a_key_and_data_of_its_size():
    with pytest.raises(ValueError, match="key=None"):
        jb.indices_at(None, 2, jb.Weighted([1, 1], 2), 0)
    with pytest.raises(ValueError, match="built for 2 examples"):
        jb.indices_at(None, 3, jb.Weighted([1, 1], 2), 0)


def test_new_weights_compile_nothing():
    def total(weights):
        return jb.scan(add, jax.device_put(np.int32(0)), KEY, data, jb.Weighted(weights, 10))[0]

    def add(total, batch):
        return total + batch.sum(), None

    data = jax.device_put(np.arange(100, dtype=np.int32))
    total(np.ones(100))
    with compilations() as compiled:
        only_seven = total(np.arange(100) == 7)
    assert only_seven == 700
    assert not compiled
