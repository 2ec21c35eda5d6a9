"""Token shards, lazy packing, and running the order backwards."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.images import sustained
from benchmarks.timing import (
    available,
    compare,
    consume,
    keep_freed_memory,
    peak_allocated,
    per_batch,
    timed,
)

KEY, BATCH, LENGTH, SHARD = jax.random.key(0), 512, 1025, 2**18


def grain(flat):
    import grain

    windows = np.lib.stride_tricks.sliding_window_view(flat, LENGTH)[:: LENGTH - 1]
    dataset = grain.MapDataset.source(windows).shuffle(0).repeat().batch(BATCH)
    return iter(dataset.to_iter_dataset(grain.ReadOptions(0, 0)))


def shards(folder, options, report):
    count, shard = max(20, int(1500 * options.scale)), np.arange(SHARD).astype(np.uint16)
    paths = [folder / f"{i:04}.bin" for i in range(count)]
    for path in paths:
        shard.tofile(path)
    np.tile(shard, count).tofile(folder / "one")
    flat, rng = np.asarray(np.memmap(folder / "one", np.uint16, "r")), np.random.default_rng(0)
    flat[::2048].sum()  # in the cache, and in the mapping too

    def ours(paths, **reading):
        windows = jb.Windows(jb.datasets.load_tokens(paths, np.uint16), LENGTH, LENGTH - 1)
        return jb.Loader(KEY, windows, BATCH, sharding="host", **reading).stream()

    def by_hand():
        while True:
            starts = rng.integers(len(flat) - LENGTH, size=BATCH).tolist()
            yield np.stack([flat[i : i + LENGTH] for i in starts])

    def indexing():
        """A stronger peer than slicing: one gather from a view of every window."""
        windows = np.lib.stride_tricks.sliding_window_view(flat, LENGTH)
        while True:
            yield windows[rng.integers(len(windows), size=BATCH)]

    keep_freed_memory()
    loaders = {
        "jaxbatch, 1,500 shards": ours(paths),
        "jaxbatch, one file": ours(folder / "one"),
        "jaxbatch, one file, two threads": ours(folder / "one", workers=2),
    }
    peers = {"slicing one mapped file": by_hand(), "indexing its `sliding_window_view`": indexing()}
    peers |= available({"Grain, one mapped file": grain}, flat)
    # From many shards, a loader may have read some 200 batches ahead.
    contenders = {n: sustained(s, options.limit, 256, consume) for n, s in loaders.items()}
    contenders |= {n: sustained(s, options.limit, 0, consume) for n, s in peers.items()}
    cost = compare(contenders, options.rounds)
    report.per_batch("512 windows of 1,025 tokens", cost)
    for where, peer, target in [
        ("one file", "slicing one mapped file", 1),
        ("one file", "indexing its `sliding_window_view`", 0.9),
        ("1,500 shards", "jaxbatch, one file", 0.4),
    ]:
        label = f"Windows from {where}: speed over {peer}"
        report.ratio(label, cost[peer] / cost[f"jaxbatch, {where}"], at_least=target)

    opening = {
        n: timed(functools.partial(jb.datasets.load_tokens, paths[:n], np.uint16))
        for n in (count // 10, count)
    }
    cost = compare(opening, options.rounds)
    report.ratio(
        "`load_tokens`: time for 1,500 shards over 150", cost[count] / cost[count // 10], at_most=13
    )


def packing(options, report):
    lengths = np.loadtxt(options.lengths, np.int64, encoding="utf-8-sig")

    def documents(lengths):  # whose tokens take no memory
        return jb.Ragged(np.broadcast_to(np.uint16(1), lengths.sum()), np.cumsum([0, *lengths]))

    n = int(10**7 * options.scale)
    many = documents(np.random.default_rng(0).choice(lengths, n))
    peak = peak_allocated(lambda: jb.pack(many, 2560, key=KEY, lazy=True))
    report.ratio("Lazy `pack` of 10M documents: peak for each", peak / n, at_most=64, unit=" bytes")
    rows = len(jb.pack(documents(lengths), 2560, key=KEY, lazy=True)["tokens"])
    report.ratio(
        "Lazy `pack` with a key: real tokens",
        100 * float(lengths.sum() / (2560 * rows)),
        at_least=99.5,
        unit="%",
    )


def packing_speed(folder, options, report):
    """Both run through the same `Loader`. Eager packing has done all its work beforehand."""
    lengths = np.loadtxt(options.lengths, np.int64, encoding="utf-8-sig")
    offsets = np.cumsum([0, *np.tile(lengths, max(1, int(8 * options.scale)))])
    np.arange(offsets[-1]).astype(np.uint16).tofile(folder / "documents")
    documents = jb.Ragged(np.memmap(folder / "documents", np.uint16, "r"), offsets)
    packed = {lazy: jb.pack(documents, 2560, key=KEY, lazy=lazy) for lazy in (False, True)}
    for name, sharding in {"NumPy": "host", "JAX arrays": None}.items():
        contenders = {
            lazy: per_batch(
                jb.Loader(KEY, data, 64, sharding=sharding).__iter__,
                10**6,
                options.limit / 2,
                lambda batch: consume(batch["tokens"]),
            )
            for lazy, data in packed.items()
        }
        cost = compare(contenders, 2 * options.rounds)
        label = f"Lazy `pack` from a cached file, to {name}: speed over eager `pack`"
        report.ratio(label, cost[False] / cost[True], at_least=0.6)


def run(options, report):
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        shards(Path(folder), options, report)
        if options.lengths:
            packing_speed(Path(folder), options, report)
            packing(options, report)
    sizes = 1000, 2 * 10**9
    cost = compare(
        {n: timed(functools.partial(jb.step_of, KEY, n, 8, np.arange(1000))) for n in sizes},
        3 * options.rounds,
    )
    report.ratio(
        "`step_of`: time at 2 billion rows over 1,000", cost[sizes[1]] / cost[sizes[0]], at_most=2
    )
