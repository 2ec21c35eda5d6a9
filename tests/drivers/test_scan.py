import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxbatch as jb
from tests.helpers import KEY, assert_same, compilations, memmap, stack

ROWS = np.arange(10, dtype=np.int32)
X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
places = pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])


def collect(carry, batch):
    return carry, batch


@places
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"epochs": 2}, range(6)),
        ({"epoch": 2}, range(6, 9)),
        ({"start": 4}, range(4, 6)),
        ({"start": 4, "epochs": 2}, range(4, 9)),
        ({"epoch": 1, "steps": 131}, range(3, 134)),
        ({"steps": 0}, range(0)),
    ],
)
def test_runs_the_steps_asked_for(place, options, steps):
    _, batches = jb.scan(collect, None, KEY, place(ROWS), 3, **options)
    assert batches.shape == (len(steps), 3)
    assert batches.tolist() == [jb.batch_at(KEY, ROWS, 3, step).tolist() for step in steps]


@places
def test_another_key_or_start_compiles_nothing(place):
    traces, data, other_key = [], place(ROWS), jax.random.key(1)

    def add(total, batch):
        traces.append(1)
        return total + jnp.where(batch.mask, batch.data, 0).sum(), None

    total, _ = jb.scan(add, 0, KEY, data, 4, remainder="pad", epochs=2)
    with compilations() as compiled:
        total, _ = jb.scan(add, total, other_key, data, 4, remainder="pad", epochs=2, epoch=5)
        total, _ = jb.scan(add, total, KEY, data, 4, remainder="pad", start=3, steps=6)
    assert (int(total), len(traces), compiled) == (270, 1, [])
    with compilations() as compiled:
        jb.scan(add, total, KEY, data, 4, remainder="pad", epochs=3)
    assert compiled


def test_the_data_is_no_constant_and_is_not_copied():
    def run(key, data):
        return jb.scan(lambda c, b: (c + b.sum(), None), 0.0, key, data, 64, epochs=2)[0]

    data = jax.ShapeDtypeStruct((1_000_000, 256), np.float32)
    memory = jax.jit(run).lower(KEY, data).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 64 * 256 * 4


@places
def test_other_data_of_the_same_shape_reuses_the_program(place):
    first, second = place(X), place(-X)
    _, ys = jb.scan(collect, None, KEY, first, 8)
    with compilations() as compiled:
        _, others = jb.scan(collect, None, KEY, second, 8)
    assert not compiled
    assert_same(others, -ys)


@places
def test_a_linen_state_trains_as_in_a_python_loop(place):
    model = nn.Dense(1)
    params = model.init(KEY, X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads), loss

    scanned, losses = jb.scan(step, state, KEY, place(X), 8, epochs=2)
    for i, batch in enumerate(jb.Loader(KEY, X, 8).stream(8)):
        state, loss = step(state, batch)
        np.testing.assert_allclose(losses[i], loss, rtol=1e-4)
    assert scanned.step == 8


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.first(x)))


def nnx_carry():
    model = Tied()
    optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)
    return {"model": model, "optimizer": optimizer, "n": 0}


def nnx_step(carry, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(carry["model"])
    carry["optimizer"].update(carry["model"], grads)
    return carry | {"n": carry["n"] + 1}, loss


@places
def test_nnx_modules_keep_their_tied_weights_and_random_state(place):
    given, looped = nnx_carry(), nnx_carry()
    scanned, losses = jb.scan(nnx_step, given, KEY, place(X), 8)
    assert_same(given["model"].first.kernel[...], looped["model"].first.kernel[...])
    for i, batch in enumerate(jb.Loader(KEY, X, 8)):
        looped, loss = nnx.jit(nnx_step)(looped, batch)
        np.testing.assert_allclose(losses[i], loss, rtol=1e-4)
    assert scanned["model"].first.kernel is scanned["model"].second.kernel
    assert scanned["n"] == scanned["optimizer"].step[...] == 4


def test_vmap_over_keys_with_closed_over_nnx_modules():
    carry, keys, data = nnx_carry(), jax.random.split(KEY, 2), jnp.asarray(X)

    def losses(key):
        return jb.scan(nnx_step, carry, key, data, 8)[1]

    np.testing.assert_allclose(jax.vmap(losses)(keys), stack(map(losses, keys)), rtol=1e-4)


@pytest.mark.parametrize("progress", [False, True])
def test_gradients_flow_to_the_data_and_the_carry(progress):
    def total(scale, x):
        def add(carry, batch):
            return (carry[0], carry[1] + carry[0] * batch.sum()), None

        return jb.scan(add, (scale, 0.0), KEY, x, 12, remainder="keep", progress=progress)[0][1]

    assert_same(jax.grad(total, 1)(np.float32(2), jnp.asarray(X)), np.full_like(X, 2))
    np.testing.assert_allclose(jax.grad(total)(np.float32(2), X), X.sum(), rtol=1e-4)


def test_a_file_and_records_give_the_results_of_the_device(tmp_path):
    def step(weights, x):
        return weights * 0.5 + x[0], x[-1]

    expected = jb.scan(step, X[0], KEY, jnp.asarray(X), 5, epochs=3)
    for data in memmap(tmp_path, X), jb.Records(list(X)):
        assert_same(jb.scan(step, X[0], KEY, data, 5, epochs=3), expected)
        with pytest.raises(ValueError, match="outside jit"):
            jax.jit(lambda carry: jb.scan(step, carry, KEY, data, 5))(X[0])  # noqa: B023


@places
def test_results_whose_shape_varies_are_refused(place):
    with pytest.raises(ValueError, match=r"int32\[4\] for one batch and int32\[2\]"):
        jb.scan(collect, None, KEY, place(ROWS), 4, remainder="keep")


def test_mistakes_are_refused():
    data = jnp.asarray(ROWS)
    with pytest.raises(ValueError, match="traced start needs steps"):
        jax.jit(lambda start: jb.scan(collect, None, KEY, data, 2, start=start))(0)
    with pytest.raises(ValueError, match="epoch or start, not both"):
        jb.scan(collect, None, KEY, data, 2, start=1, epoch=1)
    with pytest.raises(TypeError, match=r"return \(carry, None\)"):
        jb.scan(lambda carry, batch: carry, 0, KEY, data, 2)
    with pytest.raises(ValueError, match="last step"):
        jb.scan(collect, None, KEY, data, 2, start=2**31 - 2, steps=3)
