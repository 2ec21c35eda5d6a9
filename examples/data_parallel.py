"""Data-parallel NNX training on a mesh, with augmentation and gradient accumulation.

JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py
"""

import digits
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxbatch as jb

MICROBATCHES = 2


def augment(key, example):
    noise = 0.1 * jax.random.normal(key, example["image"].shape)
    return example | {"image": example["image"] + noise}


def logits_of(model, batch):
    return model(batch["image"].reshape(-1, 64))


def loss_of(model, batch):
    logits = logits_of(model, batch)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["label"], 10)).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    # Every other row, so that each microbatch is spread over all the devices.
    parts = jax.tree.map(lambda x: x.reshape(-1, MICROBATCHES, *x.shape[1:]).swapaxes(0, 1), batch)
    graph, params = nnx.split(model)

    def accumulate(total, part):
        grads = jax.grad(lambda params: loss_of(nnx.merge(graph, params), part))(params)
        return jax.tree.map(lambda a, b: a + b / MICROBATCHES, total, grads), None

    grads, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), parts)
    optimizer.update(model, grads)


@nnx.jit
def count_correct(model, batch, mask):
    return ((logits_of(model, batch).argmax(-1) == batch["label"]) & mask).sum()


def main():
    train, test = digits.load()
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    loader = jb.Loader(jax.random.key(1), train, 64, sharding=sharding, transform=augment)

    with jax.set_mesh(mesh):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs)
        )
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        for _ in range(10):
            for batch in loader:
                train_step(model, optimizer, batch)

        evaluation = jb.Loader(None, test, 128, remainder="pad", sharding=sharding)
        correct = sum(int(count_correct(model, batch, mask)) for batch, mask in evaluation)
    print(f"accuracy: {correct / len(test['label']):.4f} on {mesh.size} devices")


if __name__ == "__main__":
    main()
