"""Each recipe trains a small model on the manual's mesh, and evaluates it exactly.

For each recipe, one function measures a batch: it gives every row's summed loss, and how many terms
that sum has. Another makes batches of one example straight from the records.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxbatch as jb
from jaxbatch.datasets import load_tfds
from tests.helpers import KEY
from tests.recipes import loaders
from tests.recipes.loaders import jraph, page
from tests.recipes.write import DATA

pytestmark = pytest.mark.manual


class Net(nn.Module):
    """A function of tokens or of vectors, with 256 outputs."""

    @nn.compact
    def __call__(self, x):
        if jnp.issubdtype(x.dtype, jnp.integer):
            hidden = nn.Embed(256, 16)(x)
        else:
            hidden = nn.Dense(16)(x)
        return nn.Dense(256)(nn.tanh(hidden))


def masked_average(values, mask):
    total = (values * mask[..., None]).sum(-2)
    return total / jnp.maximum(mask.sum(-1, keepdims=True), 1)


def per_token(logits, targets, weights):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return (losses * weights).sum(1), weights.sum(1)


def one_per_row(losses):
    return losses, jnp.ones(len(losses))


def centre(encoded):
    return jb.images.center_crop(encoded, 16)


def padded_to(length, example):
    """Texts get zeros at their end, or each length would be compiled for."""
    return {name: np.pad(np.int32(x), (0, length - len(x))) for name, x in example.items()}


def measure_images(net, batch):
    logits = net(batch["image"].mean((1, 2)))
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["label"], 256))
    return losses, batch["label"] >= 0


def single_images():
    for record in load_tfds(DATA / "imagenet2012"):
        image = (centre(record["image"]) - page.MEAN) / page.DEVIATION
        yield {"image": image, "label": record["label"]}


def measure_captions(net, batch):
    colours = masked_average(net(batch["labels"]), batch["labels"] > 0)[:, :3]
    return one_per_row(((colours - batch["image"].mean((1, 2))) ** 2).sum(1))


def single_captions():
    pairs = [(x["image"], x["captions"]["text"][0]) for x in load_tfds(DATA / "coco_captions")]
    pairs += [(x["image"], "a photo of class") for x in load_tfds(DATA / "imagenet2012")]
    for image, text in pairs:
        yield {"image": centre(image) / 127.5 - 1, "labels": page.encode(text)[:16]}


def measure_sentences(net, batch):
    is_real = jnp.arange(batch["token_ids"].shape[1]) < batch["length"][:, None]
    guesses = masked_average(net(batch["token_ids"]), is_real)[:, 0]
    # The made-up labels cannot be learnt, so the model learns which words are unknown too.
    unknown = (batch["token_ids"] == 1).sum(1) / batch["length"]
    return one_per_row((guesses - unknown - 0.1 * batch["label"]) ** 2)


def single_sentences():
    for record in load_tfds(DATA / "glue/sst2"):
        words = [loaders.VOCABULARY.get(word, 1) for word in record["sentence"].encode().split()]
        yield {"token_ids": [2, *words, 3], "length": len(words) + 2, "label": record["label"]}


def measure_pairs(net, batch):
    """Each target token is predicted from the tokens of its own source."""
    inputs = batch.get("inputs_segmentation", batch["inputs"] > 0)
    targets = batch.get("targets_segmentation", batch["targets"] > 0)
    same_pair = targets[:, :, None] == inputs[:, None, :]
    logits = masked_average(net(batch["inputs"])[:, None], same_pair)
    return per_token(logits, batch["targets"], batch["targets"] > 0)


def single_pairs(name, source, target):
    for record in load_tfds(DATA / name):
        pair = {"inputs": page.encode(record[source]), "targets": page.encode(record[target])}
        if max(map(len, pair.values())) <= 40:
            yield padded_to(40, pair)


def measure_documents(net, batch):
    return per_token(net(batch["inputs"]), batch["targets"], batch["targets_segmentation"] > 0)


def single_documents():
    for record in [*load_tfds(DATA / "c4/en"), *load_tfds(DATA / "lm1b")]:
        tokens = page.encode(record["text"])
        for start in range(0, len(tokens) - 1, 128):
            piece = tokens[start : start + 128]
            ones = [1] * (len(piece) - 1)
            example = {"inputs": piece[:-1], "targets": piece[1:], "targets_segmentation": ones}
            yield padded_to(128, example)


def measure_robots(net, batch):
    frames = batch["observation"]["image_primary"][:, -1], batch["task"]["image_primary"]
    numbers = jnp.stack([jnp.float32(frame[..., 2]).mean((1, 2)) / 4 for frame in frames], 1)
    features = jnp.sin(numbers[..., None] * np.float32([[[0.3, 0.7, 1.3, 2.1]]]))
    guesses = net(features.reshape(-1, 8))[:, :28].reshape(-1, 4, 7)
    counts = batch["action_pad_mask"][:, -1]
    return ((guesses - batch["action"][:, -1]) ** 2 * counts).sum((1, 2)), counts.sum((1, 2))


def single_robots():
    for name in "arm", "pusher":
        episodes = [episode["steps"] for episode in load_tfds(DATA / name)]
        every = np.concatenate([episode["action"] for episode in episodes])
        for episode in episodes:
            frames = [centre(image) for image in episode["observation"]["image"]]
            actions = (episode["action"] - every.mean(0)) / every.std(0)
            for t, frame in enumerate(frames):
                ahead = actions[:-1][t : t + 4]
                padding = [(0, 4 - len(ahead)), (0, 7 - ahead.shape[1])]
                yield {
                    "observation": {"image_primary": frame[None]},
                    "task": {"image_primary": frames[-1]},
                    "action": np.pad(ahead, padding)[None],
                    "action_pad_mask": np.pad(np.ones_like(ahead, bool), padding)[None],
                }


def measure_graphs(net, batch, features_of, targets_of):
    def of_row(graphs):
        nodes = net(features_of(graphs))
        nodes += jraph.segment_sum(nodes[graphs.senders], graphs.receivers, len(nodes)) / 10
        numbers = jnp.arange(len(graphs.n_node))
        graph_of_node = jnp.repeat(numbers, graphs.n_node, total_repeat_length=len(nodes))
        guesses = jraph.segment_sum(nodes, graph_of_node, len(numbers)) / 10
        targets = targets_of(graphs)
        counts = ~jnp.isnan(targets) & jraph.get_graph_padding_mask(graphs)[:, None]
        errors = guesses[:, : targets.shape[1]] - jnp.nan_to_num(targets)
        return (errors**2 * counts).sum(), counts.sum()

    return jax.vmap(of_row)(batch)


def measure_molecules(net, batch):
    return measure_graphs(net, batch, lambda x: x.nodes / 9, lambda x: x.globals[:, 1:])


def measure_structures(net, batch):
    def energies(graphs):
        return graphs.globals["energy"][:, None] / 30

    return measure_graphs(net, batch, lambda x: x.nodes["species"], energies)


def single_graph(nodes, senders, receivers, per_graph):
    """jraph pads it by itself, since the measure expects jraph's padding."""
    sizes = np.array([len(jax.tree.leaves(nodes)[0])]), np.array([len(senders)])
    per_graph = jax.tree.map(lambda x: np.asarray(x)[None], per_graph)
    graph = jraph.GraphsTuple(nodes, None, receivers, senders, per_graph, *sizes)
    return jraph.pad_with_graphs(graph, 16, 128)


def single_molecules():
    for record in load_tfds(DATA / "ogbg_molpcba"):
        loops = np.arange(len(record["node_feat"])).repeat(2).reshape(-1, 2)
        edges = np.vstack([record["edge_index"], record["edge_index"][:, ::-1], loops])
        yield single_graph(record["node_feat"], *edges.T, record["labels"])


def single_structures():
    for atoms in page.ase.io.read(DATA / "crystals.xyz", ":"):
        energy = {"energy": atoms.get_potential_energy()}
        yield single_graph({"species": atoms.numbers}, *page.neighbor_list("ij", atoms, 3), energy)


def padded_sentences(key, scratch, sharding):
    return loaders.sst2(key, scratch, sharding, remainder="pad")


CASES = {
    "images": (loaders.images, measure_images, single_images),
    "images with text": (loaders.images_with_text, measure_captions, single_captions),
    "sst2": (padded_sentences, measure_sentences, single_sentences),
    "wmt": (loaders.wmt, measure_pairs, lambda: single_pairs("wmt17_translate/de-en", "de", "en")),
    "lm1b": (loaders.lm1b, measure_pairs, lambda: single_pairs("lm1b", "text", "text")),
    "pretraining": (loaders.pretraining, measure_documents, single_documents),
    "robots": (loaders.robots, measure_robots, single_robots),
    "molecules": (loaders.molecules, measure_molecules, single_molecules),
    "structures": (loaders.structures, measure_structures, single_structures),
}
OPTIMIZER = optax.adam(0.03)


def measured(measure, params, batch):
    """Return each row's loss and count. Both are 0 in the rows that a mask leaves out."""
    mask = True
    if isinstance(batch, jb.Masked):
        batch, mask = batch
    totals, counts = measure(functools.partial(Net().apply, params), batch)
    return totals * mask, counts * mask


def initial_state(features):
    params = Net().init(KEY, features)
    return params, OPTIMIZER.init(params)


def train_step(measure, state, batch):
    def loss_of(params):
        totals, counts = measured(measure, params, batch)
        return totals.sum() / jnp.maximum(counts.sum(), 1)

    params, optimizer_state = state
    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state)
    return (optax.apply_updates(params, updates), optimizer_state), loss


def on_devices(batch):
    return jax.tree.map(lambda x: None if x.dtype == object else x, batch)


def features_of(measure, batch):
    """Return zeros like what the measure passes to the model."""
    seen = []

    def note(x):
        seen.append(np.zeros(x.shape, x.dtype))
        return jnp.zeros((*x.shape[: x.ndim - (x.dtype.kind == "f")], 256))

    jax.eval_shape(functools.partial(measure, note), batch)
    return seen[0]


def as_batch_of_one(example):
    return jax.tree.map(lambda x: np.asarray(x)[None], example, is_leaf=lambda x: type(x) is list)


def one_at_a_time(measure, params, examples):
    """Return the total loss and count, computed on one device."""
    evaluate = jax.jit(functools.partial(measured, measure))
    params = jax.device_get(params)
    return np.sum([evaluate(params, as_batch_of_one(each)) for each in examples], (0, 2))


@pytest.mark.parametrize(("build", "measure", "singles"), CASES.values(), ids=CASES)
def test_it_trains_and_evaluates_as_one_example_at_a_time(build, measure, singles, scratch):
    evaluation = list(map(on_devices, build(None, scratch, page.rows)))
    evaluate = jax.jit(functools.partial(measured, measure))

    def rows_measured(params):
        return np.concatenate([evaluate(params, batch) for batch in evaluation], axis=1)

    state = initial_state(features_of(measure, as_batch_of_one(next(singles()))))
    state = jax.device_put(state, jax.NamedSharding(page.mesh, jax.P()))
    before, _ = rows_measured(state[0])
    step = jax.jit(functools.partial(train_step, measure))
    for batch in build(KEY, scratch, page.rows).stream(60):
        state, _ = jax.block_until_ready(step(state, on_devices(batch)))

    totals, counts = rows_measured(state[0])
    assert totals.sum() < 0.7 * before.sum()
    assert counts[-1] == 0, "the last batch has to have empty slots"
    expected = one_at_a_time(measure, state[0], singles())
    np.testing.assert_allclose([totals.sum(), counts.sum()], expected, rtol=1e-4)


def test_goals_train_in_one_loop_and_evaluate_as_one_example_at_a_time():
    def measure(net, batch):
        guesses = net(batch["observations"] / 500)
        losses = (guesses[:, 0] - batch["next_observations"][:, 0] / 500) ** 2
        if "actor_goals" in batch:
            losses += (guesses[:, 1] - batch["actor_goals"][:, 0] / 500) ** 2
        return one_per_row(losses)

    def step(state, batch, states):
        return train_step(measure, state, page.with_goals(batch, states))

    def evaluate(_, padded, params):
        moves = {name: padded.data[name] for name in ("observations", "next_observations")}
        return None, measured(measure, params, jb.Masked(moves, padded.mask))

    data = jb.shard_data(page.transitions(DATA / "maze.npz"), jax.NamedSharding(page.mesh, jax.P()))
    options = {"transform": page.draw_goals, "sharding": page.rows}
    state = initial_state(np.zeros((1, 2), np.float32))
    sampler = jb.Uniform(data, 16)
    args = (data["observations"],)
    state, losses = jb.scan(step, state, KEY, data, sampler, steps=100, args=args, **options)
    assert losses[-10:].mean() < 0.2 * losses[0]

    params, _ = state
    options.update(remainder="pad", args=(params,))
    _, (totals, counts) = jb.scan(evaluate, None, KEY, data, 24, **options)
    with np.load(DATA / "maze.npz") as file:
        states = file["observations"]
        moves = np.flatnonzero(~file["terminals"])
    singles = [{"observations": states[t], "next_observations": states[t + 1]} for t in moves]
    assert len(singles) % 24
    expected = one_at_a_time(measure, params, singles)
    np.testing.assert_allclose([totals.sum(), counts.sum()], expected, rtol=1e-4)
