"""TFDS, TFRecord and JSONL. We shuffle all the records, and tf.data a buffer of them."""

import collections
import gzip
import io
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks import images
from benchmarks.images import CORES, sustained
from benchmarks.peers import tensorflow
from benchmarks.timing import available, compare, peak_allocated, timed
from tests.formats import example, framed

KEY, BUFFER = jax.random.key(0), 10_000


def race(title, batch_size, streams, options, report):
    """Gives the seconds a batch of each."""
    cost = compare(
        {n: sustained(s, 1.5 * options.limit) for n, s in streams.items()}, options.rounds
    )
    report.table(title, ["", "µs a record"], [[n, 1e6 * c / batch_size] for n, c in cost.items()])
    return cost


def speed_over(cost, peer, ours="jaxbatch"):
    theirs = [seconds for name, seconds in cost.items() if name.startswith(peer)]
    return min(theirs) / cost[ours] if theirs else None


def prepare(folder, data, file_format):
    """With TFDS's own writer, and as it stores Fashion-MNIST."""
    import cv2
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    features = {
        "image": tfds.features.Image(shape=(28, 28, 1)),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    rows = [
        {"image": io.BytesIO(cv2.imencode(".png", image)[1]), "label": int(label)}
        for image, label in zip(data["image"], data["label"], strict=True)
    ]
    return tfds.dataset_builders.store_as_tfds_dataset(
        "fashion",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {"train": list(enumerate(rows))},
        data_dir=folder / file_format,
        file_format=file_format,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )


def decode(_, record):
    return {"image": jb.images.decode(record["image"], channels=1), "label": record["label"]}


def fashion(folder, options, report):
    import grain

    data = jb.datasets.load_mnist(options.fashion_mnist, "train")
    data = jb.subset(data, np.arange(max(512, int(60_000 * options.scale))))
    builder, records = (prepare(folder, data, kind) for kind in ("tfrecord", "array_record"))

    def ours(builder, **reading):
        records = jb.Records(jb.datasets.load_tfds(builder.data_dir), map=decode)
        return jb.Loader(KEY, records, 128, sharding="host", **reading).stream()

    def as_dataset(is_cached):
        import tensorflow_datasets as tfds

        config = tfds.ReadConfig(try_autocache=is_cached)
        dataset = builder.as_dataset("train", shuffle_files=not is_cached, read_config=config)
        return dataset.repeat().shuffle(BUFFER).batch(128).prefetch(2).as_numpy_iterator()

    decoded = jb.Records(jb.datasets.load_tfds(builder.data_dir), map=decode)[:]
    source = grain.MapDataset.source(records.as_data_source("train")).shuffle(0).repeat()
    streams = {
        "jaxbatch": ours(builder),
        "jaxbatch, processes": ours(builder, workers=CORES, processes=True),
        "jaxbatch, ArrayRecord": ours(records),
        "jaxbatch, decoded once and cached": jb.Loader(KEY, decoded, 128, sharding="host").stream(),
        "as_dataset": as_dataset(False),
        "TFDS, decoded once and cached": as_dataset(True),
        "Grain, ArrayRecord": iter(source.to_iter_dataset(grain.ReadOptions(0, 0)).batch(128)),
    }
    cost = race("Fashion-MNIST from TFDS", 128, streams, options, report)
    one_thread = speed_over(cost, "as_dataset")
    report.ratio("TFDS: speed of one thread over as_dataset", one_thread, at_least=1.2)
    with_processes = speed_over(cost, "as_dataset", "jaxbatch, processes")
    report.ratio("TFDS: the same with a process for each core", with_processes, at_least=1.2)
    cached = speed_over(cost, "TFDS, decoded", "jaxbatch, decoded once and cached")
    report.ratio("TFDS: the same, both decoded once and cached", cached)
    report.ratio("TFDS: speed over Grain", speed_over(cost, "Grain", "jaxbatch, ArrayRecord"))


def trivial_map(folder, options, report):
    """What a record costs before the user's function does anything. The peer makes no generator."""
    count = max(256, int(100_000 * options.scale))
    vectors = np.random.default_rng(0).random((count, 8), np.float32)
    kinds = {
        "vectors": (vectors, np.array),
        "dicts": (
            [{"x": x, "y": i % 10} for i, x in enumerate(vectors)],
            lambda records: {name: np.array([x[name] for x in records]) for name in "xy"},
        ),
    }

    def unchanged(rng, record):
        return record

    def by_hand(dataset, stack):
        rng = np.random.default_rng(0)
        while True:
            for rows in rng.permutation(count)[: count // 256 * 256].reshape(-1, 256).tolist():
                yield stack([unchanged(rng, dataset[row]) for row in rows])

    for kind, (dataset, stack) in kinds.items():
        loader = jb.Loader(KEY, jb.Records(dataset, map=unchanged), 256, sharding="host")
        streams = {"jaxbatch": loader.stream(), "by hand": by_hand(dataset, stack)}
        cost = race(f"A trivial map over {kind}", 256, streams, options, report)
        slowness = cost["jaxbatch"] / cost["by hand"]
        report.ratio(f"A trivial `map` over {kind}: time over a list", slowness, at_most=12)


def tf_records(paths):
    files = tensorflow().data.Dataset.from_tensor_slices(list(map(str, paths))).shuffle(len(paths))
    return tensorflow().data.TFRecordDataset(files.repeat(), buffer_size=2**20)


def numbers(folder, options, report):
    rng, paths = np.random.default_rng(0), [folder / f"{i}.tfrecord" for i in range(4)]
    for path in paths:
        rows = range(max(256, int(50_000 * options.scale)))
        made = (example(x=rng.random(32), ids=rng.integers(30_000, size=8), y=i % 10) for i in rows)
        path.write_bytes(b"".join(map(framed, made)))

    def tf_data():
        tf = tensorflow()
        sizes = {"x": (32, tf.float32), "ids": (8, tf.int64), "y": (1, tf.int64)}
        features = {name: tf.io.FixedLenFeature([n], dtype) for name, (n, dtype) in sizes.items()}
        batches = tf_records(paths).shuffle(BUFFER).batch(256)
        return (
            batches.map(lambda x: tf.io.parse_example(x, features), CORES)
            .prefetch(2)
            .as_numpy_iterator()
        )

    data = jb.datasets.load_tfrecord(paths)
    streams = {
        "jaxbatch": jb.Loader(KEY, data, 256, sharding="host").stream(),
        "jaxbatch, with a map": jb.Loader(
            KEY, jb.Records(data, map=lambda _, x: x), 256, sharding="host"
        ).stream(),
    }
    cost = race(
        "TFRecords of numbers", 256, streams | available({"tf.data": tf_data}), options, report
    )
    report.ratio(
        "TFRecords of numbers: speed over tf.data", speed_over(cost, "tf.data"), at_least=1
    )


def jpegs(folder, options, report):
    photos = images.write(folder, max(2 * CORES * images.BATCH, int(2560 * options.scale)))
    paths = [folder / f"{i}.tfrecord" for i in range(4)]
    for i, path in enumerate(paths):
        path.write_bytes(b"".join(framed(example(jpg=[x.read_bytes()])) for x in photos[i::4]))

    def tf_data():
        tf = tensorflow()
        features = {"jpg": tf.io.FixedLenFeature([], tf.string)}
        records = tf_records(paths).shuffle(1000)
        crops = records.map(
            lambda x: images.tf_crop(tf.io.parse_single_example(x, features)["jpg"]), CORES
        )
        return crops.batch(images.BATCH).prefetch(2).as_numpy_iterator()

    def crop(rng, record):
        return jb.images.random_crop(rng, record["jpg"][0], images.SIZE)

    records = jb.Records(jb.datasets.load_tfrecord(paths), map=crop)
    streams = {"jaxbatch": jb.Loader(KEY, records, images.BATCH, workers=CORES).stream()}
    streams |= available({"tf.data": tf_data})
    cost = race("JPEG crops from TFRecord", images.BATCH, streams, options, report)
    report.ratio(
        "JPEGs from TFRecord: speed over tf.data", speed_over(cost, "tf.data"), at_least=1.3
    )


def lines(count):
    rng, words = np.random.default_rng(0), np.array(__doc__.split())
    texts = (" ".join(words[rng.integers(len(words), size=10 + i % 60)]) for i in range(count))
    return [json.dumps({"id": i, "text": text}).encode() for i, text in enumerate(texts)]


def indexing(folder, options, report):
    count, table = max(100, int(100_000 * options.scale)), []
    for name, load, wrap in [
        ("JSONL", jb.datasets.load_jsonl, lambda line: line + b"\n"),
        ("TFRecord", jb.datasets.load_tfrecord, lambda line: framed(example(text=[line]))),
    ]:
        content = b"".join(map(wrap, lines(count)))
        (folder / "small").write_bytes(content), (folder / "large").write_bytes(content * 10)

        def index(size, load=load, **cache):
            return lambda: len(load(folder / size, **cache))

        ways = {
            "small": index("small"),
            "large": index("large"),
            "cached": index("large", cache=folder),
        }
        cost = compare({way: timed(run) for way, run in ways.items()}, options.rounds)
        each = peak_allocated(ways["large"]) / (10 * count)
        table.append([name, *(1e3 * cost[way] for way in ways), each])
        report.ratio(
            f"Indexing {name}: ten times the records", cost["large"] / cost["small"], at_most=12
        )
        report.ratio(f"Indexing {name}: peak for a record", each, at_most=24, unit=" bytes")
        report.ratio(
            f"Indexing {name}: time from cache=", cost["cached"] / cost["large"], at_most=0.1
        )
    report.table("Indexing", ["", "A tenth, ms", "All, ms", "From cache=, ms", "Bytes each"], table)


def compressed(folder, options, report):
    content, peaks = (
        gzip.compress(b"\n".join([*lines(max(999, int(10**5 * options.scale))), b""])),
        [],
    )
    for times in 1, 10:
        (path := folder / f"{times}.jsonl.gz").write_bytes(content * times)

        def read(path=path):
            loader = jb.Loader(
                None, jb.datasets.load_jsonl(path), 250, sharding="host", remainder="keep"
            )
            collections.deque(loader, maxlen=0)

        peaks.append(peak_allocated(read) / 2**20)
    report.table(
        "A gzipped file in order",
        ["Size", "Peak, MiB"],
        list(zip(["1×", "10×"], peaks, strict=True)),
    )
    report.ratio("Gzip in order: memory for ten times the size", peaks[1] / peaks[0], at_most=1.2)


def run(options, report):
    sections = [trivial_map, numbers, jpegs, indexing, compressed]
    if options.fashion_mnist:
        sections.append(fashion)
    for section in sections:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            section(Path(folder), options, report)
