"""What counts as a change to a file, for one that is open and for a saved index."""

import os
import pickle
import time
import types

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.datasets import load_jsonl
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, rows


def wait_for_the_next_file_time():
    time.sleep(0.02)  # The time of a file moves in ticks.


@pytest.mark.parametrize("change", ["hard link", "permissions"])
def test_an_open_file_whose_contents_stay_has_not_changed(change, tmp_path):
    path = write(tmp_path, "a.jsonl", b"1\n2\n")
    data = load_jsonl(path)
    wait_for_the_next_file_time()
    if change == "hard link":
        os.link(path, tmp_path / "link")
    else:
        path.chmod(0o400)
    assert list(data) == [1, 2]


def test_an_open_file_that_is_replaced_has_changed_even_with_its_size_and_time(tmp_path):
    path = write(tmp_path, "a.jsonl", b"1\n2\n")
    data = load_jsonl(path)
    status = path.stat()
    other = write(tmp_path, "other", b"3\n4\n")
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(other, path)
    with pytest.raises(ValueError, match="replaced"):
        list(data)


def test_a_saved_index_is_rebuilt_after_a_rewrite_that_keeps_the_size_and_time(tmp_path):
    path = write(tmp_path, "a.jsonl", b"1\n234\n")
    cache = tmp_path / "indexes"
    assert list(load_jsonl(path, cache=cache)) == [1, 234]
    status = path.stat()
    wait_for_the_next_file_time()
    path.write_bytes(b"1\n2\n3\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(load_jsonl(path, cache=cache)) == [1, 2, 3]


@pytest.fixture
def other_machine(monkeypatch):
    """A function after which every file has another inode, as through another mount."""

    def stat(file):
        status = os.stat(file)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return types.SimpleNamespace(**fields | {"st_ino": status.st_ino + 1})

    their_os = types.SimpleNamespace(**vars(os) | {"stat": stat})
    return lambda: monkeypatch.setattr("jaxbatch._files.file.os", their_os)


def test_files_are_read_on_a_machine_that_gives_them_other_inodes(other_machine, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2]
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", int, (2,))
    with h5py.File(tmp_path / "a.h5") as file:
        sources = [jb.subset(mapped, [0, 1]), jb.subset(file["x"], [0, 1])]
        wait_for_the_next_file_time()
        mapped[:] = [1, 2]
        for suffix, content, load in READERS.values():
            sources.append(load(write(tmp_path, f"a{suffix}", content([1, 2]))))
        sent = pytest.importorskip("cloudpickle").dumps(sources)
    other_machine()
    assert list(map(rows, pickle.loads(sent))) == [[1, 2]] * len(sources)


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_machine_still_notices_a_replaced_file(when, other_machine, tmp_path):
    path = write(tmp_path, "a.jsonl", b"1\n2\n")
    data = load_jsonl(path)
    sent = pickle.dumps(data)
    wait_for_the_next_file_time()
    os.replace(write(tmp_path, "other", b"3\n4\n"), path)
    if when == "before":
        sent = pickle.dumps(data)
    other_machine()
    with pytest.raises(ValueError, match="replaced"):
        list(pickle.loads(sent))
