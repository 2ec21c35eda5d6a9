import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from jaxbatch.datasets import load_idx, load_mnist
from tests.helpers import assert_same

IMAGES, LABELS = np.arange(60, dtype=np.uint8).reshape(5, 3, 4), np.arange(5, dtype=np.uint8)
CODES = {"B": 8, "b": 9, "h": 11, "i": 12, "f": 13, "d": 14}


def idx(array):
    kind = array.dtype.char
    layout = f">HBB{array.ndim}I{array.size}{kind}"
    return struct.pack(layout, 0, CODES[kind], array.ndim, *array.shape, *array.ravel().tolist())


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_reads_every_element_type(kind, pack, tmp_path):
    array = (IMAGES.astype(int) - (0 if kind == "B" else 30)).astype(kind)
    loaded = load_idx(write(tmp_path, "file", pack(idx(array))))
    assert_same(loaded, array)
    assert (loaded.dtype, loaded.flags.writeable) == (array.dtype, True)


BAD = {
    "empty": b"",
    "magic.*0x00000703": b"\0\0\7\3" + idx(IMAGES)[4:],
    "truncated.* (with)?in .*header": idx(IMAGES)[:10],
    r"truncated.*\(5, 3, 4\)": idx(IMAGES)[:-1],
    "truncated.*4294967295": gzip.compress(b"\0\0\x0e\3" + b"\xff" * 99),
    "truncated.*end-of-stream": gzip.compress(idx(IMAGES))[:-6],
    r"more.*\(5, 3, 4\)": idx(IMAGES) + b"\0",
    "web page": b"\n<!DOCTYPE html><title>403</title>",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named(message, tmp_path):
    with pytest.raises(ValueError, match=rf"images\b.*{message}"):
        load_idx(write(tmp_path, "images", BAD[message]))


@pytest.mark.parametrize(
    "name",
    [
        "t10k-{}-idx{}-ubyte",
        "t10k-{}.idx{}-ubyte",
        "t10k-{}-idx{}-ubyte.gz",
        "FashionMNIST/raw/t10k-{}-idx{}-ubyte",
        "emnist-digits-test-{}-idx{}-ubyte.gz",
        "t10k-{0}-idx{1}-ubyte/t10k-{0}-idx{1}-ubyte",
    ],
)
def test_mnist_is_found_under_the_usual_names(name, tmp_path):
    write(tmp_path, name.format("images", 3), idx(IMAGES))
    write(tmp_path, name.format("labels", 1), idx(LABELS))
    assert_same(load_mnist(tmp_path, "test"), {"image": IMAGES, "label": LABELS})
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        load_mnist(tmp_path, "train")


def test_mnist_files_must_belong_together(tmp_path):
    write(tmp_path, "train-images-idx3-ubyte", idx(IMAGES))
    write(tmp_path, "train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES)))
    write(tmp_path, "train-labels-idx1-ubyte", idx(LABELS[1:]))
    with pytest.raises(ValueError, match=r" 5 rows.* 4\b"):
        load_mnist(tmp_path, "train")
    write(tmp_path, "emnist-letters-train-images-idx3-ubyte", idx(IMAGES))
    with pytest.raises(ValueError, match="several datasets"):
        load_mnist(tmp_path, "train")


def test_labels_with_several_columns_are_refused_and_the_advice_works(tmp_path):
    write(tmp_path, "train-images-idx3-ubyte", idx(IMAGES))
    path = write(tmp_path, "train-labels-idx2-int", idx(np.int32(LABELS[:, None] + np.arange(8))))
    with pytest.raises(ValueError, match=r"load_idx.*labels\[:, 0\]"):
        load_mnist(tmp_path, "train")
    assert_same(load_idx(path)[:, 0], LABELS)


def test_a_claim_that_the_file_cannot_hold_is_refused_before_unpacking(tmp_path):
    path = write(tmp_path, "bomb", gzip.compress(b"\0\0\x08\2" + b"\xff" * 8 + bytes(2**25), 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"\bheader\b.*shape"):
        load_idx(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
