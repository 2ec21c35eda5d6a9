"""The tiny transformer of `fine_tuning.py`."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxbatch as jb

VOCABULARY, LENGTH, WIDTH, IGNORED = 64, 32, 48, -100


class Transformer(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens, segment_ids, positions):
        x = nn.Embed(self.vocabulary, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(positions)
        same_segment = nn.make_attention_mask(segment_ids, segment_ids, jax.numpy.equal)
        mask = nn.combine_masks(nn.make_causal_mask(tokens), same_segment)
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=mask)
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def new_state(key, vocabulary=VOCABULARY):
    params = jax.jit(Transformer(vocabulary).init)(key, *np.zeros((3, 1, LENGTH), np.int32))
    return TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-2))


def logits(params, batch):
    model = Transformer(len(params["params"]["Embed_0"]["embedding"]))
    return model.apply(params, batch["tokens"], batch["segment_ids"], batch["positions"])


def train_step(state, batch):
    """`batch["labels"]` has the next token at each position, or `IGNORED`."""

    def loss_of(params):
        scores = logits(params, batch)
        targets = jax.nn.one_hot(batch["labels"], scores.shape[-1])
        losses = optax.softmax_cross_entropy(scores, targets)
        return jb.masked_mean(losses, batch["labels"] != IGNORED)

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss
