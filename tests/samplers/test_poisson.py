import numpy as np
import pytest
from scipy import stats

import jaxbatch as jb
from jaxbatch.samplers import Rng
from tests.helpers import KEY
from tests.samplers.draws import draws


def inclusions(sampler, steps):
    """Return how often each row is in each step."""
    rows, mask = draws(sampler, steps)
    counts = np.zeros((steps, sampler.num_examples), int)
    np.add.at(counts, (np.nonzero(mask)[0], rows[mask]), 1)
    return counts


@pytest.mark.parametrize(("n", "size"), [(100, 10), (200, 10)], ids=["dense", "sparse"])
def test_rows_are_included_independently(n, size):
    steps = 20_000
    rate = size / n
    included = inclusions(jb.Poisson(n, size), steps)
    assert included.max() == 1
    assert included.sum(1).mean() == pytest.approx(size, abs=0.1)
    assert included.sum(1).var() == pytest.approx(size * (1 - rate), abs=0.35)
    z = (included - rate) / np.sqrt(rate * (1 - rate))
    between_rows = (z.T @ z)[np.triu_indices(n, 1)]
    for sums in z.sum(0), between_rows, (z[1:].T @ z[:-1]).ravel():
        scores = sums / np.sqrt(steps)  # uncorrelated, with mean 0 and variance 1
        assert abs(scores.sum()) < 4 * np.sqrt(len(scores))
        assert 1e-4 < stats.chi2.sf(scores @ scores, len(scores)) < 1 - 1e-4
        assert np.abs(scores).max() < 5.5


def test_every_subset_has_its_probability():
    codes = inclusions(jb.Poisson(4, 1.2), 50_000) @ 2 ** np.arange(4)
    sizes = np.bitwise_count(np.arange(16))
    expected = 50_000 * 0.3**sizes * 0.7 ** (4 - sizes)
    assert stats.chisquare(np.bincount(codes), expected).pvalue > 1e-4


def test_empty_draws_are_kept():
    sampler = jb.Poisson(5, 0.05)
    assert sampler.num_steps() == 100
    assert (~draws(sampler, 20_000).mask.any(1)).mean() == pytest.approx(0.99**5, abs=0.005)


@pytest.mark.parametrize("n", [6, 12], ids=["dense", "sparse"])
def test_an_overflowing_draw_keeps_a_uniform_subset(n):
    included = inclusions(jb.Poisson(n, n, max_size=2), 30_000)
    counts = np.unique(included @ 2 ** np.arange(n), return_counts=True)[1]
    assert len(counts) == n * (n - 1) // 2
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("n", "size"), [(100, 10), (10**9, 256), (10**6, 10**5), (50, 49.5)])
def test_the_default_size_is_the_least_that_overflows_rarely(n, size):
    sampler = jb.Poisson(n, size)
    tail = stats.binom(n, size / n).sf
    assert tail(sampler.max_size) < 1e-12 <= tail(sampler.max_size - 1)
    assert sampler.truncation_probability == pytest.approx(tail(sampler.max_size), rel=1e-6, abs=0)
    tight = jb.Poisson(n, size, max_size=int(size))
    assert tight.truncation_probability == pytest.approx(tail(int(size)), rel=1e-6)


def test_the_law_holds_for_a_billion_rows():
    rows, mask = draws(jb.Poisson(10**9, 64), 8000)
    assert mask.sum(1).mean() == pytest.approx(64, abs=0.4)
    assert mask.sum(1).var() == pytest.approx(64, abs=4)
    for digits in rows[mask] % 1000, rows[mask] // 10**6:
        assert stats.chisquare(np.bincount(digits, minlength=1000)).pvalue > 1e-4


def test_takes_no_bit_from_the_fast_order(monkeypatch):
    monkeypatch.delattr(Rng, "permute")
    for n in 20, 2000:
        assert jb.indices_at(KEY, n, jb.Poisson(n, 10), 0).mask.any()


def test_a_rate_of_one_takes_everything():
    assert (inclusions(jb.Poisson(7, 7, multiple_of=4), 5) == 1).all()


@pytest.mark.parametrize("size", [0, -1, 11, float("nan")])
def test_a_rate_out_of_range_is_refused(size):
    with pytest.raises(ValueError, match=r"outside \(0, 1\]|finite"):
        jb.Poisson(10, size)


def test_needs_a_key():
    with pytest.raises(ValueError, match="key=None"):
        jb.Loader(None, np.arange(10), jb.Poisson(10, 2))
