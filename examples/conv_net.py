"""A convolutional net with batch normalisation, dropout and mixup, in compiled stretches.

It shows the loss as it goes, evaluates every 100 steps, and stops when that no longer improves.
"""

import digits
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxbatch as jb

EVERY, PATIENCE, MOST_STEPS = 100, 2, 1500


class ConvNet(nnx.Module):
    def __init__(self, rngs):
        self.convolve = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.normalise = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.output = nnx.Linear(16 * 8 * 8, 10, rngs=rngs)

    def __call__(self, images, training):
        x = self.normalise(self.convolve(images[..., None]), use_running_average=not training)
        return self.output(
            self.dropout(nnx.relu(x).reshape(len(x), -1), deterministic=not training)
        )


def train_step(carry, batch, step, key):
    model, optimizer = carry
    # Mixup joins two examples, so it belongs here and not in `transform`. Its draw follows the
    # step, and so is the same however the run is cut into stretches.
    share = jax.random.beta(jax.random.fold_in(key, step), 0.2, 0.2)
    images, targets = (
        share * x + (1 - share) * jnp.roll(x, 1, axis=0)
        for x in (batch["image"], jax.nn.one_hot(batch["label"], 10))
    )

    def loss_of(model):
        return optax.softmax_cross_entropy(model(images, training=True), targets).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    jax.lax.cond(
        step % 50 == 0,
        lambda: jax.debug.print("step {}: loss {:.3f}", step, loss),
        lambda: None,
    )
    return (model, optimizer), loss


def count_correct(total, padded, model):
    batch, mask = padded
    correct = model(batch["image"], training=False).argmax(-1) == batch["label"]
    return total + (correct & mask).sum(), None


def accuracy(model, data):
    total, _ = jb.scan(count_correct, 0, None, data, 128, remainder="pad", args=(model,))
    return float(total) / len(data["label"])


def main():
    key = jax.random.key(0)
    train, test = jax.device_put(digits.load())
    train, validation = jb.split(key, train, [0.85, 0.15], stratify=train["label"])
    model = ConvNet(nnx.Rngs(0))
    carry = model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    best, best_score, best_step = None, 0.0, 0
    for start in range(0, MOST_STEPS, EVERY):
        stretch = {"start": start, "steps": EVERY, "with_step": True, "args": (key,)}
        carry, _ = jb.scan(train_step, carry, key, train, 64, donate=True, **stretch)
        score = accuracy(carry[0], validation)
        print(f"after {start + EVERY} steps, validation {score:.4f}")
        if score > best_score:  # a copy, since the next stretch takes the carry's buffers
            best, best_score, best_step = jax.tree.map(jnp.copy, carry[0]), score, start
        elif start - best_step >= PATIENCE * EVERY:
            print("stopped early")
            break
    print(f"accuracy: {accuracy(best, test):.4f}")


if __name__ == "__main__":
    main()
