"""A step and a transform use the values that they close over at the call, at little cost."""

import dataclasses
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, compilations, device, mesh, named

ROWS = np.arange(8, dtype=np.float32)
SCALE = 1


def in_step(function, data, **options):
    def f(carry, batch):
        return carry, jax.vmap(function)(batch)

    return lambda: jb.scan(f, None, None, data, 8, **options)[1][0]


def in_transform(function, driver):
    def transform(key, x):
        return function(x)

    return lambda: driver(transform=transform)


def collect(carry, batch):
    return carry, batch


def scanned(data, **options):
    return jb.scan(collect, None, None, data, 8, **options)[1][0]


def loaded(data, **options):
    return next(iter(jb.Loader(None, data, 8, **options)))


# Each takes a function of one row, and gives a call that applies it to ROWS.
DRIVERS = {
    "step": lambda function: in_step(function, jnp.asarray(ROWS)),
    "streamed step": lambda function: in_step(function, ROWS),
    "transform in scan": lambda function: in_transform(function, functools.partial(scanned, ROWS)),
    "Loader": lambda function: in_transform(function, functools.partial(loaded, ROWS)),
    "Loader of records": lambda function: in_transform(
        function, functools.partial(loaded, jb.Records(ROWS))
    ),
    "batch_at": lambda function: in_transform(
        function, functools.partial(jb.batch_at, None, ROWS, 8, 0)
    ),
}
every_driver = pytest.mark.parametrize("driver", DRIVERS.values(), ids=DRIVERS)


@every_driver
def test_new_values_are_used_and_only_a_new_trace_is_compiled(driver):
    traces = []

    def function(x):
        traces.append(x.shape)
        return jax.nn.relu(x * weights[0]) + jnp.sum(offsets) + number

    def check(*, traced, compiled):
        expected = ROWS * np.asarray(weights)[0] + offsets.sum() + number
        traces.clear()
        with compilations() as programs:
            result = run()
        assert_same(result, expected)
        assert (len(traces), bool(programs)) == (traced, compiled)

    weights = jnp.ones(3, np.float32)
    offsets = np.zeros(2, np.float32)
    number = 0
    run = driver(function)
    check(traced=1, compiled=True)
    check(traced=0, compiled=False)
    weights = weights + 1
    check(traced=1, compiled=False)
    offsets[0] = 5
    check(traced=1, compiled=False)
    offsets = offsets.copy()
    check(traced=0, compiled=False)
    number = 7
    check(traced=1, compiled=True)
    number = 0
    check(traced=1, compiled=False)


def scaled(x):
    return x * SCALE


@every_driver
def test_a_global_of_a_helper_is_seen(driver, monkeypatch):
    run = driver(lambda x: scaled(x))
    assert_same(run(), ROWS)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert_same(run(), 3 * ROWS)


@every_driver
def test_an_nnx_model_is_seen_as_it_trains(driver):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    run = driver(lambda x: model(x[None])[0])
    before = run()
    model.bias[...] += 1
    with compilations() as compiled:
        after = run()
    assert not compiled
    np.testing.assert_allclose(after, np.asarray(before) + 1, atol=1e-5)


def test_a_bar_does_not_make_new_weights_compile():
    pytest.importorskip("tqdm")
    weights = jnp.ones(1, np.float32)
    run = in_step(lambda x: x * weights[0], jnp.asarray(ROWS), progress=True)
    run()
    weights = weights + 1
    with compilations() as compiled:
        result = run()
    assert not compiled
    assert_same(result, 2 * ROWS)


@pytest.mark.parametrize("data", [ROWS, jb.Records(ROWS)], ids=["arrays", "records"])
def test_a_loader_keeps_its_values_and_a_new_one_gets_the_new(data):
    def transform(key, x):
        return x * scale

    scale = 1
    old = jb.Loader(None, data, 5, remainder="keep", transform=transform)
    if isinstance(data, jb.Records):
        old.peek()  # The types of records are known only now.
    scale = 2
    new = jb.Loader(None, data, 5, remainder="keep", transform=transform)
    assert_same(np.concatenate(list(new)), 2 * ROWS)
    assert_same(np.concatenate(list(old)), ROWS)


def test_every_bucket_gets_the_values_of_when_the_loader_was_made():
    data = jb.Ragged.from_list([np.ones(n, np.int32) for n in (1, 2, 7, 8)])
    scale = 1
    sampler = jb.Buckets(data.lengths, 2, boundaries=[2, 8])
    loader = jb.Loader(KEY, data, sampler, transform=lambda key, x: x.data.max() * scale)
    scale = 2
    assert {int(x) for batch in loader for x in jax.tree.leaves(batch)[0]} == {1}


def test_a_late_first_trace_does_not_mislead_the_next_loader():
    def transform(key, x):
        return x * scale

    scale = 1
    late = jb.Loader(None, jb.Records(ROWS), 8, transform=transform)
    scale = 2
    late.peek()
    scale = 1
    assert_same(loaded(jb.Records(ROWS), transform=transform), ROWS)


def test_what_is_made_on_first_use_is_watched_afterwards():
    state = types.SimpleNamespace(table=None, calls=0)

    def function(x):
        state.calls += 1
        if state.table is None:
            state.table = np.float32([2])
        return x * state.table[0]

    run = in_step(function, ROWS)
    assert_same([run(), run()], [2 * ROWS] * 2)
    assert state.calls == 1
    state.table = np.float32([3])
    assert_same(run(), 3 * ROWS)


def test_an_object_in_args_is_seen_as_it_is():
    @dataclasses.dataclass
    class Config:
        scale: int

    def f(carry, batch, config):
        return carry, batch * config.scale

    config = Config(1)
    for config.scale in 1, 2:
        assert_same(jb.scan(f, None, None, ROWS, 8, args=(config,))[1][0], config.scale * ROWS)


def test_a_large_array_is_known_by_its_identity():
    table = np.ones(2**20, np.float32)
    traces = []
    run = in_step(lambda x: traces.append(1) or x * jnp.asarray(table)[x.astype(np.int32)], ROWS)
    assert_same(run(), ROWS)
    table += 1
    assert_same(run(), ROWS)
    assert len(traces) == 1
    table = table.copy()  # as the manual advises
    assert_same(run(), 2 * ROWS)


def test_a_function_that_the_user_jitted_follows_the_rule_of_jax():
    scale = np.float32([1])
    jitted = jax.jit(lambda x: x * scale[0])
    run = in_step(jitted, ROWS)
    run()
    scale = np.float32([2])
    assert_same(run(), jax.vmap(jitted)(ROWS))


def test_a_jit_inside_the_step_does_not_keep_its_first_constants():
    table = jnp.ones(2, np.float32)
    run = in_step(lambda x: jax.jit(lambda x: x * table.sum())(x), ROWS)
    assert_same(run(), 2 * ROWS)
    table = table + 1
    assert_same(run(), 4 * ROWS)


def test_a_new_callback_is_the_one_that_is_called():
    def function(x):
        return jax.pure_callback(lambda x, by=by: x + by, x, x, vmap_method="expand_dims")

    run = in_step(function, ROWS)
    for by in np.float32([1, 2]):
        assert_same(run(), ROWS + by)


def test_gradients_follow_a_rule_that_has_changed():
    def f(carry, batch):
        @jax.custom_jvp
        def identity(x):
            return x

        identity.defjvps(lambda tangent, result, x, slope=slope: slope * tangent)
        return identity(carry), None

    def last(carry):
        return jb.scan(f, carry, None, ROWS, 8)[0]

    for slope in 2.0, 3.0:
        assert last(jnp.float32(1)) == 1
        assert jax.grad(last)(jnp.float32(1)) == slope


def test_a_traced_value_in_one_variable_is_new_in_each_call():
    state = {}

    def f(carry, batch):
        return carry + state["weight"] ** 2, None

    def loss(weight):
        state["weight"] = weight
        return jb.scan(f, jnp.float32(0), None, jnp.asarray(ROWS), 8)[0]

    for transformed in jax.grad(loss), jax.jit(jax.grad(loss)):
        assert [transformed(jnp.float32(w)) for w in (1, 2)] == [2, 4]


@pytest.mark.parametrize("kinds", ["A", "E", "EA", None])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray, lambda x: jax.device_put(x, device(1))])
def test_closed_over_arrays_may_be_anywhere(kinds, place):
    sharding = device(0) if kinds is None else named(mesh(kinds), "data")

    def function(x):
        return x * jnp.sum(weights)

    runs = [
        in_step(function, ROWS, sharding=sharding),
        in_step(function, jb.shard_data(ROWS, sharding), sharding=sharding),
        in_transform(function, functools.partial(loaded, ROWS, sharding=sharding)),
    ]
    for value in 1, 2:
        weights = place(np.float32([value, 0]))
        with compilations() as compiled:
            results = [run() for run in runs]
        assert_same(results, [value * ROWS] * 3)
    assert not compiled


def test_closed_over_arrays_follow_a_carry_from_device_to_device():
    weights = jax.device_put(np.float32([1, 2]), device(1))

    def f(carry, batch):
        return carry + weights, None

    for number in 0, 2, 1:
        carry = jax.device_put(np.float32([0, 0]), device(number))
        result, _ = jb.scan(f, carry, None, jnp.asarray(ROWS), 4)
        assert (result.tolist(), result.devices()) == ([2, 4], {device(number)})


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_donation_spares_an_array_that_the_step_closes_over(place):
    start = jnp.ones(4096, np.float32)

    def f(carry, batch):
        return carry + start, None

    for _ in range(2):
        result, _ = jb.scan(f, start, None, place(ROWS), 4, donate=True)
        assert (result[0], start[0]) == (3, 1)


def test_old_weights_are_freed_while_the_step_lives():
    weights = jnp.ones(2048, np.float32)
    run = in_step(lambda x: x * weights.max(), jnp.asarray(ROWS))
    run()
    first = weakref.ref(weights)
    weights = weights + 1
    run()
    gc.collect(), gc.collect()
    assert first() is None


def test_without_jit_the_step_sees_values():
    with jax.disable_jit():
        _, ys = jb.scan(lambda c, x: (c, float(x.sum())), None, None, jnp.asarray(ROWS), 4)
    assert ys.tolist() == [6, 22]
