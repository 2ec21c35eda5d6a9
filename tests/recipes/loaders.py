"""Each recipe of the manual over the small datasets, in batches of eight."""

import pytest

from jaxbatch.datasets import load_tfds
from tests.recipes.page import recipes
from tests.recipes.write import DATA, sentences

jraph = pytest.importorskip("jraph")
page = recipes()

SENTENCES = list(sentences("s", 90, 22))
VOCABULARY = {b"a": 4, b"to": 5, b"be": 6, "größe".encode(): 7}  # as Flax has it


def images(key, scratch, sharding, split="train", **options):
    records = load_tfds(DATA / "imagenet2012", split)
    return page.classified_images(key, records, 8, 16, sharding=sharding, **options)


def images_with_text(key, scratch, sharding, **options):
    parts = [("coco_captions", page.any_caption), ("imagenet2012", page.class_name)]
    parts = [page.captioned(load_tfds(DATA / name), describe, 16) for name, describe in parts]
    return page.images_with_text(key, parts, [3, 1], 8, sharding, **options)


def sst2(key, scratch, sharding, **options):
    records = load_tfds(DATA / "glue/sst2")
    return page.classified_sentences(
        key, records, VOCABULARY, scratch / "sst2", 8, sharding=sharding, **options
    )


def wmt(key, scratch, sharding, **options):
    records = load_tfds(DATA / "wmt17_translate/de-en")
    return page.packed_pairs(
        key, records, "de", "en", scratch / "wmt", 8, 40, sharding=sharding, **options
    )


def lm1b(key, scratch, sharding, **options):
    records = load_tfds(DATA / "lm1b")
    return page.packed_pairs(
        key, records, "text", "text", scratch / "lm1b", 8, 40, sharding=sharding, **options
    )


def pretraining(key, scratch, sharding, length=128, **options):
    corpora = {"web": load_tfds(DATA / "c4/en"), "news": load_tfds(DATA / "lm1b")}
    weights, folder = {"web": 3, "news": 1}, scratch / "corpora"
    return page.pretraining(key, corpora, weights, folder, 8, length, sharding=sharding, **options)


def robots(key, scratch, sharding, **options):
    parts = [page.robot_rows(load_tfds(DATA / x), scratch / x, 16) for x in ("arm", "pusher")]
    return page.robots(key, parts, [1, 2], 8, sharding, **options)


def molecules(key, scratch, sharding, batch_size=8, **options):
    records = load_tfds(DATA / "ogbg_molpcba")
    options.update(batch_size=batch_size, sharding=sharding)
    budgets = {"nodes": 32, "edges": 96}
    return page.molecules(key, records, scratch / "molecules", budgets, 6, **options)


def structures(key, scratch, sharding, **options):
    options.update(batch_size=8, sharding=sharding)
    budgets = {"nodes": 16, "edges": 128}
    path = DATA / "crystals.xyz"
    return page.structures(key, path, 3.0, scratch / "structures", budgets, 4, **options)
