"""Sampler × driver × place of data × sharding × transform, against a plain reference."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests import reference
from tests.helpers import KEY, assert_same, device, memmap, mesh, named, stack
from tests.samplers.cases import LENGTHS, SAMPLERS, N, buckets_of
from tests.sources import cases

SEQUENCES = [np.arange(n, dtype=np.int32) + 100 * i for i, n in enumerate(LENGTHS)]
X = np.arange(N * 6, dtype=np.float32).reshape(N, 6)
TOKENS = np.arange(2 * N + 1, dtype=np.int32)
PARTS = min(4, jax.device_count())

SHARDINGS = {
    "none": lambda: None,
    "device": lambda: device(3),
    "per-device": lambda: jb.PerDevice(jax.devices()[:PARTS]),
    "explicit": lambda: named(mesh("EE"), "data"),
    "auto": lambda: named(mesh("AA"), "data"),
    "mixed": lambda: named(mesh("EA", (2, 2)), ("data", "model")),
    "replicated": lambda: named(mesh("E")),
}
PLACES = [
    "host",
    "disk",
    "device",
    "other-device",
    "replicated",
    "rows",
    "both",
    "views",
    "device-views",
    "records",
    "chunked",
]
DRIVERS = ["loader", "scan", "jit-scan", "batch_at", "jit-batch_at", "epoch_batches", "take"]


def history(x):
    return jb.around({"x": x}, {"x": [-1, 0, 2]}, groups=np.arange(N) // 5, edges="repeat")["x"]


def packed(x, **options):
    """Two examples fill a row, and the second one's index is moved past the first."""
    nodes = jb.Ragged(x, np.arange(2 * N + 1) * 3)
    edges = jb.Ragged(np.ones(2 * N, np.int32), np.arange(2 * N + 1))
    graphs = {"nodes": nodes, "edges": edges}
    rows = jb.pack(graphs, {"nodes": 7, "edges": 3}, shift={"edges": "nodes"}, **options)
    return rows["nodes"]["tokens"], rows["edges"]["tokens"]


def dataset(place, sharding, directory):
    ragged = jb.Ragged.from_list(SEQUENCES)
    data = {"x": X, "tokens": ragged, "window": jb.Windows(TOKENS, 3, 2)}
    data |= {"history": history(X), "graph": packed(X.ravel())}
    on = getattr(sharding, "mesh", mesh("A"))
    if place == "disk":
        x, values, tokens = (
            memmap(directory, array, str(i)) for i, array in enumerate([X, ragged.values, TOKENS])
        )
        return {
            "x": x,
            "tokens": jb.Ragged(values, ragged.offsets),
            "window": jb.Windows(tokens, 3, 2),
            "history": history(x),
            "graph": packed(x.ravel(), lazy=True),
        }
    return {
        "views": lambda: reassembled(dataset("disk", sharding, directory)),
        "device-views": lambda: reassembled(jax.device_put(data)),
        "records": lambda: {
            "x": reassembled(jb.Records(list(X))),
            "tokens": jb.Records(SEQUENCES, longest=LENGTHS.max()),
            "window": jb.Records(data["window"]),
            "history": reassembled(history(jb.Records(list(X)))),
            "graph": data["graph"],
        },
        "chunked": lambda: {
            "x": cases.zarr(X, directory / "x"),
            "tokens": cases.parquet(SEQUENCES, directory / "tokens", longest={"x": LENGTHS.max()}),
            "window": jb.Windows(cases.hdf5(TOKENS, directory / "window"), 3, 2),
            "history": history(cases.hdf5(X, directory / "history")),
            "graph": packed(cases.hdf5(X.ravel(), directory / "graph"), lazy=True),
        },
        "host": lambda: data,
        "device": lambda: jax.device_put(data),
        "other-device": lambda: jax.device_put(data, device(3)),
        "replicated": lambda: jax.device_put(data, named(on)),
        "rows": lambda: jb.shard_data(data, named(on, "data")),
        "both": lambda: data | {"x": jnp.asarray(X)},
    }[place]()


def reassembled(data):
    """The same rows, through `subset` and `concat`. Their windows overlap, so `split` refuses."""
    rows = jb.split(KEY, np.arange(N), [0.3, 0.7])
    parts = [jb.subset(data, some) for some in rows]
    return jb.subset(jb.concat(parts), np.argsort(np.concatenate(rows)))


def tag(key, example):
    return example | {"key": jax.random.key_data(key)}


def expected_batch(sampler, step, transform, per_device):
    indices = jax.device_get(jb.indices_at(KEY, N, sampler, step))
    rows, mask = indices if sampler.masked else (indices, None)
    length = LENGTHS.max()
    if (buckets := buckets_of(sampler)) and rows[0] < buckets.num_examples:
        lengths = LENGTHS[: buckets.num_examples]
        bucket = np.digitize(lengths, buckets.boundaries)
        length = lengths[bucket == bucket[rows[0]]].max()
    batch = {
        "x": X[rows],
        "tokens": reference.pad(SEQUENCES, rows, length, True if mask is None else mask),
        "window": np.stack([TOKENS[2 * row : 2 * row + 3] for row in rows]),
    }
    steps = rows[:, None] + np.array([-1, 0, 2])
    near = steps.clip(rows[:, None] // 5 * 5, np.minimum(rows[:, None] // 5 * 5 + 4, N - 1))
    batch["history"] = jb.Masked(X[near], (near == steps) & (mask is None or mask[:, None]))
    batch["graph"] = np.pad(X[rows], [(0, 0), (0, 1)]), np.tile([1, 4, 6], (len(rows), 1))
    if transform:
        keys = [reference.words(KEY, 0xBA7C0002, step, slot) for slot in range(len(rows))]
        batch["key"] = np.array(keys, np.uint32)
    batch = batch if mask is None else jb.Masked(batch, mask)
    return (
        jax.tree.map(lambda x: x.reshape(PARTS, -1, *x.shape[1:]), batch) if per_device else batch
    )


def checksum(batch):
    """One number per leaf, which depends on every value and on where it is."""

    def one(x):
        weights = np.arange(1, x.size + 1, dtype=np.uint32).reshape(x.shape) ** 2
        return ((x.astype(np.uint32) + np.uint32(1)) * weights).sum(dtype=np.uint32)

    return jax.tree.map(one, batch)


def deliver(driver, data, sampler, steps, sharding, transform):
    options = {"sharding": sharding, "transform": transform}

    def scan(key, data, sampler):
        run = lambda _, batch: (None, checksum(batch))  # noqa: E731
        return jb.scan(run, None, key, data, sampler, epoch=1, **options)[1]

    def at(data, step):
        return jb.batch_at(KEY, data, sampler, step, **options)

    if driver.endswith("scan"):
        return (jax.jit(scan) if driver == "jit-scan" else scan)(KEY, data, sampler)
    if driver == "loader":
        return list(jb.Loader(KEY, data, sampler, start=steps[0], **options))
    if driver == "epoch_batches":
        return jb.epoch_batches(KEY, data, sampler, epoch=1, **options)
    if driver == "take":
        return [jb.take(data, jb.indices_at(KEY, N, sampler, s), sharding=sharding) for s in steps]
    function = jax.jit(at) if driver == "jit-batch_at" else at
    return [function(data, step) for step in steps]


def combinations():
    """A seeded sample, in which every value of every factor occurs. CROSS_CASES enlarges it."""
    rng, count = random.Random(0), int(os.environ.get("CROSS_CASES", "99"))
    factors = [list(SAMPLERS), DRIVERS, PLACES, list(SHARDINGS), [False, True]]
    return list(zip(*(rng.sample(f * -(-count // len(f)), count) for f in factors), strict=True))


@pytest.mark.parametrize(("name", "driver", "place", "layout", "transform"), combinations())
def test_works_or_is_refused_with_a_reason(name, driver, place, layout, transform, tmp_path):
    sampler, sharding = SAMPLERS[name], SHARDINGS[layout]()
    if driver == "take" and buckets_of(sampler):
        driver = "batch_at"  # row numbers alone do not say how far to pad
    transform = tag if transform and driver != "take" else None
    on_mesh = place in ("replicated", "rows")
    elsewhere = place == "other-device" or (on_mesh and not hasattr(sharding, "mesh"))
    if driver.startswith("jit") and sharding is not None and elsewhere:
        place = "device"  # jit itself refuses arguments that are committed to other devices
    if driver.startswith("jit") and place in ("disk", "views", "records", "chunked"):
        place = "host"  # as an argument of jit, a memory map is an array like any other
    data = dataset(place, sharding, tmp_path)
    steps = range(sampler.num_steps(1), sampler.num_steps(2))

    def run():
        return deliver(driver, data, sampler, steps, sharding, transform)

    divides = layout in ("none", "device", "replicated") or not name.endswith("keep")
    divides |= jax.device_count() == 1
    one_shape = len(sampler.shapes) == 1 or driver not in ("jit-batch_at", "epoch_batches")
    if not (divides and one_shape):
        with pytest.raises(ValueError, match="divide|one shape"):
            run()
        return
    expected = [expected_batch(sampler, s, transform, layout == "per-device") for s in steps]
    if driver.endswith("scan"):
        expected = stack(map(checksum, expected))
    actual = run()
    assert_same(actual, stack(expected) if driver == "epoch_batches" else expected)
    if hasattr(sharding, "mesh") and driver in ("loader", "batch_at", "take"):
        assert all(leaf.sharding == sharding for leaf in jax.tree.leaves(actual))


@pytest.mark.parametrize("name", SAMPLERS)
def test_entries_stay_on_the_host_under_every_sampler(name, tmp_path):
    sampler, rng = SAMPLERS[name], random.Random(name)
    steps = range(sampler.num_steps(1), sampler.num_steps(2))
    data = dataset(rng.choice(PLACES), None, tmp_path)
    stays = rng.choice(sorted(data))
    some = dict.fromkeys([*data, "key"]) | {stays: "host"}
    for sharding, transform in ("host", None), (some, tag):
        actual = deliver("loader", data, sampler, steps, sharding, transform)
        assert_same(actual, [expected_batch(sampler, s, transform, False) for s in steps])
        entries = actual[0].data if sampler.masked else actual[0]
        assert {type(x) for x in jax.tree.leaves(entries[stays])} == {np.ndarray}
