"""`split` refuses overlapping windows exactly when its parts would share values."""

import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY, assert_same

X = np.arange(120, dtype=np.int32)
SERIES = jb.Ragged(X, [0, 40, 80, 120])


def is_refused(key, data, sizes, **options):
    try:
        jb.split(key, data, sizes, **options)
    except ValueError as error:
        assert "would share values" in str(error)
        return True
    return False


def draw_split(data, n):
    key = data.draw(st.sampled_from([KEY, None]))
    cut = data.draw(st.integers(0, n))
    options = {"sort": data.draw(st.booleans())}
    if n > 1 and data.draw(st.booleans()):
        options["groups"] = np.arange(n) >= data.draw(st.integers(1, n - 1))
        cut = n // 2
    return key, [cut, n - cut], options


def most_shared(rows, parts):
    """Return the most values that a row of one part shares with a row of the other."""
    pairs = itertools.product(*parts)
    return max((len(set(rows[i]) & set(rows[j])) for i, j in pairs), default=0)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 9), max_size=3), st.integers(1, 5), st.integers(1, 5), st.data())
def test_windows_against_comparing_every_pair_of_rows(lengths, length, stride, data):
    offsets = np.cumsum([0, 7, *lengths])
    tokens = jb.Ragged(X[: offsets[-1]], offsets)
    windows = jb.Windows(data.draw(st.sampled_from([tokens, tokens.values])), length, stride)
    if data.draw(st.booleans()):
        row = st.integers(0, len(windows) - 1)
        windows = jb.subset(windows, data.draw(st.lists(row, min_size=1, unique=True)))
    key, sizes, options = draw_split(data, len(windows))
    parts = jb.split(key, np.arange(len(windows)), sizes, **options)
    assert is_refused(key, windows, sizes, **options) == (most_shared(windows[:], parts) > 1)


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 7), max_size=3),
    st.integers(-2, 2),
    st.integers(1, 3),
    st.sampled_from(["drop", "repeat"]),
    st.data(),
)
def test_around_against_comparing_every_pair_of_rows(lengths, first, count, edges, data):
    episode = np.repeat(np.arange(len(lengths) + 1), [6, *lengths])
    offsets = {"x": range(first, first + count + 1)}
    rows = jb.around({"x": X[: len(episode)]}, offsets, groups=episode, edges=edges)["x"]
    steps = rows[:].data if edges == "repeat" else rows[:]
    key, sizes, options = draw_split(data, len(rows))
    parts = jb.split(key, np.arange(len(rows)), sizes, **options)
    assert is_refused(key, rows, sizes, **options) == (most_shared(steps, parts) > 0)


WRAPS = {
    "plain": lambda x: x,
    "map": lambda x: jb.Records(x, map=lambda _, row: row),
    "columns": lambda x: jb.Records({"a": {"x": x}}, map=lambda _, row: row),
    "concat": lambda x: jb.concat([jb.subset(x, range(9)), jb.subset(x, range(9, len(x)))]),
    "subset": lambda x: jb.subset(x, np.arange(len(x))[::-1]),
    "device": jax.device_put,
    "concat on a device": lambda x: WRAPS["concat"](jax.device_put(x)),
    "windows": lambda x: jb.Windows(x, 3),
    "ragged": lambda x: jb.Ragged(x, range(0, len(x) + 1, 3)),
    "around": lambda x: jb.around({"x": x}, {"x": [0]})["x"],
}
OVERLAPPING = {
    "windows": lambda: jb.Windows(SERIES, 5, 1),
    "around": lambda: jb.around({"x": X, "next": X}, {"next": 4}, groups=X // 40)["next"],
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("kind", OVERLAPPING)
def test_only_whole_series_are_split_behind_any_view(kind, wrap):
    data = WRAPS[wrap](OVERLAPPING[kind]())
    assert is_refused(KEY, data, [0.8, 0.2])
    assert is_refused(None, data, [0.5, 0.5])
    assert is_refused(KEY, data, [0.5, 0.5], stratify=np.arange(len(data)) % 2)
    assert is_refused(KEY, data, [0.5, 0.5], groups=np.arange(len(data)) % 2)
    assert not is_refused(None, data, [2 / 3, 1 / 3])
    assert not is_refused(KEY, data, [2 / 3, 1 / 3], groups=np.arange(len(data)) * 3 // len(data))
    assert not is_refused(KEY, data, [1.0, 0.0])


def test_the_token_that_is_a_target_and_an_input_is_no_leak():
    windows = jb.Windows(X, 9, 8)
    parts = jb.split(KEY, windows, [0.5, 0.5])
    for part, rows in zip(parts, jb.split(KEY, np.arange(14), [0.5, 0.5]), strict=True):
        assert_same(part[:], windows[rows])


def test_subset_serves_whoever_means_it():
    windows = jb.Windows(X, 5, 1)
    for rows in jb.split(KEY, np.arange(len(windows)), [0.8, 0.2]):
        assert_same(jb.subset(windows, rows)[:][:, 0], X[rows])


def test_rows_that_are_traced_are_split_only_if_no_windows_overlap():
    def first_part(key, windows):
        return jb.split(key, windows, [2 / 3, 1 / 3])[0][:]

    apart = jb.Windows(SERIES, 5)
    assert_same(jax.jit(first_part)(KEY, apart), first_part(KEY, apart))
    overlapping = jb.Windows(SERIES, 5, 1)
    for key in KEY, None:
        with pytest.raises(ValueError, match="overlap.*outside jit"):
            jax.jit(first_part)(key, overlapping)
    assert first_part(None, overlapping).max() == 79


def test_two_billion_windows_are_checked_without_a_table():
    tokens = np.broadcast_to(np.uint16(0), 2 * 10**9)
    windows = jb.Windows(jb.Ragged(tokens, [0, 10**9, 2 * 10**9]), 1025, 1)
    tracemalloc.start()
    try:
        assert is_refused(KEY, windows, [0.999, 0.001])
        assert is_refused(None, windows, [0.9, 0.1])
        assert not is_refused(None, windows, [0.5, 0.5])
        assert not is_refused(KEY, jb.Windows(tokens, 3, 2), [0.9, 0.1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**25
