"""Links, splits and strays in a folder, and what each failure of a server is called."""

import socket

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import datasets
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, as_jsonl, as_parquet, as_tar, every_reader, rows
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
@pytest.mark.parametrize("held", ["val", "valid", "dev"])
def test_two_splits_are_refused_and_the_advice_works(reader, held, tmp_path):
    suffix, content, load = READERS[reader]
    for i, name in enumerate(["a_train_0", "a_train_1", f"b_{held}_0"]):
        write(tmp_path, name + suffix, content([i]))
    for paths in tmp_path, tmp_path / "*":
        with pytest.raises(ValueError, match=rf"both train and {held}.*\*\*/\*train\*.*list"):
            load(paths)
    assert rows(load([tmp_path / "*train*", tmp_path / f"*{held}*"])) == [0, 1, 2]
    assert rows(load(tmp_path / "**/*train*")) == [0, 1]
    assert rows(load(tmp_path / f"{{a_train,b_{held}}}_0{suffix}")) == [0, 2]


@pytest.mark.parametrize("stray", ["000000_0", "b.parquet.gzip"])
def test_parquet_under_another_name_is_read_or_refused(stray, tmp_path):
    load = READERS["parquet"][2]
    write(tmp_path, stray, as_parquet([1]))
    assert rows(load(tmp_path)) == [1]
    write(tmp_path, "z.parquet", as_parquet([2]))
    with pytest.raises(ValueError, match=rf"{stray}.*left out.*folder/\*.*\*\*/\*\.parquet"):
        load(tmp_path)
    assert rows(load(tmp_path / "*")) == [1, 2]
    assert rows(load(tmp_path / "**/*.parquet")) == [2]


def test_checksums_beside_parquet_are_no_data(tmp_path):
    write(tmp_path, "a.parquet", as_parquet([1]))
    for name in "SHA256SUMS", "md5sum", "a.parquet.md5":
        write(tmp_path, name, b"0123")
    assert rows(READERS["parquet"][2](tmp_path)) == [1]


def test_a_compressed_tar_beside_plain_ones_is_refused_until_it_is_unpacked(tmp_path):
    write(tmp_path, "a.tar", as_tar([0])), write(tmp_path, "b.tar.zst", b"\x28\xb5\x2f\xfd")
    with pytest.raises(ValueError, match="b.tar.zst.*left out"):
        datasets.load_tar(tmp_path)
    with pytest.raises(ValueError, match="unzstd"):
        datasets.load_tar(tmp_path / "*")
    write(tmp_path, "b.tar", as_tar([1]))  # unzstd keeps the compressed file
    assert rows(READERS["tar"][2](tmp_path)) == [0, 1]


def test_a_delta_table_is_refused_and_the_advice_gives_the_live_rows(tmp_path):
    deltalake, pa = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow")
    for ids in [1, 2], [3]:
        deltalake.write_deltalake(tmp_path, pa.table({"id": ids}), mode="overwrite")
    for paths in tmp_path, tmp_path / "*.parquet", tmp_path / "**/*.parquet":
        with pytest.raises(ValueError, match=r"Delta table.*read_delta.*file_uris\(\)"):
            datasets.load_parquet(paths)
    table = deltalake.DeltaTable(str(tmp_path))
    assert rows(
        datasets.from_arrow(pytest.importorskip("polars").read_delta(str(tmp_path)))["id"]
    ) == [3]
    assert rows(datasets.load_parquet(table.file_uris())["id"]) == [3]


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
