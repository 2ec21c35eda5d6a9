"""Batches delivered to the device with no step, against every peer and against the limit."""

import jax
import numpy as np

from benchmarks.peers import OURS, PEERS, shuffled_table
from benchmarks.timing import available, compare, per_batch
from benchmarks.workloads import NAMES, workload

LIMIT = "bare np.take"


def bare_take(work):
    """No shuffling, no allocation and no transfer: only the copy into a warm buffer."""
    table = shuffled_table(work)
    pairs = [(x, x[: work.batch_size].copy()) for x in work.data.values()]

    def epoch():
        for rows in table:
            for x, out in pairs:
                np.take(x, rows, axis=0, out=out, mode="clip")  # the default mode copies twice
            yield

    return epoch


def run(options, report):
    costs = {}
    for name in NAMES:
        work = workload(name, options.scale)
        epochs = {ours: build(work) for ours, build in OURS.items()} | {
            name: lambda epoch=epoch: map(jax.device_put, epoch())
            for name, epoch in available(PEERS, work).items()
        }
        contenders = {n: per_batch(epoch, work.steps, options.limit) for n, epoch in epochs.items()}
        contenders[LIMIT] = per_batch(bare_take(work), work.steps, options.limit, lambda _: None)
        costs[name] = cost = compare(contenders, options.rounds)

        fastest = min((peer for peer in PEERS if peer in cost), key=cost.get)
        for ours in OURS:
            label = f"Delivery, {name}, {ours.split(', ')[1]}"
            on_device = ours.endswith("device")
            lead = 8 if on_device and name == "small rows" else 1
            report.ratio(
                f"{label}: speed over the fastest peer", cost[fastest] / cost[ours], at_least=lead
            )
            if on_device and name != "small rows":
                report.ratio(
                    f"{label}: time over the bare `np.take`", cost[ours] / cost[LIMIT], at_most=1.5
                )

    report.by_workload("Microseconds per batch", [*OURS, *PEERS, LIMIT], costs)
