"""JPEGs of 500 × 375, randomly cropped to 224 with antialiasing, in batches of 64 on all cores."""

import io
import itertools
import math
import os
import tarfile
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.peers import tensorflow
from benchmarks.timing import available, compare, peak_allocated, per_batch, timed

BATCH, SIZE, CORES = 64, 224, os.cpu_count()


def write(folder, count):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng, photos = np.random.default_rng(0), load_sample_images().images
    (folder / "photos").mkdir()
    paths = [folder / "photos" / f"{i:05}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        top, left = rng.integers(52), rng.integers(140)
        Image.fromarray(photos[i % 2][top : top + 375, left : left + 500]).save(path, quality=90)
    for shard in range(4):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for path in paths[shard::4]:
                archive.add(path, path.name)
    return paths


def random_box(rng, height, width):
    while True:
        area, ratio = height * width * rng.uniform(0.08, 1), math.exp(rng.uniform(-0.2877, 0.2877))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if h <= height and w <= width:
            return rng.integers(height - h + 1), rng.integers(width - w + 1), h, w


def opencv_crop(encoded):
    """The peers' own crop: the quicker of OpenCV and Pillow, as this section also measures."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
    top, left, h, w = random_box(np.random.default_rng(), *pixels.shape[:2])
    method = cv2.INTER_AREA if max(h, w) > SIZE else cv2.INTER_LINEAR
    return cv2.resize(pixels[top : top + h, left : left + w], (SIZE, SIZE), interpolation=method)


def pillow_crop(encoded):
    from PIL import Image

    image = Image.open(io.BytesIO(encoded))
    top, left, h, w = random_box(np.random.default_rng(), image.height, image.width)
    return np.asarray(image.resize((SIZE, SIZE), Image.BILINEAR, (left, top, left + w, top + h)))


class Cropped:
    def __init__(self, paths, crop=opencv_crop):
        self.paths, self.crop = paths, crop

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return self.crop(self.paths[i].read_bytes())


def ours(data, field, **options):
    records = jb.Records(data, map=lambda rng, x: jb.images.random_crop(rng, x[field], SIZE))
    return jb.Loader(jax.random.key(0), records, BATCH, workers=CORES, **options).stream()


def pillow_in_threads(paths):
    records = jb.Records(Cropped(paths, pillow_crop))
    return jb.Loader(jax.random.key(0), records, BATCH, workers=CORES).stream()


def tf_crop(encoded):
    tf = tensorflow()
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(encoded),
        tf.zeros([0, 0, 4]),
        min_object_covered=0,
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    pixels = tf.io.decode_and_crop_jpeg(encoded, tf.concat([begin[:2], size[:2]], 0), 3)
    return tf.cast(tf.image.resize(pixels, (SIZE, SIZE), antialias=True), tf.uint8)


def tf_data(paths):
    tf = tensorflow()
    names = tf.data.Dataset.from_tensor_slices(list(map(str, paths))).shuffle(len(paths)).repeat()
    crops = names.map(lambda path: tf_crop(tf.io.read_file(path)), CORES)
    return crops.batch(BATCH).prefetch(2).as_numpy_iterator()


def grain_batches(source, processes, size=BATCH, workers=CORES):
    import grain

    dataset = grain.MapDataset.source(source).shuffle(0).repeat()
    reading = grain.ReadOptions(0 if processes else workers, 0 if processes else 2 * size)
    batches = dataset.to_iter_dataset(reading).batch(size)
    if processes:
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers))
    return iter(batches)


def torch_batches(dataset, size=BATCH, workers=CORES, endless=False, **options):
    import torch

    if endless:  # Its workers then never run dry at the end of an epoch.
        options["sampler"] = torch.utils.data.RandomSampler(dataset, True, 10**8)
    options |= {
        "num_workers": workers,
        "persistent_workers": True,
        "multiprocessing_context": "spawn",
    }
    loader = torch.utils.data.DataLoader(dataset, size, drop_last=True, **options)
    return (batch.numpy() for _ in itertools.count() for batch in loader)


def jpg_crop(sample):
    return opencv_crop(sample["jpg"])


def webdataset(folder):
    import webdataset

    shards = webdataset.WebDataset(str(folder / "{0..3}.tar"), shardshuffle=False, resampled=True)
    return torch_batches(shards.shuffle(256).map(jpg_crop))


def sustained(batches, limit, queued=6, consume=lambda _: None):
    """Whatever was prefetched while the others ran is drained first, and counts for nobody."""
    timing = per_batch(lambda: batches, math.inf, limit, consume)

    def run():
        for _ in itertools.islice(batches, queued):
            pass
        cost = timing()
        time.sleep(min(1.0, limit))  # until its workers have filled their queues, and are idle
        return cost

    return run


def cropping(folder, options, report):
    paths = write(folder, max(2 * CORES * BATCH, int(2560 * options.scale)))
    data, tar = jb.datasets.load_image_folder(folder)[0], jb.datasets.load_tar(folder / "*.tar")
    streams = {"jaxbatch, folder": ours(data, "image"), "jaxbatch, tar": ours(tar, "jpg")}
    peers = {
        "tf.data": lambda: tf_data(paths),
        "Grain, threads": lambda: grain_batches(Cropped(paths), False),
        "Grain, processes": lambda: grain_batches(Cropped(paths), True),
        "PyTorch": lambda: torch_batches(Cropped(paths), shuffle=True),
    }
    others = {
        "webdataset": lambda: webdataset(folder),
        "jaxbatch, with Pillow": lambda: pillow_in_threads(paths),
    }
    streams |= available(peers | others)
    cost = compare(
        {n: sustained(s, 1.5 * options.limit) for n, s in streams.items()}, options.rounds
    )
    report.table(
        "Cropping JPEGs", ["", "Images a second"], [[n, BATCH / c] for n, c in cost.items()]
    )
    fastest = min((cost[name] for name in peers if name in cost), default=None)
    from_folder, from_tar = cost["jaxbatch, folder"], cost["jaxbatch, tar"]
    report.ratio(
        "JPEGs: speed over the fastest peer", fastest and fastest / from_folder, at_least=1.2
    )
    report.ratio("JPEGs: speed from tar over from the folder", from_folder / from_tar, at_least=1)
    theirs = cost.get("webdataset")
    report.ratio("JPEGs: speed from tar over webdataset", theirs and theirs / from_tar, at_least=1)


def python_bound(_, row):
    return sum(i * row % 7 for i in range(20_000))


def workers(options, report):
    def loader(processes):
        records = jb.Records(range(10**6), map=python_bound)
        return jb.Loader(jax.random.key(0), records, BATCH, workers=2, processes=processes)

    cost = compare(
        {on: sustained(loader(on).stream(), options.limit) for on in (False, True)},
        min(options.rounds, 3),
    )
    report.ratio(
        "Pure-Python `map`: speed of two processes over two threads",
        cost[False] / cost[True],
        at_least=1.6,
    )

    def first_batch(build):
        began = time.perf_counter()
        next(batches := build())
        seconds = time.perf_counter() - began
        batches.close()
        return seconds

    def grain():
        grain_batches(range(1), False)
        return lambda: first_batch(lambda: grain_batches(range(10**6), True))

    def ours():
        return jb.Loader(
            jax.random.key(0), jb.Records(range(10**6)), BATCH, workers=CORES, processes=True
        ).stream()

    cost = compare(
        {"ours": lambda: first_batch(ours)} | available({"Grain": grain}), min(options.rounds, 3)
    )
    report.ratio(
        "First batch with processes: time over Grain's",
        cost["ours"] / cost["Grain"] if "Grain" in cost else None,
        at_most=1,
    )


def listing(folder, options, report):
    few = max(10, int(100_000 * options.scale))
    (folder / "few/0").mkdir(parents=True), (folder / "many").mkdir()
    for i in range(few):
        (folder / f"few/0/n01440764_{i:07}.jpg").touch()
    for i in range(10):  # ten classes that lead to the same files spare making a million
        (folder / f"many/{i}").symlink_to(folder / "few/0")
    headers = b"".join(tarfile.TarInfo(f"n01440764_{i:07}.jpg").tobuf() for i in range(few))
    for name, times in ("few", 1), ("many", 10):
        (folder / f"{name}.tar").write_bytes(headers * times + bytes(1024))
    loads = {
        "Listing files": (jb.datasets.load_image_folder, ""),
        "Indexing members": (jb.datasets.load_tar, ".tar"),
    }
    for what, (load, suffix) in loads.items():
        small, large = (timed(lambda n=n: load(folder / f"{n}{suffix}"))() for n in ("few", "many"))  # noqa: B023
        report.ratio(f"{what}: time for 1M over 100,000", large / small, at_most=13)
        peak = peak_allocated(lambda: load(folder / f"few{suffix}"))  # noqa: B023
        report.ratio(f"{what}: peak for each", peak / few, at_most=200, unit=" bytes")


def run(options, report):
    workers(options, report)
    for section in listing, cropping:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            section(Path(folder), options, report)
