"""Compiled epochs against other compiled loops, their memory, and the cost of a progress bar."""

import collections
import contextlib
import functools
import io
import itertools
import subprocess
import sys

import jax
import numpy as np

import jaxbatch as jb
from benchmarks import peers
from benchmarks.timing import available, compare, peak_added, timed
from benchmarks.training import training
from benchmarks.workloads import NAMES, new_model, sgd_step, workload

KEY = jax.random.key(0)
LONGEST_EPOCH = 2  # seconds


def ours(work, model, **options):
    data = jax.device_put(work.data)
    return lambda: jb.scan(sgd_step, model, KEY, data, work.batch_size, **options)


def by_hand(work, model):
    @jax.jit
    def epoch(model, key, data):
        order = jax.random.permutation(key, work.rows)
        table = order[: work.steps * work.batch_size].reshape(work.steps, -1)
        return jax.lax.scan(
            lambda m, rows: sgd_step(m, jax.tree.map(lambda x: x[rows], data)), model, table
        )

    return functools.partial(epoch, model, KEY, jax.device_put(work.data))


def numpy_table(work, model):
    """The strongest by hand: NumPy shuffles, and `lax.scan` gathers without checking bounds."""

    @jax.jit
    def epoch(model, table, data):
        def gather(rows):
            options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
            return jax.tree.map(lambda x: x.at[rows].get(**options), data)

        return jax.lax.scan(lambda m, rows: sgd_step(m, gather(rows)), model, table)

    data = jax.device_put(work.data)
    return lambda: epoch(model, peers.shuffled_table(work).astype(np.int32), data)


def no_shuffle(work, model):
    """The limit: `lax.scan` over the data as it lies."""
    count = work.steps * work.batch_size
    batches = {n: x[:count].reshape(work.steps, -1, *x.shape[1:]) for n, x in work.data.items()}
    return functools.partial(
        jax.jit(functools.partial(jax.lax.scan, sgd_step)), model, jax.device_put(batches)
    )


def datarax(work, model):
    return functools.partial(
        peers.datarax_pipeline(work).scan, sgd_step, length=work.steps, init_carry=model
    )


def cyreal(work, model):
    loader, state = peers.cyreal_loader(work)

    @jax.jit
    def four_steps(state):
        return jax.lax.scan(lambda state, _: loader.next(state)[1::-1], state, length=4)

    # A compiled epoch cannot be interrupted, so see first whether it would end in time.
    estimate = compare({"": timed(lambda: four_steps(state))}, 1)[""] / 4 * work.steps
    if estimate > LONGEST_EPOCH:
        raise TimeoutError(f"an epoch would take about {estimate:.0f} s")
    epoch = jax.jit(
        lambda state, model: loader.scan_epoch(state, model, lambda m, b, _: sgd_step(m, b))
    )
    return functools.partial(epoch, state, model)


def quietly(function):
    def run():
        with contextlib.redirect_stderr(io.StringIO()):
            return function()

    return run


def memory_added(megabytes, place):
    """To the peak of a fresh process, by a scan whose weights are half carried and half frozen."""
    rows = megabytes * 2**20 // 2 // 1024
    weights, frozen = jax.block_until_ready([jax.numpy.ones((rows, 256)) + i for i in range(2)])
    data = {"device": jax.device_put, "host": np.asarray}[place](
        np.arange(64 * 1009, dtype=np.int32)
    )

    def step(weights, batch, frozen):
        return weights.at[batch % rows].add(-0.1 * frozen[batch % rows]), None

    def train(weights, frozen):
        return jax.block_until_ready(
            jb.scan(step, weights, KEY, data, 64, args=(frozen,), donate=True)
        )

    train(weights[:8], frozen[:8])  # the compiler's own memory is not the scan's
    return peak_added(lambda: train(weights, frozen))


def run(options, report):
    costs = {}
    loops = {
        "NumPy's table": numpy_table,
        "`jax.random.permutation`": by_hand,
        "datarax": datarax,
        "cyreal": cyreal,
    }
    rivals = loops | {"no shuffle": no_shuffle}
    for name in NAMES:
        work = workload(name, options.scale)
        model = new_model(work, hidden=[32])
        epochs = {"jaxbatch": ours(work, model)} | available(rivals, work, model)
        cost = compare({who: timed(f) for who, f in epochs.items()}, options.rounds)
        costs[name] = {who: seconds / work.steps for who, seconds in cost.items()}
        fastest = min(cost[who] for who in loops if who in cost)
        report.ratio(
            f"`scan`, {name}: speed over the fastest compiled loop",
            fastest / cost["jaxbatch"],
            at_least=1,
        )
        report.ratio(
            f"`scan`, {name}: time over no shuffle",
            cost["jaxbatch"] / cost["no shuffle"],
            at_most=1.5,
        )
    report.by_workload("Microseconds per compiled step", ["jaxbatch", *rivals], costs)

    for place in ("device", "host") if sys.platform == "linux" else ():
        added = float(
            subprocess.check_output([sys.executable, "-m", "benchmarks.scans", "200", place])
        )
        report.ratio(
            f"`scan`, 200 MB of weights, data on {place}: memory added",
            added,
            at_most=40,
            unit=" MB",
        )

    work = workload("small rows", options.scale)
    orders = {"ours": jb.permutation, "theirs": jax.random.permutation}
    cost = compare(
        {n: timed(functools.partial(f, KEY, work.rows)) for n, f in orders.items()}, options.rounds
    )
    report.ratio(
        "`permutation` of 1M: speed over `jax.random.permutation`",
        cost["theirs"] / cost["ours"],
        at_least=30,
    )

    model, data = new_model(work, hidden=[32]), jax.device_put(work.data)

    def loader(progress):
        batches = jb.Loader(KEY, data, work.batch_size, progress=progress)
        return lambda: collections.deque(map(jax.block_until_ready, batches), maxlen=0)

    drivers = {
        "scan": lambda progress: ours(work, model, epochs=2, progress=progress),
        "Loader": loader,
    }
    for name, driver in drivers.items():
        cost = compare({on: timed(quietly(driver(on))) for on in (False, True)}, 2 * options.rounds)
        report.ratio(
            f"`{name}`, small rows: time with a progress bar over without",
            cost[True] / cost[False],
            at_most=1.1,
        )

    def counting(is_on):
        loader = jb.Loader(KEY, work.data, work.batch_size, sharding="host")
        if not is_on:  # there is no option for this, so the clocks are taken out
            loader._stats.hand_out = itertools.chain.from_iterable
            loader._feed.pipeline.reader.stopwatch.timing = lambda _: contextlib.nullcontext()
        return training(loader.__iter__, model, work.steps, options.limit / 8)

    cost = compare({on: counting(on) for on in (False, True)}, 12 * options.rounds)
    label = "Training, small rows on the host: time with `stats()` over without"
    report.ratio(label, cost[True] / cost[False], at_most=1.02)


if __name__ == "__main__":
    print(memory_added(int(sys.argv[1]), sys.argv[2]))
