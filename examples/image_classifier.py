"""Train from a folder of JPEGs: crop on the host, flip on the devices, evaluate, and resume.

    python examples/image_classifier.py DIR --checkpoint run --kill-at 25
    JAX_NUM_CPU_DEVICES=4 python examples/image_classifier.py DIR --checkpoint run --workers 2

DIR has a folder for each class. With --make, it is first filled with crops of two photographs.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import resumable
from flax.training.train_state import TrainState

import jaxbatch as jb

SIZE = 32


def make_folder(root):
    from matplotlib.image import imsave
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(100):
            (top, left), (height, width) = rng.integers(250, size=2), rng.integers(80, 170, size=2)
            imsave(root / name / f"{i}.jpg", photo[top : top + height, left : left + width])


def crop(rng, record):
    """On the host. `rng` is None in evaluation, which has no key."""
    if rng is None:
        return record | {"image": jb.images.center_crop(record["image"], SIZE)}
    return record | {"image": jb.images.random_crop(rng, record["image"], SIZE, scale=(0.3, 1))}


def flip_and_normalise(key, example):
    """On the devices, so that the host sends bytes and not floats."""
    image = (example["image"].astype(jnp.float32) - 128) / 64
    if key is not None:
        image = jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)
    return example | {"image": image}


class Network(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        for features in 8, 16:
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(self.classes)(x.mean((1, 2)))


@jax.jit
def train_step(state, batch):
    def loss_of(params):
        logits = state.apply_fn(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def count_correct(total, padded, state):
    batch, mask = padded
    correct = state.apply_fn(state.params, batch["image"]).argmax(-1) == batch["label"]
    return total + (correct & mask).sum(), None


def save_picture(batch, path):
    from matplotlib.image import imsave

    pixels = np.uint8(np.asarray(batch["image"]) * 64 + 128).reshape(4, 8, SIZE, SIZE, 3)
    imsave(path, pixels.swapaxes(1, 2).reshape(4 * SIZE, 8 * SIZE, 3).repeat(3, 0).repeat(3, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--make", action="store_true")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--processes", action="store_true")
    parser.add_argument("--picture", help="where to save a picture of one batch")
    resumable.add_arguments(parser, steps=60)
    args = parser.parse_args()
    if args.make:
        make_folder(args.folder)

    key = jax.random.key(0)
    data, classes = jb.datasets.load_image_folder(args.folder)
    train, test = jb.split(key, jb.Records(data, map=crop), [0.8, 0.2], stratify=data["label"])
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    options = {"sharding": rows, "transform": flip_and_normalise}

    network = Network(len(classes))
    params = network.init(key, np.zeros((1, SIZE, SIZE, 3), np.float32))
    state = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(1e-2))
    with jb.Loader(
        key, train, 32, workers=args.workers, processes=args.processes, **options
    ) as loader:
        if args.picture:
            save_picture(loader.peek(), args.picture)
        state = resumable.train(train_step, state, loader, args)
    correct, _ = jb.scan(
        count_correct, 0, None, test, 32, remainder="pad", args=(state,), **options
    )
    print(f"accuracy: {correct / len(test):.4f}")


if __name__ == "__main__":
    main()
