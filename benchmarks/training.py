"""The headline: training a one-layer network, in which a loader competes with the step for cores.

Every peer passes its NumPy straight to the jitted step, and nobody waits between steps. The limits
are the same loop over batches that were made beforehand.
"""

import itertools
import time

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.peers import OURS, PEERS, gather, ours_as_numpy, shuffled_table
from benchmarks.timing import available, compare, timed
from benchmarks.workloads import NAMES, new_model, sgd_step, workload


def aligned(batch):
    """On a CPU, a step takes such arrays without copying them."""
    return jax.tree.map(np.asarray, jax.device_put(batch, jax.devices("cpu")[0]))


SCAN, BY_HAND = "jaxbatch, `scan`", "NumPy loop"
AS_NUMPY = 'jaxbatch, `sharding="host"`'
LOADERS = {AS_NUMPY: ours_as_numpy, **OURS}
LIMITS = {"made beforehand, NumPy": aligned, "made beforehand, JAX arrays": jax.device_put}
SCAN_TARGETS = {"small rows": 3, "images": 1.3, "colour images": 1.3, "wide rows": 1.1}


def training(epoch, model, steps, limit, step=jax.jit(sgd_step)):  # noqa: B008
    """A contender: the seconds per step over one epoch, or over `limit` seconds of it."""
    batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())

    def run():
        began, weights = time.perf_counter(), model
        for count, batch in enumerate(batches, 1):
            weights, _ = step(weights, batch)
            if count == steps or time.perf_counter() - began > limit:
                jax.block_until_ready(weights)
                return (time.perf_counter() - began) / count

    return run


def made_beforehand(work, convert):
    """Only 8 MB of them, over and over, so that they are in the CPU's cache like fresh batches."""
    table = shuffled_table(work)
    size = sum(x.nbytes for x in gather(work, table[0]).values())
    return [convert(gather(work, rows)) for rows in table[: max(2, 2**23 // size)]].__iter__


def measure(work, peers, options):
    model, data = new_model(work, hidden=[32]), jax.device_put(work.data)
    epochs = {ours: build(work) for ours, build in LOADERS.items()} | available(peers, work)
    epochs |= {name: made_beforehand(work, convert) for name, convert in LIMITS.items()}
    # The contenders are close, so they take more and shorter turns, to share the machine's drift.
    limit, rounds = options.limit / 4, 4 * options.rounds
    contenders = {n: training(e, model, work.steps, limit) for n, e in epochs.items()}
    scan = timed(lambda: jb.scan(sgd_step, model, jax.random.key(0), data, work.batch_size))
    return compare(contenders | {SCAN: lambda: scan() / work.steps}, rounds)


def run(options, report, peers=PEERS):
    costs = {name: measure(workload(name, options.scale), peers, options) for name in NAMES}
    for name, cost in costs.items():
        fastest = min(cost[peer] for peer in peers if peer in cost)
        targets = {SCAN: SCAN_TARGETS[name], AS_NUMPY: 1.05} | dict.fromkeys(OURS, 0.85)
        if name == "small rows":
            targets["jaxbatch, data on device"] = 1.1
        for ours, target in targets.items():
            label = f"Training, {name}, {ours.split(', ')[1]}: speed over the fastest peer"
            report.ratio(label, fastest / cost[ours], at_least=target)
    report.by_workload("Microseconds per training step", [SCAN, *LOADERS, *peers, *LIMITS], costs)
