"""The waits before training begins: the import, the first batch, resuming, and a `scan` again."""

import os
import subprocess
import sys
import tempfile

import jax
import numpy as np
from flax import nnx

import jaxbatch as jb
from benchmarks import peers
from benchmarks.timing import available, compare, timed
from benchmarks.workloads import Workload

KEY = jax.random.key(0)


def first_batch(build, rows, place):
    """From building a loader to its first batch, with nothing compiled."""
    data = {name: place(np.ones(rows, np.int32)) for name in ("user", "item", "y")}
    run = timed(lambda: next(iter(build(Workload(jax.block_until_ready(data), 256))())))

    def cold():
        jax.clear_caches()
        return run()

    cold()
    return cold


def importing(name, bytecode):
    """The warm-up fills the folder `bytecode`, as installing a package does."""
    script = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    return lambda: float(subprocess.check_output([sys.executable, "-c", script], env=env))


def scanning_again(options, report):
    """What it costs an unchanged `scan` to look at a large model that its step closes over."""
    width = max(2, int(577 * options.scale**0.5))  # 150 layers have 300 arrays and 200 MB.
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(150)))
    bias = model.layers[0].bias[...]
    data = jax.device_put(np.ones(64, np.float32))

    def with_model(carry, batch):
        return carry + batch.sum() + model.layers[0].bias[0], None

    def with_array(carry, batch):
        return carry + batch.sum() + bias[0], None

    def again(step):
        return timed(lambda: jb.scan(step, 0.0, KEY, data, 8))

    cost = compare({step: again(step) for step in (with_model, with_array)}, 10 * options.rounds)
    added = 1e3 * (cost[with_model] - cost[with_array])
    report.ratio("`scan` again: added by a model of 300 arrays", added, at_most=5, unit=" ms")


def run(options, report):
    def ours(work):
        return jb.Loader(KEY, work.data, work.batch_size).__iter__

    few, many = 1000, max(1000, int(10**8 * options.scale))
    cases = [(place, rows) for place in ("device", "host") for rows in (few, many)]
    places = {"device": jax.device_put, "host": np.asarray}
    contenders = {("jaxbatch", p, n): first_batch(ours, n, places[p]) for p, n in cases}
    rivals = {
        ("datarax", p, n): lambda p=p, n=n: first_batch(peers.datarax, n, places[p])
        for p, n in cases
    }
    cost = compare(contenders | available(rivals), options.rounds)
    rows = [
        [who, *(cost[who, *case] * 1e3 if (who, *case) in cost else "not run" for case in cases)]
        for who in ("jaxbatch", "datarax")
    ]
    report.table(
        "Milliseconds to the first batch", ["", *(f"{n:,} rows on {p}" for p, n in cases)], rows
    )
    against = [
        cost["jaxbatch", *case] / cost["datarax", *case]
        for case in cases
        if ("datarax", *case) in cost
    ]
    report.ratio("First batch: time over datarax, at worst", max(against, default=None), at_most=1)
    growth = max(cost["jaxbatch", place, many] / cost["jaxbatch", place, few] for place in places)
    report.ratio("First batch: time for 100M rows over 1,000, at worst", growth, at_most=1.25)

    data = jax.device_put(np.arange(1_000_003, dtype=np.int32))

    def resume(step):
        state = jb.Loader(KEY, data, 256, remainder="wrap", start=step).get_state()

        def restore():
            loader = jb.Loader(KEY, data, 256, remainder="wrap")
            loader.set_state(state)
            return next(iter(loader))

        return timed(restore)

    cost = compare({step: resume(step) for step in (0, 10**9)}, 10 * options.rounds)
    report.ratio("Resuming: time at step 10⁹ over step 0", cost[10**9] / cost[0], at_most=1.1)

    scanning_again(options, report)

    with tempfile.TemporaryDirectory() as bytecode:
        imports = {name: importing(name, bytecode) for name in ("jax", "jaxbatch")}
        cost = compare(imports, 3 * options.rounds)
    report.ratio(
        "`import jaxbatch`: time over `import jax`", cost["jaxbatch"] / cost["jax"], at_most=1.15
    )
