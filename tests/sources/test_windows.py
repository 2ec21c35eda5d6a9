import re

import chex
import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap, mesh, named

TOKENS = np.arange(203, dtype=np.uint16)


@pytest.mark.parametrize(("length", "stride"), [(4, None), (41, 40), (3, 50), (203, 1)])
def test_rows_are_slices_wherever_the_tokens_are(length, stride, tmp_path):
    expected = np.lib.stride_tricks.sliding_window_view(TOKENS, length)[:: stride or length]
    for tokens in TOKENS, jax.device_put(TOKENS), memmap(tmp_path, TOKENS.astype(">u2")):
        windows = jb.Windows(tokens, length, stride)
        assert_same(jb.batch_at(None, windows, len(expected), 0), expected)
        chex.assert_equal_shape([windows, expected])


def test_a_window_longer_than_the_tokens_is_refused():
    with pytest.raises(ValueError, match="length.* 203 tokens"):
        jb.Windows(TOKENS, 204)


SERIES = [
    np.arange(2 * n, dtype=np.int32).reshape(n, 2) + 100 * i
    for i, n in enumerate([5, 0, 2, 9, 3, 0])
]
ROWS = named(mesh("E"), "data")


@pytest.fixture(params=["host", "disk", "device", "moved", "sharded"])
def windows_of(request, tmp_path):
    ragged = jb.Ragged.from_list(SERIES)
    if request.param == "disk":
        ragged = jb.Ragged(memmap(tmp_path, ragged.values), ragged.offsets)
    ragged = jax.device_put(ragged) if request.param == "device" else ragged
    after = {"moved": jax.device_put, "sharded": lambda x: jb.shard_data(x, ROWS)}
    return lambda *a, **k: after.get(request.param, lambda x: x)(jb.Windows(ragged, *a, **k))


def every_row(windows):
    steps = {"sharding": ROWS, "remainder": "pad"}
    _, (batches, mask) = jb.scan(lambda c, b: (c, b), None, None, windows, 4, **steps)
    return jax.tree.map(lambda x: np.asarray(x)[np.asarray(mask)], batches)


@pytest.mark.parametrize("stride", [1, 4])
def test_windows_lie_inside_each_series(windows_of, stride):
    expected = [x[i : i + 3] for x in SERIES for i in range(0, len(x) - 2, stride)]
    assert_same(every_row(windows_of(3, stride)), np.stack(expected))


def test_windows_across_series_number_their_segments(windows_of):
    flat, owner = np.concatenate(SERIES), np.repeat(range(6), list(map(len, SERIES)))
    starts = range(0, len(flat) - 4, 3)
    segments = [np.unique(owner[i : i + 5], return_inverse=True)[1] + 1 for i in starts]
    expected = {
        "tokens": np.stack([flat[i : i + 5] for i in starts]),
        "segment_ids": np.stack(segments),
        "positions": np.array(
            [[list(row[:i]).count(row[i]) for i in range(5)] for row in segments]
        ),
    }
    assert_same(every_row(windows_of(5, 3, cross=True)), expected)


def test_series_without_a_window_and_crossing_one_array_are_refused():
    with pytest.raises(ValueError, match=r"longest.* 9\b.*cross=True"):
        jb.Windows(jb.Ragged.from_list(SERIES), 10)
    with pytest.raises(TypeError, match="cross=True.*Ragged"):
        jb.Windows(TOKENS, 4, cross=True)


def test_splitting_overlapping_windows_is_refused_and_the_advice_shares_nothing():
    for windows in (
        jb.Windows(TOKENS, 4, 1),
        jb.concat([jb.Windows(jax.device_put(TOKENS), 4, 2)] * 2),
    ):
        with pytest.raises(ValueError, match=r"data\['x'\].*overlap"):
            jb.split(KEY, {"x": windows}, [0.8, 0.2])
    jb.split(KEY, jb.Windows(TOKENS, 4), [0.8, 0.2])
    series = jb.Ragged.from_list(np.split(TOKENS, 29))
    for parts in jb.split(None, TOKENS, [0.8, 0.2]), jb.split(KEY, series, [0.8, 0.2]):
        train, test = (set(jb.Windows(part, 4, 1)[:].ravel()) for part in parts)
        assert (len(train | test), train & test) == (203, set())


def series(*lengths):
    return jb.Ragged.from_list([np.full(n, i, np.int32) for i, n in enumerate(lengths)])


def each(change):
    return lambda data: {name: change(leaf) for name, leaf in data.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        jax.device_put,
        jb.Records,
        each(jb.Records),
        each(lambda x: jb.concat([x, x])),
        each(lambda x: jb.concat([jax.device_put(x)] * 2)),
        each(lambda x: jb.subset(x, range(6))),
        each(lambda x: jb.subset(x, [5, 0, 3, 1, 2, 4])),
        each(lambda x: jb.subset(jax.device_put(x), [5, 0, 3, 1, 2, 4])),
        each(lambda x: jb.split(None, jb.concat([x, x]), [0, 12])[1]),
        each(lambda x: jb.split(KEY, x, [1.0])[0]),
        each(lambda x: jb.subset(jb.concat([jb.subset(x, [1, 0, 3])] * 2), range(6))),
    ],
)
def test_windows_of_different_series_are_not_paired(wrap):
    a = jb.Windows(series(5, 3), 2, 1)
    with pytest.raises(ValueError, match=r"\['b'\].*\['a'\].*series 0"):
        jb.take(wrap({"a": a, "b": jb.Windows(series(3, 5), 2, 1)}), [0])
    batch = jb.take(wrap({"a": a, "b": jb.Windows(series(6, 4), 3, 1)}), range(6))
    assert_same(batch["a"][:, 0], batch["b"][:, 0])


def test_subsets_may_pair_windows_on_purpose():
    a, b = jb.Windows(series(5, 3), 2, 1), jb.Windows(series(3, 5, 4), 2, 1)
    matched = jb.take((jb.subset(a, [0, 1, 4, 5]), jb.subset(b, [0, 1, 2, 3])), range(4))
    assert_same(*matched)
    _, negatives = jb.take((jb.subset(a, [0, 1]), jb.subset(a, [4, 5])), range(2))
    assert (negatives == 1).all()


def test_windows_across_a_gap_are_refused_and_the_advice_works(tmp_path):
    days = memmap(tmp_path, TOKENS)
    kept = jb.subset(days, (TOKENS < 50) | (TOKENS >= 100))
    later = jb.split(None, kept, [10, 143])[1]
    for view, gap in (kept, 50), (later, 40), (jb.concat([kept]), 50):
        with pytest.raises(ValueError, match=rf"Ragged\(tokens, \[0, {gap}, {len(view)}\]\)"):
            jb.Windows(view, 4, 1)
        assert (np.diff(jb.Windows(jb.Ragged(view, [0, gap, len(view)]), 4, 1)[:]) == 1).all()
    with pytest.raises(ValueError, match="view.*gap"):
        jb.Windows(jb.split(KEY, days, [200, 3])[0], 4)

    ragged = jb.Ragged(days, [0, 50, 100, 203])
    for view in (
        jb.subset(days, TOKENS % 6 == 0),
        jb.subset(days, TOKENS > 9),
        jb.split(None, kept, [50, 103])[1],
        jb.subset(ragged, [2, 0]),
        jb.subset(ragged, [2, 0]).values,
        ragged.truncate(9),
    ):
        jb.Windows(view, 4, 1)
    assert (np.diff(jb.Windows(kept, 10)[:]) == 1).all()  # none of these crosses the gap


def test_joined_windows_remember_whether_they_overlap():
    tokens = jax.device_put(TOKENS)
    jb.split(KEY, jax.device_put(jb.concat([jb.Windows(tokens, 4)] * 2)), [0.5, 0.5])
    with pytest.raises(ValueError, match="overlap"):
        jb.split(KEY, jax.device_put(jb.concat([jb.Windows(tokens, 4, 2)] * 2)), [0.5, 0.5])


def test_a_frame_is_one_array_and_a_range_is_not():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]})
    assert jb.Windows(frame, 2, 1)[1].tolist() == [[2, 5], [3, 6]]
    with pytest.raises(TypeError, match="range.*np.asarray"):
        jb.Windows(range(4), 2)
    assert jb.Windows(np.asarray(range(4)), 2)[1].tolist() == [2, 3]


@pytest.mark.parametrize("form", ["flat", "series", "concat", "records"])
def test_too_many_windows_get_a_stride_that_fits(form):
    tokens = np.broadcast_to(np.uint16(1), (9 * 10**9,))
    if form == "series":
        tokens = jb.Ragged(tokens, np.arange(0, len(tokens) + 1, 10**6))

    def windows(stride):
        data = jb.Windows(tokens, 1025, stride=stride)
        if form == "concat":
            return jb.concat([data, data])
        if form == "records":
            return jb.Records(data, map=lambda rng, window: window)
        return data

    with pytest.raises(ValueError, match=r"stride=\d+") as refusal:
        jb.Loader(KEY, windows(1), 2)
    stride = int(re.search(r"stride=(\d+)", str(refusal.value))[1])
    assert stride <= 10
    assert jb.Loader(KEY, windows(stride), 2).peek().shape == (2, 1025)
