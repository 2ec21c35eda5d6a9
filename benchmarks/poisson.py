"""Poisson batches of 256 small rows, against a coin for every row and against jax-privacy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.timing import available, compare, per_batch, timed
from benchmarks.workloads import workload

KEY, EXPECTED = jax.random.key(0), 256


def add(total, padded):
    batch, mask = padded
    return total + sum(jnp.where(mask, x, 0).sum() for x in batch.values()), None


def per_step(function, steps):
    run = timed(function)
    return lambda: run() / steps


def in_scan(data, steps=1000):
    sampler = jb.Poisson(data, EXPECTED)
    return per_step(lambda: jb.scan(add, 0.0, KEY, data, sampler, steps=steps), steps)


def bernoulli(data, steps=20):
    rows, size = len(data["y"]), jb.Poisson(data, EXPECTED).max_size

    @jax.jit
    def run(key, data):
        def step(total, key):
            chosen = jax.random.bernoulli(key, EXPECTED / rows, (rows,))
            (indices,) = jnp.nonzero(chosen, size=size, fill_value=-1)
            return add(total, (jax.tree.map(lambda x: x[indices], data), indices >= 0))

        return jax.lax.scan(step, 0.0, jax.random.split(key, steps))

    return per_step(functools.partial(run, KEY, data), steps)


def jax_privacy(work, gather, limit, steps=1000):
    from jax_privacy import batch_selection

    strategy = batch_selection.CyclicPoissonSampling(EXPECTED / work.rows, iterations=10**9)
    size = jb.Poisson(work.rows, EXPECTED).max_size
    selected = strategy.batch_iterator(work.rows, rng=0)
    if not gather:
        return per_batch(lambda: selected, steps, limit, lambda _: None)
    padded = (batch_selection.pad_to_multiple_of(rows, size) for rows in selected)
    batches = (
        jax.device_put(({n: np.take(x, rows) for n, x in work.data.items()}, rows >= 0))
        for rows in padded
    )
    return per_batch(lambda: batches, steps, limit)


def run(options, report):
    work = workload("small rows", options.scale)
    data, larger = jax.device_put((work.data, workload("small rows", 10 * options.scale).data))
    loader = jb.Loader(KEY, work.data, jb.Poisson(data, EXPECTED))
    contenders = {
        "`scan`, 1M rows": in_scan(data),
        "`scan`, 10M rows": in_scan(larger),
        "`Loader`, data on host": per_batch(loader.__iter__, len(loader), options.limit),
        "Bernoulli and `nonzero`": bernoulli(data),
    }
    rivals = {
        "jax-privacy, row numbers only": lambda: jax_privacy(work, False, options.limit),
        "jax-privacy, gathered and transferred": lambda: jax_privacy(work, True, options.limit),
    }
    cost = compare(contenders | available(rivals), options.rounds)
    report.per_batch("Poisson batches", cost)
    ours = cost["`scan`, 1M rows"]
    report.ratio(
        "`Poisson` in `scan`: speed over Bernoulli and `nonzero`",
        cost["Bernoulli and `nonzero`"] / ours,
        at_least=20,
    )
    report.ratio(
        "`Poisson` in `scan`: time at 10M rows over 1M", cost["`scan`, 10M rows"] / ours, at_most=2
    )
