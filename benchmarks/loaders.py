"""Batches from a Python loop, against every peer and against the limit."""

import numpy as np

from benchmarks.peers import OURS, PEERS
from benchmarks.timing import available, compare, per_batch
from benchmarks.workloads import NAMES, workload

LIMIT = "bare np.take"
AGAINST_NUMPY = {"small rows": (5, 1.5), "images": (1.5, 1.1)}


def bare_take(work):
    """No shuffling, no allocation and no transfer: only the copy into a warm buffer."""
    table = np.random.permutation(work.rows)[: work.steps * work.batch_size].reshape(work.steps, -1)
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
        epochs = {ours: build(work) for ours, build in OURS.items()} | available(PEERS, work)
        contenders = {n: per_batch(epoch, work.steps, options.limit) for n, epoch in epochs.items()}
        contenders[LIMIT] = per_batch(bare_take(work), work.steps, options.limit, lambda _: None)
        costs[name] = cost = compare(contenders, options.rounds)

        fastest = min((peer for peer in PEERS if peer in cost), key=cost.get)
        for ours, target in zip(OURS, AGAINST_NUMPY.get(name, (None, None)), strict=True):
            label = f"`Loader`, {name}, {ours.split(', ')[1]}"
            if target:
                report.ratio(
                    f"{label}: speed over the NumPy loop",
                    cost["NumPy loop"] / cost[ours],
                    at_least=target,
                )
            on_device = ours.endswith("device")
            lead = 8 if on_device and name == "small rows" else 1
            report.ratio(
                f"{label}: speed over the fastest peer", cost[fastest] / cost[ours], at_least=lead
            )
            if on_device and name != "small rows":
                report.ratio(
                    f"{label}: time over the bare `np.take`", cost[ours] / cost[LIMIT], at_most=1.5
                )

    rows = [
        [who, *(costs[name][who] * 1e6 if who in costs[name] else "not run" for name in NAMES)]
        for who in [*OURS, *PEERS, LIMIT]
    ]
    report.table("Microseconds per batch", ["", *NAMES], rows)
    if options.chart:
        chart(costs, options.chart)


def chart(costs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for axes, (name, cost) in zip(figure.subplots(2, 2).flat, costs.items(), strict=True):
        names = sorted(set(cost) - {LIMIT}, key=cost.get, reverse=True)
        colours = ["#00897b" if who in OURS else "#b0bec5" for who in names]
        bars = axes.barh(names, [1 / cost[who] for who in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        axes.set(title=f"{name}: batches a second", xticks=[], xmargin=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
