import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap

ROWS = np.arange(100, dtype=np.int32)


@pytest.mark.parametrize(
    ("n", "sizes", "expected"),
    [
        (100, [0.29, 0.71], [29, 71]),
        (100, np.float32([0.29, 0.71]), [29, 71]),
        (99, [1 / 3, 1 / 3, 1 / 3], [33, 33, 33]),
        (10, [0.8, 1 - 0.8 - 0.1, 0.1], [8, 1, 1]),
        (10, [0.15, 0.15, 0.7], [1, 1, 8]),
        (100, [60, 0, 40], [60, 0, 40]),
    ],
)
def test_parts_have_their_sizes_and_cover_the_data(n, sizes, expected):
    parts = jb.split(KEY, ROWS[:n], sizes)
    assert list(map(len, parts)) == expected
    assert sorted(np.concatenate(parts)) == list(range(n))


def test_the_key_chooses_rows_apart_from_the_epochs():
    assert_same(jb.split(None, ROWS, [30, 70]), (ROWS[:30], ROWS[30:]))
    first = jb.split(KEY, ROWS, [30, 70])[0]
    assert set(first) != set(ROWS[:30])
    assert set(first) != set(jb.permutation(KEY, 100)[:30].tolist())


def test_every_kind_of_leaf_gets_the_same_rows(tmp_path):
    windows = jb.Windows(ROWS, 1)
    leaves = (
        jnp.asarray(ROWS),
        memmap(tmp_path, ROWS),
        jb.Records(range(100)),
        windows,
        jax.device_put(windows),
    )
    for expected, *others in jb.split(KEY, (ROWS, *leaves), [0.3, 0.7]):
        for leaf in jb.Loader(None, others, len(expected)).peek():
            assert_same(leaf.ravel(), expected)
        assert_same(np.asarray(others[1]), expected)
        assert_same(
            jb.split(KEY, others[1], [0.5, 0.5])[1][:], jb.split(KEY, expected, [0.5, 0.5])[1]
        )


def test_works_under_jit():
    parts = jax.jit(lambda key, x: jb.split(key, x, [0.3, 0.7]))(KEY, ROWS)
    assert_same(parts, jb.split(KEY, ROWS, [0.3, 0.7]))


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([0.5, 0.4], ValueError, "sum to 1"),
        ([50, 40], ValueError, "sum to the 100 examples"),
        ([110, -10], ValueError, "negative"),
        (0.8, TypeError, r"\[0.8, 0.2\]"),
    ],
)
def test_sizes_that_do_not_cover_the_data_are_refused(sizes, error, message):
    with pytest.raises(error, match=message):
        jb.split(KEY, ROWS, sizes)
