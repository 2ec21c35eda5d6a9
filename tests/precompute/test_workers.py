"""Threads, processes, executors and several callers."""

import collections
import multiprocessing
import os
import pickle
import queue
import re
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.feed.test_caching import Store
from tests.precompute.reference import expected, results_in, rows_of, varied


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(params=["threads", "processes", "a thread pool", "a process pool"])
def workers(request, pool):
    with ThreadPoolExecutor(3) as threads:
        yield {
            "threads": {"workers": 3},
            "processes": {"workers": 2, "processes": True},
            "a thread pool": {"executor": threads},
            "a process pool": {"executor": pool},
        }[request.param]


def test_any_workers_write_the_same_files_and_report_errors(workers, tmp_path):
    def f(row):
        if row == fails_at:
            raise KeyError("no such word")
        return ({**x, "third": jnp.ones(()) / 3} for x in varied(row))

    with jax.enable_x64(True):
        fails_at = 250
        with pytest.raises(KeyError, match=r"row 250\b"):
            jb.precompute(f, range(300), tmp_path / "many", **workers)
        fails_at = None
        chex.assert_type(jb.precompute(f, range(300), tmp_path / "one")["third"], np.float64)
        jb.precompute(f, range(300), tmp_path / "many", **workers)
    assert results_in(tmp_path / "many") == results_in(tmp_path / "one")


@pytest.mark.parametrize("data", [range(64), Store(64, 64)], ids=["rows", "one chunk"])
def test_workers_run_at_once_and_end_with_the_call(data, tmp_path, threads):
    def f(row):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            barrier.wait(30)
        return row

    seen, barrier = set(), threading.Barrier(4)
    jb.precompute(f, data, tmp_path, workers=4)
    assert (len(seen), threads()) == (4, [])


def test_a_worker_process_that_dies_is_an_error_and_the_run_goes_on(tmp_path):
    with pytest.raises(RuntimeError, match="worker.*died"):
        jb.precompute(lambda i: os._exit(1) if i == 60 else i, range(99), tmp_path, processes=True)
    assert rows_of(jb.precompute(lambda i: i, range(99), tmp_path)) == list(range(99))


def test_what_cannot_be_sent_is_named(pool, tmp_path):
    lock = threading.Lock()
    for options in {"processes": True}, {"executor": pool}:
        with pytest.raises(TypeError, match="f > lock.*pickle"):
            jb.precompute(lambda row: lock.locked(), range(9), tmp_path, **options)
    with pytest.raises(ValueError, match="executor.*workers="):
        jb.precompute(None, range(9), tmp_path, executor=pool, workers=2)


def test_an_executor_that_cannot_see_the_folder(tmp_path):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, task, parcel, this, own, number):
            return super().submit(task, parcel, this, tmp_path / "not mounted", number)

    with Elsewhere(2) as executor, pytest.raises(RuntimeError, match=r"\bexecutor\b.*/out"):
        jb.precompute(None, range(9), tmp_path / "out", executor=executor)


@pytest.mark.parametrize("listing_seconds", [0, 0.5])
def test_an_executor_gets_the_job_about_once_a_worker(listing_seconds, tmp_path, monkeypatch):
    def slow_listdir(folder):
        if "round-" in str(folder):
            time.sleep(listing_seconds)  # Tasks end meanwhile, and others begin in their place.
        return listdir(folder)

    class Counting(ThreadPoolExecutor):
        def submit(self, *job):
            submitted.append(job)
            return super().submit(*job)

    def f(row):
        seen.add(threading.get_ident())
        if len(seen) < 6:  # until tasks have been added for all the workers
            time.sleep(0.02)
        return row

    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", slow_listdir)
    submitted, seen = [], set()
    with Counting(6) as executor:
        jb.precompute(f, range(20_000), tmp_path, executor=executor)
    assert (len(seen), len(submitted) <= 9) == (6, True)


def calls_of_two_callers(data, folder, ranks=(0, 0)):
    def call(rank):
        def f(row):
            calls.put((threading.get_ident(), rank))
            time.sleep(0.001)
            return varied(np.ravel(row)[0])

        barrier.wait(30)
        return rows_of(jb.precompute(f, data(), folder))

    calls, barrier = queue.SimpleQueue(), threading.Barrier(2)
    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(call, ranks)) == [expected(varied, range(640))] * 2
    return collections.Counter(calls.get() for _ in range(calls.qsize()))


@pytest.mark.parametrize("chunk", [None, 100, 640])
def test_callers_share_the_work(chunk, tmp_path):
    calls = calls_of_two_callers(lambda: Store(640, chunk) if chunk else range(640), tmp_path)
    assert len(calls) == 2 and min(calls.values()) > 100 and calls.total() < 800


def test_callers_whose_functions_hold_their_rank_each_check_every_row(tmp_path):
    calls = calls_of_two_callers(lambda: range(640), tmp_path, ranks=(0, 1))
    assert len(calls) == 2 and min(calls.values()) >= 640


def test_functions_that_differ_only_in_late_rows_are_never_mixed(tmp_path):
    """The second caller agrees with the first piece, and adds one that the first would not."""

    def first(row):
        if row == 100 and not others:
            others.append(True)
            with pytest.raises(ZeroDivisionError):
                jb.precompute(lambda i: i if i < 200 else -i + 0 // (i - 500), range(640), tmp_path)
        return row

    others = []
    with pytest.raises(ValueError, match=r"\bstale\b"):
        jb.precompute(first, range(640), tmp_path)
    with pytest.raises(ValueError, match=r" unfinished\b"):
        jb.datasets.load_precomputed(tmp_path)


@pytest.mark.parametrize("workers", [None, 2])
def test_the_bar_shows_rows_rate_and_time_left_from_where_the_run_stood(workers, tmp_path, capsys):
    def f(row):
        time.sleep(0.04 if 2900 < row < 2930 else 0)
        return 1 // (row - stop)

    stop = 1650
    with pytest.raises(ZeroDivisionError):
        jb.precompute(lambda row: 0 * f(row), range(3200), tmp_path)
    stop = -1
    jb.precompute(lambda row: 0 * f(row), range(3200), tmp_path, workers=workers, progress=True)
    shown = capsys.readouterr().err
    rows = list(map(int, re.findall(r"(\d+)/3200 \[", shown)))
    assert (rows[0], rows[-1], rows == sorted(rows)) == (1600, 3200, True)
    assert any(row % 100 for row in rows)  # from inside a piece
    assert re.search(r"\[\d\d:\d\d<\d\d:\d\d, [\d.]+row/s\]", shown)


def test_a_check_leaves_few_copies_of_a_large_job_with_the_executor(tmp_path, monkeypatch):
    class PicklingAtOnce(ThreadPoolExecutor):
        def submit(self, *task):
            futures.append(super().submit(*pickle.loads(pickle.dumps(task))))
            unfinished.append(sum(not future.done() for future in futures))
            return futures[-1]

    def slow(row):
        time.sleep(0.001)
        return row

    futures, unfinished, data = [], [], {"row": np.arange(320), "x": np.ones((320, 1000))}
    monkeypatch.setattr("jaxbatch._precompute.workers._MOST_SUBMITTED_BYTES", 3 * data["x"].nbytes)
    jb.precompute(None, data, tmp_path)
    with PicklingAtOnce(1) as executor:
        jb.precompute(slow, data, tmp_path, executor=executor)
    assert (len(futures), max(unfinished)) == (32, 3)
