"""Files: speed in and out of the page cache, resident memory, and parsing ratings. Linux only."""

import itertools
import mmap
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import compare, consume, keep_freed_memory, per_batch, timed

BATCH = 64
CACHED = {"8 bytes": (2, 1024), "2 kB": (512, 512), "40 kB": (10_000, 64)}  # floats, and batch size


def write(path, rows, width):
    piece = np.random.default_rng(0).random((min(rows, 2**24 // width), width), np.float32)
    with open(path, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, len(piece)):
            file.write(piece[: rows - start].data)
        os.fsync(file.fileno())
    return path


def drawn_rows(array, size, seed):
    """Rows drawn many batches at a time, so that a peer pays for no shuffle."""
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.integers(len(array), size=(64, size))


def memmap_loop(array, size, seed):
    return (array[rows] for rows in drawn_rows(array, size, seed))


def take_loop(array, size, seed):
    """For small rows, this is several times quicker than indexing a `memmap`."""
    plain = np.asarray(array)
    return (plain.take(rows, 0) for rows in drawn_rows(array, size, seed))


def advised_loop(array, size, seed):
    """Asks the kernel for all of a batch's rows before it touches any."""
    row = array.strides[0]
    for rows in drawn_rows(array, size, seed):
        for start in (array.offset + rows * row).tolist():
            array.base.madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, row + start % mmap.PAGESIZE
            )
        yield array[rows]


def ours(array, size, seed):
    return jb.Loader(jax.random.key(seed), array, size, sharding="host").stream()


def ours_in_threads(array, size, seed):
    return jb.Loader(jax.random.key(seed), array, size, sharding="host", workers=2).stream()


def cold_reading(path, loader):
    """A contender: the first 256 batches of a file that has just been dropped from the cache."""
    seeds = itertools.count()

    def run():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        batches = loader(np.load(path, mmap_mode="r"), BATCH, next(seeds))
        return per_batch(lambda: batches, 256, 2.0, consume)()

    return run


def cached_reading(array, size, loader, limit):
    batches = loader(array, size, 0)
    return per_batch(lambda: batches, 10**6, limit, consume)


def speed(path, name, size, options, report):
    """Gives the rows of the table of times."""
    loaders, table = (ours, ours_in_threads, memmap_loop, take_loop, advised_loop), []

    def record(label, cost, target):
        table.append([label, *(cost[f] * 1e6 if f in cost else "" for f in loaders)])
        quickest = min(seconds for f, seconds in cost.items() if f in loaders[2:])
        label = f"Disk, {label}: speed over the quickest memory map"
        report.ratio(label, quickest / cost[ours], at_least=target)

    cost = compare({f: cold_reading(path, f) for f in (ours, advised_loop)}, options.rounds)
    record(f"{BATCH} rows of {name}, not cached", cost, 0.9)
    array = np.load(path, mmap_mode="r")
    array.reshape(-1)[::1024].sum()  # in the cache, and in the mapping too
    contenders = {f: cached_reading(array, size, f, options.limit / 2) for f in loaders[:4]}
    cost = compare(contenders, 2 * options.rounds)
    record(f"{size:,} rows of {name}, cached", cost, 0.9)
    label = f"Disk, {size:,} rows of {name}, cached: speed over `memmap[rows]`"
    report.ratio(label, cost[memmap_loop] / cost[ours], at_least=1)
    return table


def epoch_memory(path):
    """The most MB that two epochs add to a fresh process, apart from the page cache."""

    def held():
        status = Path("/proc/self/status").read_text()
        return sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", status))) / 1024

    loader = jb.Loader(jax.random.key(0), np.load(path, mmap_mode="r"), BATCH)
    before = held()
    return max(held() for _ in itertools.chain(loader, loader)) - before


def files(folder, options, report):
    floats, table = int(540_000_000 * options.scale), []
    keep_freed_memory()
    for name, (width, size) in CACHED.items():
        path = write(folder / f"{width}.npy", max(floats // width, size), width)
        table += speed(path, name, size, options, report)
        path.unlink()
    header = [
        "",
        "jaxbatch",
        "two threads",
        "`memmap[rows]`",
        "`take` from the map",
        "with `madvise`",
    ]
    report.table("Microseconds per batch from a file", header, table)

    for times in 1, 10:
        path = write(folder / "wide.npy", max(times * floats // 10_000, BATCH), 10_000)
        added = float(subprocess.check_output([sys.executable, "-m", "benchmarks.disk", path]))
        label = f"Disk: memory that two epochs of {path.stat().st_size / 1e9:.1f} GB add"
        report.ratio(label, added, at_most=256, unit=" MB")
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
