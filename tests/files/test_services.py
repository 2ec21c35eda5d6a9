"""Clients and servers as they really behave: what they refuse, ration, compress and request."""

import email.utils
import sys
import time
import types

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import datasets
from tests.datasets.test_idx import write
from tests.datasets.test_tokens import megatron
from tests.files.test_contract import READERS, as_jsonl, every_reader, rows
from tests.servers import serving

fsspec = pytest.importorskip("fsspec")
load_ids = READERS["jsonl"][2]


@pytest.fixture(params=["s3fs", "its own s3fs", "pyarrow"])
def on_s3(request, s3):
    """The options of a reader."""
    if request.param == "s3fs":
        return {}
    if request.param == "pyarrow":
        return {"filesystem": s3.arrow()}
    return {"filesystem": fsspec.filesystem("s3", config_kwargs={"read_timeout": 30})}


@every_reader
def test_a_server_that_would_compress_its_replies(reader, tmp_path):
    suffix, content, load = READERS[reader]
    write(tmp_path, f"a{suffix}", content(range(500), 1))
    filesystem = fsspec.filesystem("http", headers={"Authorization": "mine"})
    with serving(tmp_path) as server:
        server.compresses = True
        assert jb.take(load(server.url, filesystem=filesystem), [499, 3]).tolist() == [499, 3]
    assert server.last_headers["Authorization"] == "mine"


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_a_server_that_asks_for_a_pause_gets_it(status, as_date, pauses, tmp_path):
    write(tmp_path, "a.jsonl", as_jsonl([3, 4]))
    when = email.utils.formatdate(time.time() + 200, usegmt=True) if as_date else 200
    with serving(tmp_path) as server:
        server.fault = lambda _: (status, {"Retry-After": when}) if len(pauses) < 5 else None
        data = load_ids(f"{server.url}/a.jsonl")
        assert pauses == pytest.approx([200] * 5, abs=30)
        pauses.clear()
        assert rows(data) == [3, 4]
        assert pauses == pytest.approx([200] * 5, abs=30)


@pytest.mark.parametrize(("headers", "tries"), [({}, 10), ({"Retry-After": 3600}, 0)])
def test_waiting_for_a_ration_has_an_end(headers, tries, pauses, tmp_path):
    with serving(tmp_path) as server:
        server.fault = lambda _: (429, headers)
        with pytest.raises(ConnectionError, match="a.jsonl.*rations.*429"):
            load_ids(f"{server.url}/a.jsonl")
    assert len(pauses) == tries and sum(pauses) < 100


def test_a_refusal_of_s3_is_named_at_once(on_s3, s3, pauses, tmp_path):
    write(tmp_path, "a.jsonl", as_jsonl([3], 500))
    url = f"s3://{s3.upload(tmp_path)}"
    data = load_ids(url, **on_s3)
    s3.set(allows=[])
    for read in (
        lambda: rows(data),
        lambda: load_ids(f"{url}/a.jsonl", **on_s3),
        lambda: load_ids(f"{url}/*", **on_s3),
    ):
        with pytest.raises(PermissionError, match="refused.*credentials"):
            read()
    assert not pauses


def test_names_that_are_spelled_out_need_no_right_to_list(on_s3, s3, tmp_path):
    for i in range(2):
        write(tmp_path, f"a-{i}.jsonl", as_jsonl([i]))
    megatron(tmp_path)
    url = f"s3://{s3.upload(tmp_path)}"
    s3.set(allows=["read"])
    assert rows(load_ids(url + "/a-{0..1}.jsonl", **on_s3)) == [0, 1]
    assert len(datasets.load_megatron(f"{url}/corpus.v2.bin", **on_s3)) == 3
    with pytest.raises(PermissionError, match="a-2.jsonl.*Check the name"):
        load_ids(url + "/a-{0..2}.jsonl", **on_s3)


def test_a_range_of_s3_is_one_request_and_many_run_at_once(on_s3, s3, tmp_path):
    np.arange(2**16, dtype=np.int32).tofile(tmp_path / "a.bin")
    tokens = datasets.load_tokens(f"s3://{s3.upload(tmp_path)}/a.bin", np.int32, **on_s3)
    wanted = list(range(0, 20_000, 1000))
    s3.set(delay=1)
    assert jb.take(tokens, wanted).tolist() == wanted
    s3.set()
    assert s3.methods == ["GET"] * 20 + ["HEAD"]
    assert s3.most_open > 10


class GCSFileSystem(fsspec.AbstractFileSystem):
    """An imitation of gcsfs, from its source. The real one contacts Google as it is built."""

    cachable, content, generation, error = False, as_jsonl([3, 4]), "1", None

    def __init__(self):
        super().__init__()
        self.requests = []

    def request(self, kind):
        self.requests.append(kind)
        if self.error:
            raise self.error

    def split_path(self, path):
        return *path.split("/", 1), None

    def call(self, method, template, bucket, key, json_out):
        self.request("get")
        if key != "d/a.jsonl":
            raise FileNotFoundError(key)
        return {"size": str(len(self.content)), "generation": self.generation}

    def info(self, path):
        self.request("get"), self.request("list")
        return {"type": "directory"}

    def ls(self, path, detail):
        self.request("list")
        return [{"name": "bucket/d/a.jsonl", "type": "file"}]

    def cat_file(self, path, start, end):
        self.request("range")
        return self.content[start:end]


class HttpError(Exception):
    def __init__(self, code):
        self.code = code


def test_gcs_is_checked_with_one_request_and_its_refusals_are_named(monkeypatch, pauses):
    library = types.SimpleNamespace(GCSFileSystem=GCSFileSystem)
    monkeypatch.setitem(sys.modules, "gcsfs.core", library)
    filesystem = GCSFileSystem()
    data = load_ids("bucket/d", filesystem=filesystem)
    filesystem.requests.clear()
    assert rows(data) == [3, 4]
    assert filesystem.requests == ["range", "get"]

    filesystem.generation = "2"
    with pytest.raises(ValueError, match="a.jsonl has changed"):
        rows(data)
    for filesystem.error in OSError("Forbidden: b/bucket/o"), HttpError(401):
        with pytest.raises(PermissionError, match="refused"):
            load_ids("bucket/d/a.jsonl", filesystem=filesystem)
    assert not pauses
