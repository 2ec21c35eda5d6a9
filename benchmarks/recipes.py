"""The manual's recipes, run from the page itself, against the pipelines that they stand in for.

Every contender's batches end up on the device. Costs are for a real example, since packing differs.
"""

import functools
import io
import itertools
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks import images, originals
from benchmarks.images import CORES, sustained
from benchmarks.timing import available, compare, timed
from jaxbatch.datasets import load_tfds
from tests.recipes import write
from tests.recipes.page import recipes

KEY, OURS = jax.random.key(0), "jaxbatch"
TARGETS = {"imagenet": 1.1, "Octo": 1.2}


class Race:
    def __init__(self, folder, options, report):
        self.folder, self.options, self.report, self.rows = folder, options, report, []
        self.page, self.device = recipes(), jax.devices()[0]

    def scaled(self, count):
        return max(600, int(count * self.options.scale))

    def run(self, name, ours, theirs, count, same_fields=False):
        """`ours` builds a loader, `theirs` has the original's ways, and `count` counts examples."""
        streams, starts, sizes, fields = {}, {}, {}, {}
        for who, build in ({OURS: lambda: ours().stream()} | theirs).items():
            began = time.perf_counter()
            if built := ({who: build()} if who == OURS else available({who: build})):
                first = jax.block_until_ready(next(built[who]))
                starts[who], fields[who] = time.perf_counter() - began, fields_of(first)
                sizes[who] = np.mean([count(x) for x in itertools.islice(built[who], 8)])
                streams[who] = sustained(map(on_device, built[who]), 2 * self.options.limit, 16)
        if same_fields and any(each != fields[OURS] for each in fields.values()):
            raise AssertionError(
                f"{name}: the batches have other fields than the original's: {fields}"
            )
        cost = compare(streams, self.options.rounds)
        self.record(name, {who: cost[who] / sizes[who] for who in cost}, starts)

    def record(self, name, cost, starts):
        best = min(cost.keys() - {OURS}, key=cost.get, default=None)
        label = f"Recipe for {name}: speed over the original"
        self.report.ratio(label, best and cost[best] / cost[OURS], at_least=TARGETS.get(name))
        self.rows += [[name, who, 1e6 * cost[who], starts[who]] for who in cost]

    @functools.cached_property
    def photos(self):
        return [path.read_bytes() for path in images.write(self.folder, self.scaled(2560))]

    @functools.cached_property
    def imagenet(self):
        return write.imagenet(self.folder, self.photos, self.photos[:2])

    @functools.cached_property
    def tokenizer(self):
        """The file of a SentencePiece model, which the recipes then use too."""
        import sentencepiece

        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts(20_000, 20)),
            model_prefix=self.folder / "pieces",
            vocab_size=8000,
            minloglevel=2,
        )
        model = sentencepiece.SentencePieceProcessor(str(path := self.folder / "pieces.model"))
        self.page.encode = functools.partial(model.encode, add_eos=True)
        return path


def on_device(batch):
    return jax.device_put([x for x in jax.tree.leaves(batch) if x.dtype != object])


def fields_of(batch):
    return sorted(batch._fields if hasattr(batch, "_fields") else batch)


@functools.cache
def words():
    rng, letters = np.random.default_rng(0), list("etaoinshrdlcumwfgypbvk")
    made = ("".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(20_000))
    return np.array(list(dict.fromkeys(made)), object)


def texts(count, typical, most=10_000, seed=0):
    """Made-up words with Zipf's frequencies, in texts of log-normal length."""
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(np.log(typical), 0.6, count), 1, most).astype(int)
    chosen = words()[(len(words()) ** rng.random(lengths.sum())).astype(int) - 1]
    return [" ".join(each) for each in np.split(chosen, np.cumsum(lengths)[:-1])]


def segments(batch):
    return np.max(batch["inputs_segmentation"], 1).sum()


def graphs(batch):
    return np.count_nonzero(batch.n_node) - 1


def imagenet(race):
    builder = race.imagenet
    race.run(
        "imagenet",
        lambda: race.page.classified_images(KEY, load_tfds(builder.data_dir), 64, workers=CORES),
        {"Flax": lambda: originals.imagenet(race.options.flax, builder, 64)},
        lambda batch: 64,
        same_fields=True,
    )


def big_vision(race):
    page, model = race.page, race.tokenizer
    builders = write.coco_captions(race.folder, race.photos), race.imagenet

    def ours():
        records = (load_tfds(x.data_dir) for x in builders)
        parts = list(map(page.captioned, records, [page.any_caption, page.class_name]))
        return page.images_with_text(KEY, parts, [3, 1], 64, race.device, workers=CORES)

    theirs = {"tf.data": lambda: originals.big_vision(*builders, [3, 1], model, 64)}
    race.run("big_vision", ours, theirs, lambda batch: 64)


def sst2(race):
    builder, scratch = (
        write.sst2(race.folder, texts(race.scaled(67_349), 8, 30)),
        race.folder / "ids",
    )
    known = ["<pad>", "<unk>", "<s>", "</s>", *words()[:10_000]]
    (path := race.folder / "vocabulary.txt").write_text("\n".join(known))
    vocabulary = {word: i for i, word in enumerate(known)}
    race.run(
        "sst2",
        lambda: race.page.classified_sentences(
            KEY, load_tfds(builder.data_dir), vocabulary, scratch, 64
        ),
        {"Flax": lambda: originals.sst2(race.options.flax, builder, path, 64)},
        lambda batch: 64,
        same_fields=True,
    )


def pairs(race, name, builder, source, target, length):
    model, folder, flax = race.tokenizer, race.folder / f"{name} ids", race.options.flax
    race.run(
        name,
        lambda: race.page.packed_pairs(
            KEY, load_tfds(builder.data_dir), source, target, folder, 32, length
        ),
        {
            "Flax": lambda: originals.packed_pairs(
                flax, name, builder, source, target, model, 32, length
            )
        },
        segments,
        same_fields=True,
    )


def wmt(race):
    sides = (texts(race.scaled(100_000), 20, seed=seed) for seed in (1, 2))
    pairs(race, "wmt", write.wmt(race.folder, *sides), "de", "en", 256)


def lm1b(race):
    builder = write.corpus(race.folder, "lm1b", texts(race.scaled(100_000), 22))
    pairs(race, "lm1b", builder, "text", "text", 128)


def maxtext(race):
    model, count, weights = race.tokenizer, race.scaled(10_000), {"web": 3, "books": 1}
    builders = {
        name: write.corpus(race.folder, name, texts(count, typical), "array_record")
        for name, typical in [("web", 250), ("books", 600)]
    }

    def ours():
        corpora = {name: load_tfds(x.data_dir) for name, x in builders.items()}
        return race.page.pretraining(KEY, corpora, weights, race.folder / "corpora", 32, 2048)

    grain = functools.partial(originals.maxtext, builders.values(), [3, 1], model, 32, 2048)
    theirs = {"Grain": lambda: grain(0), "Grain, processes": lambda: grain(CORES)}
    race.run("MaxText", ours, theirs, segments)


def octo(race):
    from PIL import Image

    def frame(i):
        image = Image.open(io.BytesIO(race.photos[i % len(race.photos)])).crop((0, 0, 256, 256))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    lengths = [40] * (race.scaled(2000) // 40)
    builders = [
        write.rlds(race.folder, *x, frame) for x in [("arm", lengths, 7), ("pusher", lengths, 2)]
    ]

    def ours():
        parts = [
            race.page.robot_rows(load_tfds(x.data_dir), race.folder / f"{x.name} steps")
            for x in builders
        ]
        return race.page.robots(KEY, parts, [1, 2], 32, race.device, workers=CORES)

    race.run(
        "Octo",
        ours,
        {"tf.data": lambda: originals.octo(builders, [1, 2], 32, 256)},
        lambda batch: 32,
    )


def ogbench(race):
    """Each has the least of steps, since the recipe's batches exist only inside its loop."""
    page, steps = race.page, race.scaled(1000)
    write.maze(path := race.folder / "maze.npz", [1001] * (race.scaled(10**6) // 1000 + 2), 29)
    names = list(next(originals.ogbench(path, 1)))

    def add(total, batch):
        return total + sum(batch[name].sum() for name in names)

    def scan_step(total, batch, states):
        return add(total, page.with_goals(batch, states)), None

    data = functools.cache(lambda: jb.shard_data(page.transitions(path), race.device))
    batches, jitted = originals.ogbench(path, 1024), jax.jit(add)

    def ours():
        options = {"transform": page.draw_goals, "args": (data()["observations"],), "steps": steps}
        sampler = jb.Uniform(data(), 1024)
        return jb.scan(scan_step, np.float32(0), KEY, data(), sampler, **options)

    def theirs():
        return functools.reduce(jitted, itertools.islice(batches, steps), np.float32(0))

    contenders = {OURS: timed(ours), "NumPy": timed(theirs)}
    starts = {who: run() for who, run in contenders.items()}
    cost = compare(contenders, race.options.rounds)
    starts = {who: starts[who] - cost[who] for who in cost}
    race.record("OGBench", {who: cost[who] / steps / 1024 for who in cost}, starts)


def molpcba(race):
    sizes = np.random.default_rng(0).poisson(26, race.scaled(20_000))
    builder, folder = write.molpcba(race.folder, sizes), race.folder / "graphs"
    budgets = {"nodes": 6720, "edges": 19_520}
    race.run(
        "ogbg_molpcba",
        lambda: race.page.molecules(KEY, load_tfds(builder.data_dir), folder, budgets, 256),
        {"Flax": lambda: originals.molpcba(race.options.flax, builder, 256)},
        graphs,
        same_fields=True,
    )


def mace(race):
    sizes = np.random.default_rng(0).integers(8, 64, race.scaled(1000))
    budgets = {"nodes": 512, "edges": 16_384}
    write.crystals(path := race.folder / "crystals.xyz", sizes)
    race.run(
        "mace-jax",
        lambda: race.page.structures(KEY, path, 5.0, race.folder / "neighbours", budgets, 24),
        {"jraph": lambda: originals.mace(path, 5.0, *budgets.values(), 24)},
        graphs,
    )


def run(options, report):
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        race = Race(Path(folder), options, report)
        for each in imagenet, big_vision, sst2, wmt, lm1b, maxtext, octo, ogbench, molpcba, mace:
            each(race)
    report.table(
        "Recipes", ["In place of", "", "µs an example", "Seconds to the first batch"], race.rows
    )
