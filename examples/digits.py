"""The data and the Linen model that several examples share."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import jaxbatch as jb


def load():
    """The UCI handwritten digits that scikit-learn ships, as (train, test)."""
    digits = load_digits()
    data = {"image": np.float32(digits.images / 16), "label": np.int32(digits.target)}
    return jb.split(jax.random.key(0), data, [0.8, 0.2])


class Network(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(10)(nn.relu(nn.Dense(64)(images.reshape(len(images), -1))))


def new_state(key, optimizer):
    network = Network()
    params = network.init(key, np.zeros((1, 8, 8), np.float32))
    return TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)


def losses(params, batch):
    logits = Network().apply(params, batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])


def train_step(state, batch):
    loss, grads = jax.value_and_grad(lambda params: losses(params, batch).mean())(state.params)
    return state.apply_gradients(grads=grads), loss


@jax.jit
def accuracy(params, data):
    return (Network().apply(params, data["image"]).argmax(-1) == data["label"]).mean()
