"""Fine-tune a head on a frozen backbone, which `args` passes to the step without a copy."""

import digits
import jax
import optax
from flax import nnx

import jaxbatch as jb


def train_step(carry, batch, backbone):
    head, optimizer = carry
    features = backbone(batch["image"].reshape(-1, 64))

    def loss_of(head):
        return optax.softmax_cross_entropy_with_integer_labels(
            head(features), batch["label"]
        ).mean()

    loss, grads = nnx.value_and_grad(loss_of)(head)
    optimizer.update(head, grads)
    return (head, optimizer), loss


def main():
    key, rngs = jax.random.key(0), nnx.Rngs(0)
    train, test = jax.device_put(digits.load())
    # Random features stand in for a model that was trained elsewhere.
    backbone = nnx.Sequential(nnx.Linear(64, 1024, rngs=rngs), nnx.relu)
    head = nnx.Linear(1024, 10, rngs=rngs)
    carry = head, nnx.Optimizer(head, optax.adam(1e-2), wrt=nnx.Param)
    (head, _), _ = jb.scan(
        train_step, carry, key, train, 64, epochs=15, args=(backbone,), donate=True
    )
    predictions = head(backbone(test["image"].reshape(-1, 64))).argmax(-1)
    print(f"accuracy: {(predictions == test['label']).mean():.4f}")


if __name__ == "__main__":
    main()
