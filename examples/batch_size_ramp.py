"""Grow the batch size, with a learning rate that follows it.

python examples/batch_size_ramp.py --plot ramp.png
"""

import argparse

import digits
import jax
import numpy as np
import optax

import jaxbatch as jb

EPOCHS = 20


def train_step(state, padded):
    batch, mask = padded
    grads = jax.grad(lambda params: jb.masked_mean(digits.losses(params, batch), mask))(
        state.params
    )
    return state.apply_gradients(grads=grads), mask.sum()


def plot_sizes(sizes, ramp, path):
    from matplotlib.figure import Figure

    padded = np.array([shape.size for shape in ramp.shapes])
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(sizes, label="real examples")
    axes.plot(padded[np.searchsorted(padded, sizes)], drawstyle="steps-post", label="slots")
    axes.set(xlabel="step", ylabel="batch size")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="where to save a plot of batch size against step")
    args = parser.parse_args()

    train, test = jax.device_put(digits.load())
    ramp = jb.Ramp(train, 8, 128, epochs=EPOCHS, shapes=4)
    optimizer = optax.sgd(lambda step: 0.004 * ramp.size_at(step))  # the linear scaling rule
    state = digits.new_state(jax.random.key(1), optimizer)
    state, sizes = jb.scan(train_step, state, jax.random.key(2), train, ramp, epochs=EPOCHS)

    print(
        f"{len(sizes)} steps, from {sizes[0]} to {sizes[-1]} examples, in {len(ramp.shapes)} shapes"
    )
    print(f"accuracy: {digits.accuracy(state.params, test):.4f}")
    if args.plot:
        plot_sizes(np.asarray(sizes), ramp, args.plot)


if __name__ == "__main__":
    main()
