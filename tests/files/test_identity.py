"""What counts as a change to a file, for one that is open and for a saved index."""

import os
import time

import pytest

from jaxbatch.datasets import load_jsonl
from tests.datasets.test_idx import write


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
