"""Shuffled epochs of chunked storage against reading in order, and what lanes cost in accuracy."""

import collections
import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.timing import available, compare, consume, per_batch, timed
from tests.servers import serving

KEY = jax.random.key(0)


def whole_epoch(batches):
    return timed(lambda: collections.deque(batches(), maxlen=1).pop())


def arrays(folder, options, report):
    import h5py
    import zarr

    n, rng = 256 * max(2, int(320 * options.scale)), np.random.default_rng(0)
    images = rng.integers(16, size=(n, 32, 32, 3), dtype=np.uint8)
    chunks, table = (256, *images.shape[1:]), []
    with h5py.File(folder / "x.h5", "w") as file:
        stores = {
            "Zarr": zarr.create_array(folder / "x.zarr", data=images, chunks=chunks),
            "gzipped HDF5": file.create_dataset(
                "x", data=images, chunks=chunks, compression="gzip", compression_opts=1
            ),
        }
    stores["gzipped HDF5"] = h5py.File(folder / "x.h5")["x"]  # The workers open it to read.
    in_processes = {"sharding": "host", "workers": 2, "processes": True}
    for name, store in stores.items():
        contenders = {
            "`Chunks`": jb.Loader(KEY, store, jb.Chunks(store, 64), sharding="host").__iter__,
            "in order": jb.Loader(None, store, 64, sharding="host").__iter__,
            "a chunk at a time by hand": lambda x=store: (
                b for i in range(0, n, 256) for b in np.split(x[i : i + 256], 4)
            ),
            "`Chunks`, two processes": jb.Loader(
                KEY, store, jb.Chunks(store, 64), **in_processes
            ).__iter__,
            "in order, two processes": jb.Loader(None, store, 64, **in_processes).__iter__,
        }
        cost = compare({who: whole_epoch(f) for who, f in contenders.items()}, options.rounds)
        table.append([name, *(c / (n / 64) * 1e6 for c in cost.values())])
        in_order = min(cost["in order"], cost["a chunk at a time by hand"])
        for ours in "`Chunks`", "`Chunks`, two processes":
            label = f"{name}, {ours}: speed over one process in order"
            report.ratio(label, in_order / cost[ours], at_least=0.9)
    report.table("Microseconds per batch of images", ["", *contenders], table)


def hugging_face(folder):
    import datasets

    files = sorted(map(str, folder.glob("*.parquet")))
    streamed = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / ".cache"))
    return lambda: streamed.shuffle(seed=0, buffer_size=10_000).with_format("numpy").iter(256)


def serve(folder, connection):
    """In a process of its own, so that it does not take the loader's GIL."""
    with serving(folder) as server:
        server.delay = 0.03
        connection.send(server.url)
        connection.recv()


def share_waiting(folder, steps):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (server := context.Process(target=serve, args=(folder, theirs), daemon=True)).start()
    data = jb.datasets.load_parquet(ours.recv())
    with jb.Loader(KEY, data, jb.Chunks(data, 256)) as loader:
        batches, waited = loader.stream(steps), 0.0
        next(batches)
        began = time.perf_counter()
        for _ in range(steps - 1):
            time.sleep(0.005)
            asked = time.perf_counter()
            jax.block_until_ready(next(batches))
            waited += time.perf_counter() - asked
        share = waited / (time.perf_counter() - began)
    ours.send("stop"), server.join()
    return 100 * share


def tables(folder, options, report):
    import pyarrow
    import pyarrow.parquet

    rng, rows = np.random.default_rng(0), 10_000 * max(1, int(40 * options.scale))
    for i in range(8):
        columns = {f"x{j}": rng.random(rows, np.float32) for j in range(8)}
        columns["y"] = rng.integers(10, size=rows, dtype=np.int32)
        pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"{i}.parquet", 10_000)
    data, steps = jb.datasets.load_parquet(folder), 8 * rows // 256

    def in_order():
        for path in sorted(folder.glob("*.parquet")):
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
                yield {name: x.to_numpy() for name, x in zip(columns, batch.columns, strict=True)}

    epochs = {
        "`Chunks`": jb.Loader(KEY, data, jb.Chunks(data, 256), sharding="host").__iter__,
        "pyarrow in order": in_order,
        "jaxbatch in order": jb.Loader(None, data, 256, sharding="host").__iter__,
    }
    contenders = {name: lambda f=f: whole_epoch(f)() / steps for name, f in epochs.items()}
    for name, epoch in available(
        {"Hugging Face's streaming shuffle": hugging_face}, folder
    ).items():
        contenders[name] = per_batch(epoch, steps, 2 * options.limit, lambda _: None)
    cost = compare(contenders, options.rounds)
    report.per_batch("Parquet", cost)
    ours, plain, _, *streaming = cost.values()
    report.ratio("Parquet: speed over pyarrow in order", plain / ours, at_least=0.9)
    report.ratio(
        "Parquet: speed over Hugging Face's streaming shuffle",
        streaming[0] / ours if streaming else None,
        at_least=8,
    )
    waiting = share_waiting(folder, min(steps, 5200))
    report.ratio(
        "Parquet over HTTP, 30 ms a request and 5 ms a step: waiting", waiting, at_most=5, unit="%"
    )


def bags_of_words(options, report):
    import scipy.sparse

    n, rng = max(128, int(25_000 * options.scale)), np.random.default_rng(0)
    matrix = scipy.sparse.random_array(
        (n, 10_000), density=0.01, format="csr", dtype=np.float32, rng=rng
    )
    steps = n // 64
    epochs = {
        "jaxbatch": jb.Loader(KEY, matrix, 64, sharding="host").__iter__,
        "SciPy": lambda: (matrix[rows].toarray() for rows in rng.integers(n, size=(steps, 64))),
    }
    cost = compare(
        {name: per_batch(epoch, steps, options.limit, consume) for name, epoch in epochs.items()},
        options.rounds,
    )
    report.per_batch("Bag of words", cost)
    report.ratio(
        "Bag of words: speed over `matrix[rows].toarray()`",
        cost["SciPy"] / cost["jaxbatch"],
        at_least=0.9,
    )


def shuffle_buffer(rng, n, shards, size):
    """Shuffled shards through a buffer, as tf.data and Hugging Face do it."""
    rows = iter(np.concatenate(rng.permutation(np.arange(n).reshape(shards, -1))).tolist())
    buffer = list(itertools.islice(rows, size))
    for row, slot in zip(rows, rng.integers(size, size=n).tolist(), strict=False):
        yield buffer[slot]
        buffer[slot] = row
    yield from rng.permutation(buffer)


def softmax_step(weights, batch, step, rates):
    def loss_of(weights):
        logits = jax.nn.log_softmax(batch["x"] @ weights)
        return -jnp.take_along_axis(logits, batch["y"][:, None], 1).mean()

    return weights - rates[step] * jax.grad(loss_of)(weights), None


def accuracy(options, report):
    def load(split):
        data = jb.datasets.load_mnist(options.fashion_mnist, split)
        data = jb.subset(data, np.argsort(data["label"], kind="stable"))
        x = np.c_[
            data["image"].reshape(-1, 784) / np.float32(255), np.ones(len(data["label"]), "f4")
        ]
        return jax.device_put({"x": x, "y": data["label"].astype(np.int32)})

    train, test, n = load("train"), load("test"), 60_000
    steps = 3 * (n // 64)
    schedules = {
        "decaying rate": jnp.linspace(0.1, 0, steps),
        "constant rate": jnp.full(steps, 0.05),
    }

    def score(rates, key, data, sampler):
        options = {"steps": steps, "with_step": True, "args": (rates,)}
        weights, _ = jb.scan(softmax_step, jnp.zeros((785, 10)), key, data, sampler, **options)
        return 100 * float(((test["x"] @ weights).argmax(1) == test["y"]).mean())

    scores = []
    for seed in range(5):
        key, rng = jax.random.key(seed), np.random.default_rng(seed)
        buffered = jb.subset(
            train, [row for _ in range(3) for row in shuffle_buffer(rng, n, 10, 6400)]
        )
        orders = {
            "Full shuffle": (key, train, 64),
            "64 lanes of chunks of 100": (key, train, jb.Chunks(n, 64, chunk=100)),
            "Ten shuffled shards, and a buffer of 6,400": (
                None,
                buffered,
                jb.Epochs(3 * n, 64, remainder="drop"),
            ),
        }
        scores.append(
            [[score(rates, *order) for rates in schedules.values()] for order in orders.values()]
        )
    means = np.mean(scores, 0)
    rows = [[name, *row] for name, row in zip(orders, means.tolist(), strict=True)]
    report.table("Accuracy on Fashion-MNIST sorted by class, %", ["", *schedules], rows)
    for name, lost in zip(schedules, (means[0] - means[1]).tolist(), strict=True):
        report.ratio(
            f"Fashion-MNIST, {name}: accuracy lost to lanes", lost, at_most=0.5, unit=" points"
        )


def run(options, report):
    for section in arrays, tables:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            section(Path(folder), options, report)
    bags_of_words(options, report)
    if options.fashion_mnist:
        accuracy(options, report)
