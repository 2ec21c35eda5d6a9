import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from tests.feed.test_caching import Store, times_read
from tests.helpers import KEY, assert_same, compilations, device, stack
from tests.servers import serving
from tests.sources import cases


def plainly(data, offsets, labels, edges):
    """The rows, one step at a time."""
    rows, first = [], 0
    for _, run in itertools.groupby(labels):
        last = first + len(list(run)) - 1
        for t in range(first, last + 1):
            steps = {name: t + np.array(each) for name, each in offsets.items()}
            fit = {name: (first <= x) & (x <= last) for name, x in steps.items()}
            row = {name: x[np.clip(steps.get(name, t), first, last)] for name, x in data.items()}
            if edges == "repeat":
                rows.append(row | {name: jb.Masked(row[name], fit[name]) for name in offsets})
            elif all(map(np.all, fit.values())):
                rows.append(row)
        first = last + 1
    return rows


PLACES = {
    "host": lambda x, path: x,
    "device": lambda x, path: jax.device_put(x),
    "disk": cases.mapped,
    "handle": lambda x, path: cases.Handle(x),
    "zarr": cases.zarr,
    "records": lambda x, path: jb.Records(list(x)),
}
offset = st.integers(-4, 4)
some = offset | st.lists(offset, min_size=1, max_size=4) | st.builds(range, st.integers(1, 4))


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.dictionaries(st.sampled_from("xy"), some),
    st.sampled_from(["drop", "repeat"]),
)
def test_it_equals_plain_python(place, tmp_path_factory, lengths, offsets, edges):
    labels = np.repeat(np.arange(len(lengths)) % 2, lengths)  # a label may come back
    n, folder = len(labels), tmp_path_factory.mktemp("data")
    data = {"x": cases.table(range(n)), "y": np.arange(n, dtype=np.float32)}
    placed = {name: PLACES[place](x, folder / name) for name, x in data.items()}
    options = {"groups": labels if len(lengths) > 1 else None, "edges": edges}
    if not (rows := plainly(data, offsets, labels, edges)):
        with pytest.raises(ValueError, match=rf'longest.* {max(lengths)}\b.*edges="repeat"'):
            jb.around(placed, offsets, **options)
        return
    result = jb.around(placed, offsets, **options)
    order = np.arange(len(rows))[::-1]
    assert_same(jb.take(result, order), stack(rows[::-1]))
    assert_same(jb.take(result, 0), rows[0])


@pytest.mark.parametrize("edges", ["drop", "repeat"])
def test_it_moves_to_devices_and_is_built_inside_jit(edges):
    def total(data):
        return jb.scan(lambda _, batch: (None, batch), None, KEY, data, 4)[1]

    def windows(data):
        return jb.around(data, {"x": [-1, 1]}, groups=np.arange(30) // 7, edges=edges)

    data = {"x": np.arange(30), "ids": jb.Ragged.from_list([range(i % 3) for i in range(30)])}
    wanted = jb.epoch_batches(KEY, windows(data), 4)
    assert_same(jax.jit(total)(jax.device_put(windows(data))), wanted)
    assert_same(total(jb.shard_data(windows(data), device(1))), wanted)
    inside = jax.jit(lambda x: total(windows({"x": x})))(data["x"])
    assert_same(inside["x"], wanted["x"])
    on_device = jax.device_put({"x": data["x"]})
    total(windows(on_device))
    step = jax.jit(lambda data: jb.batch_at(KEY, data, 4, 0))
    step(windows(on_device))
    with compilations() as compiled:
        step(windows(on_device))
    assert not compiled
    with pytest.raises(ValueError, match="rows.*changed.*tree.map"):
        jb.take(jax.tree.map(lambda x: x * 2, jax.device_put(windows(on_device))), [0])


def test_entries_of_every_kind():
    n, labels = 8, ["a"] * 3 + ["b"] * 5
    data = {
        "obs": {
            "price": jb.Masked(np.arange(n), np.arange(n) != 4),
            "name": np.array([*"abcdefgh"]),
        },
        "frames": jb.Windows(np.arange(2 * n), 2),
        "ids": jb.Ragged.from_list([[i] * (i % 3) for i in range(n)]),
    }
    offsets = {"obs": [-1, 0, 1], "frames": 1}
    row = jb.batch_at(
        None, jb.around(data, offsets, groups=labels, edges="repeat"), 1, 3, sharding="host"
    )
    assert_same(row["obs"]["price"], jb.Masked(np.array([[3, 3, 4]]), np.array([[0, 1, 0]])))
    assert (row["obs"]["name"].data.tolist(), row["frames"].data.tolist()) == ([[*"dde"]], [[8, 9]])
    kept = jb.around(data, offsets, groups=labels)
    assert (list(kept), kept["ids"].lengths.tolist()) == (list(data), [1, 1, 2, 0])
    sampler = jb.Buckets(kept["ids"].lengths, 2, boundaries=[2])
    for batch, mask in jb.Loader(KEY, kept, sampler, sharding="host"):
        assert (batch["obs"]["price"].data[:, 1:2] == batch["ids"].data)[batch["ids"].mask].all()
        assert not batch["obs"]["price"].mask[~mask].any()
    once = jb.around({"x": np.arange(4)}, {"x": 1}, edges="repeat")
    twice = jb.around(once, {"x": [-1, 0]}, edges="repeat")["x"][:]
    assert twice.mask.tolist() == [[False, True], [True, True], [True, True], [True, False]]


def test_the_records_of_a_window_share_a_generator_and_a_batch_is_collated_once():
    def collate(records):
        calls.append(len(records))
        return np.array(records)

    def windows(steps):
        frames = jb.Records(steps, collate, map=lambda rng, t: [t, rng.integers(2**30)])
        return jb.around({"a": frames, "b": frames}, {"a": [0, 1], "b": [0, 1]})

    calls, data = [], jb.concat([windows(range(9)), windows(range(100, 109))])
    batch = jb.batch_at(KEY, data, 16, 0)
    steps, draws = np.moveaxis(batch["a"], -1, 0)
    assert (calls, sorted(steps[:, 0]), (np.diff(steps) == 1).all()) == (
        [32, 32],
        [*range(8), *range(100, 108)],
        True,
    )
    assert (draws[:, 0] == draws[:, 1]).all()
    assert len({*draws[:, 0], *batch["b"][:, 0, 1]}) == 32
    assert_same(list(jb.Loader(KEY, data, 16, processes=True)), [batch])


def test_records_that_fail_or_differ_in_length():
    failing = jb.Records(range(5), map=lambda _, t: t + 0 // (t - 2), errors="mask")
    uneven = jb.Records([{"ids": [t] * t} for t in range(5)], longest={"ids": 4})
    data = jb.around({"a": failing, "b": uneven}, {"a": [0, 1], "b": [0, 1]}, edges="repeat")
    with pytest.warns(UserWarning, match="record 2"):
        batch = jb.take(data, [1, 4])
    assert batch["a"].mask.tolist() == [[True, False], [True, False]]
    assert batch["b"].data["ids"].mask.sum(-1).tolist() == [[1, 2], [4, 0]]


def test_nothing_is_copied_or_grows_with_the_offsets():
    def held(count):
        tracemalloc.start()
        result = jb.around(data, {"x": range(count)}, groups=labels)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size, result

    data, labels = {"x": np.zeros((10**5, 64)), "y": np.zeros((10**5, 64))}, np.arange(10**5) // 999
    assert held(200)[0] < held(2)[0] < 5 * 10**5
    on_device = jax.device_put(data)
    large = [
        x for x in jax.tree.leaves(jb.around(on_device, {"x": [1]}, groups=labels)) if x.ndim > 1
    ]
    assert list(map(id, large)) == [id(on_device["x"]), id(on_device["y"])]


@pytest.mark.parametrize("edges", ["drop", "repeat"])
def test_a_run_of_offsets_is_one_span(edges):
    asked = []
    data = jb.around(
        {"x": cases.Logged(np.arange(99), asked)}, {"x": [-9, -8, 0, 1, 2, 3]}, edges=edges
    )
    asked.clear()
    jb.take(data, [50, 86] if edges == "drop" else [59, 97])
    last = [slice(86, 88), slice(95, 99)] if edges == "drop" else [slice(88, 90), slice(97, 99)]
    assert asked == [slice(50, 52), slice(59, 63), *last]


@pytest.mark.parametrize("is_cached_whole", [True, False])
@pytest.mark.parametrize("offsets", [range(6), range(-5, 1), [-3, 2]], ids=str)
@pytest.mark.parametrize("edges", ["drop", "repeat"])
def test_chunks_carry_through_and_are_read_no_more_than_by_windows(
    edges, offsets, is_cached_whole, cache_room
):
    def reads(view):
        data = view(store := Store(20_000, 100))
        assert len(list(jb.Loader(KEY, data, jb.Chunks(data, 40, lanes=4), sharding="host"))) > 498
        return times_read(store)

    if not is_cached_whole:
        cache_room(1000)
    ours = reads(lambda x: jb.around({"x": x, "t": np.arange(20_000)}, {"x": offsets}, edges=edges))
    assert ours <= reads(lambda x: jb.Windows(x, 6, 1)) + 0.05


@pytest.mark.parametrize("edges", ["drop", "repeat"])
def test_series_that_are_chunks_are_read_once(edges, cache_room):
    cache_room(1000)
    store, labels = Store(4000, 100), np.arange(4000) // 100
    data = jb.around({"x": store}, {"x": [-3, 0, 2]}, groups=labels, edges=edges)
    list(jb.Loader(KEY, data, jb.Chunks(data, 40, lanes=4)))
    assert times_read(store) <= 1.1  # two lanes may share a chunk


def test_split_refuses_the_overlap_and_its_advice_keeps_the_parts_apart():
    steps, episode = {"x": np.arange(60), "next": np.arange(60)}, np.arange(60) // 6
    with pytest.raises(ValueError, match="overlap.*around"):
        jb.split(KEY, jb.around(steps, {"next": 1}, groups=episode), [0.5, 0.5])
    steps["episode"], is_odd = episode, episode % 2 > 0
    for parts in (
        jb.split(None, steps, [0.45, 0.55]),
        [jb.subset(steps, x) for x in (is_odd, ~is_odd)],
    ):
        a, b = (jb.around(part, {"next": 1}, groups=part["episode"]) for part in parts)
        assert (a["next"][:] == a["x"][:] + 1).all() and not np.isin(a["next"][:], b["x"][:]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": {"x": 0.5}}, r"offsets\['x'\].*integer.*0\.5"),
        ({"offsets": {"x": np.array([0.0, 1])}}, r"offsets\['x'\].*integer.*0\.0"),
        ({"offsets": {"x": [True]}}, "integer.*True"),
        ({"offsets": {"x": [[0, 1]]}}, r"integer.*\[0, 1\]"),
        ({"offsets": {"x": []}}, r"offsets\['x'\].*\[\]"),
        ({"offsets": {"x": {0, 1}}}, r"offsets\['x'\].*\{0, 1\}"),
        ({"offsets": {"y": 1}}, r"offsets.*\['y'\].*\['x'\]"),
        ({"offsets": [0, 1]}, r"offsets.*dict.*\[0, 1\]"),
        ({"offsets": {"x": 5}}, "6 steps.*anchor"),
        ({"groups": [0, 1]}, "groups.* 5 rows"),
        ({"groups": np.full(5, np.nan)}, "groups.*nan.*row 0"),
        ({"edges": "pad"}, "edges.*'pad'"),
        ({"data": np.arange(5)}, "data.*dict.*ndarray"),
        ({"data": {"x": jb.Ragged.from_list([[1], [2, 3]])}}, r"Ragged.*\.values"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.around(**{"data": {"x": np.arange(5)}, "offsets": {"x": 1}} | options)


def test_the_advice_for_a_ragged():
    ragged = jb.Ragged.from_list([[1, 2], [], [3, 4, 5]])
    groups = np.repeat(np.arange(len(ragged)), ragged.lengths)
    pairs = jb.around({"x": ragged.values}, {"x": [0, 1]}, groups=groups)
    assert pairs["x"][:].tolist() == [[1, 2], [3, 4], [4, 5]]
    assert jb.around({"x": ragged[:]}, {"x": [0, 1]})["x"].mask[:].sum(-1).tolist() == [
        [2, 0],
        [0, 3],
    ]


def test_remote_tokens_are_fetched_by_chunk(tmp_path):
    np.arange(20_000, dtype=np.uint16).tofile(tmp_path / "a.bin")
    with serving(tmp_path) as server:
        tokens = jb.datasets.load_tokens(f"{server.url}/a.bin", np.uint16)
        data = jb.around({"x": tokens, "next": tokens}, {"x": [-2, 0], "next": 1})
        server.sent.clear()
        batches = stack(jb.Loader(KEY, data, jb.Chunks(data, 100, lanes=4, chunk=1000)))
    assert (batches["next"][..., None] - batches["x"] == [3, 1]).all()
    assert len(server.sent) <= 50
