import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests.datasets.test_tar import shard
from tests.helpers import KEY, assert_same, memmap
from tests.sources.cases import MAPPED, ids_of, table

X = np.arange(300 * 30 * 50, dtype=np.int32).reshape(300, 30, 50)
linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems read through the mapping")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    arrays = [X, np.asfortranarray(X), X.astype(">i4"), np.asfortranarray(X.astype(">f8"))]
    return [memmap(folder, array, str(i)) for i, array in enumerate(arrays)]


@given(st.data())
def test_any_view_gives_the_values_that_numpy_gives(files, data):
    view = data.draw(st.sampled_from(files))
    view = view[tuple(data.draw(st.slices(n) | st.just(slice(None))) for n in view.shape)]
    view = view.transpose(data.draw(st.permutations(range(3))))
    if view.size:
        view = view[:, 0, 0] if data.draw(st.booleans()) else view
        rows = data.draw(st.lists(st.integers(0, len(view) - 1), max_size=15))
        rows *= data.draw(st.sampled_from([1, 16]))  # a few are read with pread, and many by a map
        taken = jb.take(view, rows)
        assert_same(taken, np.array(view)[rows])
        assert (type(taken), taken.dtype.isnative) == (np.ndarray, True)


def test_overlapping_and_repeated_views_and_many_small_rows(files):
    flat, rows = files[0].reshape(-1), np.random.default_rng(0).integers(0, X.size - 9, 9000)
    windows = np.lib.stride_tricks.sliding_window_view(flat, 9)
    assert_same(jb.take(windows, rows), rows[:, None] + np.arange(9))
    assert_same(jb.take(np.broadcast_to(flat[:3], (5, 3)), [4, 0]), np.array([[0, 1, 2]] * 2))


def test_a_raw_file_with_an_offset(tmp_path):
    (tmp_path / "raw").write_bytes(b"h" * 70_001 + X.tobytes())
    array = np.memmap(tmp_path / "raw", X.dtype, "r", 70_001, X.shape)
    for rows in [299, 0], [299, 0] * 20:
        assert_same(jb.take(array, rows), X[rows])


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_changes_made_through_the_mapping_are_seen(mode, tmp_path):
    np.save(tmp_path / "x.npy", X)
    array = np.load(tmp_path / "x.npy", mmap_mode=mode)
    array[7] = -1
    assert (jb.take(array, [7]) == -1).all()


@linux
def test_a_replaced_file_does_not_change_what_was_opened(tmp_path):
    array = memmap(tmp_path, X)
    np.save(tmp_path / "new.npy", -X)
    os.replace(tmp_path / "new.npy", tmp_path / "array.npy")
    assert_same(jb.take(array, [5]), X[[5]])


@linux
@pytest.mark.parametrize("mode", ["r", "c"])
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: x[:, 0, 0], lambda x: jb.Windows(x.ravel(), 1500)]
)
def test_a_file_cut_short_raises(mode, wrap, tmp_path):
    np.save(tmp_path / "x.npy", X)
    loader = jb.Loader(KEY, wrap(np.load(tmp_path / "x.npy", mmap_mode=mode)), 10)
    list(loader)
    os.truncate(tmp_path / "x.npy", 50_000)
    with pytest.raises(ValueError, match="x.npy.*truncated"):
        list(loader)


@linux
def test_windows_reach_tokens_beyond_32_bits(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=2**32 + 4096)
    tokens[-4:] = 1, 2, 3, 4
    windows = jb.Windows(tokens, 4)
    assert jb.take(windows, [len(windows) - 1]).tolist() == [[1, 2, 3, 4]]


@pytest.fixture
def advice(monkeypatch):
    given = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: given.append(call[1:3]))
    return given


@linux
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("from_conda", [False, True])
def test_a_cold_file_is_asked_for_all_its_rows_before_any_is_waited_for(
    parts, from_conda, advice, monkeypatch, tmp_path
):
    data, preadv = jb.concat([memmap(tmp_path, X, str(i)) for i in range(parts)]), os.preadv
    rows = [300 * part + row for part in range(parts) for row in (5, 200)]

    def cold(descriptor, buffers, offset, flags=0):
        if flags:
            raise BlockingIOError
        assert advice == [(128 + row % 300 * 6000, 6000) for row in rows]
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", cold)
    if from_conda:
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
        monkeypatch.delattr("fcntl.F_GET_SEALS", raising=False)
    else:
        monkeypatch.setattr("jaxbatch._files.local.LocalFile._is_on_tmpfs", False)
    assert_same(jb.take(data, rows), X[np.array(rows) % 300])


@linux
@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_file_in_memory_needs_no_advice(advice):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert_same(jb.take(memmap(Path(folder), X), [5, 200]), X[[5, 200]])
    assert not advice


@linux
def test_a_file_replaced_after_its_descriptor_was_closed_keeps_its_rows(tmp_path):
    view = jb.split(None, memmap(tmp_path, X), [300])[0]
    pickled = pickle.dumps(view)
    np.save(tmp_path / "new.npy", -X)
    os.replace(tmp_path / "new.npy", tmp_path / "array.npy")
    assert_same(jb.take(view, [5]), X[[5]])
    with pytest.raises(ValueError, match="array.npy.*replaced"):
        jb.take(pickle.loads(pickled), [5])


def test_readers_work_without_proc_preadv_and_fadvise(monkeypatch, tmp_path):
    """As on macOS and Windows."""
    isdir = os.path.isdir
    monkeypatch.setattr(os.path, "isdir", lambda path: "/proc" not in str(path) and isdir(path))
    for name in "preadv", "pread", "posix_fadvise", "RWF_NOWAIT":
        monkeypatch.delattr(os, name, raising=False)
    for kind in MAPPED:
        data = jb.subset(MAPPED[kind](np.arange(900), tmp_path / kind), range(1, 900))
        for source in data, pickle.loads(pickle.dumps(data)):
            assert ids_of(jb.take(source, [898, 4])) == [899, 5]
        assert table([500]).tobytes()[:12] not in pickle.dumps(data)
    assert jb.datasets.load_tar(shard(tmp_path / "0.tar", ["a.txt"]))[0]["txt"] == b"a.txt"
