"""Forecast many series of different lengths, with the end of each held out.

python examples/forecasting.py --plot forecasts.png
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

PAST, FUTURE = 48, 12


def make_series(count=2000):
    """Noisy waves, each with a level, a period and a length of its own."""
    rng = np.random.default_rng(0)
    for length in rng.integers(PAST + FUTURE, 300, count):
        level, period, phase = rng.normal(0, 3), rng.uniform(8, 24), rng.uniform(0, 7)
        wave = np.sin(2 * np.pi * np.arange(length) / period + phase)
        yield np.float32(level + wave + rng.normal(0, 0.1, length))


def forecast(model, past):
    level = past.mean(-1, keepdims=True)
    return level + model(past - level)


def train_step(carry, windows):
    model, optimizer = carry

    def loss_of(model):
        return ((forecast(model, windows[:, :PAST]) - windows[:, PAST:]) ** 2).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return (model, optimizer), loss


def plot(ends, forecasts, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    for axes, end, guess in zip(figure.subplots(2, 2).flat, ends, forecasts, strict=False):
        axes.plot(range(-PAST, FUTURE), end, color="grey", label="series")
        axes.plot(range(FUTURE), guess, color="teal", label="forecast")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("steps from the end of training data")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="where to save a plot of four forecasts")
    args = parser.parse_args()

    series = list(make_series())
    # Cut first, and make windows after, so that no held-out value is in a training window.
    beginnings = jb.Ragged.from_list(x[:-FUTURE] for x in series)
    ends = np.stack([x[-PAST - FUTURE :] for x in series])
    windows = jb.Windows(jax.device_put(beginnings), PAST + FUTURE, stride=1)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(PAST, 128, rngs=rngs), nnx.relu, nnx.Linear(128, FUTURE, rngs=rngs)
    )
    carry = model, nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
    (model, _), _ = jb.scan(train_step, carry, jax.random.key(0), windows, 256, epochs=2)

    forecasts = forecast(model, ends[:, :PAST])
    for name, guess in ("RMSE", forecasts), ("repeating the last value", ends[:, PAST - 1 : PAST]):
        print(f"{name}: {jnp.sqrt(((guess - ends[:, PAST:]) ** 2).mean()):.3f}")
    if args.plot:
        plot(ends, forecasts, args.plot)


if __name__ == "__main__":
    main()
