import gc
import itertools
import signal
import sys
import threading
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, compilations, eventually, run_python

ROWS = np.arange(12, dtype=np.int32)
places = pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])


def lists(batches):
    return [batch.tolist() for batch in batches]


def steps(*numbers):
    return [jb.indices_at(KEY, 12, 4, step).tolist() for step in numbers]


class Logged:
    def __init__(self, size=40, fails_at=None):
        self.size, self.fails_at, self.reads = size, fails_at, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        if index == self.fails_at:
            raise OSError("the disk is on fire")
        return index


@places
@pytest.mark.parametrize("prefetch", [0, 2])
def test_blocks_give_the_batches_of_the_table(place, prefetch):
    loader = jb.Loader(KEY, place(np.arange(2003, dtype=np.int32)), 3, prefetch=prefetch)
    for epoch in range(2):
        assert (loader.epoch, loader.step, len(loader)) == (epoch, 667 * epoch, 667)
        batches = list(loader)
        assert isinstance(batches[0], jax.Array)
        assert lists(batches) == jb.permutation_table(KEY, 2003, 3, epoch=epoch).tolist()


@places
@pytest.mark.parametrize("remainder", ["drop", "pad", "keep", "wrap"])
def test_a_run_may_begin_and_end_inside_a_block(place, remainder):
    rows = np.arange(4403, dtype=np.int32)  # enough steps for the device to choose the rows
    sampler = jb.Epochs(rows, 4, remainder=remainder)
    loader = jb.Loader(KEY, place(rows), sampler, start=45)
    batches = [*loader, *loader.stream(1110)]
    assert 45 + len(batches) == loader.step == sampler.num_steps() + 1110
    for i in [*range(0, len(batches), 29), *range(1050, 1060), len(batches) - 1]:
        assert_same(batches[i], jb.batch_at(KEY, rows, sampler, 45 + i))


def test_a_for_after_break_or_stream_skips_to_the_next_epoch():
    loader = jb.Loader(KEY, ROWS, 4)
    for _ in loader:
        break
    assert (loader.step, loader.epoch) == (1, 0)
    assert lists(loader) == steps(3, 4, 5)
    assert lists(loader.stream(4)) == steps(6, 7, 8, 9)
    assert lists(loader.stream(2)) == steps(10, 11)
    assert lists(loader) == steps(12, 13, 14)  # at a boundary nothing is skipped
    assert lists(itertools.islice(loader.stream(), 1)) == steps(15)
    assert lists(loader) == steps(18, 19, 20)


def test_a_position_just_set_finishes_its_epoch_even_after_peek():
    loader = jb.Loader(KEY, ROWS, 4, start=4)
    state = loader.get_state()
    assert lists([loader.peek(), loader.peek()]) == steps(4, 4)
    assert loader.get_state() == state
    assert lists(loader) == steps(4, 5)


def test_open_loops_follow_set_state():
    loader = jb.Loader(KEY, ROWS, 4, start=1)
    state, stream = loader.get_state(), loader.stream(5)
    taken = [next(stream) for _ in range(3)]
    loader.set_state(state)
    assert lists([*taken, *stream]) == steps(1, 2, 3, 1, 2)
    loop = iter(loader)
    next(loop)
    loader.set_state(state)
    assert lists(loop) == steps(1, 2)


def test_seek_goes_forwards_and_back_and_finishes_that_epoch():
    loader = jb.Loader(KEY, ROWS, 4)
    stream = loader.stream()
    next(stream), loader.seek(100)
    assert lists([next(stream)]) == steps(100)
    loader.seek(4)
    assert (loader.epoch, lists(loader)) == (1, steps(4, 5))


def test_a_loop_that_another_overtakes_says_so():
    loader = jb.Loader(KEY, ROWS, 4)
    with pytest.raises(RuntimeError, match="peek"):
        for _ in loader:
            next(iter(loader))


def test_epochs_without_steps_are_counted_and_saved():
    def build():
        return jb.Loader(None, ROWS[:3], 10, remainder="wrap")

    loader = build()
    for epoch, count in enumerate([1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 1]):
        resumed = build()
        resumed.set_state(loader.get_state())
        assert (resumed.epoch, len(resumed), len(list(resumed))) == (epoch, count, count)
        assert (loader.epoch, len(list(loader))) == (epoch, count)


@places
def test_a_stream_ends_with_an_error_after_the_last_step(place):
    stream = jb.Loader(KEY, place(ROWS), 4, start=2**31 - 40).stream()
    assert lists(itertools.islice(stream, 40)) == steps(*range(2**31 - 40, 2**31))
    with pytest.raises(ValueError, match="last step"):
        next(stream)


@places
@pytest.mark.parametrize("width", [16, 2**16], ids=["small", "large"])
def test_batches_never_change_and_may_be_donated(place, width):
    x = np.repeat(np.arange(40, dtype=np.float32)[:, None], width, axis=1)
    data = place(x)
    loader = jb.Loader(KEY, (data, data), 8)
    overwrite = jax.jit(lambda x: x * 0 - 1, donate_argnums=0)
    kept = [(overwrite(first), second) for first, second in loader.stream(10)]
    for step, (_, second) in enumerate(kept):
        assert_same(second, jb.batch_at(KEY, x, 8, step))
    assert_same(data, x)


@pytest.mark.parametrize("width", [70_001, 2**18], ids=["several to a block", "one"])
def test_large_host_batches_keep_their_values_and_masks(width):
    ragged = jb.Ragged.from_list([[i] * i for i in range(10)])
    data = {"x": np.repeat(np.arange(10.0)[:, None], width, axis=1), "tokens": ragged}
    for step, batch in enumerate(jb.Loader(KEY, data, 4, remainder="pad")):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch))
        assert_same(batch, jb.batch_at(KEY, data, 4, step, remainder="pad"))
    assert step == 2


@places
def test_later_epochs_and_loaders_compile_nothing(place):
    data = place(np.arange(5001, dtype=np.int32))
    loader = jb.Loader(KEY, data, 4, remainder="pad")
    list(loader)
    with compilations() as compiled:
        assert len([*loader, *jb.Loader(KEY, data, 4, remainder="pad", start=1300)]) == 1251 + 1202
    assert not compiled


@places
def test_no_array_outlives_its_loader(place):
    before = jax.live_arrays()
    assert len(list(jb.Loader(KEY, place(np.arange(77, dtype=np.int32)), 7))) == 11
    gc.collect()
    assert {id(x) for x in jax.live_arrays()} <= {id(x) for x in before}


@pytest.mark.parametrize("options", [{"prefetch": 0}, {}, {"workers": 3}])
def test_an_error_arrives_after_the_batches_before_it(options, threads):
    loader, seen = jb.Loader(None, jb.Records(Logged(fails_at=21)), 4, **options), []
    with pytest.raises(OSError, match="record 21.*the disk is on fire") as caught:
        for batch in loader:
            seen += batch.tolist()
    assert (seen, loader.step, threads()) == (list(range(20)), 5, [])
    assert "in __getitem__" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("options", [{"prefetch": 0}, {}, {"workers": 3}])
@pytest.mark.parametrize("first_loop", [iter, jb.Loader.stream])
def test_a_for_after_the_loaders_own_error_finishes_that_epoch(options, first_loop):
    dataset = Logged(1248, fails_at=61)
    loader, seen = jb.Loader(None, jb.Records(dataset), 4, **options), []
    for loop in first_loop, iter:  # It fails at the same step for as long as the fault lasts.
        with pytest.raises(OSError, match="record 61"):
            for batch in loop(loader):
                seen += batch.tolist()
        assert loader.step == 15
    dataset.fails_at = None
    assert seen + np.ravel(lists(loader)).tolist() == list(range(1248))
    with pytest.raises(ZeroDivisionError):  # An error of the loop's body is like a `break`.
        for _ in loader:
            raise ZeroDivisionError
    assert lists([next(iter(loader))]) == [[0, 1, 2, 3]]


def test_seek_goes_past_a_batch_that_keeps_failing():
    loader = jb.Loader(None, jb.Records(Logged(12, fails_at=5)), 4)
    with pytest.raises(OSError):
        list(loader)
    loader.seek(loader.step + 1)
    assert lists(loader) == [[8, 9, 10, 11]]


def test_reads_ahead_but_only_a_little(threads):
    records = Logged(400)
    with jb.Loader(None, jb.Records(records), 4, prefetch=3) as loader:
        stream = loader.stream()
        next(stream)
        assert eventually(lambda: len(records.reads) >= 16, seconds=20)
        time.sleep(0.05)
        assert (records.reads, loader.step) == (list(range(16)), 1)
    assert not threads()
    assert next(stream).tolist() == [4, 5, 6, 7]


def test_no_prefetch_means_no_thread_and_no_early_read(threads):
    records = Logged()
    stream = jb.Loader(None, jb.Records(records), 4, prefetch=0).stream()
    next(stream), next(stream)
    assert (records.reads, threads()) == (list(range(8)), [])


def test_workers_read_at_once_and_keep_the_order():
    meeting = threading.Barrier(3, timeout=20)

    def collate(records):
        meeting.wait()
        return np.array(records)

    loader = jb.Loader(KEY, jb.Records(range(12), collate), 4, workers=3)
    assert lists(loader) == steps(0, 1, 2)


def test_break_an_interrupt_and_dropping_stop_the_thread(threads):
    loader = jb.Loader(KEY, jb.Records(Logged(4000)), 4, workers=2)
    gc.disable()
    try:
        for _ in loader:
            assert threads()
            break
        assert not threads()
        with pytest.raises(KeyboardInterrupt):
            for _ in loader:
                raise KeyboardInterrupt
        assert not threads()
        stream = loader.stream()
        next(stream)
        del stream, loader
        assert not threads()
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_and_exit_do_not_hang_on_a_read_that_never_returns():
    script = """
import os, signal, time, jax, numpy as np, jaxbatch as jb, tests.ctrl_c
left_open = jb.Loader(None, np.arange(9999), 1).stream()
next(left_open)
def stuck(records):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1000)
list(jb.Loader(None, jb.Records(range(4), stuck), 2))
"""
    result = run_python("-c", script, check=False, timeout=90)
    assert result.returncode == -signal.SIGINT, result.stderr
    assert "Exception ignored" not in result.stderr


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": -1}, ValueError, "start.*-1"),
        ({"prefetch": 0, "workers": 4}, ValueError, "prefetch=0.*workers"),
        ({"transform": lambda example: example}, TypeError, "argument"),
        ({"transform": lambda key, example: None}, TypeError, "transform.*return.*None"),
        ({"transform": 3}, TypeError, r"transform.*\(key, example\)"),
    ],
)
def test_mistakes_are_refused_at_the_call(options, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(KEY, ROWS, 4, **options)


def test_postprocess_gets_each_whole_batch_with_its_mask():
    def blank(padded):
        return padded.filled(-1).tolist()

    loader = jb.Loader(None, np.arange(5), 3, remainder="pad", postprocess=blank)
    assert loader.peek() == [0, 1, 2]
    assert list(loader) == list(loader.stream(2)) == [[0, 1, 2], [3, 4, -1]]
    with pytest.raises(TypeError, match=r"postprocess must be a function of \(batch\)"):
        jb.Loader(None, np.arange(6), 3, postprocess=lambda key, example: example)


@pytest.mark.parametrize(("error", "raised"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_batch_on_which_postprocess_fails_comes_in_the_next_loop(error, raised):
    calls = []

    def fail_once(batch):
        calls.append(batch)
        if len(calls) == 2:
            raise error
        return batch.tolist()

    loader = jb.Loader(None, np.arange(6), 2, postprocess=fail_once)
    with pytest.raises(raised):
        list(loader)
    assert list(loader) == [[2, 3], [4, 5]]
