"""Run a frozen backbone once, keep its features on disk, and train a head on them with `scan`.

    python examples/frozen_backbone.py DIR

A second run finds the features in DIR, and checks a few of them against the backbone.
"""

import argparse
from pathlib import Path

import digits
import jax
import optax
from flax import nnx

import jaxbatch as jb


@nnx.jit
def embed(backbone, batch):
    return {"features": backbone(batch["image"].reshape(-1, 64)), "label": batch["label"]}


def train_step(carry, batch):
    head, optimizer = carry

    def loss_of(head):
        logits = head(batch["features"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(head)
    optimizer.update(head, grads)
    return (head, optimizer), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    key, rngs = jax.random.key(0), nnx.Rngs(0)
    # Random features stand in for a model that was trained elsewhere.
    backbone = nnx.Sequential(nnx.Linear(64, 1024, rngs=rngs), nnx.relu)
    train, test = (
        jb.precompute(lambda batch: embed(backbone, batch), part, folder / name, batch_size=128)
        for name, part in zip(("train", "test"), digits.load(), strict=True)
    )
    head = nnx.Linear(1024, 10, rngs=rngs)
    carry = head, nnx.Optimizer(head, optax.adam(1e-2), wrt=nnx.Param)
    (head, _), _ = jb.scan(train_step, carry, key, train, 64, epochs=15, donate=True)
    predictions = head(test["features"][:]).argmax(-1)
    print(f"accuracy: {(predictions == test['label'][:]).mean():.4f}")


if __name__ == "__main__":
    main()
