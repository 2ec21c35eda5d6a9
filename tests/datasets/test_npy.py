import io
import pickle

import numpy as np
import pytest

from jaxbatch.datasets import load_npy
from tests.helpers import assert_same

X, Y = np.arange(24, dtype=np.float32).reshape(6, 4), np.arange(6)


def saved(array, save=np.save):
    buffer = io.BytesIO()
    save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "x_train.npy", X)
    np.save(tmp_path / "y_train.npy", Y)
    return tmp_path


@pytest.mark.parametrize("mmap", [False, True])
def test_reads_both_files(folder, mmap):
    x, y = load_npy(str(folder), "train", mmap=mmap)
    assert_same((x, y), (X, Y))
    assert isinstance(x, np.memmap) == mmap


BAD = {
    "empty": b"",
    "truncated": saved(X)[:-1],
    "damaged header": saved(X)[:30],
    "truncated.*400000000000": saved(X).replace(b"(6, 4), }" + b" " * 11, b"(6, 400000000000), }"),
    "magic number": b"1,2,3\n",
    r"pickle\b": pickle.dumps(X),
    "Python objects": saved(X.astype(object)),
    "zip": saved(X, np.savez),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    r" 5 rows.*y_train.npy.* 6\b": saved(X[1:]),
    r"shape \(\)": saved(X[0, 0]),
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named(folder, message, mmap):
    (folder / "x_train.npy").write_bytes(BAD[message])
    with pytest.raises(ValueError, match=f"x_train.npy.*{message}"):
        load_npy(folder, "train", mmap=mmap)


def test_a_missing_file_is_named_beside_those_there(folder):
    with pytest.raises(FileNotFoundError, match="x_test.npy.*x_train.npy.*y_train"):
        load_npy(folder, "test")


def test_a_second_array_in_the_file_is_refused(folder):
    (folder / "x_train.npy").write_bytes(saved(X) * 2)
    with pytest.raises(ValueError, match=r"x_train.npy.*bytes after.*np.save\(path, np.load"):
        load_npy(folder, "train")
    np.save(folder / "x_train.npy", np.load(folder / "x_train.npy"))
    assert (load_npy(folder, "train")[0] == X).all()
