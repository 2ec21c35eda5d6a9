"""Each recipe gives the batches that its original describes, on any mesh, and resumes exactly."""

import collections
import json
import re

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.datasets import load_tfds
from tests.helpers import KEY, assert_same, mesh, named
from tests.recipes.loaders import (
    SENTENCES,
    VOCABULARY,
    images,
    images_with_text,
    jraph,
    lm1b,
    molecules,
    page,
    pretraining,
    robots,
    sst2,
    structures,
    wmt,
)
from tests.recipes.write import DATA, sentences

pytestmark = pytest.mark.manual

ONE = jax.devices()[0]


def examples(batches):
    """One by one, in NumPy, and without the empty slots."""
    for batch in map(jax.device_get, batches):
        batch, mask = batch if isinstance(batch, jb.Masked) else (batch, None)
        for i in range(len(jax.tree.leaves(batch)[0])):
            if mask is None or mask[i]:
                yield jax.tree.map(lambda x, i=i: x[i], batch)


def text_of(tokens):
    assert tokens[-1] == 2
    return bytes(tokens[:-1].tolist()).decode()


def segments_of(row, side):
    ids = row[f"{side}_segmentation"]
    for segment in range(1, ids.max() + 1):
        assert row[f"{side}_position"][ids == segment].tolist() == [*range((ids == segment).sum())]
        yield row[side][ids == segment]
    assert not row[side][ids == 0].any()


def number_of(pixels):
    return round(pixels[..., 2].mean() / 4)


@pytest.mark.parametrize(
    "build", [images, images_with_text, sst2, wmt, lm1b, pretraining, robots, molecules, structures]
)
def test_it_runs_on_a_mesh_and_resumes_on_another(build, scratch):
    rows = named(mesh("E", (8,)), "data")
    loader = build(KEY, scratch, rows)
    for batch in loader.stream(3):
        arrays = [x for x in jax.tree.leaves(batch) if x.dtype != object]
        assert all(x.sharding.is_equivalent_to(rows, x.ndim) for x in arrays)
    resumed = build(KEY, scratch, named(mesh("A", (2,)), "data"), workers=2)
    resumed.set_state(json.loads(json.dumps(loader.get_state())))
    assert_same(list(resumed.stream(10)), list(loader.stream(10)))


def test_images_come_evenly_with_random_boxes_and_half_of_them_flipped(scratch):
    seen = list(examples(images(KEY, scratch, ONE).stream(50)))
    assert collections.Counter(int(x["label"]) for x in seen) == dict.fromkeys(range(20), 20)
    pixels = np.array([x["image"] for x in seen]) * page.DEVIATION + page.MEAN
    assert [number_of(x) for x in pixels] == [x["label"] for x in seen]
    across = (pixels[:, :, -1, 0] - pixels[:, :, 0, 0]).mean(1) / 255 * 16 / 15
    down = (pixels[:, -1, :, 1] - pixels[:, 0, :, 1]).mean(1) / 255 * 16 / 15
    assert 0.42 < (across < 0).mean() < 0.58
    area, ratio = abs(across) * down, abs(across) * 32 / (down * 24)
    assert 0.06 < area.min() < 0.13 and area.max() > 0.85
    assert 0.68 < np.quantile(ratio, 0.02) < 0.82 and 1.22 < np.quantile(ratio, 0.98) < 1.47


def test_evaluation_has_the_centre_of_every_image_once(scratch):
    seen = list(examples(images(None, scratch, ONE, "validation")))
    assert [x["label"] for x in seen] == [*range(20, 31), *[-1] * 5]
    red = (seen[0]["image"] * page.DEVIATION + page.MEAN)[..., 0].mean(0)
    np.testing.assert_allclose(red, (5 + (np.arange(16) + 0.5) * 21 / 16) / 32 * 255, atol=4)


def test_each_image_has_its_name_and_a_text_of_its_own(scratch):
    captions = set()
    for batch in images_with_text(KEY, scratch, ONE).stream(30):
        assert sum(name.startswith("COCO") for name in batch["_id"]) == 6
        for x in examples([batch]):
            number, text = int(re.search(r"\d+", x["_id"])[0]), bytes(x["labels"].tolist())
            is_coco = x["_id"].startswith("COCO")
            assert number_of((x["image"] + 1) * 127.5) == number + 40 * is_coco
            captions |= {text} if is_coco else set()
            assert text.startswith(b"%d." % number if is_coco else b"a photo of class")
    whole = [f"{i}.{j}{' and more' * j}\2".encode() for i in range(6) for j in range(3)]
    assert captions == {text[:16].ljust(16, b"\0") for text in whole}


@pytest.mark.parametrize("key", [KEY, None], ids=["training", "evaluation"])
def test_sentences_are_padded_to_the_next_multiple_of_eight(key, scratch):
    seen = list(examples(sst2(key, scratch, ONE)))
    for x in seen:
        ids = [2, *(VOCABULARY.get(word.encode(), 1) for word in SENTENCES[x["idx"]].split()), 3]
        assert x["token_ids"].tolist() == ids + [0] * (-len(ids) % 8)
        assert (x["length"], x["label"]) == (len(ids), x["idx"] % 2)
    buckets = collections.Counter((len(text.split()) + 1) // 8 for text in SENTENCES).values()
    expected = 90 if key is None else sum(count // 8 * 8 for count in buckets)
    assert len({int(x["idx"]) for x in seen}) == len(seen) == expected


@pytest.mark.parametrize(("build", "names"), [(wmt, ("de", "en")), (lm1b, ("news", "news"))])
def test_every_pair_that_fits_is_packed_side_by_side_and_evaluated_once(build, names, scratch):
    pairs = zip(*(sentences(name, 90, 12) for name in names), strict=True)
    short = [pair for pair in pairs if all(len(text.encode()) < 40 for text in pair)]
    assert 30 < len(short) < 90
    packed = collections.Counter()
    for row in examples(build(KEY, scratch, ONE).stream(40)):
        sides = (map(text_of, segments_of(row, side)) for side in ("inputs", "targets"))
        packed.update(zip(*sides, strict=True))
    assert set(packed) == set(short) and np.ptp(list(packed.values())) <= 1
    rows = [row for row in examples(build(None, scratch, ONE)) if row["targets"].any()]
    assert [tuple(text_of(x[x > 0]) for x in row.values()) for row in rows] == short


def test_pretraining_cuts_long_documents_and_predicts_within_each_piece(scratch):
    texts = [*sentences("web", 30, 60), *sentences("news", 90, 12)]
    documents = [f"{text}\2".encode() for text in texts]
    expected = {x[start : start + 128] for x in documents for start in range(0, len(x), 128)}
    pieces = []
    for row in examples(pretraining(KEY, scratch, ONE).stream(150)):
        for segment, tokens in enumerate(segments_of(row, "inputs"), 1):
            pieces.append(bytes(tokens.tolist()))
            targets = np.flatnonzero(row["targets_segmentation"] == segment)
            assert_same(targets, np.flatnonzero(row["inputs_segmentation"] == segment)[:-1])
            assert_same(row["targets"][targets], tokens[1:])
    assert set(pieces) == expected and len(expected) > len(documents)
    web, news = (sum(x.startswith(name) for x in pieces) for name in (b"web", b"news"))
    assert 2.8 < web / news < 3.2


def test_a_corpus_may_be_parquet_or_jsonl(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame({"text": sentences("web", 30, 60)})
    frame.to_parquet(tmp_path / "web.parquet")
    frame.to_json(tmp_path / "web.jsonl", orient="records", lines=True)
    forms = jb.datasets.load_parquet(tmp_path), jb.datasets.load_jsonl(tmp_path)
    parquet, jsonl, array_record = (
        page.pretraining(KEY, {"web": form}, {"web": 1}, tmp_path / str(i), 8, 128).peek()
        for i, form in enumerate([*forms, load_tfds(DATA / "c4/en")])
    )
    assert_same((parquet, jsonl), (array_record, array_record))


def test_a_robots_row_stays_in_its_episode(scratch):
    steps = {}  # by the number in the image
    for name, first in ("arm", 0), ("pusher", 20):
        episodes = [episode["steps"] for episode in load_tfds(DATA / name)]
        every = np.concatenate([episode["action"] for episode in episodes])
        for episode in episodes:
            actions = (episode["action"] - every.mean(0)) / every.std(0)
            for t, text in enumerate(episode["language_instruction"]):
                steps[first + t] = t, actions, text
            first += len(actions)

    goals = collections.defaultdict(list)
    for row in examples(robots(KEY, scratch, ONE).stream(150)):
        before, now = frames = row["observation"]["image_primary"]
        number, goal = number_of(now), number_of(row["task"]["image_primary"])
        t, actions, text = steps[number]
        goals[number].append(goal)
        assert number_of(before) == number - (t > 0) and row["task"]["language_instruction"] == text
        assert np.ptp(frames[..., :2], axis=0).mean() < 2  # the same crop
        assert row["observation"]["timestep_pad_mask"].tolist() == [t > 0, True]
        expected, counts = np.zeros((2, 4, 7)), np.zeros((2, 4, 7), bool)
        for frame, ahead in np.ndindex(2, 4):
            if t - 1 + frame >= 0 and (step := t - 1 + frame + ahead) < t + goal - number:
                expected[frame, ahead, : actions.shape[1]] = actions[step]
                counts[frame, ahead, : actions.shape[1]] = True
        assert_same(row["action_pad_mask"], counts)
        np.testing.assert_allclose(row["action"] * counts, expected, atol=1e-5)
    for number, (t, actions, _) in steps.items():
        assert set(goals[number]) == set(range(number, number - t + len(actions)))
        assert len(goals[number]) == (50 if number < 20 else 100)


def goal_batches(sharding, **steps):
    def keep(_, batch, states):
        return None, page.with_goals(batch, states)

    data = jb.shard_data(page.transitions(DATA / "maze.npz"), sharding.update(spec=jax.P()))
    options = {"transform": page.draw_goals, "args": (data["observations"],), "sharding": sharding}
    return jax.device_get(jb.scan(keep, None, KEY, data, 16, **options, **steps)[1])


def test_goals_follow_their_law_and_resume_on_another_mesh():
    batches = goal_batches(named(mesh("E", (8,)), "data"), epochs=40)
    resumed = goal_batches(named(mesh("A", (2,)), "data"), start=1200, steps=40)
    assert_same(resumed, jax.tree.map(lambda x: x[1200:], batches))

    names = "observations", "next_observations", "value_goals", "actor_goals"
    now, following, value, actor = (np.int64(batches[name][..., 0]).ravel() for name in names)
    with np.load(DATA / "maze.npz") as file:
        valid, ends = np.flatnonzero(~file["terminals"]), np.flatnonzero(file["terminals"])
        assert_same(batches["actions"].reshape(-1, 8), file["actions"][now])
    assert (np.sort(now) == valid.repeat(40)).all() and (following == now + 1).all()
    assert_same(batches["rewards"].ravel(), -1.0 * (value != now))
    assert_same(batches["masks"], -batches["rewards"])

    from scipy.stats import ks_2samp

    rng, last = np.random.default_rng(0), ends[np.searchsorted(ends, now)] - 1
    soon, kind = np.minimum(now + rng.geometric(0.01, len(now)), last), rng.random(len(now))
    expected = np.select([kind < 0.2, kind < 0.7], [now, soon], rng.choice(valid, len(now)))
    assert set(value) <= set(valid) and ks_2samp(value - now, expected - now).pvalue > 0.01
    first = np.minimum(now + 1, last)
    assert ((first <= actor) & (actor <= last)).all()
    assert ks_2samp(actor - now, rng.integers(first, last + 1) - now).pvalue > 0.01


def graphs_of(loader):
    """As jraph takes the rows apart."""
    for row in examples(loader):
        padded = jax.tree.map(np.array, row)  # it writes to them
        assert padded.n_node.sum() == len(jax.tree.leaves(padded.nodes)[0])
        assert padded.n_edge.sum() == len(padded.senders)
        if jraph.get_graph_padding_mask(padded).any():
            yield from jraph.unbatch_np(jraph.unpad_with_graphs(padded))


def test_each_epoch_has_every_molecule_once_and_with_new_neighbours(scratch):
    steps = []
    for graphs in molecules(KEY, scratch, ONE, batch_size=None):
        assert graphs.nodes.shape == (32, 9)
        is_real = np.asarray(jraph.get_graph_padding_mask(graphs))
        steps.append(np.asarray(graphs.globals)[is_real, 0])
    epochs = np.concatenate(steps).reshape(20, 40)
    assert (np.sort(epochs) == np.arange(40)).all()
    assert len({frozenset(step) for step in steps}) > 0.9 * len(steps)


def test_jraph_finds_every_molecule_with_its_bonds_and_loops(scratch):
    records, seen = load_tfds(DATA / "ogbg_molpcba"), []
    for graph in graphs_of(molecules(None, scratch, ONE)):
        seen.append(int(graph.globals[0, 0]))
        record = records[seen[-1]]
        assert_same((graph.nodes, graph.globals[0]), (record["node_feat"], record["labels"]))
        edges = [[i, i, 0, 0, 0] for i in range(len(graph.nodes))]
        for (a, b), bond in zip(record["edge_index"], record["edge_feat"], strict=True):
            edges += [a, b, *bond], [b, a, *bond]
        assert sorted(np.c_[graph.senders, graph.receivers, graph.edges].tolist()) == sorted(edges)
    assert sorted(seen) == [*range(40)]


def test_jraph_finds_every_structure_with_all_the_neighbours_within_the_cutoff(scratch):
    frames, seen = page.ase.io.read(DATA / "crystals.xyz", ":"), []
    for graph in graphs_of(structures(None, scratch, ONE)):
        seen.append(int(graph.globals["energy"][0]))
        atoms = frames[seen[-1]]
        assert_same(graph.nodes["species"], atoms.numbers)
        assert_same(graph.nodes["positions"], np.float32(atoms.positions))
        assert_same(graph.nodes["forces"], np.float32(atoms.get_forces()))
        assert_same(graph.globals["stress"][0], np.float32(atoms.get_stress(voigt=False)))
        edges = np.array([*np.ndindex(len(atoms), len(atoms), 5, 5, 5)]) - [0, 0, 2, 2, 2]
        apart = atoms.positions[edges[:, 1]] - atoms.positions[edges[:, 0]]
        distance = np.linalg.norm(apart + edges[:, 2:] @ atoms.cell[:], axis=1)
        found = np.c_[graph.senders, graph.receivers, graph.edges["shifts"]]
        assert sorted(found.tolist()) == edges[(distance > 0) & (distance < 3)].tolist()
    assert sorted(seen) == [*range(30)]
