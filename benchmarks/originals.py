"""The pipelines that the recipes stand in for, each as an endless iterator of training batches.

Flax's are its own code, imported from a checkout. The others need much of their projects, so they
are written here with the libraries and the steps that those use, for the same work as the recipe.
"""

import functools
import importlib.util
import itertools
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.images import CORES, tf_crop
from benchmarks.peers import tensorflow


def flax_example(checkout, name):
    """Each example imports its own neighbours by their bare names."""
    folder = Path(checkout, "examples", name)
    spec = importlib.util.spec_from_file_location(f"flax_{name}", folder / "input_pipeline.py")
    for neighbour in "tokenizer", "vocabulary":
        sys.modules.pop(neighbour, None)
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def tensorflow_text():
    """On Python 3.13 the examples skip this import, though it works there, so we supply it."""
    return importlib.import_module("tensorflow_text")


def imagenet(checkout, builder, batch_size):
    dataset = flax_example(checkout, "imagenet").create_split(builder, batch_size, train=True)
    return dataset.as_numpy_iterator()


def sst2(checkout, builder, vocabulary_file, batch_size):
    module = flax_example(checkout, "sst2")
    module.text = tensorflow_text()
    with mock.patch.object(
        module.tfds, "load", return_value=(builder.as_dataset("train"), builder.info)
    ):
        data = module.TextDataset(vocab_path=str(vocabulary_file))
    batches = data.get_bucketed_batches(batch_size, 8, 60, True, shuffle=True, shuffle_seed=0)
    return batches.repeat().as_numpy_iterator()


def packed_pairs(checkout, name, builder, source, target, model_file, batch_size, length):
    module = flax_example(checkout, name)
    module.tokenizer.tftxt = tensorflow_text()
    tokenizer = module.tokenizer.load_or_train_tokenizer(
        None, vocab_path=str(model_file), vocab_size=0, max_corpus_chars=0
    )
    pairs = builder.as_dataset("train").map(lambda x: {"inputs": x[source], "targets": x[target]})
    pairs = pairs.map(module.tokenizer.TokenizeOp(tokenizer), module.AUTOTUNE)
    finish = module.preprocess_wmt_data if name == "wmt" else module.preprocess_data
    return finish(pairs, True, None, max_length=length, batch_size=batch_size).as_numpy_iterator()


def molpcba(checkout, builder, count):
    module = flax_example(checkout, "ogbg_molpcba")
    with mock.patch.object(module.tfds, "builder", return_value=builder):
        datasets = module.get_datasets(count, add_virtual_node=False)
    return datasets["train"].as_numpy_iterator()


def still_encoded():
    import tensorflow_datasets as tfds

    return {"image": tfds.decode.SkipDecoding()}


def big_vision(captioned, labelled, weights, model_file, batch_size):
    tf = tensorflow()
    tokenizer = tensorflow_text().SentencepieceTokenizer(model_file.read_bytes(), add_eos=True)

    def example(image, text, name):
        ids = tf.pad(tokenizer.tokenize(text), [[0, 16]])[:16]
        return {
            "image": tf.cast(tf_crop(image), tf.float32) / 127.5 - 1,
            "labels": ids,
            "_id": name,
        }

    def with_caption(x):
        return example(x["image"], tf.random.shuffle(x["captions"]["text"])[0], x["image/filename"])

    def with_class(x):
        return example(x["image"], "a photo of class " + tf.as_string(x["label"]), x["file_name"])

    parts = [
        builder.as_dataset("train", decoders=still_encoded()).shuffle(1000).repeat().map(f, CORES)
        for builder, f in [(captioned, with_caption), (labelled, with_class)]
    ]
    mixed = tf.data.Dataset.sample_from_datasets(parts, np.divide(weights, sum(weights)).tolist())
    return mixed.batch(batch_size).prefetch(2).as_numpy_iterator()


def text_of(record):
    features = tensorflow_example().FromString(record).features.feature
    return features["text"].bytes_list.value[0].decode()


tensorflow_example = functools.cache(lambda: tensorflow().train.Example)


def maxtext(builders, weights, model_file, batch_size, length, processes):
    import grain
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(str(model_file))
    files = [sorted(map(str, Path(x.data_dir).glob("*.array_record-*"))) for x in builders]
    parts = [
        grain.MapDataset.source(grain.sources.ArrayRecordDataSource(each)).shuffle(0).repeat()
        for each in files
    ]
    mixed = grain.IterDataset.mix(
        [x.to_iter_dataset(grain.ReadOptions(0, 0)) for x in parts], weights
    )

    class Pieces(grain.experimental.FlatMapTransform):
        max_fan_out = 2048

        def flat_map(self, record):
            ids = np.int32(tokenizer.encode(text_of(record), add_eos=True))
            pieces = (ids[start : start + length] for start in range(0, len(ids), length))
            return [{"inputs": piece, "targets": piece} for piece in pieces]

    def shift(batch):
        shifted = {
            name: np.pad(batch[name][:, 1:], [(0, 0), (0, 1)])
            for name in ("targets", "targets_segment_ids")
        }
        return {
            name.replace("segment_ids", "segmentation"): x for name, x in (batch | shifted).items()
        }

    rows = grain.experimental.FirstFitPackIterDataset(
        grain.experimental.FlatMapIterDataset(mixed, Pieces()),
        length_struct={"inputs": length, "targets": length},
        num_packing_bins=batch_size,
    )
    batches = rows.batch(batch_size).map(shift)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes))
    return iter(batches)


def octo(builders, weights, batch_size, size):
    """Histories and goals are made for each episode, and images are decoded after the shuffle."""
    tf = tensorflow()

    def rows_of(episode):
        steps = episode["steps"].batch(10_000).get_single_element()
        images, action = steps["observation"]["image"], steps["action"]
        count, width = tf.shape(action)[0], action.shape[1]
        t = tf.range(count)
        history = t[:, None] + [-1, 0]
        chunk = tf.maximum(history, 0)[..., None] + tf.range(4)
        goal = t + tf.cast(tf.random.uniform([count]) * tf.cast(count - t, tf.float32), tf.int32)
        action = tf.pad((action - 3) / 2, [[0, 0], [0, 7 - width]])
        return {
            "images": tf.gather(images, tf.maximum(history, 0)),
            "goal": tf.gather(images, tf.minimum(goal, count - 1)),
            "timestep_pad_mask": history >= 0,
            "action": tf.gather(action, tf.minimum(chunk, count - 1)),
            "action_pad_mask": (chunk < goal[:, None, None])[..., None] & (tf.range(7) < width),
            "language_instruction": steps["language_instruction"],
        }

    def cropped(encoded, seed):
        begin, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
            [size, size, 3], tf.zeros([0, 0, 4]), seed, 0, (0.9, 1.1), (0.8, 1), 10, True
        )
        pixels = tf.io.decode_and_crop_jpeg(encoded, tf.concat([begin[:2], extent[:2]], 0), 3)
        return tf.cast(tf.image.resize(pixels, (size, size)), tf.uint8)

    def decoded(row):
        seed = tf.random.uniform([2], maxval=2**30, dtype=tf.int32)
        images = tf.stack([cropped(row["images"][i], seed) for i in range(2)])
        return row | {"images": images, "goal": cropped(row["goal"], seed + 1)}

    decoders = {"steps": {"observation": still_encoded()}}
    parts = [
        x.as_dataset("train", decoders=decoders).repeat().map(rows_of, CORES).unbatch()
        for x in builders
    ]
    mixed = tf.data.Dataset.sample_from_datasets(parts, np.divide(weights, sum(weights)).tolist())
    return mixed.shuffle(2000).map(decoded, CORES).batch(batch_size).prefetch(2).as_numpy_iterator()


def ogbench(path, batch_size):
    with np.load(path) as file:
        states, actions, is_end = file["observations"], file["actions"], file["terminals"]
    rng, valid, lasts = (
        np.random.default_rng(0),
        np.flatnonzero(~is_end),
        np.flatnonzero(is_end) - 1,
    )
    while True:
        now, anywhere = valid[rng.integers(len(valid), size=(2, batch_size))]
        last, kind = lasts[np.searchsorted(lasts, now)], rng.random(batch_size)
        soon = np.minimum(now + rng.geometric(0.01, batch_size), last)
        value = np.where(kind < 0.2, now, np.where(kind < 0.7, soon, anywhere))
        actor = rng.integers(np.minimum(now + 1, last), last + 1)
        rows = {
            "observations": now,
            "next_observations": now + 1,
            "value_goals": value,
            "actor_goals": actor,
        }
        away = np.float32(value != now)
        batch = {name: states.take(each, 0) for name, each in rows.items()}
        yield batch | {"actions": actions.take(now, 0), "masks": away, "rewards": -away}


def mace(path, cutoff, nodes, edges, count):
    """All the graphs are made first, and jraph batches a new shuffle of them in each epoch."""
    import ase.io
    import jraph
    from ase.neighborlist import neighbor_list

    def graph(atoms):
        senders, receivers, shifts = neighbor_list("ijS", atoms, cutoff)
        totals = {"cell": atoms.cell[:], "energy": atoms.get_potential_energy(), "weight": 1.0}
        totals["stress"] = atoms.get_stress(voigt=False)
        return jraph.GraphsTuple(
            {"positions": atoms.positions, "forces": atoms.get_forces(), "species": atoms.numbers},
            {"shifts": shifts},
            receivers,
            senders,
            {name: np.array([x]) for name, x in totals.items()},
            np.array([len(atoms)]),
            np.array([len(senders)]),
        )

    graphs = list(map(graph, ase.io.read(path, ":")))
    shuffles = (random.sample(graphs, len(graphs)) for _ in itertools.count())
    return jraph.dynamically_batch(itertools.chain.from_iterable(shuffles), nodes, edges, count)
