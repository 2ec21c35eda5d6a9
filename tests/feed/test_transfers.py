"""What an accelerator needs of the feed: few transfers, early, and in the background."""

import threading
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._drivers.runner import Runner
from jaxbatch._feed.launch import Launcher
from jaxbatch._feed.read import Reader
from tests.helpers import KEY, assert_same, compilations, device, memmap, mesh, named, stack

pytestmark = pytest.mark.usefixtures("accelerator")

SHARDINGS = {
    "none": lambda: None,
    "device": lambda: device(3),
    "per-device": lambda: jb.PerDevice(jax.devices()[:4]),
    "explicit": lambda: named(mesh("EE"), "data"),
    "auto": lambda: named(mesh("AA"), "data"),
    "mixed": lambda: named(mesh("EA", (2, 2)), ("data", "model")),
}
SHAPES = [(), (1,), (3,), (2, 1, 5), (0,)]
every_sharding = pytest.mark.parametrize("layout", SHARDINGS)


class Transfer(NamedTuple):
    array: np.ndarray
    thread: threading.Thread


@pytest.fixture
def transfers(monkeypatch):
    """Every NumPy array that is given to `device_put`, but for the scalars of a new program."""
    seen, device_put = [], jax.device_put

    def watched(tree, *arguments, **options):
        placed = device_put(tree, *arguments, **options)
        for leaf in jax.tree.leaves(tree):
            if isinstance(leaf, np.ndarray) and leaf.ndim:
                seen.append(Transfer(leaf, threading.current_thread()))
        return placed

    monkeypatch.setattr(jax, "device_put", watched)
    return seen


def table(rows, columns=40):
    dtypes = np.int32, np.float32
    return {f"c{i:02}": np.arange(rows, dtype=dtypes[i % 2]) + i for i in range(columns)}


def collect(carry, batch):
    return carry, batch


@every_sharding
@pytest.mark.parametrize("kind", ["arrays", "records"])
def test_40_columns_of_two_dtypes_make_two_transfers(layout, kind, transfers):
    size = 8192 if kind == "arrays" else 64
    columns, sharding = table(3 * size), SHARDINGS[layout]()
    data = jb.Records(columns) if kind == "records" else columns
    loader = jb.Loader(KEY, data, size, sharding=sharding)
    transfers.clear()
    batches = list(loader)
    blocks = 3 if kind == "records" else 1
    assert (
        sorted(str(x.array.dtype) for x in transfers) == ["float32"] * blocks + ["int32"] * blocks
    )
    assert threading.current_thread() not in {x.thread for x in transfers}
    for step, batch in enumerate(batches):
        expected = jb.shard(jb.batch_at(KEY, columns, size, step), sharding)
        assert_same(batch, expected)
        assert batch["c07"].sharding == expected["c07"].sharding


def test_a_scan_sends_a_table_in_two_transfers_and_one_for_its_steps(transfers):
    columns = table(3 * 8192)
    _, batches = jb.scan(collect, None, KEY, columns, 8192)
    assert sorted(str(x.array.dtype) for x in transfers) == ["float32", "int32", "uint32"]
    assert_same(batches, jb.epoch_batches(KEY, columns, 8192))


@every_sharding
def test_small_leaves_of_any_shape_travel_together(layout, transfers):
    rng = np.random.default_rng(0)
    data = {f"x{i}": rng.random((100, *shape), np.float32) for i, shape in enumerate(SHAPES)}
    data["words"] = jb.Ragged.from_list([np.ones(i % 4, np.float32) for i in range(100)])
    data["flag"] = rng.random(100) < 0.5
    sharding = SHARDINGS[layout]()
    loader = jb.Loader(KEY, data, 8, sharding=sharding, remainder="pad")
    transfers.clear()
    batches = list(loader)
    assert len(transfers) <= 4  # floats, booleans, the batch's mask, and an empty leaf
    expected = [jb.batch_at(KEY, data, 8, step, remainder="pad") for step in range(13)]
    assert_same(batches, [jb.shard(batch, sharding) for batch in expected])


@pytest.mark.devices(8)
@pytest.mark.parametrize("kinds", ["EE", "AA"])
def test_unpacking_on_a_mesh_communicates_nothing(kinds):
    rows = named(mesh(kinds), "data")
    data = {"x": np.ones((64, 3), np.float32), "y": np.ones(64, np.float32)}
    program = jax.jit(lambda: jb.batch_at(KEY, data, 16, 0, sharding=rows), out_shardings=rows)
    text = program.lower().compile().as_text()
    assert not any(name in text for name in ("all-gather", "all-reduce", "all-to-all", "permute"))


def slow_rows(_, row):
    time.sleep(0.005)  # So reading is behind, and nothing is sent early by luck.
    return np.full(16, row, np.int32)


def add_nothing(key, example):
    return example + 0


@every_sharding
@pytest.mark.parametrize("transform", [None, add_nothing])
def test_a_batch_is_sent_before_the_step_ahead_of_it_is_launched(layout, transform, transfers):
    data, sharding = jb.Records(range(48), map=slow_rows), SHARDINGS[layout]()
    loader = jb.Loader(None, data, 4, sharding=sharding, transform=transform)
    newest = []
    for _ in loader:
        newest.append(max(int(x.array.max()) for x in transfers if x.array.size >= 64) // 4)
    # The first batch does not wait for the second, and the last has none behind it.
    assert all(sent > step for step, sent in list(enumerate(newest))[1:-1])
    assert threading.current_thread() not in {x.thread for x in transfers}


def test_a_scan_sends_a_block_before_it_launches_the_one_ahead(transfers, monkeypatch):
    def run(*arguments):
        newest.append(max(int(x.array.max()) for x in transfers if x.array.size >= 64) // 4)
        return launch(*arguments)

    newest, launch = [], Runner.run
    monkeypatch.setattr(Runner, "run", run)
    jb.scan(collect, None, None, jb.Records(range(48), map=slow_rows), 4)
    assert len(newest) == 12 and all(sent > step for step, sent in list(enumerate(newest))[1:-1])


@every_sharding
def test_large_batches_need_no_program(layout, transfers):
    data = {"x": np.ones((64, 2**18), np.float32), "y": np.arange(64, dtype=np.int32)}
    loader = jb.Loader(KEY, data, 16, sharding=SHARDINGS[layout]())
    with compilations() as compiled:
        assert len(list(loader)) == 4
    assert (compiled, len(transfers)) == ([], 8)


def test_prefetch_to_device_transfers_in_its_thread(transfers):
    batches = [np.full(8, i, np.int32) for i in range(5)]
    assert_same(list(jb.prefetch_to_device(batches, sharding=device(1))), batches)
    assert len(transfers) == 5 and threading.current_thread() not in {x.thread for x in transfers}


@pytest.mark.devices(3)
@pytest.mark.parametrize("width", [1, 2**20], ids=["small", "large"])
def test_a_transfer_goes_to_the_callers_default_device(width):
    stream = jb.Loader(KEY, np.ones((64, width), np.float32), 4).stream()
    with jax.default_device(device(2)):
        assert {batch.device for _, batch in zip(range(40), stream, strict=False)} == {device(2)}
    assert [next(stream) for _ in range(40)][-1].device == device(0)


def test_a_transfer_has_the_callers_x64_and_follows_a_change():
    data = jb.Records([2**40 if i < 4 else i for i in range(12)])
    stream = jb.Loader(None, data, 2).stream()
    with jax.enable_x64(True):
        assert [next(stream).tolist() for _ in range(2)] == [[2**40] * 2] * 2
    with jax.enable_x64(False):
        batch = next(stream)
    assert (batch.dtype, batch.tolist()) == (np.int32, [4, 5])


def test_prefetch_to_device_transfers_under_the_callers_guard():
    guarded = pytest.raises(Exception, match="Disallowed host-to-device")
    with jax.transfer_guard("disallow_explicit"), guarded:
        next(jb.prefetch_to_device([np.ones(4)], sharding=device(0)))


@pytest.mark.parametrize("guard", ["disallow", "disallow_explicit"])
def test_a_loaders_own_transfers_pass_any_guard(guard):
    loader = jb.Loader(KEY, table(64, 4), 8, remainder="pad")
    with jax.transfer_guard(guard):
        assert len(list(loader)) == 8


def test_threads_have_the_callers_settings():
    def draw(_, row):
        return jax.random.uniform(jax.random.key(row), (3,))

    data = jb.Records(range(4), map=draw)
    seen = []
    for is_on in False, True:
        with jax.threefry_partitionable(is_on):
            seen.append(stack(jb.Loader(None, data, 4))[0])
            assert_same(seen[-1], jnp.stack([draw(None, row) for row in range(4)]))
    assert (seen[0] != seen[1]).all()


def noisy(key, example):
    return jnp.tanh(example * 1.1 + jax.random.normal(key, example.shape, example.dtype)) / 3


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_a_transform_is_launched_for_many_steps_and_rounds_alike_wherever_a_run_begins(
    place, monkeypatch
):
    launches, launch = [], Launcher._launch
    monkeypatch.setattr(Launcher, "_launch", lambda *a: launches.append(1) or launch(*a))
    data = place(np.random.default_rng(0).random((448, 37), np.float32))
    loader = jb.Loader(KEY, data, 7, transform=noisy)
    whole = list(loader)
    assert (len(whole), len(launches)) == (64, 2)
    for start in 5, 63:
        loader.seek(start)
        assert_same(loader.peek(), whole[start])
        assert_same(list(loader.stream(64 - start)), whole[start:])
    np.testing.assert_allclose(whole[9], jb.batch_at(KEY, data, 7, 9, transform=noisy), atol=1e-6)


def threads_that_read(monkeypatch):
    """Each read lingers, so that one thread cannot make them all."""
    seen, original = set(), Reader.reading

    def watched(*arguments):
        seen.add(threading.current_thread())
        time.sleep(0.05)
        return original(*arguments)

    monkeypatch.setattr(Reader, "reading", watched)
    return seen


IMAGES = np.arange(128 * 2**16, dtype=np.int32).reshape(128, 2**16)
LARGE = {
    "memory": lambda _: IMAGES,
    "strided": lambda _: IMAGES[::-1, ::-1],
    "64 bits": lambda _: IMAGES.astype(np.int64),
    "a file": lambda folder: memmap(folder, IMAGES),
    "a split": lambda folder: jb.split(KEY, memmap(folder, IMAGES), [1.0])[0],
    "two files": lambda x: jb.concat([memmap(x, IMAGES[:50], "a"), memmap(x, IMAGES[50:], "b")]),
    "windows": lambda _: jb.Windows(IMAGES.ravel(), 2**16),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_batch_is_split_among_threads(kind, tmp_path, monkeypatch):
    data = {"x": LARGE[kind](tmp_path), "y": np.arange(128)}
    expected = jb.batch_at(KEY, data, 128, 0)
    loader = jb.Loader(KEY, data, 128)
    seen = threads_that_read(monkeypatch)
    assert_same(list(loader), [expected])
    assert len(seen) >= 3


@pytest.mark.parametrize(
    ("options", "cores", "is_split"),
    [({}, 16, True), ({}, 2, False), ({"workers": 1}, 16, False), ({"prefetch": 0}, 16, False)],
)
def test_a_table_is_split_by_columns_if_cores_are_free(options, cores, is_split, monkeypatch):
    monkeypatch.setattr("jaxbatch._feed.tuning.usable_cores", lambda: cores)
    columns = table(2 * 32768, 16)
    loader = jb.Loader(KEY, columns, 32768, **options)
    seen = threads_that_read(monkeypatch)
    batches = stack(loader)
    assert (len(seen) > 1) == is_split
    assert_same(batches, jb.epoch_batches(KEY, columns, 32768))


def test_a_value_that_does_not_fit_is_found_in_a_split_batch():
    data = IMAGES.astype(np.int64).repeat(3, axis=0)  # It is too large to be checked ahead.
    data[200, 5] = 2**40
    with jax.enable_x64(False):
        loader = jb.Loader(None, data, 128)
        with pytest.raises(ValueError, match=r"row 200\b"):
            list(loader)
    assert loader.step == 1


def test_user_code_has_one_thread_and_sees_the_rows_in_order():
    def visit(_, row):
        visits.append((threading.current_thread(), row))
        return row

    visits = []
    list(jb.Loader(None, {"x": IMAGES, "y": jb.Records(range(128), map=visit)}, 64, prefetch=4))
    threads, rows = zip(*visits, strict=True)
    assert (len(set(threads)), rows) == (1, tuple(range(128)))
