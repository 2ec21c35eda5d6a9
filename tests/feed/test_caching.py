"""The cache of decoded chunks, and storage behind a URL."""

import collections
import contextlib
import re
import tracemalloc

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, stack
from tests.servers import serving
from tests.sources import cases

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


class Store:
    """An array in chunks, whose rows hold their number. It counts the opening of each chunk."""

    dtype = np.dtype(np.int32)

    def __init__(self, n, chunk, width=1):
        self.shape, self.chunks, self.opened = (n, width), (chunk, width), collections.Counter()

    def __getitem__(self, index):
        rows = np.arange(*index.indices(self.shape[0])) if isinstance(index, slice) else index
        self.opened.update(set((rows // self.chunks[0]).tolist()))
        return np.repeat(rows.astype(np.int32)[:, None], self.shape[1], 1)


def times_read(store):
    return store.opened.total() * store.chunks[0] / store.shape[0]


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, jb.Records, lambda x: jb.subset(x, np.arange(8000) % 3 > 0)],
    ids=["plain", "records", "filtered"],
)
@pytest.mark.parametrize(("size", "workers"), [(7, 1), (100, 3)])
def test_an_epoch_opens_each_chunk_about_once(wrap, size, workers):
    data = wrap(store := Store(8000, 25))
    sampler = jb.Chunks(data, size, lanes=16, remainder="pad")
    rows = [
        batch[mask]
        for batch, mask in map(jax.device_get, jb.Loader(KEY, data, sampler, workers=workers))
    ]
    assert 1 <= times_read(store) <= 1.1
    assert sorted(np.concatenate(rows).ravel()) == np.ravel(data[:]).tolist()


@pytest.mark.parametrize("key", [None, KEY], ids=["in order", "full shuffle"])
def test_reading_in_order_and_a_small_shuffle_use_the_cache(key):
    store = Store(1000, 100)
    assert_same(
        stack(jb.Loader(key, jb.Records(store), 10))[..., 0], jb.permutation_table(key, 1000, 10)
    )
    assert times_read(store) == 1


def test_resuming_opens_only_the_chunks_in_use():
    store = Store(10**6, 1000, 2**13)
    sampler = jb.Chunks(store, 128, lanes=4)
    batch = next(jb.Loader(KEY, store, sampler, start=5000, prefetch=0).stream())
    assert set(store.opened) == set((batch[:, 0] // 1000).tolist())


def test_leaves_that_are_chunked_differently_follow_the_largest():
    data = {
        "x": Store(8000, 25, 50),
        "fine": Store(8000, 5),
        "coarse": Store(8000, 1100),
        "y": np.arange(8000),
    }
    for batch in jb.Loader(KEY, data, jb.Chunks(data, 64, lanes=8)):
        assert all((batch[name][:, 0] == batch["y"]).all() for name in ("x", "fine", "coarse"))
    assert max(times_read(data[name]) for name in ("x", "fine", "coarse")) <= 1.1


def test_parts_of_a_mixture_keep_their_lanes():
    stores = [Store(4000, 25), Store(4000, 25)]
    sampler = jb.Mixture([jb.Chunks(x, 1, lanes=4) for x in stores], [19, 1], 20)
    list(jb.Loader(KEY, jb.Records(jb.concat(stores)), sampler).stream(200))
    assert [max(x.opened.values()) for x in stores] == [1, 1]


@pytest.mark.parametrize(("chunk", "sizes"), [(25, (20, 4)), (30, (200, 100))])
def test_parts_of_a_mixture_of_batches_keep_their_lanes_while_they_wait(chunk, sizes):
    stores = [Store(n, chunk) for n in (24_000, 2400, 2400)]
    common, *rare = (jb.Chunks(x, sizes[i > 0], lanes=2) for i, x in enumerate(stores))
    sampler = jb.Mixture([common, jb.Mixture(rare, [1, 3])], [9, 1])
    list(jb.Loader(KEY, jb.Records(jb.concat(stores)), sampler, sharding="host").stream(130))
    assert [max(x.opened.values()) for x in stores] == [1, 1, 1]


def test_a_mixture_of_chunks_does_not_count_the_lengths_of_its_lists(tmp_path):
    lists = cases.parquet([[1, 2], [3]] * 20, tmp_path / "x", longest={"x": 2})
    sampler = jb.Mixture([jb.Chunks(lists, 4)] * 2, [1, 1])
    batches = list(jb.Loader(KEY, jb.concat([lists] * 2), sampler))
    assert sum(batch.mask.sum() for batch in batches) == 120
    assert "counted" not in vars(lists)


@pytest.mark.parametrize(("feed", "rows"), [("cpu", 5000), ("accelerator", 20_000)])
def test_memory_is_flat_at_ten_times_the_data(feed, rows, request):
    request.getfixturevalue(feed)

    def peak(n):
        store = Store(n, 50, 2048)
        loader = jb.Loader(KEY, store, jb.Chunks(store, 512, lanes=16))
        loader.peek()
        tracemalloc.start()
        collections.deque(loader, maxlen=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(10 * rows) < 1.5 * peak(rows)


def test_what_will_hurt_is_said_at_the_call_and_the_advice_works(cache_room):
    cache_room(2**30)
    store = Store(10**6, 256, 1024)
    with pytest.warns(UserWarning, match=r"data\['x'\].* 256 times.*Chunks\(data, batch_size\)\."):
        jb.Loader(KEY, {"x": store}, 8)
    (
        jb.Loader(KEY, store, jb.Chunks(store, 8)),
        jb.Loader(None, store, 8),
        jb.Loader(KEY, Store(10**6, 1, 1024), 8),
    )

    part, rows = jb.split(KEY, (store, np.arange(10**6)), [0.9, 0.1])[0]
    with pytest.warns(UserWarning, match="rising order"):
        jb.Loader(None, part, 8)
    with pytest.raises(ValueError, match=r"sort=True.*subset\(data, np.sort\(rows\)\)"):
        jb.Chunks(part, 8)
    for part in jb.subset(store, np.sort(rows)), jb.split(KEY, store, [0.9, 0.1], sort=True)[0]:
        assert set(jb.Loader(KEY, part, jb.Chunks(part, 8)).peek()[:, 0].tolist()) < set(rows)

    heavy = Store(10**7, 2**16, 1024)
    for call in (
        lambda: jb.Chunks(heavy, 8),
        lambda: jb.Loader(KEY, heavy, jb.Chunks(10**7, 8, chunk=2**16)),
    ):
        with pytest.warns(UserWarning, match="64 lanes.*16.0 GiB.*lanes=16"):
            call()
    jb.Chunks(heavy, 8, lanes=16)


@pytest.mark.parametrize(
    ("memory", "stored", "is_cached"),
    [(24, 1.13, True), (24, 5.9, True), (24, 6.1, False), (3, 0.9, True), (1, 0.9, False)],
)
def test_the_cache_follows_the_memory_that_is_there(memory, stored, is_cached, monkeypatch):
    gibibytes = "jaxbatch._reading.cache.available_memory", lambda: memory * 2**30
    monkeypatch.setattr(*gibibytes)
    store = Store(int(stored * 2**18), 16, 1024)
    with contextlib.nullcontext() if is_cached else pytest.warns(UserWarning, match="GiB.*cache"):
        loader = jb.Loader(KEY, store, 8)
    loader.peek(), loader.peek()
    assert max(store.opened.values()) == (1 if is_cached else 2)


def test_a_shuffle_too_large_to_cache_still_gives_its_rows(cache_room, tmp_path):
    cache_room(100)
    data = {
        kind: cases.SOURCES[kind](np.arange(24), tmp_path / kind) for kind in ("zarr", "parquet")
    }
    with pytest.warns(UserWarning, match=" 4 times"):
        batch = next(iter(jb.Loader(KEY, data, 8)))
    assert (
        cases.ids_of(batch["zarr"])
        == cases.ids_of(batch["parquet"])
        == jb.indices_at(KEY, 24, 8, 0).tolist()
    )


@pytest.mark.parametrize(
    "kind",
    [*cases.CHUNKED, "zarr 2", "sharded zarr", "ragged HDF5", "windows of Zarr", "parquet lists"],
)
def test_every_kind_of_storage_gives_its_chunks_to_lanes(kind, tmp_path):
    options = {"zarr 2": {"zarr_format": 2}, "sharded zarr": {"shards": (12, cases.WIDTH)}}.get(
        kind
    )
    ids, path = np.arange(24), tmp_path / "x"
    data = (
        cases.zarr(cases.table(ids), path, **options) if options else cases.SOURCES[kind](ids, path)
    )
    sampler = jb.Chunks(data, 6, lanes=2)
    assert (
        list(map(cases.ids_of, jb.Loader(KEY, data, sampler)))
        == jb.permutation_table(KEY, 24, sampler).tolist()
    )
    if kind not in ("ragged HDF5", "windows of Zarr"):
        assert_same(sampler.fingerprint(), jb.Chunks(24, 6, lanes=2, chunk=4).fingerprint())


def write_parquet(folder, groups=80, rows=100):
    rng, n = np.random.default_rng(0), groups * rows
    lists = pa.ListArray.from_arrays(np.arange(n + 1, dtype=np.int32) * 20, rng.random(20 * n))
    table = pa.table({"row": np.arange(n), "x": rng.random(n), "lists": lists, "unused": lists})
    for i in range(2):
        pq.write_table(table[i * n // 2 :][: n // 2], folder / f"part-{i}.parquet", rows)
    return table.select(["row", "x", "lists"])


@pytest.mark.parametrize("longest", [None, {"lists": 20}])
def test_over_http_the_columns_in_use_are_fetched_once_and_several_at_a_time(longest, tmp_path):
    table = write_parquet(tmp_path)
    stored = sum(path.stat().st_size for path in tmp_path.iterdir())
    with serving(tmp_path) as server:
        data = jb.datasets.load_parquet(server.url, table.column_names, longest=longest)
        assert (sum(server.sent) < stored / 10) == bool(longest)
        server.sent.clear()
        server.delay, server.most_open = 0.01, 0
        batches = stack(jb.Loader(KEY, data, jb.Chunks(data, 50, lanes=4)))
    assert 0.45 < sum(server.sent) / stored < 0.58
    assert (server.most_open > 2, len(server.sent) < 2 * 80) == (True, True)
    expected = np.array(table["lists"].to_pylist())[batches["row"]]
    np.testing.assert_allclose(batches["lists"].data, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", ["parquet", "zarr"])
def test_a_read_that_fails_raises_in_its_turn_and_the_loader_goes_on(kind, no_pauses, tmp_path):
    write_parquet(tmp_path), cases.zarr(np.arange(8000), tmp_path / "x", chunks=(100,))
    with serving(tmp_path) as server:
        if kind == "zarr":
            data = pytest.importorskip("zarr").open_array(f"{server.url}/x.zarr", mode="r")
        else:
            data = jb.datasets.load_parquet(f"{server.url}/*.parquet", ["row"])["row"]
        sampler = jb.Chunks(data, 20, lanes=4)
        loader, seen = jb.Loader(KEY, data, sampler), []
        with pytest.raises(Exception, match="503"):
            for batch in loader:
                seen.append(batch)
                server.is_failing = True
        server.is_failing = False
        assert 0 < loader.step == len(seen) < 400
        assert_same(
            stack([*seen, *loader.stream(400 - loader.step)]),
            jb.permutation_table(KEY, 8000, sampler),
        )


def test_file_systems_of_fsspec_and_pyarrow(tmp_path):
    write_parquet(tmp_path, groups=4)
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    memory.touch(f"/{tmp_path.name}/_SUCCESS")
    for path, filesystem in [
        (f"memory://{tmp_path.name}", None),
        (f"/{tmp_path.name}/*", memory),
        (str(tmp_path), pytest.importorskip("pyarrow.fs").LocalFileSystem()),
    ]:
        assert jb.datasets.load_parquet(path, ["row"], filesystem=filesystem)["row"][
            :
        ].tolist() == list(range(400))
    with pytest.raises(FileNotFoundError, match="no Parquet"):
        jb.datasets.load_parquet("memory://nothing")


def test_sparse_matrices_stay_sparse_until_a_batch():
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.csr_matrix((np.float32([1, 2, 5]), [1, 1, 0], [0, 2, 2, 3]), (3, 10**5))
    parts = jb.split(KEY, matrix, [2, 1])
    joined = jb.concat([*parts, jb.subset(matrix, [0])])
    assert all(map(sparse.issparse, [*parts, joined]))
    assert sorted(jb.Loader(KEY, joined, 4).peek().sum(1).tolist()) == [0, 3, 3, 5]
    assert matrix.nnz == 3


@pytest.mark.parametrize("order", ["lanes", "shuffle", "in order"])
@pytest.mark.parametrize("chunk", [1, 7])
@pytest.mark.parametrize("kind", ["windows", "series", "ragged"])
def test_rows_that_reach_into_other_chunks_open_each_about_once(kind, chunk, order):
    store = Store(2000, chunk)
    data = {
        "windows": lambda: jb.Windows(store, 6, 1),
        "series": lambda: jb.Windows(jb.Ragged(store, np.arange(0, 2001, 100)), 6, 1),
        "ragged": lambda: jb.Ragged(store, np.arange(0, 2001, 5)),
    }[kind]()
    sampler = jb.Chunks(data, 5, lanes=8) if order == "lanes" else 5
    store.opened.clear()
    for batch in jb.Loader(None if order == "in order" else KEY, data, sampler):
        assert (np.diff(jax.tree.leaves(batch)[0][..., 0]) == 1).all()
    assert 0.99 < times_read(store) < 1.05


def test_windows_too_large_to_cache_are_read_about_once_with_a_larger_chunk(cache_room):
    def times(**options):
        windows = jb.Windows(store := Store(8005, 2), 6, 1)
        rows = stack(jb.Loader(KEY, windows, jb.Chunks(windows, 8, lanes=4, **options)))
        assert sorted(rows[..., 0, 0].ravel()) == list(range(8000))
        return times_read(store)

    cache_room(1000)
    assert times() > 2
    assert times(chunk=20 * 6) < 1.1


def test_the_cache_gives_up_chunks_beyond_its_bytes(cache_room):
    """A rare part's chunks may lie idle for long, and the common part's must not stay that long."""

    def peak():
        store = Store(40_000, 10, 1024)
        common = jb.subset(store, np.arange(40_000) % 10 > 0)  # it never finishes a chunk
        parts = [jb.Chunks(common, 1, lanes=1), jb.Chunks(10_000, 1, lanes=1, chunk=10)]
        data = jb.concat([common, np.zeros((10_000, 1024), np.int32)])
        loader = jb.Loader(KEY, data, jb.Mixture(parts, [10_000, 1], 50), prefetch=0)
        loader.peek()
        tracemalloc.start()
        collections.deque(loader.stream(700), maxlen=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    uncapped = peak()
    cache_room(2**20)
    assert peak() < uncapped / 4


@pytest.mark.parametrize("library", ["xarray", "tensorstore"])
@pytest.mark.parametrize(
    "view", [lambda x: x, jb.Records, lambda x: jb.split(None, x, [30, 363])[1]]
)
def test_a_slice_off_a_chunks_edge_is_told_the_chunk_that_reads_once(library, view, tmp_path):
    cases.zarr(np.arange(400), tmp_path / "group/x", chunks=(10,), dimension_names=["time"])
    pytest.importorskip("zarr").create_group(tmp_path / "group")
    with serving(tmp_path) as server:
        if library == "xarray":
            group = pytest.importorskip("xarray").open_zarr(
                f"{server.url}/group", chunks=None, consolidated=False
            )
            whole = group["x.zarr"]
        else:
            spec = {"driver": "zarr3", "kvstore": f"{server.url}/group/x.zarr"}
            whole = pytest.importorskip("tensorstore").open(spec).result()
        jb.Chunks(view(whole[:393]), 1)
        data = view(whole[3:][4:] if library == "xarray" else whole[7:])
        with pytest.warns(UserWarning, match="twice.*chunk=") as caught:
            jb.Chunks(data, 1)
        chunk = eval(re.search(r"chunk=(\[[\d\[\] +*]+)", str(caught[0].message))[1])
        loader = jb.Loader(KEY, data, jb.Chunks(data, 3, lanes=2, chunk=chunk))
        server.sent.clear()
        assert sorted(stack(loader).ravel()) == list(range(400 - sum(chunk), 400))
    assert len(chunk) <= len(server.sent) <= len(chunk) + 2
