"""A program ends, whatever its loader is doing, and leaves no worker behind."""

import signal

import numpy as np
import pytest

from tests.helpers import run_python
from tests.running.test_processes import have_ended
from tests.servers import serving
from tests.sources import cases

pytest.importorskip("h5py")
CODES = {"end": 0, "close": 0, "raise": 1, "ctrl-c": -signal.SIGINT}


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ("unused processes", "end"),
        ("starting processes", "ctrl-c"),
        ("idle processes", "raise"),
        ("finished processes", "end"),
        ("idle threads", "end"),
        ("records", "raise"),
        ("records threads", "close"),
        ("records processes", "raise"),
        ("records processes", "ctrl-c"),
        ("scan processes", "ctrl-c"),
        ("compat processes", "ctrl-c"),
        ("parquet", "close"),
        ("parquet", "raise"),
        ("parquet", "ctrl-c, ctrl-c"),
        ("parquet inline", "ctrl-c"),
        ("parquet processes", "end"),
        ("footer", "ctrl-c"),
        ("take", "ctrl-c"),
        ("zarr", "close"),
        ("tensorstore", "raise"),
        ("dask", "raise"),
        ("zarr", "ctrl-c, ctrl-c"),
    ],
)
def test_the_program_exits(state, ending, tmp_path):
    values = np.arange(4000)
    cases.parquet(values, tmp_path / "x", 100), cases.zarr(values, tmp_path / "x", chunks=(100,))

    def is_stalled(path, start, last):
        """Only the first chunk is served, and what describes the data."""
        is_chunk = path.name.isdigit() or (path.suffix == ".parquet" and last < footer)
        is_later = path.name != "0" if path.name.isdigit() else start > 4
        if stalled := state == "footer" or (is_chunk and is_later):
            (tmp_path / "stuck").touch()
        return stalled

    footer = (tmp_path / "x.pq").rename(tmp_path / "x.parquet").stat().st_size - 1
    with serving(tmp_path) as server:
        server.is_stalled = is_stalled
        program = "-m", "tests.real_size.leaving"
        result = run_python(*program, state, ending, tmp_path, server.url, check=False, timeout=90)
    assert result.returncode == CODES[ending.split(",")[0]], result.stderr
    assert "Fatal" not in result.stderr
    assert have_ended(list(map(int, result.stdout.split())))
