"""Windows over many series, stratified splits, and subsets of files."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.timing import compare, peak_allocated, timed

KEY, LENGTH, BATCH = jax.random.key(0), 48, 256


def forecasting_step(weights, windows):
    def loss_of(weights):
        return (
            (jax.nn.relu(windows[:, :-8] @ weights[0]) @ weights[1] - windows[:, -8:]) ** 2
        ).mean()

    return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss_of)(weights)), None


def windows(options, report):
    rng = np.random.default_rng(0)
    lengths = rng.integers(LENGTH, 120, max(20, int(30_000 * options.scale)))
    offsets = np.cumsum([0, *lengths])
    series = jax.device_put(jb.Ragged(rng.random(offsets[-1], np.float32), offsets))
    weights = [jnp.full(shape, 0.01) for shape in [(LENGTH - 8, 32), (32, 8)]]

    def ours():
        return jb.scan(forecasting_step, weights, KEY, jb.Windows(series, LENGTH, 1), BATCH)

    @jax.jit
    def epoch(weights, values, table):
        def step(weights, starts):
            rows = starts[:, None] + jnp.arange(LENGTH)
            return forecasting_step(weights, values.at[rows].get(mode="promise_in_bounds"))

        return jax.lax.scan(step, weights, table)

    def by_hand():
        counts = lengths - LENGTH + 1
        starts = np.repeat(offsets[:-1] - np.cumsum(counts) + counts, counts) + np.arange(
            counts.sum()
        )
        table = rng.permutation(starts.astype(np.int32))[: len(starts) // BATCH * BATCH]
        return epoch(weights, series.values, table.reshape(-1, BATCH))

    def cold(run):
        jax.clear_caches()
        return timed(run)()

    cost = compare({f: lambda f=f: cold(f) for f in (ours, by_hand)}, min(options.rounds, 3))
    report.ratio(
        "30,000 series: time to compile and run an epoch, over a table of starts",
        cost[ours] / cost[by_hand],
        at_most=1.5,
    )
    cost = compare({f: timed(f) for f in (ours, by_hand)}, options.rounds)
    report.ratio(
        "30,000 series: time to run an epoch, over a table of starts",
        cost[ours] / cost[by_hand],
        at_most=1.5,
    )


def run(options, report):
    from sklearn.model_selection import train_test_split

    windows(options, report)
    n = int(10**7 * options.scale)
    rows, labels = np.arange(n), np.random.default_rng(0).integers(10, size=n)
    splits = {
        "ours": timed(lambda: jb.split(KEY, rows, [0.8, 0.2], stratify=labels)),
        "theirs": timed(lambda: train_test_split(rows, test_size=0.2, stratify=labels)),
    }
    cost = compare(splits, min(options.rounds, 3))
    report.ratio(
        "Stratified split of 10M labels: speed over scikit-learn",
        cost["theirs"] / cost["ours"],
        at_least=1,
    )

    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        file, chosen = np.memmap(Path(folder) / "x", np.float32, "w+", shape=(n, 8)), labels < 5
        peak = peak_allocated(lambda: jb.subset({"x": file, "y": file[:, 0]}, chosen))
    report.ratio(
        "`subset` of a file: peak for each chosen row",
        peak / int(chosen.sum()),
        at_most=16,
        unit=" bytes",
    )
