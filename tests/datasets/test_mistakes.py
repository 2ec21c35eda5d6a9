"""A newcomer's mistakes with the readers. Each test follows the advice, and checks the rows."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import datasets
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, as_jsonl, rows
from tests.helpers import ROOT

FORMATS = ["jsonl", "parquet", "tar", "tfrecord"]
load_ids = READERS["jsonl"][2]


def advice(pattern, call, *arguments, **options):
    with pytest.raises((TypeError, ValueError, OSError), match=pattern) as caught:
        call(*arguments, **options)
    return re.search(pattern, str(caught.value))


@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz"])
def test_the_wrong_reader_names_the_right_one(kind, tmp_path):
    suffix, content, _ = READERS[kind]
    write(tmp_path, f"a{suffix}", content([3, 4]))
    for wrong in set(FORMATS) - {kind.removesuffix(".gz")}:
        load = getattr(datasets, f"load_{wrong}")
        glob = advice('glob.*"(.*)"', load, tmp_path)[1]
        right = advice(r"[Uu]se load_(\w+)", load, glob)[1]
        assert rows(READERS[right][2](glob)) == [3, 4]


def test_a_name_does_not_refuse_a_file_that_can_be_read(tmp_path):
    for kind in FORMATS:
        assert rows(READERS[kind][2](write(tmp_path, f"{kind}.csv", READERS[kind][1]([3])))) == [3]


def test_a_folder_of_lines_that_are_named_otherwise(tmp_path):
    write(tmp_path, "a.txt", as_jsonl([3, 4]))
    assert rows(load_ids(advice('a.txt.*glob.*"(.*)"', load_ids, tmp_path)[1])) == [3, 4]
    write(tmp_path, "b.txt", b"Some words\n")
    advice("b.txt.*JSON.*glob", load_ids, tmp_path / "*")


def test_a_reader_of_local_files_is_given_a_url():
    for load in datasets.load_idx, datasets.load_movielens, datasets.load_image_folder:
        advice("URL memory://a.*mounted", load, "memory://a")


def test_what_is_no_path(tmp_path):
    path = write(tmp_path, "a.jsonl", as_jsonl([3]))
    with open(path) as file:
        for given in file, {"train": path}, None, [{"x": 3}]:
            advice("paths.*file.*glob", load_ids, given)
    for load in datasets.load_tfds, datasets.load_megatron:
        advice("path.*list.*concat", load, [tmp_path])
    advice("a.jsonl.*not a folder", datasets.load_tfds, path)
    advice("dtype.*b.bin.*list", datasets.load_tokens, "a.bin", "b.bin")
    advice("parse.*map=", datasets.load_tfrecord, path, parse=json.loads)


def test_a_url_in_a_path_object(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe(name := f"{tmp_path.name}/a.jsonl", as_jsonl([3]))
    assert rows(load_ids(advice("string.*'(.*)'", load_ids, Path(f"memory://{name}"))[1])) == [3]
    memory.rm(name)


def test_a_cache_is_a_folder_on_a_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path, "a.jsonl", as_jsonl([3]))
    wrong = {True: "bool.*folder", path: "a.jsonl.*file.*folder"}
    wrong |= dict.fromkeys(["memory://x", Path("memory://x"), "memory:/x"], "URL.*mounted")
    for cache, fix in wrong.items():
        advice(f"cache .*{fix}", load_ids, path, cache=cache)
        advice(fix, datasets.load_tfds, ROOT / "tests/datasets/tfds/tfrecord/numbers", cache=cache)
    assert rows(load_ids(path, cache="indexes")) == [3]
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a.jsonl", "indexes"]


def test_tokens_that_are_none(tmp_path):
    jb.precompute(lambda n: [7] * n, [1, 2], tmp_path / "ids")
    folder = advice(r"load_precomputed\('(.*)'\)", datasets.load_tokens, tmp_path / "ids")[1]
    assert datasets.load_precomputed(folder).values[:].tolist() == [7, 7, 7]
    advice(r"manifest.json.*\bids\b", datasets.load_precomputed, tmp_path)
    archive = write(tmp_path, "a.tar", READERS["tar"][1]([3]))
    advice("a.tar.*tokens.*glob", datasets.load_tokens, archive, np.uint16)


def test_megatron_takes_no_folder(tmp_path):
    index = struct.pack("<9sQBQQi3q", b"MMIDIDX\0\0", 1, 1, 1, 2, 2, 0, 0, 1)
    write(tmp_path, "a.bin", bytes([3, 4])), write(tmp_path, "a.idx", index)
    advice(r"\.idx file.*folder", datasets.load_megatron, tmp_path)
    assert datasets.load_megatron(tmp_path / "a.idx")[0].tolist() == [3, 4]


def test_a_field_as_an_index(tmp_path):
    data = datasets.load_jsonl(write(tmp_path, "a.jsonl", b'{"x": 3}\n'))
    advice(r"data\[0\]\['x'\]", data.__getitem__, "x")
    assert data[0]["x"] == 3
