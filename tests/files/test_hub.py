"""The real client of the Hugging Face Hub, against a server that answers as its API does."""

import json
import pickle
import re
import socket
import urllib.parse

import pytest

import jaxbatch as jb
from jaxbatch._files.locate import locate
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, every_reader, rows
from tests.helpers import KEY, stack
from tests.servers import Handler, serving

hub = pytest.importorskip("huggingface_hub")
FIRST, SECOND = "a" * 40, "b" * 40
URL = "hf://datasets/team/corpus"


class Hub(Handler):
    """Each commit is a folder. `server.head` names that of the branch."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.has_failed(self.server.hub_fault(self.path)):
            return None
        path = urllib.parse.unquote(self.path.partition("?")[0]).replace("main", self.server.head)
        if path.startswith("/datasets/team/corpus/resolve/"):
            self.path = path.removeprefix("/datasets/team/corpus/resolve")
            return super().do_GET()
        tree = re.fullmatch(r"/api/datasets/team/corpus/tree/(\w+)/?(.*)", path)
        if not tree:
            commit = path.partition("/revision/")[2] or self.server.head
            return self.reply(200, {}, json.dumps({"id": "team/corpus", "sha": commit}).encode())
        root = self.server.folder / tree[1]
        if not (root / tree[2]).is_dir():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        entries = [
            {
                "type": "directory" if each.is_dir() else "file",
                "path": each.relative_to(root).as_posix(),
                "size": each.stat().st_size,
                "oid": tree[1],
            }
            for each in (root / tree[2]).iterdir()
        ]
        return self.reply(200, {}, json.dumps(entries).encode())


@pytest.fixture
def server(monkeypatch, tmp_path):
    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"The client tried to reach {host}.")
        return resolve(host, *arguments, **options)

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    with serving(tmp_path, Hub) as server:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        server.folder, server.head, server.paths = tmp_path, FIRST, []
        server.hub_fault = lambda _: None
        server.options = {"filesystem": hub.HfFileSystem(endpoint=server.url, token="secret")}
        yield server
        hub.close_session()


def upload(server, reader, commit, start):
    suffix, content, load = READERS[reader]
    for i in range(3):
        ids = range(start + 64 * i, start + 64 * i + 64)
        write(server.folder, f"{commit}/data/{i}{suffix}", content(ids, 1))
    return load


@every_reader
@pytest.mark.parametrize("paths", ["", "@main/data/*", "/data/{0..2}.*"])
def test_the_commit_is_pinned_and_then_only_bytes_are_asked_for(reader, paths, server):
    upload(server, reader, SECOND, 1000)
    load = upload(server, reader, FIRST, 0)
    data = load(URL + paths, **server.options)
    assert sum("/api/" in path for path in server.paths) <= 5

    server.head, server.paths = SECOND, []
    data = pickle.loads(pytest.importorskip("cloudpickle").dumps(data))
    assert sorted(stack(jb.Loader(KEY, data, 16)).ravel()) == list(range(192))
    assert server.paths and all(f"/resolve/{FIRST}/" in path for path in server.paths)
    assert server.last_headers["Authorization"] == "Bearer secret"
    assert rows(load(URL + paths, **server.options))[0] == 1000
    assert rows(load(f"{URL}@{FIRST}/data", **server.options))[0] == 0


@pytest.mark.parametrize("rationed", ["/revision/", "/resolve/"])
def test_the_hub_is_waited_for_as_long_as_it_says(rationed, server, pauses):
    load = upload(server, "jsonl", FIRST, 0)
    headers = {"RateLimit": '"api";r=0;t=250'}
    server.hub_fault = lambda path: (429, headers) if rationed in path and not pauses else None
    assert rows(load(f"{URL}/data/0.jsonl", **server.options)) == list(range(64))
    assert pauses == [250]


def test_the_clients_own_wait_for_a_listing_is_not_taken_for_silence(server, monkeypatch):
    upload(server, "jsonl", FIRST, 0)
    faults = iter([(429, {"RateLimit": '"api";r=0;t=0'})])
    server.hub_fault = lambda path: next(faults, None) if "/tree/" in path else None
    monkeypatch.setattr("jaxbatch._files.remote._LONGEST_SILENCE", 0.2)
    [(place, path)] = locate([f"{URL}/data/0.jsonl"], server.options["filesystem"])
    assert place.identify(path).size == (server.folder / FIRST / "data/0.jsonl").stat().st_size
    assert sum("/tree/" in path for path in server.paths) == 2


@pytest.mark.parametrize(("gated", "status"), [("/resolve/", 403), ("/api/", 401)])
def test_a_gated_dataset_is_a_refusal(gated, status, server, pauses):
    load = upload(server, "parquet", FIRST, 0)
    server.hub_fault = lambda x: (status, {"X-Error-Code": "GatedRepo"}) if gated in x else None
    with pytest.raises(PermissionError, match="refused.*team/corpus"):
        load(URL, **server.options)
    assert not pauses


def test_a_name_that_the_commit_lacks(server):
    load = upload(server, "jsonl", FIRST, 0)
    for missing in "data/9.jsonl", "other/0.jsonl", "other/*":
        with pytest.raises(FileNotFoundError, match="matches no"):
            load(f"{URL}/{missing}", **server.options)
