"""The tiny transformer that the language-model examples share."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxbatch as jb

VOCABULARY, LENGTH, WIDTH, IGNORED = 64, 32, 48, -100


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, segment_ids, positions):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(positions)
        same_segment = nn.make_attention_mask(segment_ids, segment_ids, jax.numpy.equal)
        mask = nn.combine_masks(nn.make_causal_mask(tokens), same_segment)
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=mask)
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def new_state(key):
    params = jax.jit(Transformer().init)(key, *np.zeros((3, 1, LENGTH), np.int32))
    return TrainState.create(apply_fn=Transformer().apply, params=params, tx=optax.adam(1e-2))


def logits(params, batch):
    return Transformer().apply(params, batch["tokens"], batch["segment_ids"], batch["positions"])


def train_step(state, batch):
    """`batch["labels"]` has the next token at each position, or `IGNORED`."""

    def loss_of(params):
        targets = jax.nn.one_hot(batch["labels"], VOCABULARY)
        losses = optax.softmax_cross_entropy(logits(params, batch), targets)
        return jb.masked_mean(losses, batch["labels"] != IGNORED)

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss
