"""How the ranges of one read become requests to a server."""

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._files.locate import locate
from tests.datasets.test_idx import write
from tests.servers import serving

pytest.importorskip("aiohttp")
pytest.importorskip("fsspec")

LINE_BYTES = 512


@pytest.mark.parametrize(
    ("rows", "lines_by_request"),
    [
        pytest.param([1, 0, 2], [3], id="touching"),
        pytest.param([0, 3], [4], id="a small gap"),
        pytest.param([0, 4], [1, 1], id="a large gap"),
        pytest.param([9, 0, 9, 0], [1, 1], id="repeated"),
    ],
)
def test_records_that_lie_near_each_other_share_a_request(rows, lines_by_request, tmp_path):
    lines = [str(i).ljust(LINE_BYTES - 1) + "\n" for i in range(16)]
    write(tmp_path, "a.jsonl", "".join(lines).encode())
    with serving(tmp_path) as server:
        data = jb.datasets.load_jsonl(f"{server.url}/a.jsonl")
        server.sent.clear()
        assert jb.take(data, rows).tolist() == rows
    assert server.sent == [count * LINE_BYTES for count in lines_by_request]


def test_a_range_inside_another_does_not_shorten_the_request(tmp_path):
    tokens = np.arange(4096, dtype=np.int32)
    tokens.tofile(tmp_path / "a.bin")
    with serving(tmp_path) as server:
        [(place, path)] = locate([f"{server.url}/a.bin"], None)
        file = place.file(path)
        server.sent.clear()
        contents = file.pieces(starts=[0, 40, 0], stops=[8000, 80, 8000])()
    assert contents == [tokens[:2000].tobytes(), tokens[10:20].tobytes(), tokens[:2000].tobytes()]
    assert server.sent == [8000]
