"""Mixtures of whole batches: their padding, and what more parts cost on the host and in `scan`."""

import collections
import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.sequences import BATCH, VOCABULARY, delivered, embedding_step, random_tokens
from benchmarks.timing import compare, timed
from benchmarks.workloads import new_model, sgd_step, workload

KEY = jax.random.key(0)


def padding(lengths, report):
    """Three datasets, of the lengths as they are and of a half and a quarter of them."""
    parts = [random_tokens(-(-x // 2**i)) for i, x in enumerate(np.array_split(lengths, 3))]
    data, samplers = jb.concat(parts), [jb.Buckets(part.lengths, BATCH) for part in parts]

    def epoch(data, sampler):
        batches = jb.Loader(KEY, data, sampler, sharding="host")
        return [(batch.data if sampler.masked else batch).mask for batch in batches]

    weights = [sampler.num_steps() for sampler in samplers]
    results = {
        "Examples mixed": epoch(data, jb.Mixture(list(map(len, parts)), weights, BATCH)),
        "Three `Buckets` mixed": epoch(data, jb.Mixture(samplers, weights)),
        "Three `Buckets`, each by itself": itertools.chain(*map(epoch, parts, samplers)),
    }
    rows = [[name, *delivered(masks)] for name, masks in results.items()]
    report.table("Padding in a mixture", ["", "Real tokens, %", "Shapes"], rows)
    lost = abs(rows[2][1] - rows[1][1])
    report.ratio("Mixed `Buckets`: real tokens, against their own", lost, at_most=2, unit=" points")


def choosing(lengths, options, report):
    """Every part has other lengths, and so other shapes."""
    rng, steps, contenders = np.random.default_rng(0), max(8, int(50_000 * options.scale)), {}

    def one_by_one(sampler):
        return [jb.indices_at(KEY, sampler.num_examples, sampler, step) for step in range(200)]

    def streamed(loader):
        return collections.deque(loader.stream(steps), maxlen=1)

    for count in 3, 100:
        parts = [jb.Buckets(rng.choice(lengths, 8000), BATCH) for _ in range(count)]
        sampler = jb.Mixture(parts, np.ones(count))
        rows = np.broadcast_to(np.int8(0), sampler.num_examples)
        loader = jb.Loader(KEY, rows, sampler, sharding="host")
        contenders["`indices_at`", count] = timed(functools.partial(one_by_one, sampler))
        contenders["A `Loader`", count] = timed(functools.partial(streamed, loader))
    cost = compare(contenders, options.rounds)
    table = []
    for way, calls in ("`indices_at`", 200), ("A `Loader`", steps):
        table.append([way, *(cost[way, count] / calls * 1e6 for count in (3, 100))])
        report.ratio(f"{way}: 100 parts over 3", cost[way, 100] / cost[way, 3], at_most=3)
    report.table("Choosing a step's rows, µs", ["", "3 parts", "100 parts"], table)


def scanning(name, step, model, part, sampler, options, report):
    """The part three times over, so that both runs have the same work in their steps."""
    steps = 3 * sampler.num_steps()
    whole = jax.device_put(jb.concat([part] * 3))
    runs = {
        "one part": (jax.device_put(part), sampler),
        "three parts": (whole, jb.Mixture([sampler] * 3, [1, 1, 1])),
    }
    if isinstance(sampler, jb.Epochs):  # how much of the difference is only the larger data
        runs["one sampler over all three"] = whole, sampler.batch_size
    contenders = {
        who: timed(functools.partial(jb.scan, step, model, KEY, *run, steps=steps))
        for who, run in runs.items()
    }
    cost = compare(contenders, options.rounds)
    report.per_batch(f"`scan`, {name}", {who: x / steps for who, x in cost.items()})
    ratio = cost["three parts"] / cost["one part"]
    report.ratio(f"`scan`, {name}: three parts over one", ratio, at_most=1.2)


def run(options, report):
    for name in "small rows", "images":
        work = workload(name, options.scale / 3)
        sampler = jb.Epochs(work.data, work.batch_size)
        scanning(name, sgd_step, new_model(work), work.data, sampler, options, report)
    if not options.lengths:
        print("Mixtures of buckets are left out: they need --lengths", file=sys.stderr)
        return
    lengths = np.loadtxt(options.lengths, np.int64, encoding="utf-8-sig")
    padding(lengths, report)
    choosing(lengths, options, report)
    part, model = random_tokens(lengths[::3]), jnp.zeros((VOCABULARY, 16))
    sampler = jb.Buckets(part.lengths, BATCH)
    scanning("buckets", embedding_step, model, part, sampler, options, report)
