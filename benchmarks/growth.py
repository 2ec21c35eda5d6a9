"""Costs that must grow no faster than the number of columns, of files or of a mixture's parts."""

import collections
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import compare, timed

KEY = jax.random.key(0)


def wide_tables(folder, options, report):
    import pyarrow
    import pyarrow.parquet

    rng, rows, contenders = np.random.default_rng(0), 1000 * max(1, int(64 * options.scale)), {}
    for count in 50, 250:
        table = pyarrow.table({f"x{i}": rng.random(rows, np.float32) for i in range(count)})
        pyarrow.parquet.write_table(table, path := folder / f"{count}.parquet", 1000)
        data = jb.datasets.load_parquet(path)
        loader = jb.Loader(KEY, data, jb.Chunks(data, 256))
        contenders[f"{count} columns"] = timed(lambda loader=loader: next(iter(loader)))
    contenders["pyarrow"] = timed(lambda: pyarrow.parquet.read_table(path).num_rows)
    cost = compare(contenders, options.rounds)
    report.table("Seconds to the first batch of an epoch", list(cost), [list(cost.values())])
    wide = cost["250 columns"]
    report.ratio("First batch of 250 columns over 50", wide / cost["50 columns"], at_most=5)
    report.ratio("The same over pyarrow reading the table", wide / cost["pyarrow"])


def many_files(folder, options, report):
    fewer, contenders = max(2, int(4000 * options.scale)), {}
    for count in fewer, 10 * fewer:
        (shards := folder / str(count)).mkdir()
        for i in range(count):
            (shards / f"train-{i:05}-of-{count:05}.jsonl").write_text('{"x": 1}\n')
        contenders[count] = timed(lambda shards=shards: len(jb.datasets.load_jsonl(shards)))
    cost = compare(contenders, min(options.rounds, 3))
    report.table("Seconds to load a folder of shards", list(map(str, cost)), [list(cost.values())])
    report.ratio("Loading ten times the files", cost[10 * fewer] / cost[fewer], at_most=12)


def mixtures(options, report):
    def steps(part):
        sampler = jb.Mixture([part] * 1000, np.ones(1000), 256)
        loader = jb.Loader(KEY, np.broadcast_to(np.int8(0), sampler.num_examples), sampler)
        return timed(lambda: collections.deque(loader.stream(512), maxlen=1).pop())

    parts = {"sizes": 100_000, "`Chunks`": jb.Chunks(100_000, 1, lanes=4, chunk=1000)}
    cost = compare({name: steps(part) for name, part in parts.items()}, options.rounds)
    report.per_batch("A mixture of 1,000 parts", {name: x / 512 for name, x in cost.items()})
    report.ratio(
        "A mixture of 1,000 `Chunks` over one of sizes",
        cost["`Chunks`"] / cost["sizes"],
        at_most=10,
    )


def run(options, report):
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        wide_tables(Path(folder), options, report)
        many_files(Path(folder), options, report)
    mixtures(options, report)
