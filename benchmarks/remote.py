"""Token shards on an S3 server on loopback, with 30 ms a request and 5 ms a step."""

import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from tests.s3 import running

DELAY, STEP, BATCH, LENGTH, CHUNK = 0.03, 0.005, 32, 1024, 1024


def waiting(tokens, steps):
    """The seconds to the first batch, and the share of the time after it that goes to waiting."""
    windows = jb.Windows(tokens, LENGTH + 1, LENGTH)
    sampler = jb.Chunks(windows, BATCH, lanes=8, chunk=CHUNK)
    with jb.Loader(jax.random.key(0), windows, sampler) as loader:
        batches, began = loader.stream(steps), time.perf_counter()
        next(batches)
        first, began, stepping = time.perf_counter() - began, time.perf_counter(), 0.0
        for _ in batches:
            before = time.perf_counter()
            time.sleep(STEP)  # as a step on an accelerator, it leaves the CPU free
            stepping += time.perf_counter() - before
        return first, 100 * (1 - stepping / (time.perf_counter() - began))


def run(options, report):
    rng, shards = np.random.default_rng(0), max(2, int(32 * options.scale))
    with running() as server, tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for i in range(shards):
            rng.integers(50_000, size=2**22, dtype=np.uint16).tofile(Path(folder, f"{i:02}.bin"))
        bucket, table = server.upload(Path(folder)), []
        server.set(delay=DELAY)
        for name, filesystem in ("s3fs", None), ("pyarrow", server.arrow()):
            tokens = jb.datasets.load_tokens(f"s3://{bucket}", np.uint16, filesystem=filesystem)
            steps = len(tokens) // (LENGTH * BATCH) - 1
            rounds = [waiting(tokens, steps) for _ in range(min(options.rounds, 3))]
            first, share = map(statistics.median, zip(*rounds, strict=True))
            table.append([name, first, share])
            report.ratio(f"Tokens on S3, {name}: waiting", share, at_most=5, unit="%")
    report.table("Token shards on S3", ["", "First batch, s", "Waiting after it, %"], table)
