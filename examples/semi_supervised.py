"""Train on 100 labels and on the model's own confident guesses for a second, unlabelled dataset."""

import digits
import jax
import optax

import jaxbatch as jb


def train_step(state, labelled, step, key, unlabelled):
    images = jb.batch_at(key, unlabelled, 128, step, remainder="wrap")
    guesses = jax.nn.softmax(state.apply_fn(state.params, images))
    noisy = images + 0.3 * jax.random.normal(jax.random.fold_in(key, step), images.shape)
    guessed = {"image": noisy, "label": guesses.argmax(-1)}

    def loss_of(params):
        consistency = jb.masked_mean(digits.losses(params, guessed), guesses.max(-1) > 0.95)
        return digits.losses(params, labelled).mean() + consistency

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    key, other_key = jax.random.split(jax.random.key(0))
    train, test = jax.device_put(digits.load())
    sizes = [100, len(train["label"]) - 100]
    labelled, rest = jb.split(key, train, sizes, stratify=train["label"])
    state = digits.new_state(key, optax.adam(3e-3))
    options = {"steps": 1500, "with_step": True, "args": (other_key, rest["image"])}
    state, _ = jb.scan(train_step, state, key, labelled, 50, **options)
    print(f"accuracy: {digits.accuracy(state.params, test):.4f}")


if __name__ == "__main__":
    main()
