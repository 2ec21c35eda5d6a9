"""Worker processes."""

import gc
import os
import signal
import threading
import time

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap, run_python, stack

psutil = pytest.importorskip("psutil")


def have_ended(pids):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + 30
    while not all(map(is_gone, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return all(map(is_gone, pids))


def test_they_give_the_same_batches_last_across_epochs_and_end_with_close(tmp_path):
    class Counted(list):
        def __reduce__(self):
            pickled.append(1)
            return list, (list(self),)

    pickled, pids = [], set()
    records = jb.Records(
        Counted(range(16)), map=lambda rng, i: 1 // (i != 5) * rng.random(), errors="mask"
    )
    data = {"draw": records, "x": memmap(tmp_path, np.arange(16))}
    where = jb.Records(
        range(16), map=lambda *_: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"] == "")
    )
    with jb.Loader(KEY, (data, where), 4, workers=2, processes=True) as loader:
        for epoch in range(2):
            with pytest.warns(UserWarning, match="record 5"):
                batches, (seen, hidden) = stack(loader)
            with pytest.warns(UserWarning, match="record 5"):
                assert_same(batches, stack(jb.Loader(KEY, (data,), 4, start=4 * epoch))[0])
            pids |= set(seen.ravel().tolist())
    assert (len(pids - {os.getpid()}), len(pickled), hidden.all()) == (2, 1, True)
    assert have_ended(pids)


def test_they_end_with_scan_and_with_garbage_collection():
    records = jb.Records(range(4), map=lambda *_: os.getpid())
    _, pids = jb.scan(lambda c, b: (c, b), None, KEY, records, 2, processes=True)
    loader = jb.Loader(KEY, records, 2, processes=True)
    pids = [int(pids[0, 0]), int(next(iter(loader))[0])]
    del loader
    gc.collect()
    assert have_ended(pids)


def test_a_script_needs_no_guard_and_they_end_with_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, signal, jaxbatch as jb
records = jb.Records(range(9), map=lambda rng, i: os.getpid())
batches = jb.Loader(None, records, 1, processes=True).stream()
print(next(batches)[0], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    result = run_python(tmp_path / "script.py", check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert have_ended([int(result.stdout)])


def test_an_error_or_a_death_comes_after_the_batches_before_it(tmp_path):
    def visit(_, i):
        if i == 5 and (tmp_path / "die").exists():
            os._exit(1)
        return 1 // (i != 9) * i

    (tmp_path / "die").touch()
    with jb.Loader(None, jb.Records(range(12), map=visit), 2, workers=2, processes=True) as loader:
        with pytest.raises(RuntimeError, match="worker process died"):
            list(loader)
        assert loader.step == 2
        (tmp_path / "die").unlink()
        with pytest.raises(ZeroDivisionError, match="map failed on record 9") as caught:
            list(loader.stream())
        assert (loader.step, "in visit" in str(caught.value.__cause__)) == (4, True)


def test_what_cannot_be_pickled_is_named():
    class Dataset(list):
        pass

    lock, dataset = threading.Lock(), Dataset([1])
    dataset.handles = {"db": lock}
    for records, name in [
        (jb.Records(dataset), r"data\['x'\].dataset.handles\['db'\], a lock"),
        (jb.Records([1], map=lambda *_: lock), r"'lock' in data\['x'\].map, a lock"),
    ]:
        with pytest.raises(TypeError, match=name):
            jb.Loader(KEY, {"x": records}, 1, processes=True)
