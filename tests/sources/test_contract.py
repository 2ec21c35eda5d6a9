"""The promises that every source and every view of one has to keep."""

import concurrent.futures
import gc
import itertools
import os
import pickle
import re
import sys
import threading

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.read import Reader
from jaxbatch._files import local
from jaxbatch._reading.source import Request
from jaxbatch._sources.columns import as_source
from tests.helpers import KEY, eventually, run_python
from tests.sources import cases
from tests.sources.cases import CHUNKED, MAPPED, SOURCES, STORED, VIEWS, ids_of, table

# netCDF4 is built against an older NumPy, and says so when it is imported.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
every_view = pytest.mark.parametrize("view", VIEWS)
linux = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")


@pytest.fixture
def maker(tmp_path):
    paths = (tmp_path / f"part{i}" for i in itertools.count())
    return lambda kind: lambda ids: SOURCES[kind](ids, next(paths))


@every_view
@pytest.mark.parametrize("kind", SOURCES)
def test_rows_come_by_position_unchanged_and_as_the_spec_says(kind, view, maker):
    leaf, ids = VIEWS[view](maker(kind))
    rows = [23, 0, 7, 7, 8, 9, 22, 1]
    batch = jb.take(leaf, rows)
    assert ids_of(batch) == ids[rows].tolist()
    assert ids_of(jb.take(leaf, np.tile(np.arange(24), 2))) == 2 * ids.tolist()
    order = ids[np.asarray(jb.permutation_table(KEY, 24, 8))].tolist()
    for sharding in None, "host":
        assert [ids_of(batch) for batch in jb.Loader(KEY, leaf, 8, sharding=sharding)] == order

    source = as_source(leaf)
    assert len(source) == 24
    assert (source.spec.place == "device") == isinstance(jax.tree.leaves(batch)[0], jax.Array)
    if source.spec.row is not None:
        said = jax.tree.map(lambda row: (row.shape, row.dtype), source.spec.row)
        assert said == jax.tree.map(lambda x: (x.shape[1:], x.dtype), batch)


@pytest.mark.parametrize("kind", CHUNKED)
@pytest.mark.parametrize(
    ("view", "edges"),
    [
        ("whole", [0, 4, 8, 12, 16, 20, 24]),
        ("consecutive", [0, 2, 6, 10, 14, 18, 22, 24]),
        ("concat", [0, 4, 8, 9, 10, 14, 18, 22, 24]),
        ("filter", [0, 2, 5, 8, 10, 13, 16, 18, 21, 24]),
        ("split", None),
    ],
)
def test_it_says_how_its_rows_are_stored(kind, view, edges, maker):
    said = as_source(VIEWS[view](maker(kind))[0]).spec.chunks.edges
    assert edges == (None if said is None else said.tolist())


@every_view
@pytest.mark.parametrize("kind", STORED)
def test_it_pickles_by_reference(kind, view, maker):
    leaf, ids = VIEWS[view](maker(kind))
    pickled = pickle.dumps(as_source(leaf))
    assert not any(row[:4].tobytes() in pickled for row in table(ids[ids % cases.WIDTH > 2]))
    assert ids_of(jb.take(pickle.loads(pickled), range(24))) == ids.tolist()


def test_another_process_reads_every_kind_without_starting_a_backend(maker, tmp_path):
    data = {
        kind: VIEWS["nested"](maker(kind))[0]
        for kind in SOURCES
        if not re.search("device|handle|^records$", kind)
    }
    job = Reader(Dataset(data)), Plan(KEY, 24, 8, None).block(1, 1)[0]
    (tmp_path / "job").write_bytes(pickle.dumps(job))
    script = """
import pickle, sys
reader, block = pickle.load(open(sys.argv[1], "rb"))
pickle.dump(list(reader.read(block, slice(None)).values()), open(sys.argv[1], "wb"))
"""
    run_python("-c", script, tmp_path / "job", JAX_PLATFORMS="none")
    expected = VIEWS["nested"](table)[1][job[1].rows].tolist()
    assert list(map(ids_of, pickle.loads((tmp_path / "job").read_bytes()))) == [expected] * len(
        data
    )


@pytest.mark.parametrize("kind", STORED)
def test_several_threads_read_it_at_once(kind, maker):
    leaf = maker(kind)(np.arange(24))
    # The user's handles are promised one thread only without `workers`, so each loader has one.
    loaders = [jb.Loader(KEY, leaf, 8, sharding="host") for _ in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        epochs = list(pool.map(lambda loader: list(map(ids_of, loader.stream(30))), loaders))
    expected = jb.take(np.arange(24), [jb.indices_at(KEY, 24, 8, step) for step in range(30)])
    assert epochs == [expected.tolist()] * 3


@linux
@pytest.mark.parametrize("kind", STORED)
def test_reading_again_opens_no_more_descriptors(kind, maker):
    leaf = maker(kind)(np.arange(24))
    jb.take(leaf, range(24))
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        jb.take(leaf, range(24))
    # A library that reads in its own threads may close a file a moment after it has answered.
    assert eventually(lambda: len(os.listdir("/proc/self/fd")) <= before, 5)


GROWING = {
    "records": lambda holder: jb.Records(holder),
    "handle": lambda holder: holder,
    "windows": lambda holder: jb.Windows(holder, 1),
}


def growing(kind):
    holders = []

    def make(ids):
        holders.append(cases.Handle(table(ids)))
        return GROWING[kind](holders[-1])

    return make, holders


@pytest.mark.parametrize("kind", GROWING)
@pytest.mark.parametrize("view", [view for view in VIEWS if view != "whole"])
def test_a_view_keeps_its_rows_or_says_that_they_are_gone(kind, view):
    make, holders = growing(kind)
    leaf, ids = VIEWS[view](make)
    for holder in holders:
        holder.array = np.concatenate([holder.array, table(range(100, 150))])
    assert ids_of(jb.take(leaf, range(24)).reshape(24, -1)) == ids.tolist()
    holders[0].array = holders[0].array[:3]
    with pytest.raises(ValueError, match=r"data\['x'\] has shrunk from \d+ rows to 3"):
        jb.take({"x": leaf}, range(24))


@pytest.mark.parametrize("kind", GROWING)
def test_a_loader_warns_of_growth_and_raises_on_shrinking(kind):
    make, holders = growing(kind)
    loader = jb.Loader(None, {"x": make(range(8))}, 4)
    holders[0].array = table(range(12))
    with pytest.warns(UserWarning, match=r"data\['x'\] has grown from 8 rows to 12"):
        assert len(list(loader)) == 2
    holders[0].array = table(range(7))
    for use in list, jb.Loader.peek:
        with pytest.raises(ValueError, match=r"data\['x'\] has shrunk from 8 rows to 7"):
            use(loader)


@every_view
@pytest.mark.parametrize("kind", GROWING)
def test_one_reader_at_a_time(kind, view):
    make, holders = growing(kind)
    leaf, _ = VIEWS[view](make)
    # A wrapper that hides what it reads, as the parts of PyTorch's random_split do.
    other = jb.Records(range(7), lambda rows: holders[0][np.array(rows) % len(holders[0])])
    beside = threading.Thread(target=lambda: list(jb.Loader(KEY, leaf, 4).stream(30)))
    beside.start()
    loader = jb.Loader(KEY, leaf, 4)
    for _ in loader.stream(8):
        loader.peek(), list(jb.Loader(None, other, 1)), jb.take(leaf, [1, 5])
    beside.join()
    assert [holder.collisions for holder in holders] == [0] * len(holders)


@every_view
def test_a_batch_is_collated_once(view):
    calls = []

    def collate(records):
        calls.append(records)
        return np.array(records) - min(records)

    leaf, ids = VIEWS[view](lambda ids: jb.Records(ids.tolist(), collate))
    expected = ids[np.asarray(jb.permutation_table(KEY, 24, 8))]
    assert jb.epoch_batches(KEY, leaf, 8).tolist() == (expected.T - expected.min(1)).T.tolist()
    assert calls == expected.tolist()


def test_only_different_collates_are_apart_and_they_have_to_agree():
    def pad(records):
        return np.array(
            [record + [0] * (max(map(len, records)) - len(record)) for record in records]
        )

    short, long = [[1], [2]], [[3, 4], [5, 6]]
    parts = [jb.Records(short, pad), jb.Records(long), jb.Records(long, pad)]
    assert jb.take(jb.concat(parts), [0, 2, 5]).tolist() == [[1, 0], [3, 4], [5, 6]]
    with pytest.raises(ValueError, match="different collate functions.*the same function"):
        jb.take(jb.concat(parts), [0, 2])


@linux
@pytest.mark.parametrize("kind", MAPPED)
def test_descriptors_are_bounded_and_given_back(kind, maker):
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before, count = descriptors(), 3 * local.MOST_DESCRIPTORS
    parts = [maker(kind)(np.array([i])) for i in range(count)]
    local._open.cache_clear()  # of what indexing opened
    mapped = descriptors()  # each of the user's maps holds one
    joined = jb.concat(parts)
    assert ids_of(jb.take(joined, range(count))) == list(range(count))
    assert 0 < descriptors() - mapped <= local.MOST_DESCRIPTORS
    del parts, joined
    assert descriptors() <= before


@pytest.mark.parametrize("kind", ["map", "ragged map", "windows of a map", "records", "handle"])
def test_a_batch_does_as_much_work_from_many_parts_as_from_few(kind, maker):
    def calls(parts):
        joined = jb.concat([maker(kind)(np.arange(6)) for _ in range(parts)])
        jb.take(joined, [0, 7, 20])
        events = []
        sys.setprofile(lambda *event: events.append(1))
        try:
            jb.take(joined, [0, 7, 20])
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 1.1 * calls(10)


@pytest.mark.parametrize(
    "wrap", [lambda x: jb.Windows(x, 50), lambda x: jb.Ragged(x, [0, 50, 100, 200])]
)
def test_spans_pass_through_views_whole(wrap):
    asked = []
    joined = jb.concat([cases.Logged(x, asked) for x in (np.arange(70), np.arange(70, 210))])
    source = wrap(jb.split(None, joined, [10, 200])[1])
    asked.clear()
    batch = jax.tree.leaves(source.read(Request(np.array([1]))))[0]
    assert (batch[0, :50].tolist(), asked) == (list(range(60, 110)), [slice(60, 70), slice(0, 40)])
