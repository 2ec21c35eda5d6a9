import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, compilations, memmap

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
    chex.assert_shape(batches, (len(steps), 3))
    assert batches.tolist() == [jb.batch_at(KEY, ROWS, 3, step).tolist() for step in steps]


@places
def test_another_key_or_start_compiles_nothing(place):
    data, other_key = place(ROWS), jax.random.key(1)
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def add(total, batch):
        return total + jnp.where(batch.mask, batch.data, 0).sum(), None

    total, _ = jb.scan(add, 0, KEY, data, 4, remainder="pad", epochs=2)
    with compilations() as compiled:
        total, _ = jb.scan(add, total, other_key, data, 4, remainder="pad", epochs=2, epoch=5)
        total, _ = jb.scan(add, total, KEY, data, 4, remainder="pad", start=3, steps=6)
    assert (int(total), compiled) == (270, [])
    chex.clear_trace_counter()  # Another number of steps needs another program.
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
    with pytest.raises(ValueError, match=r"int32\[4\].*int32\[2\]"):
        jb.scan(collect, None, KEY, place(ROWS), 4, remainder="keep")


def test_mistakes_are_refused():
    data = jnp.asarray(ROWS)
    with pytest.raises(ValueError, match="start.*steps="):
        jax.jit(lambda start: jb.scan(collect, None, KEY, data, 2, start=start))(0)
    with pytest.raises(ValueError, match="epoch.*start.*both"):
        jb.scan(collect, None, KEY, data, 2, start=1, epoch=1)
    with pytest.raises(TypeError, match=r"\(carry, None\)"):
        jb.scan(lambda carry, batch: carry, 0, KEY, data, 2)
    with pytest.raises(ValueError, match="last step"):
        jb.scan(collect, None, KEY, data, 2, start=2**31 - 2, steps=3)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
@pytest.mark.parametrize("unroll", [False, 3, 8, 100, True])
def test_unroll_changes_no_batch(place, unroll):
    data = place(np.arange(103, dtype=np.int32))

    def step(total, batch, number):
        return total + batch.data.sum(), (batch, number)

    options = {"remainder": "pad", "start": 3, "steps": 37, "with_step": True}
    expected = jb.scan(step, 0, KEY, data, 4, **options)
    assert_same(jb.scan(step, 0, KEY, data, 4, unroll=unroll, **options), expected)


def test_unroll_puts_so_many_steps_in_the_loops_body():
    def step(total, batch):
        return jnp.sin(total + batch.sum()), None

    def steps_in_the_body(unroll):
        run = jax.jit(lambda data: jb.scan(step, 0.0, KEY, data, 4, unroll=unroll)[0])
        return run.lower(jnp.ones(256)).compile().as_text().count(" sine(")

    assert steps_in_the_body(8) == 8 * steps_in_the_body(1)


@pytest.mark.parametrize(("unroll", "error"), [(0, ValueError), (2.0, TypeError), ("8", TypeError)])
def test_a_wrong_unroll_is_refused(unroll, error):
    with pytest.raises(error, match=f"unroll.* {unroll!r}"):
        jb.scan(lambda c, _: (c, None), 0, KEY, np.arange(8), 4, unroll=unroll)
