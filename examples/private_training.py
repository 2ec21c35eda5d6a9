"""DP-SGD logistic regression, with the Poisson sampling that the accountant assumes.

    python examples/private_training.py

A tenth of the training rows count as public. Only they are used to centre the features. The keys
come from the operating system, so every run differs a little.
"""

import math
import secrets

import digits
import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbatch as jb

EXPECTED_SIZE, EPOCHS, CLIP, NOISE, LEARNING_RATE, DELTA = 128, 15, 1.0, 2.0, 1.0, 1e-5


def secret_key():
    """64 bits of entropy, where `jax.random.key(seed)` would keep 32."""
    words = np.frombuffer(secrets.token_bytes(8), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def clipped_gradient(weights, x, y):
    grad = jax.grad(lambda w: optax.softmax_cross_entropy_with_integer_labels(x @ w, y))(weights)
    return grad / jnp.maximum(1, jnp.linalg.norm(grad) / CLIP)


def train_step(carry, padded):
    (weights, key), ((x, y), mask) = carry, padded
    key, noise_key = jax.random.split(key)
    grads = jax.vmap(clipped_gradient, (None, 0, 0))(weights, x, y)
    total = jnp.where(mask[:, None, None], grads, 0).sum(0)
    total += NOISE * CLIP * jax.random.normal(noise_key, total.shape)
    # Not masked_mean: the number of real examples is private too.
    return (weights - LEARNING_RATE * total / EXPECTED_SIZE, key), None


def epsilon(sampler, steps):
    """For adding or removing one example. A share of delta pays for draws that overflow."""
    step = dp_accounting.PoissonSampledDpEvent(sampler.rate, dp_accounting.GaussianDpEvent(NOISE))
    accountant = dp_accounting.pld.PLDAccountant().compose(step, steps)
    result = accountant.get_epsilon(0.99 * DELTA)
    neighbour = jb.Poisson(
        sampler.num_examples + 1,
        sampler.rate * (sampler.num_examples + 1),
        max_size=sampler.max_size,
    )
    if (1 + math.exp(result)) * steps * neighbour.truncation_probability > 0.01 * DELTA:
        raise ValueError("Overflow is too likely for this delta. Raise max_size.")
    return result


def main():
    train, test = digits.load()
    public, private = jb.split(jax.random.key(1), train, [0.1, 0.9])
    centre = public["image"].mean(0)

    def features(data):
        return jnp.asarray((data["image"] - centre).reshape(-1, 64)), jnp.asarray(data["label"])

    sampler = jb.Poisson(private, EXPECTED_SIZE)
    carry = jnp.zeros((64, 10)), secret_key()
    (weights, _), _ = jb.scan(
        train_step, carry, secret_key(), features(private), sampler, epochs=EPOCHS
    )

    x, y = features(test)
    print(f"accuracy: {((x @ weights).argmax(-1) == y).mean():.4f}")
    print(f"epsilon: {epsilon(sampler, sampler.num_steps(EPOCHS)):.2f} at delta {DELTA}")


if __name__ == "__main__":
    main()
