"""Check and time jaxbatch on whatever device JAX finds. It needs no peer, and a few minutes.

It checks that the batches equal NumPy's. It then prints the share of a 5 ms step that is spent
waiting for data, what `Loader.stats()` says of that, and the speed of training against a loop by
hand.
"""

import argparse
import functools
import importlib.util
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks import training
from benchmarks.__main__ import describe_machine
from benchmarks.peers import PEERS
from benchmarks.report import Report
from benchmarks.timing import compare, timed
from benchmarks.workloads import workload

KEY, STEP_SECONDS, WIDTH = jax.random.key(0), 5e-3, 256


def places(data, folder):
    for name, array in data.items():
        np.save(folder / f"{name}.npy", array)
    on_disk = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in data}
    return {"device": jax.device_put(data), "host": data, "disk": on_disk}


def flipped(rng, record):
    return record | {"x": record["x"][::-1] if rng.random() < 0.5 else record["x"]}


def by_workers(data):
    """The data as `Records` with a random `map`, and the options of each way to read those."""
    records = jb.Records(data, map=flipped)
    ways = {"records, 4 threads": {"workers": 4}}
    if all(map(importlib.util.find_spec, ["loky", "cloudpickle", "psutil"])):
        ways["records, 4 processes"] = {"workers": 4, "processes": True}
    return records, ways


def collect(carry, batch):
    return carry, batch


def check(folder):
    n, rng = 4099, np.random.default_rng(0)
    data = {"x": rng.random((n, 300), np.float32), "y": np.arange(n, dtype=np.int32)}
    size = 8 * jax.local_device_count()
    samplers = [
        jb.Epochs(n, size, remainder="wrap"),
        jb.Chunks(n, size, lanes=4, chunk=50, remainder="pad"),
        jb.Poisson(n, size, multiple_of=size),
        jb.Weighted(rng.random(n), size),
        jb.Mixture([n - 99, 99], {0: [1, 1], 1001: [1, 3]}, size, shuffle=True),
        jb.Mixture([jb.Chunks(n - 999, size, lanes=4, chunk=50), jb.Epochs(999, size)], [2, 1]),
    ]
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "data"), jax.P("data"))
    datasets = places(data, folder)
    for place, dataset in datasets.items():
        for i, sampler in enumerate(samplers):
            options = {"start": 995, "sharding": rows if i % 2 else None}
            expected = [jb.batch_at(KEY, data, sampler, step) for step in range(995, 1005)]
            looped = list(jb.Loader(KEY, dataset, sampler, **options).stream(10))
            _, scanned = jb.scan(collect, None, KEY, dataset, sampler, steps=10, **options)
            stacked = jax.tree.map(lambda *xs: np.stack(xs), *expected)
            same = functools.partial(np.testing.assert_array_equal, err_msg=f"{sampler} on {place}")
            jax.tree.map(same, (looped, scanned), (expected, stacked))
    records, ways = by_workers(datasets["disk"])
    expected = [jb.batch_at(KEY, records, size, step, sharding="host") for step in range(10)]
    for options in ways.values():
        with jb.Loader(KEY, records, size, sharding=rows, **options) as loader:
            jax.tree.map(np.testing.assert_array_equal, list(loader.stream(10)), expected)
    print("The batches equal NumPy's, for every sampler tried, driver and place of data.")


def busy_step():
    """A step of about 5 ms on this device, which reads the whole batch."""

    def step(repeats, weights, batch):
        square = jax.lax.fori_loop(0, repeats, lambda _, w: jnp.tanh(w @ w), weights, unroll=8)
        # This depends on the weights, or XLA would hoist it out of a loop over one batch.
        return square + jnp.maximum(batch["x"], square[0, 0]).mean() * 1e-9, None

    weights, batch = jnp.eye(WIDTH), {"x": jnp.ones(1)}
    trial = jax.jit(functools.partial(step, 64))
    seconds = compare({"": timed(lambda: trial(weights, batch))}, 5)[""] / 64
    return functools.partial(step, max(1, round(STEP_SECONDS / seconds))), weights


def waiting(folder, options, report):
    work, (step, weights) = workload("colour images", options.scale), busy_step()
    steps, jitted = max(8, int(400 * options.scale)), jax.jit(step)
    ready = jax.device_put({name: x[: work.batch_size] for name, x in work.data.items()})

    def loop(batches):
        return functools.reduce(lambda w, batch: jitted(w, batch)[0], batches, weights)

    compiled = jax.jit(lambda w, batch: jax.lax.scan(lambda w, _: step(w, batch), w, length=steps))
    contenders = {
        ("Loader", None): timed(lambda: loop([ready] * steps)),
        ("scan", None): timed(lambda: compiled(weights, ready)),
    }
    datasets = places(work.data, folder)
    records, ways = by_workers(datasets["disk"])
    sources = {f"data on {place}": (data, {}) for place, data in datasets.items()}
    sources |= {name: (records, way) for name, way in ways.items()}
    loaders = {
        n: jb.Loader(KEY, data, work.batch_size, **way) for n, (data, way) in sources.items()
    }
    stats = {}

    def run_loader(name):
        before = loaders[name].stats()
        result = loop(loaders[name].stream(steps))
        stats[name] = before, loaders[name].stats()
        return result

    for name, (data, way) in sources.items():
        contenders["Loader", name] = timed(functools.partial(run_loader, name))
        if not way:
            contenders["scan", name] = timed(
                functools.partial(jb.scan, step, weights, KEY, data, work.batch_size, steps=steps)
            )
    cost = compare(contenders, options.rounds)
    for driver, name in sorted(key for key in cost if key[1]):
        idle = cost[driver, None]
        label = f"`{driver}`, {name}, steps of {idle / steps * 1e3:.1f} ms: waiting"
        report.ratio(label, 100 * (1 - idle / cost[driver, name]), at_most=1, unit="%")
    header = ["", "ms in the loop", "ms waiting", "ms reading", "waiting share, %"]
    table = [[name, *per_step(*stats[name])] for name in loaders]
    report.table("`Loader.stats()` for a step of the last round", header, table)
    for loader in loaders.values():
        loader.close()


def per_step(before, after):
    def seconds(stats):
        reading = sum(stats["reading_seconds"].values())
        return np.array([stats["seconds"], stats["waiting_seconds"], reading])

    each = (seconds(after) - seconds(before)) * 1e3 / (after["batches"] - before["batches"])
    return [*each.tolist(), float(100 * each[1] / each[0])]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the data, for a dry run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(limit=0.5, chart=None)
    options, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        check(Path(first))
        waiting(Path(second), options, report)
    training.run(options, report, {training.BY_HAND: PEERS[training.BY_HAND]})
    report.table(describe_machine(), ["Measure", "Result", "Target", "Met"], report.ratios)


if __name__ == "__main__":
    main()
