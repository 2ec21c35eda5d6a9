"""Logistic regression on `.npy` files that stay on disk, fully shuffled in every epoch.

    python examples/logistic_from_disk.py DIR

DIR holds x_train.npy, y_train.npy, x_test.npy and y_test.npy.

`x` is a matrix of features, and `y` holds class numbers from 0.
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxbatch as jb

OPTIMIZER = optax.adam(1e-2)


def logits_of(params, x):
    return x @ params["weights"] + params["bias"]


def train_step(carry, batch):
    (params, moments), (x, y) = carry, batch

    def loss_of(params):
        return optax.softmax_cross_entropy_with_integer_labels(logits_of(params, x), y).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def count_correct(params, padded):
    (x, y), mask = padded
    return params, ((logits_of(params, x).argmax(-1) == y) & mask).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    train, test = (jb.datasets.load_npy(args.directory, s, mmap=True) for s in ("train", "test"))
    features, classes = train[0].shape[1], int(train[1].max()) + 1
    params = {"weights": jnp.zeros((features, classes)), "bias": jnp.zeros(classes)}
    carry = params, OPTIMIZER.init(params)
    (params, _), _ = jb.scan(
        train_step, carry, jax.random.key(0), train, 64, epochs=args.epochs, progress=True
    )
    _, correct = jb.scan(count_correct, params, None, test, 256, remainder="pad")
    print(f"accuracy: {correct.sum() / len(test[1]):.4f} on {len(test[1])} rows")


if __name__ == "__main__":
    main()
