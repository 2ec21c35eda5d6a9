"""Train a Flax classifier with every epoch compiled, and evaluate each held-out row exactly once.

python examples/train_classifier.py              # scikit-learn's digits
python examples/train_classifier.py --data DIR   # MNIST-format files
"""

import argparse

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxbatch as jb


class Classifier(nnx.Module):
    def __init__(self, pixels, brightest, classes, rngs):
        self.brightest = brightest
        self.hidden = nnx.Linear(pixels, 256, rngs=rngs)
        self.output = nnx.Linear(256, classes, rngs=rngs)

    def __call__(self, images):
        pixels = images.reshape(len(images), -1) / self.brightest
        return self.output(nnx.relu(self.hidden(pixels)))


def train_step(carry, batch):
    model, optimizer = carry

    def loss_of(model):
        logits = model(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return (model, optimizer), loss


def count_correct(model, padded):
    batch, mask = padded
    correct = model(batch["image"]).argmax(-1) == batch["label"]
    return model, (correct & mask).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of MNIST-format files")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    key = jax.random.key(0)
    if args.data:
        train, test = (jb.datasets.load_mnist(args.data, split) for split in ("train", "test"))
    else:
        digits = load_digits()
        train, test = jb.split(key, {"image": digits.images, "label": digits.target}, [0.8, 0.2])
    images, classes = train["image"], int(train["label"].max()) + 1
    model = Classifier(images[0].size, float(images.max()), classes, nnx.Rngs(0))
    train, test = jax.device_put((train, test))

    sampler = jb.Epochs(train, 64)
    schedule = optax.cosine_decay_schedule(3e-3, sampler.num_steps(args.epochs))
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    (model, optimizer), losses = jb.scan(
        train_step, (model, optimizer), key, train, sampler, epochs=args.epochs, progress=True
    )
    print(f"loss in the last epoch: {losses[-sampler.num_steps() :].mean():.4f}")

    _, correct = jb.scan(count_correct, model, None, test, 256, remainder="pad")
    print(
        f"accuracy: {correct.sum() / len(test['label']):.4f} on {len(test['label'])} held-out rows"
    )


if __name__ == "__main__":
    main()
