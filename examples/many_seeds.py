"""Train several seeds at once: `vmap` over `scan`, each with its own weights and its own order.

python examples/many_seeds.py
"""

import digits
import jax
import optax

import jaxbatch as jb


def run(key, train, test):
    weights_key, order_key = jax.random.split(key)
    state = digits.new_state(weights_key, optax.adam(1e-2))
    state, _ = jb.scan(digits.train_step, state, order_key, train, 64, epochs=10)
    return digits.accuracy(state.params, test)


def main():
    keys = jax.random.split(jax.random.key(0), 5)
    scores = jax.jit(jax.vmap(run, in_axes=(0, None, None)))(keys, *digits.load())
    print(f"accuracy: {scores.mean():.4f} ± {scores.std():.4f} over {len(keys)} seeds")


if __name__ == "__main__":
    main()
