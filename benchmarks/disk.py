"""Files: speed in and out of the page cache, resident memory, and parsing ratings. Linux only."""

import collections
import itertools
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import compare, consume, peak_added, timed

BATCH = 64


def write(path, rows, width):
    piece = np.random.default_rng(0).random((min(rows, 2**24 // width), width), np.float32)
    with open(path, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, len(piece)):
            file.write(piece[: rows - start].data)
        os.fsync(file.fileno())
    return path


def memmap_loop(array, seed):
    rng = np.random.default_rng(seed)
    while True:  # rows drawn as they are needed, so that this peer pays for no shuffle
        yield array[rng.integers(len(array), size=BATCH)]


def advised_loop(array, seed):
    """Asks the kernel for all of a batch's rows before it touches any."""
    rng, row = np.random.default_rng(seed), array.strides[0]
    while True:
        rows = rng.integers(len(array), size=BATCH)
        for start in (array.offset + rows * row).tolist():
            array.base.madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, row + start % mmap.PAGESIZE
            )
        yield array[rows]


def ours(array, seed):
    return jb.Loader(jax.random.key(seed), array, BATCH).stream()


def reading(path, loader, steps, cold):
    seeds, kept = itertools.count(), None if cold else np.load(path, mmap_mode="r")

    def run():
        if cold:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            kept.reshape(-1)[::1024].sum()  # in the cache, and in the mapping too
        array = np.load(path, mmap_mode="r") if cold else kept
        began = time.perf_counter()
        batches = loader(array, next(seeds))
        for batch in itertools.islice(batches, steps):
            consume(batch)
        return (time.perf_counter() - began) / steps

    return run


def epoch_memory(path):
    """The MB that one epoch adds to the peak of a fresh process."""
    key, array = jax.random.key(0), np.load(path, mmap_mode="r")
    return peak_added(
        lambda: collections.deque(map(jax.block_until_ready, jb.Loader(key, array, BATCH)), 0)
    )


def files(folder, options, report):
    rows, table = max(int(54_000 * options.scale), BATCH), []
    wide = write(folder / "wide.npy", rows, 10_000)
    narrow = write(folder / "narrow.npy", rows * 5000, 2)
    for name, path, cold, steps, target in [
        ("rows of 40 kB, not cached", wide, True, 40, 1),
        ("rows of 40 kB, cached", wide, False, 400, 1),
        ("rows of 8 bytes, not cached", narrow, True, 40, 1),
        ("rows of 8 bytes, cached", narrow, False, 2000, 1),
    ]:
        cost = compare(
            {f: reading(path, f, steps, cold) for f in (ours, memmap_loop, advised_loop)},
            options.rounds,
        )
        table.append([name, cost[ours] * 1e6, cost[memmap_loop] * 1e6, cost[advised_loop] * 1e6])
        report.ratio(
            f"Disk, {name}: speed over the quicker memory map",
            min(cost[memmap_loop], cost[advised_loop]) / cost[ours],
            at_least=target,
        )
    report.table(
        "Microseconds per batch from a file",
        ["", "jaxbatch", "`memmap[rows]`", "with `madvise`"],
        table,
    )

    narrow.unlink()
    for path in wide, write(folder / "ten times.npy", 10 * rows, 10_000):
        added = float(subprocess.check_output([sys.executable, "-m", "benchmarks.disk", path]))
        size = path.stat().st_size / 1e9
        report.ratio(
            f"Disk: memory that an epoch of {size:.1f} GB adds", added, at_most=256, unit=" MB"
        )
        path.unlink()


def ratings(folder, options, report):
    import pandas

    rng, rows = np.random.default_rng(0), int(1_000_000 * options.scale)
    columns = [
        rng.integers(*span, rows).tolist()
        for span in ((1, 10**5), (1, 10**5), (1, 11), (8e8, 16e8))
    ]
    body = "".join(f"{u},{i},{r / 2},{t}\n" for u, i, r, t in zip(*columns, strict=True))
    for times in 1, 10:
        (folder / f"{times}.csv").write_text("userId,movieId,rating,timestamp\n" + body * times)
    contenders = {
        "pandas": timed(lambda: len(pandas.read_csv(folder / "1.csv"))),
        1: timed(lambda: jb.datasets.load_movielens(folder / "1.csv")),
        10: timed(lambda: jb.datasets.load_movielens(folder / "10.csv")),
    }
    cost = compare(contenders, options.rounds)
    report.ratio(
        "`load_movielens`, 1M rows: time over `pandas.read_csv`",
        cost[1] / cost["pandas"],
        at_most=6,
    )
    report.ratio("`load_movielens`: time for 10M rows over 1M", cost[10] / cost[1], at_most=12)


def run(options, report):
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        ratings(Path(folder), options, report)
        if sys.platform == "linux":
            files(Path(folder), options, report)


if __name__ == "__main__":
    print(epoch_memory(sys.argv[1]))
