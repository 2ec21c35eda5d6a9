"""Write the datasets in this folder with TFDS, and record what TFDS itself reads from them.

It needs an environment of its own:

    pip install tensorflow-cpu tensorflow-datasets==4.9.10 array-record importlib_resources pillow
    python tests/datasets/tfds/write.py
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

HERE, F, RNG = Path(__file__).parent, tfds.features, np.random.default_rng(0)
SLICES = [
    *("train", "test", "all", "test+train", "train[100:]+test", "train[80%:] + train[:20%]"),
    *("train[:90%]", "train[1%:3%]", "train[5%:7%]", "train[33.3%:]", "train[-25%:]", "test[:50%]"),
    *("train[10:20%]", "train[-7:-2]", "train[:0]", "train[1_0:2_0]"),
    *("train[1shard]", "train[1shard:3shard]", "train[:-1shard]", "train[-2shard:]"),
]


def pixels(*shape):
    return RNG.integers(256, size=shape, dtype=np.uint8)


def floats(*shape, dtype=np.float32):
    return RNG.normal(size=shape).astype(dtype)


def png():
    Image.fromarray(pixels(2, 2, 3)).save(file := io.BytesIO(), "PNG")
    return io.BytesIO(file.getvalue())


def kinds():
    """The features of MNIST, ImageNet, COCO, WMT, LM1B, GLUE and OGBG, and the rest of TFDS's."""

    def tensor(shape, dtype=np.float32, **options):
        return F.Tensor(shape=shape, dtype=dtype, **options)

    def example(i):
        n = i % 4  # so some sequences are empty
        return {
            "image": (F.Image(encoding_format="jpeg"), pixels(8, 8 + i, 3)),
            "grey": (F.Image(shape=(4, 4, 1)), pixels(4, 4, 1)),
            "depth": (F.Image(shape=(2, 3, 1), dtype=np.float32), floats(2, 3, 1)),
            "mask": (F.LabeledImage(labels=3, shape=(2, 2, 1)), pixels(2, 2, 1) % 3),
            "label": (F.ClassLabel(names=["a", "b", "c"]), i % 3 - (i == 0)),
            "text": (F.Text(), "é\0" * n),
            "idx": (np.int32, -i),
            "flag": (np.bool_, bool(i % 2)),
            "huge": (np.uint64, np.uint64(2**64 - 1 - i)),
            "double": (F.Scalar(np.float64), 0.1 * i),
            "half": (tensor((2,), np.float16), floats(2, dtype=np.float16)),
            "raw": (np.str_, b"\xff\0" * n),
            "names": (tensor((None,), np.str_), np.array(["a", "bc", ""][:n], object)),
            "optional": (F.Scalar(np.int32, optional=True), i if n else None),
            "edge_index": (tensor((None, 2), np.int64), RNG.integers(9, size=(n, 2))),
            "labels": (tensor((3,)), np.float32([i, np.nan, np.inf])),
            "packed": (tensor((None, 2), np.float64, encoding="bytes"), floats(n, 2, dtype="f8")),
            "zipped": (tensor((2, 3), np.uint8, encoding="zlib"), pixels(2, 3)),
            "free": (tensor((None, None), np.uint8, encoding="zlib"), pixels(n + 1, 2 + i % 2)),
            "audio": (F.Audio(sample_rate=8000), RNG.integers(-99, 99, n)),
            "video": (F.Video(shape=(None, 2, 2, 3)), [png() for _ in range(n + 1)]),
            "pair": (F.Translation(["de", "en"]), {"de": f"{i} grün", "en": f"{i} green"}),
            "many": (F.TranslationVariableLanguages(["de", "en"]), {"de": ["a", "b"], "en": "c"}),
            "objects": (
                F.Sequence({"bbox": F.BBoxFeature(), "id": np.int64, "name": F.Text()}),
                [{"bbox": F.BBox(0.0, 0.1, 0.5, 1.0), "id": j, "name": str(j)} for j in range(n)],
            ),
            "fixed": (F.Sequence(np.int16, length=2), [i, -i]),
            "frames": (F.Sequence(tensor((2,), encoding="zlib")), list(floats(n, 2))),
            "nested": (F.Sequence(F.Sequence(np.int64)), [list(range(j)) for j in range(n)]),
            "deeper": (
                F.Sequence(F.Sequence(F.Sequence(F.Text()))),
                [[["x"] * k for k in range(j + 1)] for j in range(n)],
            ),
        }

    rows = [{name: value for name, (_, value) in example(i).items()} for i in range(5)]
    return {name: feature for name, (feature, _) in example(0).items()}, {"train": rows}


def episodes():
    """As RLDS has them."""
    observation = {
        "image": F.Image(shape=(2, 2, 3)),
        "state": F.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
    }
    step = {
        "observation": observation,
        "action": F.Tensor(shape=(2,), dtype=np.float32),
        "reward": F.Scalar(np.float32),
        "is_last": np.bool_,
        "language_instruction": F.Text(),
        "contacts": F.Sequence(np.int32),
    }

    def steps(count):
        return [
            {
                "observation": {"image": pixels(2, 2, 3), "state": floats(3, dtype="f8")},
                "action": floats(2),
                "reward": float(t),
                "is_last": t == count - 1,
                "language_instruction": "lift the cube",
                "contacts": list(range(t)),
            }
            for t in range(count)
        ]

    rows = [{"steps": steps(n), "episode_metadata": {"file_path": f"{n}.h5"}} for n in (3, 0, 1, 2)]
    features = {"steps": F.Dataset(step), "episode_metadata": {"file_path": F.Text()}}
    return features, {"train": rows}


def numbers():
    ids = {"train": range(150), "test": range(150, 157)}
    return {"id": np.int64}, {split: [{"id": i} for i in some] for split, some in ids.items()}


def sensors():
    """Text that may be None, and images of more than eight bits."""
    features = {
        "note": F.Text(optional=True),
        "grey": F.Image(shape=(2, 3, 1), dtype=np.uint16),
        "colour": F.Image(shape=(2, 3, 3), dtype=np.uint16),
        "depth": F.Image(shape=(2, 3, 1), dtype=np.float32),
    }
    rng, rows = np.random.default_rng(1), []
    for note in "a", None, "c":
        deep = rng.integers(2**16, size=(2, 3, 4), dtype=np.uint16)
        depth = rng.random((2, 3, 1), np.float32)
        rows.append({"note": note, "grey": deep[..., :1], "colour": deep[..., 1:], "depth": depth})
    return features, {"train": rows}


def plain(value, feature):
    """As JSON, with the three differences that load_tfds has from as_numpy."""
    while isinstance(feature, F.Sequence) and not isinstance(feature, F.Dataset):
        feature = feature.feature
    if isinstance(feature, F.Dataset):
        steps = list(value)
        return {"steps": [plain(step, feature.feature) for step in steps]}
    if isinstance(value, dict):
        return {name: plain(x, feature[name]) for name, x in value.items()}
    if isinstance(value, tf.RaggedTensor):
        return [plain(x if isinstance(x, tf.RaggedTensor) else x.numpy(), feature) for x in value]
    if isinstance(value, bytes):
        return value.decode() if isinstance(feature, F.Text) else {"hex": value.hex()}
    values = value.tolist() if value.dtype != object else [plain(x, feature) for x in value]
    return {"dtype": value.dtype.name, "shape": value.shape, "values": values}


def read(builder, split, **options):
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tfds.as_numpy(builder.as_dataset(split, read_config=in_order, **options))


def write(name, features, splits, file_format, shards):
    shutil.rmtree(HERE / file_format / name, ignore_errors=True)
    return tfds.dataset_builders.store_as_tfds_dataset(
        name,
        "1.0.0",
        F.FeaturesDict(features),
        {split: list(enumerate(rows)) for split, rows in splits.items()},
        data_dir=HERE / file_format,
        file_format=file_format,
        download_config=tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False),
        disable_shuffling=True,
    )


def main():
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    skip, expected = tfds.decode.SkipDecoding(), {}
    encoded = dict.fromkeys(["image", "grey", "depth", "mask", "video"], skip)
    builder = write("kinds", *kinds(), "tfrecord", 2)
    rows = read(builder, "train", decoders=encoded)
    expected["kinds"] = [plain(row, builder.info.features) for row in rows]
    expected["depth"] = [row["depth"].tolist() for row in read(builder, "train")]

    made = episodes()
    write("episodes", *made, "array_record", 1)
    builder = write("episodes", *made, "tfrecord", 2)
    rows = read(builder, "train", decoders={"steps": {"observation": {"image": skip}}})
    expected["episodes"] = [plain(row, builder.info.features) for row in rows]

    builder, expected["slices"] = write("numbers", *numbers(), "tfrecord", 4), {}
    for split in SLICES:
        is_empty = not builder.info.splits[split].num_examples  # which TFDS refuses to read
        expected["slices"][split] = [] if is_empty else [int(x["id"]) for x in read(builder, split)]
    builder = write("sensors", *sensors(), "tfrecord", 1)
    expected["sensors"] = [plain(row, builder.info.features) for row in read(builder, "train")]
    (HERE / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")

    sequence = tf.train.SequenceExample()
    sequence.context.feature["id"].int64_list.value.append(-7)
    sequence.context.feature["unset"].Clear()
    for t in range(3):
        lists = sequence.feature_lists.feature_list
        lists["sound"].feature.add().float_list.value.extend([0.5] * t)
        lists["words"].feature.add().bytes_list.value.append(b"w%d" % t)
    with tf.io.TFRecordWriter(str(HERE / "sequence.tfrecord"), "GZIP") as writer:
        writer.write(sequence.SerializeToString())
    with tf.io.TFRecordWriter(str(HERE / "zlib.tfrecord"), "ZLIB") as writer:
        for i in range(100):
            writer.write(b"record %d" % i)


if __name__ == "__main__":
    main()
