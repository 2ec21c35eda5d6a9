"""Train with `pmap`, fed by `create_input_iter`.

JAX_NUM_CPU_DEVICES=4 python examples/pmap_training.py
"""

import functools
import itertools

import digits
import jax
import optax
from flax import jax_utils

import jaxbatch as jb


@functools.partial(jax.pmap, axis_name="devices")
def train_step(state, batch):
    grads = jax.grad(lambda params: digits.losses(params, batch).mean())(state.params)
    return state.apply_gradients(grads=jax.lax.pmean(grads, "devices"))


def main():
    train, test = digits.load()
    state = jax_utils.replicate(digits.new_state(jax.random.key(1), optax.adam(1e-2)))
    for batch in itertools.islice(jb.create_input_iter(jax.random.key(2), train, 64), 200):
        state = jax.block_until_ready(train_step(state, batch))
    params = jax.tree.map(lambda copies: copies[0], jax.device_get(state.params))
    print(f"accuracy: {digits.accuracy(params, test):.4f} on {jax.local_device_count()} devices")


if __name__ == "__main__":
    main()
