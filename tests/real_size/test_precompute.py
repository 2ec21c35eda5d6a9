"""`precompute` on a Dask cluster and on two hosts, and results of a terabyte."""

import json
import os
import signal
import time

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import run_python
from tests.hosts import run_two


def test_two_hosts_share_the_work_and_each_gets_it_all(tmp_path):
    calls, totals, are_whole = zip(
        *run_two("tests.real_size.precomputing", tmp_path, devices=2), strict=True
    )
    assert (totals, are_whole) == ((20_000**2,) * 2, (True, True))
    assert min(calls) > 4000 and sum(calls) < 26_000


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    (notes := tmp_path / "notes").mkdir()

    class Function:
        """It notes each time that it arrives somewhere, and kills the worker that meets a row."""

        def __getstate__(self):
            return "state"

        def __setstate__(self, state):
            (notes / f"arrived {time.time_ns()}").touch()

        def __call__(self, row):
            if row % 500 == 0:
                (notes / f"worked {os.getpid()}").touch()
                time.sleep(0.02)
            if row == 60_000 and not (notes / "killed").exists():
                (notes / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return 2 * row

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **local
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        executor = client.get_executor()
        result = jb.precompute(Function(), np.arange(100_000), tmp_path / "out", executor=executor)
        with pytest.raises(ZeroDivisionError, match=r"row 7\b"):
            jb.precompute(lambda i: 1 // (i - 7), range(99), tmp_path / "bad", executor=executor)
    assert (result[:] == 2 * np.arange(100_000)).all()
    assert (notes / "killed").exists() and len(list(notes.glob("worked *"))) >= 2
    # The function travels with each task, and not with each of the 80 pieces. Two workers get at
    # most three tasks in each of three rounds. The lost worker adds two, and Dask repeats its own.
    assert len(list(notes.glob("arrived *"))) <= 3 * 3 + 2 + 1


def sparse_npy(path, shape, dtype):
    """Zeros that take no room, but for a 7 at the end."""
    np.lib.format.open_memmap(path, "w+", dtype, shape).reshape(-1)[-1] = 7


def test_a_terabyte_opens_with_few_descriptors_and_little_reading(tmp_path):
    """It is laid out as `docs/formats.md` says: 64 parts, and 5 × 10¹¹ tokens in 4 million rows."""
    rows, length = 2**16, 2**17
    for part in (tmp_path / f"part-{i:05}" for i in range(64)):
        part.mkdir()
        np.save(part / "0.offsets.npy", np.arange(rows + 1) * length)
        sparse_npy(part / "0.values.npy", (rows * length,), np.uint16)
        for field in range(1, 6):
            sparse_npy(part / f"{field}.values.npy", (rows,), np.int32)
    fields = [{"name": "0", "kind": "ragged", "dtype": "uint16", "shape": []}]
    fields += [
        {"name": str(i), "kind": "array", "dtype": "int32", "shape": []} for i in range(1, 6)
    ]
    manifest = {"format": "jaxbatch.precompute", "version": 1, "fields": fields}
    manifest |= {"rows": 64 * rows, "parts": [rows] * 64, "structure": ["tuple", [], [None] * 6]}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    script = """
import resource, sys, jax, psutil, jaxbatch as jb
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
before = psutil.Process().io_counters().read_chars
data = jb.datasets.load_precomputed(sys.argv[1])
assert psutil.Process().io_counters().read_chars - before < 9 * len(data[0])
assert len(data[0].values) == 2**39 and data[0][-1][-1] == data[5][-1] == 7
short = data[0].truncate(8), *data[1:]
assert jb.Loader(jax.random.key(0), short, 1024).peek()[0].data.shape == (1024, 8)
"""
    run_python("-c", script, tmp_path)


def test_more_than_two_billion_tokens_and_many_columns_are_written(tmp_path):
    script = """
import resource, shutil, sys, numpy as np, jaxbatch as jb
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
def f(row):
    return np.full(2**22 + row, row % 251, np.uint8)
try:
    wide = jb.precompute(lambda row: tuple(range(row, row + 300)), range(4), sys.argv[1] + "/a")
    assert np.array_equal(jb.take(wide, 3), range(3, 303))
    ids = jb.precompute(f, range(520), sys.argv[1] + "/b")
    assert ids.offsets[-1] > 2**31 and np.array_equal(ids[519], f(519))
    peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
    assert int(peak) < 500_000, peak  # in kB
finally:
    shutil.rmtree(sys.argv[1])
"""
    run_python("-c", script, tmp_path / "out", timeout=400)
