"""Random data in the shapes that people train on, and a model's step for it."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NAMES = ["small rows", "images", "colour images", "wide rows"]


class Workload(NamedTuple):
    data: dict
    batch_size: int

    @property
    def rows(self):
        return len(self.data["y"])

    @property
    def steps(self):
        return self.rows // self.batch_size


def workload(name, scale=1.0):
    rng = np.random.default_rng(0)
    rows, batch_size, shape = {
        "small rows": (1_000_000, 256, ()),
        "images": (60_000, 128, (784,)),
        "colour images": (50_000, 256, (32, 32, 3)),
        "wide rows": (25_000, 64, (10_000,)),
    }[name]
    rows = max(int(rows * scale), 2 * batch_size)
    if name == "small rows":
        user, item = rng.integers(1000, size=(2, rows), dtype=np.int32)
        return Workload({"user": user, "item": item, "y": rng.random(rows, np.float32)}, batch_size)
    if name == "colour images":
        x = rng.integers(256, size=(rows, *shape), dtype=np.uint8)
    else:
        x = rng.random((rows, *shape), np.float32)
    return Workload({"x": x, "y": rng.integers(10, size=rows, dtype=np.int32)}, batch_size)


def features(batch):
    if "user" in batch:
        return jnp.stack([batch["user"], batch["item"]], axis=1) / 1000
    x = batch["x"].reshape(len(batch["x"]), -1)
    return x / 255 if x.dtype == np.uint8 else x


def new_model(work, hidden=()):
    """The weights of a linear model, or of one with `hidden` layers."""
    inputs = features(jax.tree.map(lambda x: x[:1], work.data)).shape[1]
    sizes, rng = [inputs, *hidden, 1], np.random.default_rng(0)
    return [jnp.float32(rng.normal(size=shape) / shape[0]) for shape in itertools.pairwise(sizes)]


def sgd_step(layers, batch):
    def loss_of(layers):
        x = features(batch)
        for weights in layers[:-1]:
            x = jax.nn.relu(x @ weights)
        return (((x @ layers[-1])[:, 0] - batch["y"]) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(layers)
    return jax.tree.map(lambda w, g: w - 1e-4 * g, layers, grads), loss
