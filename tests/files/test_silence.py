"""A server that accepts requests, and never answers."""

import re
import socket
import threading

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._files import remote
from tests.helpers import KEY, run_python, stack
from tests.servers import serving

pytest.importorskip("aiohttp"), pytest.importorskip("fsspec")
TOKENS = np.arange(2**16, dtype=np.int32)

LOADS_FROM_S3 = """
import sys, jaxbatch as jb
from jaxbatch._files import remote
remote._LONGEST_SILENCE = 0.5
client, url = sys.argv[1:]
if client == "s3fs":
    import s3fs
    filesystem = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=url)
else:
    import pyarrow.fs
    keys = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
    filesystem = pyarrow.fs.S3FileSystem(endpoint_override=url, **keys)
jb.datasets.load_jsonl("bucket/a.jsonl", filesystem=filesystem)
"""


@pytest.mark.parametrize("client", ["s3fs", "pyarrow"])
def test_s3_that_never_answers_is_an_error_and_the_program_ends(client):
    pytest.importorskip(client)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        options = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
        result = run_python("-c", LOADS_FROM_S3, client, url, check=False, timeout=90, **options)
    assert result.returncode == 1, result.stderr
    assert re.search("bucket/a.jsonl .* answered nothing", result.stderr)


def test_silence_during_a_loop_is_waited_for_once_and_the_loader_goes_on(tmp_path, monkeypatch):
    TOKENS.tofile(tmp_path / "a.bin")
    with serving(tmp_path) as server:
        tokens = jb.datasets.load_tokens(f"{server.url}/a.bin", np.int32)
        sampler = jb.Chunks(tokens, 64, lanes=64, chunk=512)
        loader = jb.Loader(KEY, tokens, sampler)
        recovered, clocks, watched = threading.Event(), set(), remote.Server._watched
        with monkeypatch.context() as patch:
            patch.setattr(remote, "_LONGEST_SILENCE", 6.0)
            patch.setattr(
                remote.Server, "_watched", lambda *a: clocks.add(a[0]._silent_since) or watched(*a)
            )
            server.is_stalled = lambda *_: not recovered.wait()
            with pytest.raises(ConnectionError, match="answered nothing"):
                list(loader)
        # The 64 chunks are fetched 16 at a time, and the later ones did not start the clock again.
        assert max(clocks) - min(clocks) < 6.0
        recovered.set()
        assert (stack(loader) == jb.permutation_table(KEY, tokens, sampler)).all()


def test_a_server_that_is_slow_but_answers_is_waited_for(tmp_path, monkeypatch):
    TOKENS.tofile(tmp_path / "a.bin")
    with serving(tmp_path) as server:
        tokens = jb.datasets.load_tokens(f"{server.url}/a.bin", np.int32)
        monkeypatch.setattr(remote, "_LONGEST_SILENCE", 2.0)
        monkeypatch.setattr(remote, "_FIRST_PIECE", TOKENS.nbytes // 8)
        server.delay = 0.3
        server.sent.clear()
        assert (tokens[:] == TOKENS).all()
    assert server.sent[-8:] == [TOKENS.nbytes // 8] * 8
