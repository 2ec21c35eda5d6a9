"""Nothing hangs, nothing is kept for ever, and nothing runs far ahead."""

import dataclasses
import functools
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import compat
from jaxbatch._running import threads as background
from tests.helpers import KEY, compilations, run_python
from tests.samplers.cases import Backwards

ROWS = np.arange(8, dtype=np.int32)


def collect(carry, batch):
    return carry, batch


DRIVERS = {
    "Loader": lambda transform: jb.Loader(None, ROWS, 8, transform=transform).peek(),
    "batch_at": lambda transform: jb.batch_at(None, ROWS, 8, 0, transform=transform),
    "scan": lambda transform: jb.scan(collect, 0, None, jnp.asarray(ROWS), 8, transform=transform)[
        1
    ][0],
    "streamed": lambda transform: jb.scan(collect, 0, None, ROWS, 8, transform=transform)[1][0],
}
every_driver = pytest.mark.parametrize("run", DRIVERS.values(), ids=DRIVERS)


@dataclasses.dataclass
class Shift:  # it has no hash
    by: object

    def __call__(self, key, x):
        return x + self.by


@dataclasses.dataclass(slots=True)
class SlottedShift:
    by: object
    __call__ = Shift.__call__


@every_driver
@pytest.mark.parametrize("kind", [Shift, SlottedShift])
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: x.__call__, functools.partial],
    ids=["object", "method", "partial"],
)
def test_a_transform_is_seen_as_it_is_and_compiled_once_as_it_stays(run, kind, wrap):
    shift = kind(0)
    transform = wrap(shift)
    for value in 1, jnp.int32(2), np.array(3, np.int32):
        shift.by = value
        assert run(transform)[0] == value
    shift.by[...] = 4
    assert run(transform)[0] == 4
    with compilations() as compiled:
        run(transform)
    assert not compiled


@every_driver
def test_an_equinox_module_is_a_transform(run):
    class Module(pytest.importorskip("equinox").Module):
        by: jax.Array
        __call__ = Shift.__call__

    assert [run(Module(jnp.int32(by)))[0] for by in (1, 2)] == [1, 2]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_closures_and_what_they_hold_are_freed(place):
    def use():
        table = jnp.arange(8, dtype=np.int32)

        def transform(key, x):
            return table[x]

        def step(carry, batch):
            return carry, table[batch]

        jb.scan(step, None, KEY, place(ROWS), 4, transform=transform)
        list(jb.Loader(KEY, place(ROWS), 4, transform=transform))
        return [weakref.ref(x) for x in (table, transform, step)]

    references = use()
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None] * 3


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    "batches",
    [
        lambda: jb.Loader(None, jb.Records(ROWS, stop), 4, prefetch=0).stream(),
        lambda: jb.Loader(None, jb.Records(ROWS, stop), 4),
        lambda: jb.Loader(None, jb.Records(ROWS, map=stop), 4, prefetch=0),
        lambda: jb.IterateData(jb.Records(ROWS, stop), 4),
        lambda: compat.InfiniteDataLoader(ROWS, 4, collate_fn=stop),
    ],
)
def test_stop_iteration_from_user_code_is_an_error(batches):
    with pytest.raises(RuntimeError, match="record.*StopIteration"):
        next(iter(batches()))


def test_the_program_exits_while_hdf5_is_in_a_long_read(tmp_path):
    pytest.importorskip("h5py")
    script = """
import io, sys, time, h5py, numpy as np, jaxbatch as jb
class Slow(io.FileIO):
    delay = 0
    def readinto(self, buffer):
        time.sleep(Slow.delay)
        return super().readinto(buffer)
with h5py.File(sys.argv[1], "w") as file:
    file.create_dataset("x", data=np.ones((64, 2**17), "f4"), chunks=(1, 2**17), compression="gzip")
x = h5py.File(Slow(sys.argv[1]))["x"]
for batch in jb.Loader(None, jb.Records(range(8), lambda rows: x[8 * rows[0] :][None, :8, 0]), 1):
    Slow.delay = 0.15
    time.sleep(0.1)
    break
Slow.delay = 0.01
"""
    run_python("-c", script, tmp_path / "x.h5", timeout=90)


def test_a_stopped_worker_gives_up_between_records(threads):
    entered, reads = threading.Event(), []

    class Slow(list):
        def __getitem__(self, index):
            reads.append(index)
            if index == 100:
                entered.set()
                while not threading.current_thread().stopped:
                    entered.wait()
            return index

    for _ in jb.Loader(None, jb.Records(Slow(range(1000))), 100):
        entered.wait()
        break
    assert (len(reads), threads()) == (101, [])


def test_a_read_that_never_returns_holds_up_only_its_own_dataset(monkeypatch):
    monkeypatch.setattr(background, "_PATIENCE", 0.01)
    entered, release = threading.Event(), threading.Event()

    def collate(records):
        if records == [1]:
            entered.set(), release.wait()
        return np.array(records)

    for _ in jb.Loader(None, jb.Records(range(4), collate), 1):
        entered.wait()
        break
    assert jb.take(jb.Records([7]), [0]) == 7
    release.set()


def test_a_dataset_may_draw_from_a_loader_of_its_own():
    inner = jb.Loader(None, jb.Records(range(6)), 2).stream()
    next(inner)
    outer = jb.Records(range(2), lambda _: next(inner)[None])
    assert [batch.tolist() for batch in jb.Loader(None, outer, 1)] == [[[2, 3]], [[4, 5]]]


def test_streamed_scan_keeps_one_block_queued_and_no_more(monkeypatch):
    from jaxbatch._drivers import runner as module

    launched, waited, ahead = [], [], []
    advance, wait = module.Runner.run, jax.block_until_ready

    def counting(*arguments):
        launched.append(results := advance(*arguments))
        ahead.append(sum(not any(done is x for x in waited) for _, done in launched))
        return results

    monkeypatch.setattr(module.Runner, "run", counting)
    monkeypatch.setattr(jax, "block_until_ready", lambda x: waited.append(wait(x)))
    jb.scan(collect, None, None, jb.Records(ROWS), 1)
    assert ahead == [1] + [2] * 7


@pytest.mark.parametrize("chunked", [False, True])
def test_batches_before_a_step_whose_sampler_raises_are_delivered(chunked):
    class Failing(Backwards):
        def select(self, rng, steps):
            if (steps == 45).any():
                raise ZeroDivisionError
            return super().select(rng, steps)

    data = np.arange(400)
    if chunked:  # whose blocks are read in runs
        data = pytest.importorskip("zarr").create_array({}, data=data, chunks=(50,))
    loader = jb.Loader(KEY, data, Failing(400, 2))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert loader.step == 45


def test_many_leaves_or_parts_make_no_huge_program(monkeypatch):
    from jaxbatch._feed import launch

    counts, program = [], launch._program
    monkeypatch.setattr(launch, "_program", lambda *a: counts.append(a[-1]) or program(*a))
    next(iter(jb.Loader(KEY, [np.arange(999, dtype=np.int32)] * 60, 2)))
    assert counts == [2]

    def equations(parts):
        windows = [jb.Windows(jnp.arange(19) + i, 3, 3 + i % 2) for i in range(parts)]
        joined = jb.concat([jb.split(KEY, part, [0.5, 0.5])[0] for part in windows])
        return str(jax.make_jaxpr(jb.take)(joined, ROWS)).count("\n")

    assert equations(40) == equations(4)


def aligned_zeros(size):
    """Zeros of int32 that begin at a multiple of 64 bytes."""
    spare = np.zeros(size + 16, np.int32)
    start = -spare.ctypes.data % 64 // spare.itemsize
    return spare[start : start + size]


@pytest.mark.parametrize("size", [16, 1024, 2**18 + 1])
def test_an_array_in_a_transform_is_seen_when_it_is_replaced(size):
    def first(by):
        shift.by = by
        return jb.batch_at(None, ROWS, 8, 0, transform=shift)[0, -1]

    # A program may share the memory of an aligned array, and so see what is written to it later.
    shift, old = Shift(0), aligned_zeros(size)
    assert first(old) == 0
    with compilations() as compiled:
        assert (first(old), compiled) == (0, [])
    copy = old.copy()
    old += 1
    assert (first(copy), first(copy + 2)) == (0, 2)


def test_a_ctrl_c_that_another_thread_receives_ends_the_wait():
    script = """
import signal, threading, time, jaxbatch as jb, tests.ctrl_c
def stuck(records):
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    time.sleep(1000)
list(jb.Loader(None, jb.Records(range(4), stuck), 2))
"""
    assert "KeyboardInterrupt" in run_python("-c", script, check=False, timeout=90).stderr
