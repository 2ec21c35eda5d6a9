"""Compiled epochs of a linear model, the order alone, and the cost of a progress bar."""

import collections
import contextlib
import functools
import io

import jax

import jaxbatch as jb
from benchmarks import peers
from benchmarks.timing import available, compare, timed
from benchmarks.workloads import NAMES, new_model, sgd_step, workload

KEY = jax.random.key(0)
LONGEST_EPOCH = 5  # seconds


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


def order_for_free(work, model):
    """The limit: the same loop over a table of row numbers that was made beforehand."""

    @jax.jit
    def epoch(model, table, data):
        def gather(rows):
            return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), data)

        return jax.lax.scan(lambda m, rows: sgd_step(m, gather(rows)), model, table)

    table = jb.permutation_table(KEY, work.rows, work.batch_size)
    return functools.partial(epoch, model, table, jax.device_put(work.data))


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


def run(options, report):
    costs, rivals = {}, {"hand-written": by_hand, "datarax": datarax, "cyreal": cyreal}
    rivals["a table made beforehand"] = order_for_free
    for name in NAMES:
        work = workload(name, options.scale)
        model = new_model(work)
        epochs = {"jaxbatch": ours(work, model)} | available(rivals, work, model)
        costs[name] = cost = compare({who: timed(f) for who, f in epochs.items()}, options.rounds)
        speed = {who: cost[who] / cost["jaxbatch"] if who in cost else None for who in rivals}
        target = {"small rows": 10, "images": 1.5}.get(name)
        report.ratio(
            f"`scan`, {name}: speed over the hand-written scan",
            speed["hand-written"],
            at_least=target,
        )
        report.ratio(
            f"`scan`, {name}: speed over datarax",
            speed["datarax"],
            at_least=4 if name == "small rows" else 1,
        )
    rows = [
        [who, *(costs[name][who] * 1e3 if who in costs[name] else "not run" for name in NAMES)]
        for who in ["jaxbatch", *rivals]
    ]
    report.table("Milliseconds per compiled epoch", ["", *NAMES], rows)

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

    model, data = new_model(work), jax.device_put(work.data)

    def loader(progress):
        batches = jb.Loader(KEY, data, work.batch_size, progress=progress)
        return lambda: collections.deque(map(jax.block_until_ready, batches), maxlen=0)

    drivers = {
        "scan": lambda progress: ours(work, model, epochs=5, progress=progress),
        "Loader": loader,
    }
    for name, driver in drivers.items():
        cost = compare({on: timed(quietly(driver(on))) for on in (False, True)}, 3 * options.rounds)
        report.ratio(
            f"`{name}`, small rows: time with a progress bar over without",
            cost[True] / cost[False],
            at_most=1.05,
        )
