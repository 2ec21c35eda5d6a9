"""A batch is the user's, although its memory is used again."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._core import buffers
from tests.helpers import KEY, assert_same, eventually

psutil = pytest.importorskip("psutil")

WIDTH = 2**15  # A batch of eight rows is 1 MiB.
ROWS = np.arange(64, dtype=np.float32)
DATA = {
    "array": lambda: (np.repeat(ROWS[:, None], 16 * WIDTH, axis=1), {}),
    "thread": lambda: (jb.Records(ROWS, map=filled), {}),
    "threads": lambda: (jb.Records(ROWS, map=filled), {"workers": 3}),
    "processes": lambda: (jb.Records(ROWS, map=filled), {"workers": 2, "processes": True}),
}


def filled(_, row):
    return np.full(WIDTH, row, np.float32)


def rows_of(step):
    return np.asarray(jb.indices_at(KEY, 64, 8, step), np.float32)


def extremes(batch):
    return np.stack([np.min(batch, axis=1), np.max(batch, axis=1)])


@jax.jit
def slowly(batch):
    """It reads the batch late, when the loop has long gone on."""
    spent = jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), jnp.eye(128) * batch[0, 0])
    return jnp.stack([batch.min(1), batch.max(1)]) + spent[0, 1]


donating = jax.jit(lambda batch: batch + 0, donate_argnums=0)


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("feed", ["cpu", "accelerator"])
def test_kept_sliced_donated_and_running_batches_keep_their_values(kind, feed, request):
    request.getfixturevalue(feed)
    data, options = DATA[kind]()
    on_host = {
        "kept": lambda batch: batch,
        "sliced": lambda batch: batch[:, 5:9].T.T,
        "a memoryview": memoryview,
        "put": jax.device_put,
        "running": lambda batch: slowly(batch).T,
    }
    on_device = {
        "kept": lambda batch: batch,
        "viewed": lambda batch: np.asarray(batch)[:, 5:9],
        "donated": donating,
        "running": lambda batch: slowly(batch).T,
    }
    for sharding, uses in ("host", on_host), (None, on_device):
        with jb.Loader(KEY, data, 8, sharding=sharding, **options) as loader:
            kept, stream = {}, loader.stream()
            # Every other batch is dropped, so there is always memory to use again.
            for step, use in enumerate([x for each in uses.values() for x in (each, None)] * 3):
                batch = next(stream)
                if use:
                    kept[step] = use(batch)
                elif sharding == "host":
                    batch[...] = -1
        gc.collect()
        for step, value in kept.items():
            assert_same(extremes(np.asarray(value)), np.stack([rows_of(step)] * 2))


@pytest.mark.parametrize("kind", DATA)
def test_the_memory_of_dropped_batches_is_used_again(kind):
    data, options = DATA[kind]()
    with jb.Loader(KEY, data, 8, sharding="host", **options) as loader:
        addresses, spoilers = set(), []
        for batch in loader.stream(60):
            addresses.add(batch.ctypes.data)
            spoilers.append(np.empty(batch.nbytes + 63, np.uint8))  # It takes what malloc has free.
    assert len(addresses) <= 16


def test_a_pool_grows_and_shrinks(monkeypatch):
    pool = buffers.BufferPool()
    with pool.in_use():
        arrays = [buffers.aligned_empty((2**20,), np.dtype("u1")) for _ in range(35)]
        addresses = {x.ctypes.data for x in arrays}
        assert (len(addresses), {x % 64 for x in addresses}) == (35, {0})
        del arrays
        assert buffers.aligned_empty((2**20 - 99,), np.dtype("u1")).ctypes.data in addresses
        assert len(pool._unused) == 34
        monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0)
        buffers.aligned_empty((2**20,), np.dtype("u1"))
    assert not pool._unused


def shared_bytes():
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(x.size for x in maps if "memfd:jaxbatch" in x.path)


def test_shared_memory_goes_with_the_batches_and_takes_no_descriptor():
    data, options = DATA["processes"]()
    gc.collect()
    with jb.Loader(KEY, data, 8, sharding="host", **options) as loader:
        list(loader)
        descriptors = psutil.Process().num_fds()
        batches = list(loader.stream(200))
        assert shared_bytes() >= 200 * 2**20
        assert psutil.Process().num_fds() <= descriptors
        last = batches[-1]
        del batches
        assert eventually(lambda: shared_bytes() <= 2**20, seconds=60)  # with no loop running
        assert shared_bytes() == 2**20
    assert_same(last[:, 0], rows_of(207))
    del last
    assert shared_bytes() == 0


def test_more_kept_batches_than_a_worker_can_share_are_still_right():
    data = jb.Records(range(1100), map=lambda _, row: np.full(4096, row, np.int32))
    with jb.Loader(None, data, 1, sharding="host", processes=True) as loader:
        batches = list(loader)
    assert [x[0, -1] for x in batches] == list(range(1100))
    assert 1000 * 2**14 <= shared_bytes() < 1100 * 2**14


@pytest.mark.parametrize(
    "build",
    [
        lambda: jb.Records(ROWS, map=filled),
        lambda: jb.Records(ROWS, map=lambda *a: filled(*a).astype(jnp.bfloat16)),
        lambda: jb.Records(ROWS, np.stack, map=filled),
        lambda: jb.Records(ROWS, map=filled, longest=WIDTH + 1),
        lambda: jb.split(KEY, jb.Records(ROWS, map=filled), [1.0])[0],
    ],
    ids=["map", "bfloat16", "collate", "padded", "split"],
)
def test_no_batch_goes_through_the_connection(build, monkeypatch):
    from multiprocessing.connection import Connection

    def counted(*arguments):
        message = receive(*arguments)
        sizes.append(message.getbuffer().nbytes)
        return message

    sizes, receive = [], Connection._recv_bytes
    monkeypatch.setattr(Connection, "_recv_bytes", counted)
    with jb.Loader(KEY, build(), 8, sharding="host", processes=True) as loader:
        assert_same(list(loader), list(jb.Loader(KEY, build(), 8, sharding="host")))
    assert len(sizes) >= 8 and max(sizes) < 4096


def test_a_record_is_copied_once():
    row = np.ones(2**18, np.float32)
    for data in jb.Records([row] * 32), jb.Records(range(32), map=lambda *_: {"x": row}):
        jb.take(data, [0])
        tracemalloc.start()
        jb.take(data, range(32))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.1 * 32 * row.nbytes
