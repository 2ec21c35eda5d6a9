"""Costs that must not outgrow the job: many files, many leaves, and splitting sequences."""

import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import compare, peak_allocated, per_batch, timed

KEY, TOKENS, LENGTH = jax.random.key(0), 20_000, 200


def many_files(folder, options, report):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # NumPy's maps hold a descriptor each.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    count, tokens = max(20, int(2000 * options.scale)), np.arange(TOKENS, dtype=np.uint16)
    for i in range(count):
        np.save(folder / f"{i}.npy", tokens)

    def maps(number):
        return [np.load(folder / f"{i}.npy", mmap_mode="r") for i in range(number)]

    def joining(number):
        parts, began = maps(number), time.perf_counter()
        jb.concat(parts)
        return time.perf_counter() - began

    cost = compare({n: lambda n=n: joining(n) for n in (count // 10, count)}, options.rounds)
    report.ratio(
        "`concat`: time for 2,000 maps over 200", cost[count] / cost[count // 10], at_most=15
    )

    parts = count * 9 // 20
    np.save(folder / "one.npy", np.tile(tokens, parts))
    stores = {"many": jb.concat(maps(parts)), "one": np.load(folder / "one.npy", mmap_mode="r")}
    kinds = {
        "Windows": lambda store: jb.Windows(store, LENGTH),
        "Ragged": lambda store: jb.Ragged(store, np.arange(0, len(store) + 1, LENGTH)),
    }
    for name, kind in kinds.items():
        loaders = {n: jb.Loader(KEY, kind(store), 64) for n, store in stores.items()}
        cost = compare(
            {n: per_batch(x.__iter__, len(x), options.limit) for n, x in loaders.items()},
            options.rounds,
        )
        report.ratio(
            f"`{name}`: time over 900 maps against one file", cost["many"] / cost["one"], at_most=3
        )


def run(options, report):
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        many_files(Path(folder), options, report)

    leaves = [np.ones(10_000, np.float32)] * max(3, int(300 * options.scale))

    def first(take):
        jax.clear_caches()
        return timed(lambda: take(jb.Loader(KEY, leaves, 64)))()

    takers = {"peek": jb.Loader.peek, "for": lambda loader: next(iter(loader))}
    cost = compare(
        {n: lambda take=take: first(take) for n, take in takers.items()}, min(options.rounds, 3)
    )
    report.ratio(
        "First batch of 300 leaves: time over `peek()`", cost["for"] / cost["peek"], at_most=4
    )

    total = int(250_000 * options.scale) * LENGTH
    ragged = jb.Ragged(np.ones(total, np.uint8), np.arange(0, total + 1, LENGTH))
    peak = peak_allocated(lambda: jb.split(KEY, ragged, [0.9, 0.1]))
    report.ratio("`split` of a uint8 `Ragged`: peak over its size", peak / total, at_most=3)
