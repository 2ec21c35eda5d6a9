"""`scan` with real models: `args`, donation, settings, and programs fit for an accelerator."""

import re
import warnings

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxbatch as jb
from tests.helpers import KEY, assert_same, compilations, memmap, mesh, named, stack
from tests.samplers.cases import LENGTHS, SAMPLERS, N

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
LINEAR = nnx.Linear(4, 1, rngs=nnx.Rngs(0))


@pytest.fixture(params=["device", "host", "disk"])
def data(request, tmp_path):
    return {"device": jnp.asarray(X), "host": X, "disk": memmap(tmp_path, X)}[request.param]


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


def test_nnx_modules_keep_their_tied_weights_and_random_state(data):
    given, looped = nnx_carry(), nnx_carry()
    scanned, losses = jb.scan(nnx_step, given, KEY, data, 8)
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


def test_args_and_the_step_reach_f_and_new_values_compile_nothing(data):
    def f(total, batch, step, model, settings):
        assert (step.dtype, settings["name"]) == (np.int32, "frozen")
        return total + settings["act"](model(batch)).sum() * settings["scale"], step

    def run(seed, scale):
        model = nnx.Linear(4, 1, rngs=nnx.Rngs(seed))
        args = model, {"name": "frozen", "act": jnp.tanh, "scale": np.float32([scale])[0]}
        with compilations() as compiled:
            total, steps = jb.scan(
                f, np.float32(0), KEY, data, 8, epoch=seed, args=args, with_step=True
            )
        np.testing.assert_allclose(total, scale * np.tanh(model(X)).sum(), rtol=1e-4)
        assert steps.tolist() == list(range(4 * seed, 4 * seed + 4))
        return compiled

    assert run(0, 1)
    assert not run(5, 3)


def test_a_second_dataset_in_args_is_drawn_from_by_step(data):
    def f(carry, batch, step, other):
        return carry, jb.batch_at(KEY, other, 3, step)

    other = jb.Ragged.from_list([[i] * i for i in range(7)])
    _, drawn = jb.scan(f, None, KEY, data, 8, start=2, steps=5, with_step=True, args=(other,))
    assert drawn.data.tolist() == [jb.batch_at(KEY, other, 3, s).data.tolist() for s in range(2, 7)]


@pytest.mark.parametrize("donate", [False, True])
def test_donation_takes_the_carry_and_nothing_else(data, donate):
    def f(carry, batch, frozen):
        return jax.tree.map(lambda x: x + frozen, carry), None

    own, twice, frozen = jnp.zeros(4096), jnp.zeros(4096), jnp.ones(4096)
    address, host = own.unsafe_buffer_pointer(), np.zeros(4096, own.dtype)
    options = {"steps": 131, "args": (frozen,), "donate": donate}
    result, _ = jb.scan(f, [own, twice, twice, frozen, host], KEY, data, 8, **options)
    assert [x[0] for x in result] == [131, 131, 131, 132, 131]
    assert (own.is_deleted(), result[0].unsafe_buffer_pointer() == address) == (donate, donate)
    assert (frozen.sum(), host.sum()) == (4096, 0)


def test_a_donated_carry_and_args_are_not_copied_inside_the_program():
    def run(weights, frozen, data):
        def f(weights, x, frozen):
            return weights - jax.grad(lambda w: (x @ (frozen @ w)).sum())(weights), None

        return jb.scan(f, weights, KEY, data, 8, steps=1009, args=(frozen,))[0]

    shapes = [
        jax.ShapeDtypeStruct(shape, np.float32) for shape in [(10**6,), (16, 10**6), (999, 16)]
    ]
    memory = jax.jit(run, donate_argnums=0).lower(*shapes).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * 10**6
    assert memory.temp_size_in_bytes < 2 * 4 * 10**6  # the gradient, and no more


def test_gradients_flow_through_a_stream_to_args_and_to_closures():
    def total(a, b):
        def f(carry, batch, a):
            return carry * a + b * batch.sum(), None

        return jb.scan(f, jnp.float32(1), None, jb.Records(X), 16, args=(a,))[0]

    first, second = X[:16].sum(), X[16:].sum()
    two, one = np.float32(2), np.float32(1)
    np.testing.assert_allclose(jax.grad(total, 0)(two, one), 4 + first, rtol=1e-4)
    np.testing.assert_allclose(jax.grad(total, 1)(two, one), 2 * first + second, rtol=1e-4)


def test_equinox_keeps_its_settings_unless_the_step_replaces_them(data):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        net: eqx.nn.MLP
        temperature: float
        training: bool
        calls: int

    chex.clear_trace_counter()

    @chex.assert_max_traces(n=2)
    def f(carry, x):
        model, count = carry
        assert model.training is True
        grads = eqx.filter_grad(lambda m: (jax.vmap(m.net)(x) / m.temperature).mean())(model)
        model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))
        return (eqx.tree_at(lambda m: m.calls, model, model.calls + 1), count + 1), None

    looped = (Model(eqx.nn.MLP(4, 1, 3, 1, key=KEY, dtype=np.float32), 2.0, True, 0), 0)
    (model, count), _ = jb.scan(f, looped, KEY, data, 8)
    with compilations() as compiled:
        jb.scan(f, looped, KEY, data, 8), jb.scan(f, (model, count), KEY, data, 8)
    assert compiled == []
    assert (type(model.temperature), model.calls, isinstance(count, jax.Array)) == (float, 4, True)
    for batch in jb.Loader(KEY, X, 8):
        looped, _ = f(looped, batch)
    np.testing.assert_allclose(
        model.net.layers[0].weight, looped[0].net.layers[0].weight, atol=1e-6
    )


def test_a_step_that_uses_an_equinox_number_as_an_array_still_works():
    class Scale(pytest.importorskip("equinox").Module):
        by: float

    _, ys = jb.scan(lambda m, x: (m, m.by.astype(np.int32)), Scale(2.0), None, X, 16)
    assert ys.tolist() == [2, 2]
    with pytest.raises(AttributeError, match="nonsense"):
        jb.scan(lambda m, x: (m, m.nonsense), Scale(2.0), None, X, 16)


def test_a_setting_that_is_no_number_cannot_change():
    with pytest.raises(TypeError, match=r"carry\['mode'\].*'a'.*'ab'"):
        jb.scan(lambda c, x: ({"mode": c["mode"] + "b"}, None), {"mode": "a"}, None, X, 16)
    with pytest.raises(TypeError, match=r"args=\(value,\)"):
        jb.scan(lambda c, x, m: (c, None), 0, None, X, 16, args=LINEAR)
    with pytest.raises(TypeError, match=r"\(carry, batch, step\)"):
        jb.scan(lambda c, x: (c, None), 0, None, X, 16, with_step=True)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs the lax.scan of JAX 0.12")
def test_hijax_variables_are_carried_as_lax_scan_carries_them(data):
    def f(carry, x):
        return nnx.Param(carry[...] + x.sum(0), hijax=True), None

    expected, _ = jax.lax.scan(f, nnx.Param(jnp.zeros(4, np.float32), hijax=True), X[None])
    carried, _ = jb.scan(f, nnx.Param(jnp.zeros(4, np.float32), hijax=True), KEY, data, 8)
    assert carried.hijax
    np.testing.assert_allclose(carried[...], expected[...], rtol=1e-4)


@pytest.mark.parametrize("steps", [1, 255, 257, 1009])
@pytest.mark.parametrize("width", [1, 100], ids=["small", "large"])
def test_blocks_serve_any_length_and_start_with_one_trace(steps, width):
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def f(carry, batch):
        return carry, batch[:, 0]

    rows = jnp.tile(jnp.arange(N, dtype=np.int32)[:, None], width)
    _, ys = jb.scan(f, None, KEY, rows, 8, remainder="wrap", start=11, steps=steps)
    looped = jb.Loader(KEY, np.arange(N), 8, remainder="wrap", start=11).stream(steps)
    assert ys.tolist() == [batch.tolist() for batch in looped]


def loops_around(jaxpr, marker, inside=()):
    """The jaxpr of the innermost loop that holds the primitive `marker`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == marker:
            yield inside
        for inner in jax.tree.leaves(list(equation.params.values()), lambda x: hasattr(x, "eqns")):
            if hasattr(inner, "eqns"):
                is_loop = equation.primitive.name in ("scan", "while")
                yield from loops_around(inner, marker, inner if is_loop else inside)


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_lowers_for_accelerators_with_no_loop_of_ours_in_a_step(name):
    series = jax.device_put(
        jb.Ragged.from_list([np.ones((n + 50, 40), np.float32) for n in range(4)])
    )
    data = {
        "small": jnp.arange(N, dtype=np.float32),
        "tokens": jax.device_put(jb.Ragged.from_list([np.ones(n, np.float32) for n in LENGTHS])),
        "windows": jb.split(KEY, jb.Windows(series, 2), [N, 102 - N])[0],
    }

    def run(key, data, sampler):
        def f(total, batch):
            return jnp.arctan(
                total + sum(x.astype(np.float32).sum() for x in jax.tree.leaves(batch))
            ), None

        return jb.scan(f, np.float32(0), key, data, sampler, steps=600, transform=lambda key, x: x)[
            0
        ]

    traced = jax.jit(run).trace(KEY, data, SAMPLERS[name])
    steps = list(loops_around(traced.jaxpr, "atan"))
    assert steps
    assert not any(re.search(r"\b(while|scan)\[", str(step)) for step in steps)
    for platform in "cuda", "tpu":
        assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("sharding", [None, named(mesh("A"), "data")], ids=["plain", "sharded"])
def test_pinned_host_data_is_host_data(sharding):
    pinned = named(mesh("A")).with_memory_kind("pinned_host")
    data = {"x": X, "tokens": jb.Ragged(X[:, 0], np.arange(33)), "windows": jb.Windows(X[:, 1], 1)}
    expected, data = jb.epoch_batches(KEY, data, 8), jax.device_put(data, pinned)
    assert_same(jb.scan(lambda c, b: (c, b), None, KEY, data, 8, sharding=sharding)[1], expected)
    batch = jb.Loader(KEY, data, 8, sharding=sharding).peek()
    assert_same(batch, jax.tree.map(lambda x: x[0], expected))
    assert batch["x"].sharding.memory_kind == "device"


def test_without_a_cpu_backend_the_bar_says_why_it_is_missing(monkeypatch, capsys):
    def local_devices(backend=None):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with warnings.catch_warnings(record=True, action="always") as caught:
        total, _ = jb.scan(lambda c, x: (c + 1, None), 0, KEY, jnp.asarray(X), 8, progress=True)
    assert "JAX_PLATFORMS=cuda,cpu" in str(caught[0].message)
    assert (total, capsys.readouterr().err) == (4, "")


def test_a_linen_state_trains_as_in_a_python_loop(data):
    model = nn.Dense(1)
    params = model.init(KEY, X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads), loss

    scanned, losses = jb.scan(step, state, KEY, data, 8, epochs=2)
    for i, batch in enumerate(jb.Loader(KEY, X, 8).stream(8)):
        state, loss = step(state, batch)
        np.testing.assert_allclose(losses[i], loss, rtol=1e-4)
    assert scanned.step == 8


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("sharding", [None, jax.devices()[0]])
def test_a_backend_that_shows_no_buffer_pointers_runs(donate, sharding, monkeypatch):
    def refuse(_):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: only for a PjRt-compatible backend")

    def step(carry, batch, frozen):
        return jax.tree.map(lambda x: x + frozen + batch.sum(), carry), None

    own, tied, frozen = (jnp.full(3, i, np.int32) for i in range(3))
    monkeypatch.setattr(type(own), "unsafe_buffer_pointer", refuse)
    options = {"args": (frozen,), "donate": donate, "sharding": sharding}
    carry, _ = jb.scan(
        step, [own, tied, tied, frozen], None, np.arange(4, dtype=np.int32), 2, **options
    )
    assert [x[0] for x in carry] == [10, 11, 11, 12]
    assert (frozen[0], own.is_deleted()) == (2, donate)
