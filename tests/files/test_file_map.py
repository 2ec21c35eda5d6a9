"""The choice between a map and `pread`, on real files that enter and leave the page cache."""

import gc
import mmap
import os
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._files import file_map, local
from tests.helpers import KEY, assert_same, memmap, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use only pread")

X = np.arange(8192 * 1024, dtype=np.int32).reshape(8192, 1024)
ROWS = np.random.default_rng(0).permutation(len(X))[:64]
KINDS = {
    "rows": lambda x: x,
    "a column": lambda x: x[:, 3],
    "windows": lambda x: jb.Windows(x.ravel(), 1000, 1024),
    "sequences": lambda x: jb.Ragged(x.ravel(), np.r_[0 : x.size : 1000, x.size]),
    "packed": lambda x: jb.pack(KINDS["sequences"](x), 1024, lazy=True),
}


@pytest.fixture
def preads(monkeypatch):
    """The thread of each read that did not go through a map."""
    threads, read = [], local.LocalFile.read
    monkeypatch.setattr(
        local.LocalFile, "read", lambda *a: threads.append(threading.current_thread()) or read(*a)
    )
    return threads


def maps_of(path):
    return Path("/proc/self/maps").read_text().count(str(path))


def evict(path):
    """The kernel keeps the pages that are in a map, so they are first taken out of every one."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(str(path)):
            start, end = (int(x, 16) for x in line.split()[0].split("-"))
            file_map.libc().madvise(start, end - start, mmap.MADV_DONTNEED)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def evictable(tmp_path):
    trial = memmap(tmp_path, X[:1024], "trial")
    evict(tmp_path / "trial.npy")
    faults = file_map._major_faults()
    trial[500].sum()
    if file_map._major_faults() == faults:
        pytest.skip("files here never leave the cache")


@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_file_is_read_through_a_map(kind, preads, tmp_path):
    data = KINDS[kind](memmap(tmp_path, X))
    for source in data, pickle.loads(pickle.dumps(jb.split(None, data, [1.0])[0])):
        assert_same(jb.take(source, ROWS), jb.take(KINDS[kind](X), ROWS))
    assert not preads


@pytest.mark.parametrize("kind", KINDS)
def test_a_cold_file_is_read_with_pread_until_it_is_cached(kind, evictable, preads, tmp_path):
    data, expected = KINDS[kind](memmap(tmp_path, X)), jb.take(KINDS[kind](X), ROWS)
    for _ in range(2):  # the second time, it is evicted from under a map that is in use
        evict(tmp_path / "array.npy")
        faults = file_map._major_faults()
        assert_same(jb.take(data, ROWS), expected)
        assert preads
        assert file_map._major_faults() - faults < 16  # and not one for each row
        for _ in range(8):
            preads.clear()
            assert_same(jb.take(data, ROWS), expected)
        assert not preads


def test_a_file_that_stays_cold_is_tried_ever_more_seldom(evictable, monkeypatch, tmp_path):
    tries, seems_cached = [], file_map._seems_cached
    monkeypatch.setattr(file_map, "_seems_cached", lambda *a: tries.append(i) or seems_cached(*a))
    data = memmap(tmp_path, X)
    for i in range(32):  # noqa: B007
        evict(tmp_path / "array.npy")
        assert_same(jb.take(data, ROWS), X[ROWS])
    assert tries == [0, 2, 6, 14, 30]


def test_pages_that_the_sample_missed_end_the_use_of_the_map(
    evictable, monkeypatch, preads, tmp_path
):
    monkeypatch.setattr(file_map, "_seems_cached", lambda *_: True)
    data = memmap(tmp_path, X)
    evict(tmp_path / "array.npy")
    for count in 0, 1:
        assert_same(jb.take(data, ROWS), X[ROWS])
        assert len(preads) == count


def test_a_loader_reads_a_cold_file_ahead_and_a_cached_one_itself(
    cpu, evictable, monkeypatch, preads, tmp_path
):
    loader = jb.Loader(KEY, memmap(tmp_path, X), 64, sharding="host")
    expected = jb.Loader(KEY, X, 64, sharding="host")
    evict(tmp_path / "array.npy")
    assert_same(list(loader), list(expected))
    assert preads[0] is not threading.current_thread()
    (tmp_path / "array.npy").read_bytes()
    for _ in range(9):  # the longest pause is that of eight epochs
        assert_same(list(loader), list(expected))

    batches, wanted, preads[:] = loader.stream(), expected.stream(), []
    looked, seems_cached = [], file_map._seems_cached
    monkeypatch.setattr(
        file_map,
        "_seems_cached",
        lambda *a: looked.append(threading.current_thread()) or seems_cached(*a),
    )
    assert_same(next(batches), next(wanted))
    assert (looked, preads) == ([threading.current_thread()], [])
    evict(tmp_path / "array.npy")
    for _ in range(64):
        assert_same(next(batches), next(wanted))
    assert set(preads) - {threading.current_thread()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_short_between_reads_of_its_map_raises(kind, preads, tmp_path):
    data = KINDS[kind](memmap(tmp_path, X))
    jb.take(data, ROWS)
    assert not preads
    os.truncate(tmp_path / "array.npy", 50_000)
    with pytest.raises(ValueError, match="array.npy .*truncated to 50,000"):
        jb.take(data, ROWS)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_file_that_goes_while_it_is_mapped_keeps_its_rows(is_replaced, tmp_path):
    data = memmap(tmp_path, X)
    jb.take(data, ROWS)
    os.remove(tmp_path / "array.npy")
    if is_replaced:
        np.save(tmp_path / "array.npy", -X)
    assert_same(jb.take(data, ROWS), X[ROWS])


def test_a_change_to_the_file_is_seen_through_the_map(tmp_path):
    data = memmap(tmp_path, X)
    jb.take(data, ROWS)
    np.load(tmp_path / "array.npy", mmap_mode="r+")[ROWS[0]] = -1
    assert (jb.take(data, ROWS)[0] == -1).all()


def test_batches_are_copies_and_a_map_goes_with_its_data(tmp_path):
    X.tofile(path := tmp_path / "tokens.bin")
    windows = jb.Windows(jb.datasets.load_tokens(path, np.int32), 1024)
    before = maps_of(path)
    batch = jb.take(windows, ROWS)
    assert maps_of(path) == before + 1
    del windows
    gc.collect()
    assert maps_of(path) == 0
    assert_same(batch, X[ROWS])


def test_a_file_that_is_too_large_to_stay_cached_is_not_mapped(monkeypatch, preads, tmp_path):
    monkeypatch.setattr(file_map, "memory_for_maps", lambda: X.nbytes)
    assert_same(jb.take(data := memmap(tmp_path, X), ROWS), X[ROWS])
    assert (len(preads), maps_of(data.filename)) == (1, 1)


def test_more_files_than_can_be_mapped_need_few_descriptors(tmp_path):
    count = file_map.MOST_MAPS + 76
    for i, shard in enumerate(np.arange(count * 64, dtype=np.int32).reshape(count, 64)):
        shard.tofile(tmp_path / f"{i:04}.bin")
    tokens = jb.datasets.load_tokens(str(tmp_path / "*.bin"), np.int32)
    descriptors, rows = len(os.listdir("/proc/self/fd")), np.arange(count * 64)[::-1]
    assert_same(jb.take(tokens, rows), rows.astype(np.int32))
    assert 0 < maps_of(tmp_path) <= file_map.MOST_MAPS
    assert len(os.listdir("/proc/self/fd")) <= descriptors + local.MOST_DESCRIPTORS


TRUNCATED_UNDER_A_LOOP = """
import os, sys, threading, numpy as np, jaxbatch as jb
path, x = sys.argv[1], np.ones((8192, 256), np.int32)

def through_a_descriptor():
    with open(path, "r+b") as file:
        threading.Event().wait(0.01)
        file.truncate(5000)

for attempt in range(30):
    np.save(path, x)
    cut = [lambda: os.truncate(path, 5000), lambda: open(path, "wb").close(), through_a_descriptor]
    timer = threading.Timer(0.001 * attempt, cut[attempt % 3])
    data = np.load(path, mmap_mode="r")
    jb.take(data, range(64))
    timer.start()
    try:
        while True:
            assert jb.take(data, np.arange(8192)[::-1])[:, 0].all()
    except ValueError as error:
        assert "was truncated" in str(error), error
    timer.join()
    os.remove(path)
"""


def test_a_file_cut_short_during_a_read_of_its_map_raises(tmp_path):
    (tmp_path / "trial").touch()
    lease = file_map._take_lease(str(tmp_path / "trial"))
    if lease is None:
        pytest.skip("this file system has no leases")
    file_map._end_lease(lease)
    run_python("-c", TRUNCATED_UNDER_A_LOOP, tmp_path / "x.npy")


def test_a_file_that_the_user_has_open_for_writing_is_still_read_through_a_map(preads, tmp_path):
    data = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", X.dtype, X.shape)
    data[:] = X
    assert_same(jb.take(data, ROWS), X[ROWS])
    assert not preads
