"""Train an Equinox head on a frozen backbone, which `args` passes to the step without a copy.

The model's functions and its `temperature` pass through `scan`.
"""

import digits
import equinox as eqx
import jax
import optax

import jaxbatch as jb

OPTIMIZER = optax.adam(1e-2)


class Head(eqx.Module):
    layers: eqx.nn.MLP
    temperature: float

    def __call__(self, features):
        return self.layers(features) / self.temperature


def train_step(carry, batch, backbone):
    head, state = carry
    features = jax.vmap(backbone)(batch["image"].reshape(-1, 64))

    def loss_of(head):
        logits = jax.vmap(head)(features)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = eqx.filter_value_and_grad(loss_of)(head)
    updates, state = OPTIMIZER.update(grads, state)
    return (eqx.apply_updates(head, updates), state), loss


def main():
    key, *keys = jax.random.split(jax.random.key(0), 3)
    train, test = jax.device_put(digits.load())
    backbone = eqx.nn.MLP(64, 512, 0, depth=0, final_activation=jax.nn.relu, key=keys[0])
    head = Head(eqx.nn.MLP(512, 10, 64, depth=1, key=keys[1]), temperature=2.0)
    carry = head, OPTIMIZER.init(eqx.filter(head, eqx.is_array))
    (head, _), _ = jb.scan(
        train_step, carry, key, train, 64, epochs=20, args=(backbone,), donate=True
    )
    predictions = jax.vmap(head)(jax.vmap(backbone)(test["image"].reshape(-1, 64))).argmax(-1)
    print(
        f"accuracy: {(predictions == test['label']).mean():.4f} at temperature {head.temperature}"
    )


if __name__ == "__main__":
    main()
