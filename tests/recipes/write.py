"""Write made-up datasets in the formats of real ones, each with that format's own writer.

The small ones in `data/` serve the tests and the manual, and the benchmarks write larger ones. It
needs an environment of its own:

    pip install tensorflow-cpu tensorflow-datasets==4.9.10 array-record importlib_resources
    pip install ase pillow
    python tests/recipes/write.py
"""

import io
import shutil
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"


def picture(number, kind="JPEG", height=24, width=32):
    """Red rises to the right and green downwards, so a crop shows its box. Blue is `4 * number`."""
    from PIL import Image

    down, across = (np.indices((height, width)) + 0.5) * 255 / np.array([[[height]], [[width]]])
    pixels = np.dstack([across, down, np.full_like(down, 4 * number)]).round().astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=95, optimize=True)
    return file.getvalue()


def sentences(name, count, longest):
    """Each begins with its own name and number."""
    rng = np.random.default_rng(list(name.encode()))
    for number in range(count):
        words = rng.choice(["a", "to", "be", "or", "größe"], rng.integers(1, longest))
        yield " ".join([f"{name}{number}", *words])


def features():
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds.features


def store(folder, name, described, splits, file_format="tfrecord", shards=2):
    import tensorflow_datasets as tfds

    name, _, config = name.partition("/")
    return tfds.dataset_builders.store_as_tfds_dataset(
        name,
        "1.0.0",
        described
        if isinstance(described, features().FeaturesDict)
        else features().FeaturesDict(described),
        {split: list(enumerate(rows)) for split, rows in splits.items()},
        config=config or None,
        data_dir=folder,
        file_format=file_format,
        download_config=tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False),
        disable_shuffling=True,
    )


def imagenet(folder, train, validation):
    f = features()
    described = {
        "image": f.Image(encoding_format="jpeg"),
        "label": f.ClassLabel(num_classes=1000),
        "file_name": f.Text(),
    }
    rows = [
        {"image": io.BytesIO(image), "label": i % 1000, "file_name": f"n{i}.JPEG"}
        for i, image in enumerate([*train, *validation])
    ]
    splits = {"train": rows[: len(train)], "validation": rows[len(train) :]}
    return store(folder, "imagenet2012", described, splits)


def coco_captions(folder, images):
    f = features()
    described = {
        "image": f.Image(encoding_format="jpeg"),
        "image/filename": f.Text(),
        "image/id": np.int64,
        "captions": f.Sequence({"id": np.int64, "text": f.Text()}),
    }
    rows = [
        {
            "image": io.BytesIO(image),
            "image/filename": f"COCO_{i}.jpg",
            "image/id": i,
            "captions": [{"id": j, "text": f"{i}.{j}" + " and more" * j} for j in range(3)],
        }
        for i, image in enumerate(images)
    ]
    return store(folder, "coco_captions", described, {"train": rows})


def sst2(folder, texts):
    f = features()
    described = {"idx": np.int32, "label": f.ClassLabel(num_classes=2), "sentence": f.Text()}
    rows = [{"idx": i, "label": i % 2, "sentence": text} for i, text in enumerate(texts)]
    return store(folder, "glue/sst2", described, {"train": rows})


def wmt(folder, german, english):
    rows = [{"de": de, "en": en} for de, en in zip(german, english, strict=True)]
    described = features().Translation(["de", "en"])
    return store(folder, "wmt17_translate/de-en", described, {"train": rows})


def corpus(folder, name, texts, file_format="tfrecord"):
    rows = [{"text": text} for text in texts]
    return store(folder, name, {"text": features().Text()}, {"train": rows}, file_format)


def rlds(folder, name, lengths, width, frame):
    """`frame(i)` is the image of the `i`th step of all."""
    f, rng = features(), np.random.default_rng(width)
    step = {
        "observation": {"image": f.Image(encoding_format="jpeg")},
        "action": f.Tensor(shape=(width,), dtype=np.float32),
        "is_last": np.bool_,
        "language_instruction": f.Text(),
    }
    rows = [
        {
            "steps": [
                {
                    "observation": {"image": io.BytesIO(frame(i))},
                    "action": rng.normal(3, 2, width).astype(np.float32),
                    "is_last": i == end - 1,
                    "language_instruction": f"{name} {episode}",
                }
                for i in range(end - length, end)
            ]
        }
        for episode, (length, end) in enumerate(zip(lengths, np.cumsum(lengths), strict=True))
    ]
    return store(folder, name, {"steps": f.Dataset(step)}, {"train": rows})


def molpcba(folder, sizes):
    """Each molecule is a tree, and its first label is its number. Most labels are missing."""
    f, rng = features(), np.random.default_rng(0)
    shapes = {"node_feat": (None, 9), "edge_feat": (None, 3), "labels": (128,)}
    described = {name: f.Tensor(shape=shape, dtype=np.float32) for name, shape in shapes.items()}
    shapes = {"num_nodes": (None,), "num_edges": (None,), "edge_index": (None, 2)}
    described |= {name: f.Tensor(shape=shape, dtype=np.int64) for name, shape in shapes.items()}
    rows = [
        {
            "num_nodes": [n],
            "num_edges": [n - 1],
            "node_feat": np.float32(rng.integers(1, 9, size=(n, 9))),
            "edge_feat": np.float32(rng.integers(1, 4, size=(n - 1, 3))),
            "edge_index": np.int64(np.c_[np.arange(1, n), rng.random(n - 1) * np.arange(1, n)]),
            "labels": np.float32([i, *np.where(rng.random(127) < 0.9, np.nan, 1)]),
        }
        for i, n in enumerate(sizes)
    ]
    splits = {"train": rows, "validation": rows[:2], "test": rows[:2]}
    return store(folder, "ogbg_molpcba", described, splits)


def maze(path, lengths, width):
    """As OGBench stores episodes. The first number of a state is its place in the file."""
    rng, count = np.random.default_rng(0), sum(lengths)
    observations = np.float32(np.c_[np.arange(count), rng.integers(9, size=(count, width - 1))])
    terminals = np.isin(np.arange(count), np.cumsum(lengths) - 1)
    actions = np.float32(rng.integers(-4, 5, (count, 8)) / 4)
    np.savez_compressed(path, observations=observations, actions=actions, terminals=terminals)


def crystals(path, sizes):
    """Periodic boxes of atoms, at about the density of a solid. An energy is its box's number."""
    import ase.io
    from ase.calculators.singlepoint import SinglePointCalculator

    rng, frames = np.random.default_rng(0), []
    for i, n in enumerate(sizes):
        places, cell = rng.random((n, 3)).round(2), np.full(3, round((16 * n) ** (1 / 3), 1))
        atoms = ase.Atoms(rng.choice([1, 6, 8], n), scaled_positions=places, cell=cell, pbc=True)
        forces, stress = rng.normal(size=(n, 3)).round(2), rng.normal(size=6).round(2)
        atoms.calc = SinglePointCalculator(atoms, energy=float(i), forces=forces, stress=stress)
        frames.append(atoms)
    ase.io.write(path, frames)


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    rng = np.random.default_rng(0)
    imagenet(DATA, [picture(i) for i in range(20)], [picture(i) for i in range(20, 31)])
    coco_captions(DATA, [picture(i) for i in range(40, 46)])
    sst2(DATA, sentences("s", 90, 22))
    wmt(DATA, sentences("de", 90, 12), sentences("en", 90, 12))
    corpus(DATA, "lm1b", sentences("news", 90, 12))
    corpus(DATA, "c4/en", sentences("web", 30, 60), "array_record")
    rlds(DATA, "arm", [7, 1, 4], 7, picture)
    rlds(DATA, "pusher", [2, 4], 2, lambda i: picture(20 + i))
    molpcba(DATA, rng.integers(1, 12, 40))
    maze(DATA / "maze.npz", [300, 2, 40, 1, 158], 2)
    crystals(DATA / "crystals.xyz", rng.integers(1, 7, 30))


if __name__ == "__main__":
    main()
