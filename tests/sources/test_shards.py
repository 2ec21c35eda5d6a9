"""What the readers of records share: views, chunks, reading in order, and the index."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._files.local import LocalFile
from jaxbatch.datasets import _jsonl, load_jsonl
from tests.datasets.test_idx import write
from tests.helpers import KEY, stack
from tests.sources.cases import VIEWS


def record(i):
    return {"id": int(i), "tags": ["a", None][: i % 3], "nested": {"text": "x" * (i % 4)}}


def lines(ids, padding=0):
    return "".join(json.dumps(record(i)) + " " * padding + "\n" for i in ids).encode()


def ids_of(data):
    return jb.Records(data, map=lambda _, x: x["id"])


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of each read of a file from its beginning on, or of all of it."""
    sizes, fetch = [], LocalFile.fetch
    monkeypatch.setattr(LocalFile, "fetch", lambda *a: sizes.append(a[2] - a[1]) or fetch(*a))
    return sizes


@pytest.mark.parametrize("view", VIEWS)
def test_through_any_view_a_map_gets_the_record_as_it_was_read(view, tmp_path):
    data, ids = VIEWS[view](lambda ids: load_jsonl(write(tmp_path, f"{ids[0]}.jsonl", lines(ids))))
    assert list(data) == list(map(record, ids))
    seen = []
    jb.take(jb.Records(data, map=lambda _, x: seen.append(x) or 0), [3, 1])
    jb.take(jb.Records({"a": data}, map=lambda _, x: seen.append(x["a"]) or 0), [20])
    assert seen == list(map(record, ids[[3, 1, 20]]))


def test_it_joins_other_records_and_the_loaders_of_pytorch(tmp_path):
    data = load_jsonl(write(tmp_path, "a.jsonl", b'{"id": 0}\n{"id": 1}'))
    joined = jb.concat([data, jb.Records([5], map=lambda _, i: {"id": i})])
    assert (
        jb.take(joined, [2, 1])["id"].tolist() == jb.take(ids_of(joined), [2, 1]).tolist() == [5, 1]
    )
    assert data.__getitems__([np.array(1), -2]) == [{"id": 1}, {"id": 0}]
    assert [x["id"].tolist() for x in jb.compat.NumpyLoader(data, batch_size=2)] == [[0, 1]]
    assert jb.scan(lambda total, x: (total + x["id"].sum(), None), 0, KEY, data, 1)[0] == 1
    with pytest.raises(IndexError):
        data[2]


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"workers": 2, "processes": True}])
def test_a_compressed_file_is_a_chunk_as_is_a_plain_one_beside_it(options, fetched, tmp_path):
    sizes = [30, 50, 20, 40, 60]
    for i, ids in enumerate(np.split(np.arange(200), np.cumsum(sizes)[:-1])):
        write(tmp_path, f"{i}.jsonl", (bytes if i == 2 else gzip.compress)(lines(ids)))
    data = ids_of(load_jsonl(tmp_path))
    expected = jb.permutation_table(KEY, 200, jb.Chunks(200, 10, lanes=1, chunk=sizes))
    fetched.clear()
    with jb.Loader(KEY, data, jb.Chunks(data, 10, lanes=1), **options) as loader:
        assert (stack(loader) == expected).all()
    assert len(fetched) == 5 * ("processes" not in options)
    with pytest.raises(ValueError, match="chunk="):
        jb.Chunks(load_jsonl(tmp_path / "2.jsonl"), 10)


WAYS = {
    "indexing": lambda data: (data[i]["id"] for i in range(len(data))),
    "iterating": lambda data: (x["id"] for x in data),
    "loader": lambda data: (
        i for x in jb.Loader(None, ids_of(data), 50, sharding="host") for i in x
    ),
    "threads": lambda data: (
        i for x in jb.Loader(None, ids_of(data), 50, sharding="host", workers=4) for i in x
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_in_order_a_compressed_file_is_decoded_once_and_never_held_whole(way, fetched, tmp_path):
    path = write(tmp_path, "a.jsonl.gz", gzip.compress(lines(range(3000), 2**15), 1))
    tracemalloc.start()
    data = load_jsonl(path)
    for _ in range(2):
        fetched.clear()
        assert list(WAYS[way](data)) == list(range(3000))
        # A thread that falls far behind makes it start again, and keep more from then on.
        assert 0.9 < sum(fetched) / path.stat().st_size < (4 if way == "threads" else 1.05)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 2**15 / (1.1 if way == "threads" else 4)


def test_indexing_at_random_soon_keeps_a_small_compressed_file(fetched, tmp_path):
    path = write(tmp_path, "a.jsonl.gz", gzip.compress(lines(range(600), 2**15), 1))
    data, rows = load_jsonl(path), np.random.default_rng(0).permutation(600).tolist()
    assert [data[i]["id"] for i in rows] == rows
    assert sum(fetched) < 8 * path.stat().st_size


def test_a_million_lines_take_eight_bytes_each_and_one_pass(monkeypatch, tmp_path):
    scans, scan = [], _jsonl.Values.scan
    monkeypatch.setattr(_jsonl.Values, "scan", lambda *given: scans.append(1) or scan(*given))
    path = write(tmp_path, "a.jsonl", b"".join(b'{"id": %30d}\n' % i for i in range(10**6)))
    for _ in range(2):
        tracemalloc.start()
        data = load_jsonl(path, cache=tmp_path / "indexes")
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (held < 10e6, peak < 24e6, scans) == (True, True, [1])
        assert (len(data), data[-1]) == (10**6, {"id": 999_999})
