"""Links and patterns, and what each failure of a server is called."""

import ntpath
import os
import socket

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import datasets
from jaxbatch._files.locate import locate
from jaxbatch._files.patterns import in_glob
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, as_jsonl, as_parquet, every_reader, rows
from tests.servers import serving

fsspec = pytest.importorskip("fsspec")
pytestmark = pytest.mark.usefixtures("no_pauses")
load_ids = READERS["jsonl"][2]


@every_reader
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_link_beside_its_target_adds_no_row(reader, scheme, tmp_path):
    suffix, content, load = READERS[reader]
    write(tmp_path, f"t/m/a{suffix}", content([0])), write(tmp_path, f"t/n/a{suffix}", content([1]))
    blob = write(tmp_path, "blob", content([2]))
    for link, target in ("latest", "n"), (f"z{suffix}", f"m/a{suffix}"), ("m/loop", ".."):
        (tmp_path / "t" / link).symlink_to(target)
    for name in "xy":  # as Hugging Face's cache holds two equal files
        (tmp_path / f"t/{name}{suffix}").symlink_to(blob)
    for pattern in "t", f"t/**/*{suffix}", "t/*":
        assert rows(load(f"{scheme}{tmp_path}/{pattern}")) == [0, 1, 2, 2]
    assert rows(load(f"{scheme}{tmp_path}/t/latest")) == [1]


def test_relative_paths_and_names_that_look_like_patterns(monkeypatch, tmp_path):
    for i, name in enumerate(["d/a{1,2}", "d/a1", "d/a*", "d/_b/c"]):
        write(tmp_path, f"{name}.jsonl", as_jsonl([i]))
    monkeypatch.chdir(tmp_path / "d"), monkeypatch.setenv("HOME", str(tmp_path))
    patterns = ["a{1,2}.jsonl", "a*.jsonl", "*", "./a?.*", "../*/../d/a1*", "_*/*", "~/d/a1.*", "."]
    loaded = list(map(load_ids, patterns))
    monkeypatch.chdir(tmp_path)
    assert list(map(rows, loaded)) == [[0], [2], [2, 1, 0], [2, 1], [1], [3], [1], [2, 1, 0]]
    with pytest.raises(ValueError, match="more than 1,000,000 names"):
        load_ids("{0..99999999999}")


@every_reader
@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (503, ConnectionError, "503"),
        (403, PermissionError, "refused.*403"),
        (None, ConnectionError, "connect"),
    ],
)
def test_a_failure_of_the_server_is_called_by_its_name(reader, status, error, message, tmp_path):
    suffix, content, load = READERS[reader]
    write(tmp_path, f"a{suffix}", content([1], 1))
    with serving(tmp_path) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        data, server.fault = load(server.url), lambda _: status
        url = server.url if status else f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for ending in "", f"/a{suffix}", "/*":
            with pytest.raises(error, match=message):
                load(url + ending)
        if status:
            with pytest.raises(error, match=message):
                rows(jb.Records(data, errors="mask"))


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl", "/*/*"])
def test_a_folder_whose_listing_fails_is_an_error(pattern, tmp_path):
    write(tmp_path, "a/0.jsonl", b"1"), write(tmp_path, "b/0.jsonl", b"2")
    with serving(tmp_path) as server:
        server.fault = lambda path: "reset" if path.name == "b" else None
        with pytest.raises(ConnectionError, match="/b could not be read"):
            datasets.load_jsonl(server.url + pattern)


def test_a_signed_url_is_one_file_and_its_signature_is_in_no_message(tmp_path):
    write(tmp_path, "a.jsonl", as_jsonl([4]))
    with serving(tmp_path) as server:
        url = f"{server.url}/a.jsonl?signature=secret"
        assert rows(load_ids(url)) == [4]
        server.fault = lambda _: 403
        with pytest.raises(PermissionError) as caught:
            load_ids(url)
    assert "secret" not in str(caught.value)


@every_reader
@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_a_server_with_no_ranges_is_named_and_the_advice_works(reader, cache, tmp_path):
    suffix, content, load = READERS[reader]
    for i in range(3):
        write(tmp_path, f"{i}{suffix}", content(range(20 * i, 20 * i + 20), 1))
    with serving(tmp_path) as server:
        server.fault = lambda _: "no ranges"
        if reader not in (
            "parquet",
            "jsonl.gz",
        ):  # these files are so small that they are read whole
            with pytest.raises(ValueError, match="does not serve ranges.*filecache::"):
                jb.take(load(server.url), [5])
        data = load(f"{cache}::{server.url}/*{suffix}")
    assert rows(data) == list(range(60))


class Buffered(fsspec.AbstractFileSystem):
    """Like Hugging Face's, it has no `cat_file`, and its files read 5 MiB ahead by default."""

    cachable, content, fetched = False, b"", 0

    def ls(self, path, detail=True, **_):
        return [{"name": "a.parquet", "size": len(self.content), "type": "file"}]

    def _open(self, path, mode="rb", **options):
        return BufferedFile(self, path, mode, **options)


class BufferedFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched += len(self.fs.content[start:end])
        return self.fs.content[start:end]


def test_a_file_system_that_would_read_ahead_fetches_only_what_is_asked_for():
    filesystem = Buffered()
    filesystem.content = as_parquet(range(320), 2**14)
    data = datasets.load_parquet("a.parquet", ["id"], filesystem=filesystem)
    assert np.asarray(data["id"]).tolist() == list(range(320))
    assert filesystem.fetched < len(filesystem.content) / 20
    with pytest.raises(TypeError, match="filesystem must be"):
        datasets.load_parquet("a.parquet", filesystem="s3")


def test_a_backslash_parts_a_glob_on_windows(monkeypatch, tmp_path):
    write(tmp_path, "d/e/a.jsonl", as_jsonl([3]))
    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", ntpath.sep)
        [(place, glob)] = locate([rf"{tmp_path}\d\*\*.jsonl"], None)
    assert [match.path for match in in_glob(place, glob)] == [f"{tmp_path}/d/e/a.jsonl"]


def test_a_wrapped_file_system_of_pyarrow_takes_a_url_with_a_host(tmp_path):
    wrapper = pytest.importorskip("fsspec.implementations.arrow").ArrowFSWrapper
    filesystems = pytest.importorskip("pyarrow.fs")
    write(tmp_path, "d/a.jsonl", as_jsonl([3]))
    filesystem = wrapper(
        filesystems.SubTreeFileSystem(str(tmp_path), filesystems.LocalFileSystem())
    )
    assert rows(load_ids("hdfs://namenode:8020/d/a.jsonl", filesystem=filesystem)) == [3]
