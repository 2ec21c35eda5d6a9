"""Threads take turns in user code: fairly, and without waiting for each other for ever."""

import itertools
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._running import threads
from tests.helpers import stack

TENS = list(range(0, 80, 10))


def beside(function):
    """Starts `function` in a thread that cannot hold up the tests, and gives its future."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def joining(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()), daemon=True)).start()
    thread.join()
    return results[0]


def in_a_pool(work):
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(lambda _: work(), range(3)))


def waiting(work):
    with ThreadPoolExecutor(1) as pool:
        return wait([pool.submit(work)]).done.pop().result()


def through(kind):
    def ask(work):
        answers = kind()
        beside(lambda: answers.put(work()))
        return answers.get()

    return ask


def queued_behind(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work)
        return pool.submit(work).result()


def polling(work):
    future = beside(work)
    while not future.done():
        time.sleep(0.001)
    return future.result()


KNOWN = {"join": joining, "pool": in_a_pool, "wait": waiting, "queued": queued_behind}
HELPERS = KNOWN | {"Queue": through(queue.Queue), "SimpleQueue": through(queue.SimpleQueue)}
HELPERS["polling"] = polling
READS = {
    "index": lambda records, i: records[i],
    "take": lambda records, i: int(jb.take(records, [i])[0]),
    "loader": lambda records, i: int(next(jb.Loader(None, records, 1, start=i).stream())[0]),
}


@pytest.mark.parametrize(
    ("helper", "read"),
    [*itertools.product(HELPERS, ["index", "take"]), *((x, "loader") for x in KNOWN)],
)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_map_may_wait_for_a_thread_that_reads_other_records(helper, read, prefetch):
    other = jb.Records(TENS)
    data = jb.Records(range(8), map=lambda _, i: HELPERS[helper](lambda: READS[read](other, i)))
    batches = beside(lambda: stack(jb.Loader(None, data, 4, prefetch=prefetch)))
    assert batches.result(60).ravel().tolist() == TENS


@pytest.mark.parametrize("helper", HELPERS)
def test_a_helper_that_indexes_may_read_the_same_dataset(helper):
    data = jb.Records(TENS, map=lambda _, x: HELPERS[helper](lambda: jb.Records(TENS)[x // 10]))
    assert beside(lambda: stack(jb.Loader(None, data, 8))).result(60).tolist() == [TENS]


def test_a_map_that_polls_for_a_loader_works_with_two_workers():
    other = jb.Records(TENS)
    data = jb.Records(range(8), map=lambda _, i: polling(lambda: READS["loader"](other, i)))
    loader = jb.Loader(None, data, 4, workers=2)
    assert beside(lambda: stack(loader)).result(60).ravel().tolist() == TENS


OTHERS = {
    "the main thread": lambda records: records[0],
    "a loader": lambda records: beside(lambda: list(jb.Loader(None, records, 1))).result(60),
    "a peek": lambda records: beside(jb.Loader(None, records, 1).peek).result(60),
    "no prefetch": lambda x: beside(lambda: list(jb.Loader(None, x, 1, prefetch=0))).result(60),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize(
    "pause",
    [lambda _: time.sleep(0.3), lambda event: event.wait(), lambda x: beside(x.wait).result()],
    ids=["sleep", "an event", "a future"],
)
def test_a_record_that_is_merely_slow_lets_nobody_in(pause, other):
    def slow(_, row):
        entered.set(), pause(release), events.append("slow")
        return row

    entered, release, events = threading.Event(), threading.Event(), []
    quick = jb.Records([0], map=lambda _, row: events.append("quick") or row)
    first = beside(lambda: stack(jb.Loader(None, jb.Records([5], map=slow), 1)))
    entered.wait(), threading.Timer(0.3, release.set).start()
    OTHERS[other](quick)
    assert (first.result(60).tolist(), events) == ([[5]], ["slow", "quick"])


def test_a_thread_of_the_users_that_only_indexes_takes_no_turn():
    def waits_for_the_index(_, row):
        entered.set()
        assert indexed.wait(60)
        return row

    entered, indexed = threading.Event(), threading.Event()
    first = beside(lambda: stack(jb.Loader(None, jb.Records([5], map=waits_for_the_index), 1)))
    entered.wait()
    assert beside(lambda: jb.Records(TENS)[3]).result(60) == 30
    indexed.set()
    assert first.result(60).tolist() == [[5]]


class Slow(list):
    """It counts its reads."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        time.sleep(0.02)
        return index


SLOW_RECORDS = {
    "dataset": jb.Records,
    "map": lambda slow: jb.Records(range(1000), map=lambda _, i: slow[i]),
    "column": lambda slow: jb.Records({"x": slow, "y": np.arange(1000)}),
    "nested": lambda slow: jb.Records({"x": jb.Records(slow)}),
    "random_split": lambda slow: jb.Records(
        pytest.importorskip("torch").utils.data.Subset(slow, range(1000))
    ),
}


@pytest.mark.parametrize("kind", SLOW_RECORDS)
def test_an_evaluation_waits_for_records_and_not_for_batches(kind):
    slow = Slow(range(1000))
    training = jb.Loader(None, SLOW_RECORDS[kind](slow), 100)
    evaluation = jb.Loader(None, jb.Records(range(200)), 50)
    list(evaluation)
    with training:
        next(batches := training.stream())
        before = slow.reads
        assert stack(evaluation).ravel().tolist() == list(range(200))
        assert slow.reads - before < 40
        assert batches


def test_a_read_that_was_left_behind_still_keeps_others_out_of_its_own_dataset(monkeypatch):
    class Stuck(list):
        def __getitem__(self, index):
            if index == 1:
                entered.set(), release.wait()
            events.append(index)
            return index

    monkeypatch.setattr(threads, "_PATIENCE", 0.01)
    entered, release, events = threading.Event(), threading.Event(), []
    dataset = Stuck(range(4))
    again = jb.Records(dataset)
    for _ in jb.Loader(None, jb.Records(dataset), 1):
        entered.wait()
        break
    threading.Timer(0.3, release.set).start()
    assert (again[3], events) == (3, [0, 1, 3])
