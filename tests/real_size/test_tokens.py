import os
import tracemalloc

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY

MARK = np.arange(1, 9, dtype=np.uint16)


def sparse_tokens(path, count, marks):
    """Zeros that take no disk space, with `MARK` at some positions."""
    with path.open("wb") as file:
        file.truncate(2 * count)
        for at in marks:
            file.seek(2 * at), file.write(MARK.tobytes())
    return jb.datasets.load_tokens(path, np.uint16)


def with_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_three_billion_tokens_split_as_the_error_about_windows_advises(tmp_path):
    tokens = sparse_tokens(tmp_path / "0.bin", 3 * 10**9, [2_699_999_992, 2_700_000_008])
    with pytest.raises(ValueError, match="overlap.*key=None"):
        jb.split(KEY, jb.Windows(tokens, 8, 4), [0.9, 0.1])
    (train, test), peak = with_peak(lambda: jb.split(None, tokens, [0.9, 0.1]))
    assert (len(train), len(test), peak < 2**20) == (2_700_000_000, 300_000_000, True)
    assert train[-8:].tolist() == test[8:16].tolist() == MARK.tolist()

    windows = jb.Windows(train, 8, 4)
    step = int(jb.step_of(KEY, windows, 64, len(windows) - 1))
    assert MARK.tolist() in jb.Loader(KEY, windows, 64, start=step).peek().tolist()
    with pytest.raises(ValueError, match="shuffle.*key=None"):
        jb.split(KEY, tokens, [0.9, 0.1])


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="counts calls of preadv")
def test_a_slice_of_200_mb_is_one_read_of_its_own_size(tmp_path, monkeypatch):
    tokens, reads, read = sparse_tokens(tmp_path / "0.bin", 10**8, [98_999_992]), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: reads.append(1) or read(*call))
    values, peak = with_peak(lambda: tokens[: -(10**6)])
    assert (len(values), values[-8:].tolist()) == (99_000_000, MARK.tolist())
    assert len(reads) <= 2  # the first only takes what is cached
    assert peak < 1.01 * values.nbytes


WHOLE_READS = {
    "asarray": lambda tokens: np.asarray(jb.concat(jb.split(None, tokens, [0.5, 0.5]))),
    "strided": lambda tokens: tokens[1::3],
    "backwards": lambda tokens: tokens[::-1],
    "windows": lambda tokens: jb.Windows(tokens, 1000)[:],
    "shard_data": lambda tokens: jb.shard_data(tokens, jax.devices()[0]),
}


@pytest.mark.parametrize("way", WHOLE_READS)
def test_other_ways_to_read_many_tokens_hold_little_beside_them(way, tmp_path):
    tokens = sparse_tokens(tmp_path / "0.bin", 2 * 10**7, [12_345_678])
    values, peak = with_peak(lambda: WHOLE_READS[way](tokens))
    plain = np.fromfile(tmp_path / "0.bin", np.uint16)
    expected = {"strided": plain[1::3], "backwards": plain[::-1]}.get(way, plain)
    assert (np.ravel(values) == expected).all()
    assert peak < 1.3 * values.nbytes
