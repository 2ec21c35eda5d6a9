"""Work that is done once: tokenising, reading the result, several workers, and growth."""

import contextlib
import json
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.images import sustained
from benchmarks.peers import tensorflow
from benchmarks.records import lines, speed_over
from benchmarks.timing import available, compare, peak_allocated

KEY = jax.random.key(0)


def afresh(folder, work):
    """A contender: the seconds that `work(a_new_folder)` takes."""

    def run():
        began = time.perf_counter()
        work(folder / "out")
        seconds = time.perf_counter() - began
        shutil.rmtree(folder / "out")
        return seconds

    return run


def tokenising(folder, options, report):
    """The texts are excerpts of Python's language reference."""
    from tokenizers import Tokenizer

    prose, rng = " ".join(" ".join(topics.values()).split()), np.random.default_rng(0)
    tokenizer, path = Tokenizer.from_file(options.tokenizer).compile(), folder / "texts.jsonl"
    count = max(64, int(1_000_000 * options.scale))
    with path.open("w") as file:
        for start, size in rng.integers([0, 50], [len(prose), 1200], (count, 2)).tolist():
            print(json.dumps({"text": prose[start : start + size]}), file=file)

    def encode(batch):
        encoded = tokenizer.encode_batch(list(batch["text"]))
        # Arrays are quicker than the lists of `ids`, for either library.
        return {"input_ids": [np.from_dlpack(x.ids_dlpack) for x in encoded]}

    def ours(**workers):
        def work(out):
            jb.precompute(encode, jb.datasets.load_jsonl(path), out, batch_size=1000, **workers)

        return afresh(folder, work)

    def hugging_face(processes):
        os.environ["HF_HUB_OFFLINE"] = "1"
        import datasets

        datasets.disable_progress_bars()

        def work(out):
            texts = datasets.load_dataset("json", data_files=str(path), cache_dir=out)["train"]
            with warnings.catch_warnings(action="ignore"):  # JAX warns of its forks
                texts.map(
                    encode, batched=True, num_proc=processes, remove_columns="text",
                    new_fingerprint="tokens",
                )  # fmt: skip

        return afresh(folder, work)

    contenders = {
        "jaxbatch": ours(),
        "jaxbatch, two threads": ours(workers=2),
        "jaxbatch, two processes": ours(workers=2, processes=True),
    } | available(
        {
            "Hugging Face": lambda: hugging_face(None),
            "Hugging Face, two processes": lambda: hugging_face(2),
        }
    )
    cost = compare(contenders, min(options.rounds, 5))
    report.table(f"Tokenising {count:,} texts", ["", "Seconds"], list(map(list, cost.items())))
    for ours, theirs in [
        ("jaxbatch", "Hugging Face"),
        ("jaxbatch, two threads", "Hugging Face"),
        ("jaxbatch, two processes", "Hugging Face, two processes"),
    ]:
        speed = cost[theirs] / cost[ours] if theirs in cost else None
        report.ratio(f"Tokenising, {ours}: speed over {theirs}", speed, at_least=1.1)


def fashion(folder, options, report):
    data = jb.datasets.load_mnist(options.fashion_mnist, "train")
    data = jb.subset(data, np.arange(max(512, int(60_000 * options.scale))))
    n, stored = len(data["label"]), jb.precompute(None, data, folder / "out")
    for name, array in data.items():
        np.save(folder / f"{name}.npy", array)
    mapped = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in data}

    def by_hand():
        rng, plain = np.random.default_rng(0), jax.tree.map(np.asarray, mapped)
        while True:
            for rows in rng.permutation(n)[: n // 128 * 128].reshape(-1, 128):
                yield {name: x.take(rows, 0) for name, x in plain.items()}

    def tf_data():
        rows = tensorflow().data.Dataset.from_tensor_slices(data).cache().shuffle(n).repeat()
        return rows.batch(128, drop_remainder=True).prefetch(2).as_numpy_iterator()

    streams = {
        "jaxbatch": jb.Loader(KEY, stored, 128, sharding="host").stream(),
        "A mapped .npy, through a Loader": jb.Loader(KEY, mapped, 128, sharding="host").stream(),
        "A mapped .npy, with take by hand": by_hand(),
    } | available({"tf.data": tf_data})
    cost = compare({k: sustained(x, options.limit) for k, x in streams.items()}, options.rounds)
    report.per_batch("Precomputed Fashion-MNIST, shuffled", cost)
    report.ratio("Precomputed: speed over tf.data's cache", speed_over(cost, "tf.data"), at_least=3)
    for way in "through a Loader", "with take by hand":
        slowness = cost["jaxbatch"] / cost[f"A mapped .npy, {way}"]
        report.ratio(f"Precomputed: time over a mapped .npy, {way}", slowness, at_most=1.5)


def in_python(row):
    return sum(i * i % 7 for i in range(row % 10, 10_000))


def workers(folder, options, report):
    rows = range(max(64, int(30_000 * options.scale)))

    def run(**workers):
        return afresh(folder, lambda out: jb.precompute(in_python, rows, out, **workers))

    def dask():
        from distributed import Client, LocalCluster

        local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
        cluster = stack.enter_context(LocalCluster(n_workers=2, **local))
        return run(executor=stack.enter_context(Client(cluster)).get_executor())

    with contextlib.ExitStack() as stack:
        contenders = {"No worker": run(), "Two processes": run(workers=2, processes=True)}
        cost = compare(contenders | available({"Two Dask workers": dask}), min(options.rounds, 3))
    report.table("A function in Python", ["", "Seconds"], list(map(list, cost.items())))
    for name in "Two processes", "Two Dask workers":
        speed = cost["No worker"] / cost[name] if name in cost else None
        report.ratio(f"{name}: speed over one", speed, at_least=1.7)


def growth(folder, options, report):
    count, calls = max(999, int(100_000 * options.scale)), [0]
    content = b"\n".join([*lines(count), b""])

    def encode(record):
        calls[0] += 1
        return {"id": record["id"], "codes": np.frombuffer(record["text"].encode(), np.uint8)}

    def run(times):
        (path := folder / f"{times}.jsonl").write_bytes(content * times)
        records = jb.datasets.load_jsonl(path)
        return lambda out: jb.precompute(encode, records, out)

    ways = {times: run(times) for times in (1, 10)}
    cost = compare({n: afresh(folder, way) for n, way in ways.items()}, min(options.rounds, 3))
    table = []
    for times, way in ways.items():
        # The result's own lengths take memory for each row, and so they are measured by themselves.
        out = folder / str(times)
        peak = peak_allocated(lambda way=way, out=out: way(out))
        opened = peak_allocated(lambda out=out: jb.datasets.load_precomputed(out))
        calls[0], began = 0, time.perf_counter()
        way(out)
        again = time.perf_counter() - began
        table.append([count * times, cost[times], peak / 2**20, opened / 2**20, calls[0], again])
    header = ["Rows", "Seconds", "Peak, MiB", "Opening alone, MiB", "Rows again", "Seconds again"]
    report.table("From JSONL, record by record", header, table)
    report.ratio("precompute: time for ten times the rows", cost[10] / cost[1], at_most=12)
    report.ratio(
        "precompute: rows of a second call", 100 * table[0][4] / count, at_most=1, unit="%"
    )

    def peak(rows):
        images = np.broadcast_to(np.uint8(1), (rows, 224, 224, 3))
        return peak_allocated(lambda: jb.precompute(np.flipud, images, folder / f"images{rows}"))

    report.ratio(
        "precompute: memory for ten times the rows",
        peak(count // 5) / peak(count // 50),
        at_most=1.5,
    )


def run(options, report):
    given = [tokenising] * bool(options.tokenizer) + [fashion] * bool(options.fashion_mnist)
    for section in *given, workers, growth:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            section(Path(folder), options, report)
