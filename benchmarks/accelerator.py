"""Show how jaxbatch does on whatever device JAX finds. It prints as it goes, for a few minutes.

It checks that the batches equal NumPy's. It then times large batches, a table of 40 columns, `scan`
and JPEGs. Each stands beside batches that were made beforehand, the best loop by hand, and Grain
and PyTorch where they are installed.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import os
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks import by_hand, images, peers
from benchmarks.__main__ import describe_machine
from benchmarks.report import Report, cell
from benchmarks.timing import available, compare, timed
from benchmarks.workloads import Workload, new_model, sgd_step, workload
from jaxbatch._running.machine import usable_cores

SECONDS = 270  # After this, no further measure is begun.
READY, BY_HAND = "made beforehand", "best by hand"


def has(*modules):
    return all(map(importlib.util.find_spec, modules))


def on_every_device():
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "data"), jax.P("data"))


def check(folder, options, report):
    key, n, size = jax.random.key(0), 4099, 8 * jax.local_device_count()
    rng = np.random.default_rng(0)
    data = {"x": rng.random((n, 300), np.float32), "y": np.arange(n), "z": -np.arange(n)}
    for name, array in data.items():
        np.save(folder / f"{name}.npy", array)
    on_disk = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in data}
    samplers = [
        jb.Epochs(n, size, remainder="wrap"),
        jb.Chunks(n, size, lanes=4, chunk=50, remainder="pad"),
        jb.Poisson(n, size, multiple_of=size),
        jb.Weighted(rng.random(n), size),
        jb.Uniform(n, size, filled=n - 7),
        jb.Mixture([n - 99, 99], {0: [1, 1], 1001: [1, 3]}, size, shuffle=True),
        jb.Mixture([jb.Chunks(n - 999, size, lanes=4, chunk=50), jb.Epochs(999, size)], [2, 1]),
    ]
    for i, sampler in enumerate(samplers):
        expected = [jb.batch_at(key, data, sampler, step) for step in range(995, 1005)]
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *expected)
        how = {"start": 995, "sharding": on_every_device() if i % 2 else None}
        for dataset in jax.device_put(data), data if i < 3 else on_disk:
            looped = list(jb.Loader(key, dataset, sampler, **how).stream(10))
            _, scanned = jb.scan(collect, None, key, dataset, sampler, steps=10, **how)
            same = functools.partial(np.testing.assert_array_equal, err_msg=repr(sampler))
            jax.tree.map(same, (looped, scanned), (expected, stacked))
    records = jb.Records(on_disk, map=lambda rng, x: x | {"z": rng.integers(9)})
    expected = [jb.batch_at(key, records, size, step, sharding="host") for step in range(10)]
    for processes in {False, has("loky", "cloudpickle")}:
        with jb.Loader(key, records, size, workers=2, processes=processes) as loader:
            jax.tree.map(np.testing.assert_array_equal, list(loader.stream(10)), expected)
    print(
        "The batches equal NumPy's, for every sampler, driver and place of data tried.", flush=True
    )


def collect(carry, batch):
    return carry, batch


@functools.cache
def busy_step(seconds):
    """A jitted step that multiplies matrices for about that long, and reads the whole batch."""

    def step(repeats, weights, batch):
        read = sum(x.max().astype(np.float32) for x in jax.tree.leaves(batch))
        weights = weights + read * 1e-9
        for _ in range(repeats):
            weights = jnp.tanh(weights @ weights)
        return weights, weights[0, 0]

    for width in 2 ** np.arange(6, 14):
        weights, trial = jnp.eye(int(width)), jax.jit(functools.partial(step, 4))
        each = compare({"": timed(functools.partial(trial, weights, ()))}, 3)[""] / 4
        if each > seconds / 16:
            break
    return jax.jit(functools.partial(step, max(1, round(seconds / each)))), weights


def loop(step, carry, batches, seconds, *, fetches=False, at_least=8):
    """The seconds of a step. The first `at_least` batches do not count: they may be ready."""
    for batch in itertools.islice(batches, at_least):
        carry, _ = step(carry, batch)
    jax.block_until_ready(carry)
    began = time.perf_counter()
    for count, batch in enumerate(batches, 1):
        carry, loss = step(carry, batch)
        if fetches:
            float(loss)
        if count % at_least == 0 and time.perf_counter() - began > seconds:
            jax.block_until_ready(carry)
            return (time.perf_counter() - began) / count


def endless(epoch):
    return (batch for _ in itertools.count() for batch in epoch())


def transferred(batches):
    """A peer's batches, each sent before the step ahead of it is launched."""
    return (batch for batch, _ in itertools.pairwise(map(jax.device_put, batches)))


def from_memory(title, work, step_seconds, best_by_hand, options, report):
    key, size = jax.random.key(0), work.batch_size
    step, weights = busy_step(step_seconds)
    streams = {
        READY: itertools.repeat(jb.Loader(key, work.data, size).peek()),
        "`Loader`": jb.Loader(key, work.data, size).stream(),
        "`Loader`, on a mesh": jb.Loader(key, work.data, size, sharding=on_every_device()).stream(),
        BY_HAND: best_by_hand(work),
    }
    others = available({"Grain": peers.grain, "PyTorch": peers.pytorch}, work)
    streams |= {name: transferred(endless(epoch)) for name, epoch in others.items()}
    contenders = {
        (name, fetches): functools.partial(
            loop, step, weights, batches, options.limit, fetches=fetches
        )
        for name, batches in streams.items()
        for fetches in (False, True)
    }
    cost = compare(contenders, options.rounds)
    rows = [[name, 1e3 * cost[name, False], 1e3 * cost[name, True]] for name in streams]
    report.table(f"{title}: milliseconds a step", ["", "Running ahead", "Fetching each loss"], rows)
    slowest = min(cost[BY_HAND, fetches] / cost["`Loader`", fetches] for fetches in (False, True))
    report.ratio(f"{title}: speed over the best by hand", slowest, at_least=1)
    return cost["`Loader`", False] / cost[READY, False]


def large_batches(folder, options, report):
    size = options.images
    pixels = np.ones((32 * size, 224, 224, 3), np.uint8)
    work = Workload({"x": pixels, "y": np.zeros(len(pixels), np.int32)}, size)
    title = f"{size} images of 224 × 224 × 3"
    over_step = from_memory(title, work, 0.01, by_hand.arrays, options, report)
    report.ratio(f"{title}: time over the step", over_step)


def table(folder, options, report):
    rows, names = max(2**14, int(2**22 * options.scale)), ["y", *(f"c{i}" for i in range(39))]
    data = {name: np.ones(rows, np.int32 if i % 2 else np.float32) for i, name in enumerate(names)}
    title = "8,192 rows of 40 columns"
    over_step = from_memory(title, Workload(data, 8192), 0.001, by_hand.columns, options, report)
    report.ratio(f"{title}: time over the step", over_step, at_most=1.5)


def flip(key, example):
    return example | {"x": jnp.where(jax.random.bernoulli(key), example["x"][::-1], example["x"])}


def small_steps(folder, options, report):
    work, key = workload("images", options.scale), jax.random.key(0)
    data, size, model = jax.device_put(work.data), work.batch_size, new_model(work, hidden=[32])
    step = jax.jit(sgd_step)

    def per_step(function, *arguments, **how):
        run = timed(functools.partial(function, *arguments, **how))
        return lambda: run() / (2 * work.steps)

    def in_python(batches):
        return functools.partial(loop, step, model, batches, options.limit, at_least=64)

    contenders = {}
    for unroll in 1, 8:
        ours = per_step(jb.scan, sgd_step, model, key, data, size, epochs=2, unroll=unroll)
        theirs = by_hand.compiled_epochs(sgd_step, work.rows, size, 2, unroll)
        contenders[f"`scan`, `unroll={unroll}`"] = ours
        contenders[f"`lax.scan` by hand, `unroll={unroll}`"] = per_step(theirs, model, key, data)
    contenders["`scan`, data on host"] = per_step(
        jb.scan, sgd_step, model, key, work.data, size, epochs=2
    )
    contenders[f"Python loop, {READY}"] = in_python(itertools.repeat(jb.take(data, range(size))))
    contenders["`Loader`, data on device"] = in_python(jb.Loader(key, data, size).stream())
    contenders["The same with a `transform`"] = in_python(
        jb.Loader(key, data, size, transform=flip).stream()
    )
    contenders["`Loader`, data on host"] = in_python(jb.Loader(key, work.data, size).stream())
    others = available({"Grain": peers.grain, "PyTorch": peers.pytorch}, work)
    contenders |= {name: in_python(endless(epoch)) for name, epoch in others.items()}
    cost = compare(contenders, options.rounds)
    report.per_batch("A one-layer network on 128 × 784 floats", cost)
    for unroll in "`unroll=1`", "`unroll=8`":
        speed = cost[f"`lax.scan` by hand, {unroll}"] / cost[f"`scan`, {unroll}"]
        report.ratio(f"`scan`, {unroll}: speed over the same by hand", speed, at_least=1)


class Crops:
    """The peers' dataset. With a list of paths to pickle, their workers would start one by one."""

    def __init__(self, folder, count):
        self.folder, self.count = folder, count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        with open(f"{self.folder}/{i:05}.jpg", "rb") as file:
            encoded = file.read()
        return jb.images.random_crop(np.random.default_rng(), encoded, images.SIZE)


def jpegs(folder, options, report):
    """Every contender has our crop. They run one after another, since each needs all the cores."""
    if not has("cv2", "PIL", "sklearn"):
        print("JPEGs are left out: they need OpenCV, Pillow and scikit-learn.")
        return
    size, cores = options.images, usable_cores()
    originals = images.write(folder, 64)
    dataset = Crops(folder / "photos", 64 + 16 * size)
    for i in range(64, len(dataset)):
        os.link(originals[i % 64], folder / f"photos/{i:05}.jpg")
    step, weights = busy_step(0.01)

    def ours(workers, processes):
        files = jb.datasets.load_image_folder(folder)[0]
        crops = jb.Records(files, map=lambda rng, x: jb.images.random_crop(rng, x["image"], 224))
        return jb.Loader(
            jax.random.key(0), crops, size, workers=workers, processes=processes
        ).stream()

    contenders = {
        "threads": lambda workers: ours(workers, False),
        "processes": lambda workers: ours(workers, True),
        "threads by hand": lambda workers: by_hand.records(dataset, size, workers),
        "Grain": lambda n: transferred(images.grain_batches(dataset, True, size, n)),
        "PyTorch": lambda n: transferred(images.torch_batches(dataset, size, n, endless=True)),
    }
    needs = {"processes": "loky", "Grain": "grain", "PyTorch": "torch"}
    contenders = {name: make for name, make in contenders.items() if has(needs.get(name, "jax"))}

    def rate(make, workers):
        if time.monotonic() > options.deadline:
            return None
        with contextlib.closing(make(workers)) as batches:
            return size / loop(step, weights, batches, 4 * options.limit, at_least=2 * workers)

    ready = itertools.repeat(jnp.zeros((size, 224, 224, 3), np.uint8))
    limit = size / loop(step, weights, ready, options.limit)
    header = ["Workers", *contenders]
    report.table(f"JPEGs a second; {cell(limit)} if {READY}", header, [])
    # All the cores come first, in case time runs out.
    for workers in sorted({cores, max(1, cores // 4), 1}, reverse=True):
        rates = {name: rate(make, workers) for name, make in contenders.items()}
        report.row([workers, *(value or "not run" for value in rates.values())])
        fastest = max(rates.get("Grain") or 0, rates.get("PyTorch") or 0)
        for name in ("threads", "processes") if workers == cores else ():
            speed = rates[name] / fastest if fastest and rates.get(name) else None
            report.ratio(f"JPEGs, {name}: speed over Grain and PyTorch", speed, at_least=1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the data, for a dry run")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each figure")
    options, report = parser.parse_args(), Report()
    options.deadline = time.monotonic() + SECONDS
    options.limit = max(0.02, 0.25 * options.scale)
    options.images = max(1, int(32 * options.scale)) * 8
    print(describe_machine(), flush=True)
    for section in check, large_batches, table, small_steps, jpegs:
        if time.monotonic() > options.deadline:
            print(f"There is no time left for {section.__name__.replace('_', ' ')}.")
            continue
        with tempfile.TemporaryDirectory() as folder:
            section(Path(folder), options, report)
    report.table(describe_machine(), ["Measure", "Result", "Target", "Met"], report.ratios)


if __name__ == "__main__":
    main()
