"""What `f` gets, and how often the input is read."""

import gzip
import itertools
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._precompute import inputs
from tests.feed.test_caching import Store, times_read
from tests.helpers import KEY
from tests.precompute.reference import rows_of
from tests.servers import serving
from tests.sources.cases import SOURCES, VIEWS, ids_of, table

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_its_rows_unpadded_or_in_batches(kind, tmp_path):
    def first(record):
        record = record.data[record.mask] if isinstance(record, jb.Masked) else record
        row = np.asarray(record["tokens"] if isinstance(record, dict) else record)
        assert row.tolist() == table([row[0] // 10])[0, : len(row)].tolist()
        return row[0] // 10

    paths = (tmp_path / f"part{i}" for i in itertools.count())
    data, ids = VIEWS["nested"](lambda ids: SOURCES[kind](ids, next(paths)))
    assert rows_of(jb.precompute(first, data, tmp_path / "a")) == ids.tolist()
    assert rows_of(jb.precompute(ids_of, data, tmp_path / "b", batch_size=5)) == ids.tolist()


def test_records_come_as_their_dataset_holds_them(tmp_path):
    records = [{"ids": [1] * i, "turns": [{"role": None}] * i, "n": i} for i in range(9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines, folders = jb.datasets.load_jsonl(tmp_path / "a.jsonl"), itertools.count()

    def seen(data):
        got = []
        jb.precompute(lambda x: got.append(x) or 0, data, tmp_path / str(next(folders)))
        return got

    assert seen(records) == seen(jb.Records(records, longest={"ids": 9})) == seen(lines) == records
    assert seen(jb.subset(jb.concat([lines, jb.Records(records)]), [10, 2])) == records[1:3]
    assert seen({"a": ["x", "y"], "b": (np.arange(2), range(2))}) == [
        {"a": "x", "b": (0, 0)},
        {"a": "y", "b": (1, 1)},
    ]
    assert seen(jb.Records(records, map=lambda rng, x: (rng, x["n"])))[3] == (None, 3)
    assert seen(jb.Records(records, lambda some: np.array([x["n"] for x in some]))) == [*range(9)]
    with pytest.warns(UserWarning, match="masked"):
        got = seen(jb.Records([1, 0, 2], map=lambda _, x: 2 // x, errors="mask"))
    assert [int(value) if is_real else None for value, is_real in got] == [2, None, 1]


def test_a_list_is_always_a_list_of_records(tmp_path):
    records = [{"x": np.float32([i, i, i])} for i in range(1000)]
    assert jb.precompute(None, records, tmp_path / "a")["x"].shape == (1000, 3)
    assert jb.precompute(None, records, tmp_path / "b", batch_size=64)["x"].shape == (1000, 3)
    x, y = np.arange(3), np.ones(3, int)
    assert rows_of(jb.precompute(None, [x, y], tmp_path / "c")) == [[0, 1, 2], [1, 1, 1]]
    assert rows_of(jb.precompute(None, (x, y), tmp_path / "d")) == [(0, 1), (1, 1), (2, 1)]
    assert rows_of(jb.precompute(None, {"a": [x, y[:1]]}, tmp_path / "e"))[1] == {"a": [1]}
    with pytest.raises(ValueError, match="empty"):
        jb.precompute(None, [], tmp_path / "f")


def test_none_copies(tmp_path):
    data = {"x": table(range(5000)), "m": jb.Masked(np.arange(5000.0), np.arange(5000) % 2 > 0)}
    for _ in range(2):
        copy = jb.precompute(None, data, tmp_path)
        assert all(jax.tree.leaves(jax.tree.map(np.array_equal, copy, data)))
    data["x"][-1] += 1
    with pytest.raises(ValueError, match=r"\bstale\b.*row 4999.*'x'"):
        jb.precompute(None, data, tmp_path)


@pytest.mark.parametrize("batch_size", [None, 64, 77])
@pytest.mark.parametrize("chunk", [3, 700, 6000])
@pytest.mark.parametrize("workers", [1, 3])
def test_chunks_are_read_once(workers, chunk, batch_size, tmp_path):
    store = Store(6000, chunk)
    result = jb.precompute(lambda x: x, store, tmp_path, batch_size=batch_size, workers=workers)
    assert result[:].ravel().tolist() == list(range(6000))
    shares_edges = workers > 1 and batch_size and chunk == 3
    assert max(store.opened.values()) == 1 or (shares_edges and times_read(store) < 1.03)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: jb.Windows(x, 5, 1),
        lambda x: jb.Ragged(x, np.arange(0, 6001, 16)),
        lambda x: jb.Records({"x": x}),
        lambda x: jb.subset(x, np.arange(0, 6000, 7)),
        lambda x: jb.split(KEY, x, [0.9, 0.1])[0],
    ],
    ids=["windows", "ragged", "records", "filtered", "shuffled"],
)
def test_views_of_chunks_are_read_once(view, tmp_path):
    jb.precompute(None, view(store := Store(6000, 500)), tmp_path)
    assert max(store.opened.values()) == 1


def test_a_shuffle_that_cannot_be_cached_gets_a_warning(tmp_path, cache_room):
    cache_room(100)
    part = jb.split(KEY, Store(600, 50), [0.9, 0.1])[0]
    with pytest.warns(UserWarning, match="shuffled view.*own order"):
        result = jb.precompute(None, part, tmp_path / "a")
    advised = jb.split(KEY, jb.precompute(None, Store(600, 50), tmp_path / "b"), [0.9, 0.1])[0]
    assert rows_of(result) == rows_of(advised)


@pytest.mark.parametrize(
    ("files", "way"),
    [(1, "alone"), (1, "processes"), (6, "processes"), (12, "threads"), (12, "executor")],
)
def test_compressed_files_on_a_server_are_fetched_once(files, way, tmp_path):
    (served := tmp_path / "served").mkdir()
    rng = np.random.default_rng(0)
    for i, rows in enumerate(np.split(np.arange(12_000), files)):
        lines = (json.dumps([row, rng.bytes(400).hex()]) + "\n" for row in rows.tolist())
        (served / f"{i:02}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), 1))
    with serving(served) as server, ThreadPoolExecutor(12) as executor:
        options = {
            "processes": {"workers": 2, "processes": True},
            "threads": {"workers": 12},
            "executor": {"executor": executor},
        }
        data = jb.datasets.load_jsonl(server.url)
        server.sent.clear()
        result = jb.precompute(lambda x: x[0], data, tmp_path / "out", **options.get(way, {}))
    assert rows_of(result) == list(range(12_000))
    assert sum(server.sent) == sum(path.stat().st_size for path in served.iterdir())


def test_a_row_group_is_fetched_once_for_all_its_columns(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"n": range(40_000), "text": [f"{i**3}" for i in range(40_000)]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", 20_000)
    with serving(tmp_path) as server:
        data = jb.datasets.load_parquet(f"{server.url}/a.parquet")
        server.sent.clear()
        result = jb.precompute(None, data, tmp_path / "out", batch_size=300, workers=2)
    assert result["text"][:].tolist() == columns["text"]
    assert sum(server.sent) <= (tmp_path / "a.parquet").stat().st_size


@pytest.mark.parametrize("batch_size", [None, 1000, 20_000])
@pytest.mark.parametrize("chunk", [7, 50_000, 10**7])
@pytest.mark.parametrize("n", [1, 999, 10**8])
def test_pieces_are_small_and_hold_whole_batches(n, chunk, batch_size):
    data = Store(n, max(chunk, n // 10**6))
    edges = np.array(inputs.Inputs(data, batch_size, False).piece_edges())
    assert (edges[0], edges[-1], (edges[:-1] % (batch_size or 1)).any()) == (0, n, False)
    assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= max(16_384, batch_size or 0)


class Large:
    def __len__(self):
        return 3200

    def __getitem__(self, row):
        return {"steps": [bytes(2**18) + b"." for _ in range(8)]}


MEGABYTE = np.zeros(2**20, np.uint8)
HEAVY = {
    "a generator": (lambda _: itertools.repeat(MEGABYTE, 150), range(1)),
    "large records": (lambda x: len(x["steps"]), jb.Records(Large())),
    "large rows": (lambda x: x[0], np.broadcast_to(MEGABYTE, (3200, 2**20))),
    "few rows of each chunk": (None, jb.subset(Store(3200 * 64, 64, 4096), np.arange(3200) * 64)),
}


@pytest.mark.parametrize("kind", HEAVY)
def test_memory_is_bounded(kind, tmp_path):
    """One piece's input or output has 100 MiB or more."""
    tracemalloc.start()
    try:
        jb.precompute(*HEAVY[kind], tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 80 * 2**20
