"""`Loader.stats()`. The clock is one that only the tests move, so every figure is exact."""

import json
import re
import time
import types

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, memmap

ROWS = np.arange(12, dtype=np.int32)


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    stopped = types.SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("jaxbatch._running.timing.time", stopped)

    def advance(seconds):
        now[0] += seconds

    return advance


def taking(seconds, clock):
    return jb.Records(ROWS, lambda records: clock(seconds) or np.array(records))


def times(loader):
    return [loader.stats()[name] for name in ("batches", "seconds", "waiting_seconds")]


@pytest.mark.parametrize("data", [ROWS, jax.device_put(ROWS), jb.Records(ROWS)])
def test_it_starts_at_zero_and_gives_plain_numbers(data):
    loader = jb.Loader(KEY, data, 4, transform=lambda _, x: x)
    zero = dict.fromkeys(["batches", "seconds", "waiting_seconds", "waiting_share"], 0)
    assert loader.stats() == zero | {"reading_seconds": {"data": 0}}
    loader.stats()["reading_seconds"]["data"] = 5
    list(loader)
    assert json.loads(json.dumps(stats := loader.stats())) == stats
    assert stats["batches"] == 3 and 0 < stats["waiting_seconds"] <= stats["seconds"]


@pytest.mark.parametrize("sharding", [None, "host"])
def test_time_is_divided_among_the_step_and_the_leaves(sharding, clock):
    data = {"a": {"b": taking(1, clock)}, "c": [taking(2, clock), ROWS]}
    loader = jb.Loader(KEY, data, 4, prefetch=0, sharding=sharding)
    for _ in range(2):
        clock(1000)  # between the loops
        for _ in loader:
            clock(9)
    clock(1000)
    assert loader.stats() == {
        "batches": 6,
        "seconds": 72,
        "waiting_seconds": 18,
        "waiting_share": 0.25,
        "reading_seconds": {"a/b": 6, "c/0": 12, "c/1": 0},
    }


def test_a_loop_that_is_left_counts_and_an_iterator_that_lies_unused_does_not(clock):
    loader = jb.Loader(KEY, taking(1, clock), 4, prefetch=0)
    for _ in loader:
        clock(9)
        break
    clock(1000)
    assert times(loader) == [1, 10, 1]
    batches = loader.stream()
    next(batches), clock(9), next(batches), clock(1000)
    assert times(loader) == [3, 21, 3]
    loader.close()
    del batches
    assert times(loader) == [3, 21, 3]


def test_seeking_and_peeking_hand_out_nothing_and_reset_nothing():
    loader = jb.Loader(KEY, ROWS, 4, start=50)
    list(loader.stream(4))
    before = times(loader)
    loader.seek(0), loader.peek(), loader.set_state(loader.get_state())
    assert times(loader) == before and before[0] == 4


def test_the_time_before_an_error_counts(clock):
    loader = jb.Loader(None, jb.Records(ROWS, lambda _: clock(3) or 1 / 0), 4, prefetch=0)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert (times(loader), loader.stats()["reading_seconds"]) == ([0, 3, 3], {"data": 3})


def dawdle(_, record):
    time.sleep(0.01)
    return record


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("processes", [False, True])
def test_reading_is_summed_over_workers(processes, chunked, tmp_path):
    rows = ROWS
    if chunked:  # which processes read in two rounds
        rows = pytest.importorskip("zarr").create_array(tmp_path / "x", data=ROWS, chunks=(3,))
    data = {"slow": jb.Records(rows, map=dawdle), "plain": rows}
    with jb.Loader(KEY, data, 2, workers=2, processes=processes) as loader:
        list(loader)
    seconds = loader.stats()["reading_seconds"]
    assert seconds["slow"] >= 12 * 0.01 and seconds["plain"] > 0  # a sleep is never shorter


def test_the_bar_shows_the_share(clock, capsys):
    for _ in jb.Loader(KEY, taking(1, clock), 4, prefetch=0, progress=True):
        clock(3)
    assert re.search(r"3/3 .*waiting 25%", capsys.readouterr().err.split("\r")[-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the types of JAX's reader
def test_reading_and_waiting_are_named_in_a_profiler_trace(tmp_path):
    loader = jb.Loader(KEY, {"image": {"pixels": memmap(tmp_path, ROWS)}}, 4)
    with jax.profiler.trace(tmp_path):
        list(loader)
    trace = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {event.name for plane in trace.planes for line in plane.lines for event in line.events}
    assert {"jaxbatch reading image/pixels", "jaxbatch waiting for batches"} <= names
