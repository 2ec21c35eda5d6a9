"""Whole epochs of training a small network, in which a loader competes with the step for cores."""

import jax

import jaxbatch as jb
from benchmarks.peers import OURS, PEERS
from benchmarks.timing import available, compare, per_batch, timed
from benchmarks.workloads import NAMES, new_model, sgd_step, workload

SCAN = "jaxbatch, `scan`"


def trainer(model):
    step, running = jax.jit(sgd_step), None

    def consume(batch):
        nonlocal model, running
        jax.block_until_ready(running)  # one step may run while the next batch is fetched
        model, running = step(model, batch)

    return consume


def measure(work, options):
    model, data = new_model(work, hidden=[32]), jax.device_put(work.data)
    epochs = {ours: build(work) for ours, build in OURS.items()} | available(PEERS, work)
    contenders = {
        n: per_batch(e, work.steps, options.limit, trainer(model)) for n, e in epochs.items()
    }
    scan = timed(lambda: jb.scan(sgd_step, model, jax.random.key(0), data, work.batch_size))
    return compare(contenders | {SCAN: lambda: scan() / work.steps}, options.rounds)


def run(options, report):
    costs = {name: measure(workload(name, options.scale), options) for name in NAMES}
    for name, cost in costs.items():
        fastest = min(cost[peer] for peer in PEERS if peer in cost)
        for ours in OURS:
            label = f"Training, {name}, {ours.split(', ')[1]}: speed over the fastest peer"
            report.ratio(label, fastest / cost[ours], at_least=1)
    rows = [
        [who, *(costs[name][who] * 1e6 if who in costs[name] else "not run" for name in NAMES)]
        for who in [SCAN, *OURS, *PEERS]
    ]
    report.table("Microseconds per training step", ["", *NAMES], rows)
