import contextlib
import re

import flax.jax_utils
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, mesh, named, stack

DATA = {"x": np.arange(160, dtype=np.float32).reshape(40, 4), "y": np.arange(40, dtype=np.int32)}
meshes = pytest.mark.parametrize("kinds", ["EE", "AA", "EA", "AE"])


def noise(key, example):
    return example | {"y": example["y"] + jax.random.randint(key, (), 0, 1000, np.int32)}


OPTIONS = {"remainder": "pad", "transform": noise}
EXPECTED = jb.epoch_batches(KEY, DATA, 16, **OPTIONS)


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_batches_do_not_depend_on_the_number_of_devices(count):
    loader = jb.Loader(KEY, DATA, 16, sharding=named(mesh("E", (count,)), "data"), **OPTIONS)
    assert_same(stack(loader), EXPECTED)
    loader = jb.Loader(KEY, DATA, 16, sharding=jb.PerDevice(jax.devices()[:count]), **OPTIONS)
    assert_same(stack(map(jb.unshard, loader)), EXPECTED)


@meshes
@pytest.mark.parametrize("place", ["host", "device", "rows"])
@pytest.mark.parametrize(
    "context", [jax.set_mesh, contextlib.nullcontext], ids=["set_mesh", "none"]
)
def test_other_axes_can_be_split_and_the_mask_follows_the_batch_axis(kinds, place, context):
    on = mesh(kinds)
    sharding = {"x": named(on, "data", "model"), "y": named(on, "data")}
    places = {"host": DATA, "device": jax.device_put(DATA), "rows": jax.device_put(DATA, sharding)}
    data = places[place]
    if kinds == "EA" and jax.__version_info__ < (0, 10):
        with context(on), pytest.raises(ValueError, match="JAX 0.10"):
            list(jb.Loader(KEY, data, 16, sharding=sharding, **OPTIONS))
        return
    with context(on):
        batches = list(jb.Loader(KEY, data, 16, sharding=sharding, **OPTIONS))
        _, scanned = jb.scan(lambda c, b: (c, b), 0, KEY, data, 16, sharding=sharding, **OPTIONS)
    assert jax.tree.map(lambda x: x.sharding, batches[0]) == jb.Masked(sharding, sharding["y"])
    assert_same(stack(batches), EXPECTED)
    assert_same(scanned, EXPECTED)
    assert scanned.data["x"].sharding.is_equivalent_to(named(on, None, "data", "model"), 3)


@pytest.mark.parametrize("kinds", ["EE", "EA"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda key, x: jnp.append(x, np.int32(7)),
        lambda key, x: jnp.arange(5, 9)[x],
        lambda key, x: jax.random.choice(key, x, p=jnp.full(4, 0.25)),
        lambda key, x: jax.lax.scan(lambda total, y: (total + y, total), np.int32(0), x)[1],
    ],
    ids=["append", "table", "choice", "scan"],
)
def test_ordinary_code_is_a_transform_on_explicit_axes_too(kinds, transform):
    data, rows = np.int32(DATA["x"] ** 2 % 7 % 4), named(mesh(kinds), "data")
    expected = jb.epoch_batches(KEY, data, 8, transform=transform)
    options = {"sharding": rows, "transform": transform}
    batches = list(jb.Loader(KEY, data, 8, **options))
    assert batches[0].sharding.is_equivalent_to(rows, batches[0].ndim)
    assert_same(stack(batches), expected)
    assert_same(jb.scan(lambda c, b: (c, b), 0, KEY, jnp.asarray(data), 8, **options)[1], expected)


def test_a_transform_may_use_arrays_of_an_explicit_mesh_and_keeps_its_own_errors():
    on = mesh("EE")
    offset, options = jax.device_put(np.int32(3), named(on)), {"sharding": named(on, "data")}
    batch = jb.batch_at(KEY, DATA, 8, 0, transform=lambda _, x: x["y"] + offset, **options)
    assert_same(batch, jb.batch_at(KEY, DATA, 8, 0)["y"] + 3)
    with pytest.raises(KeyError, match="z"):
        jb.batch_at(KEY, DATA, 8, 0, transform=lambda _, x: x["z"], **options)


@meshes
def test_shard_works_inside_and_outside_jit(kinds):
    on = mesh(kinds)
    sharding = named(on, "data", "model")
    for batch in jb.shard(DATA, sharding), jax.jit(lambda b: jb.shard(b, sharding))(DATA):
        assert_same(batch, DATA)
        assert batch["x"].sharding.is_equivalent_to(sharding, 2)
        assert batch["y"].sharding.is_equivalent_to(named(on, "data"), 1)


@pytest.mark.parametrize("kinds", ["E", "A"])
def test_vmap_over_keys_keeps_the_batch_axis_sharded(kinds):
    on, keys, data = mesh(kinds), jax.random.split(KEY, 3), jax.device_put(DATA)
    batches = jax.vmap(lambda key: jb.batch_at(key, data, 8, 0, sharding=named(on, "data")))(keys)
    assert_same(batches, stack(jb.batch_at(key, DATA, 8, 0) for key in keys))
    assert batches["y"].sharding.is_equivalent_to(named(on, None, "data"), 2)


@pytest.mark.devices(8)
def test_leaves_can_come_from_and_go_to_different_devices():
    devices = jax.devices()
    data = {"x": jax.device_put(DATA["x"], devices[1]), "y": jax.device_put(DATA["y"], devices[2])}
    batch = jb.Loader(KEY, data, 8, sharding={"x": devices[3], "y": devices[4]}).peek()
    assert (batch["x"].device, batch["y"].device) == (devices[3], devices[4])
    assert_same(batch, jb.batch_at(KEY, DATA, 8, 0))
    assert jb.Loader(KEY, data | {"y": DATA["y"]}, 8).peek()["y"].device == devices[1]


@pytest.mark.parametrize("place", [lambda x: x, jax.device_put], ids=["host", "device"])
def test_per_device_batches_enter_pmap_without_a_copy(place):
    total = jax.pmap(lambda batch: jax.lax.psum(batch["y"].sum(), "i"), "i")
    loader = jb.Loader(KEY, place(DATA), 8, sharding=jb.PerDevice())
    with jax.transfer_guard("disallow"):
        totals = [total(batch) for batch in loader]
    assert sum(np.asarray(totals)[:, 0]) == DATA["y"].sum()
    if flax.__version__ == "0.11.2" and not hasattr(jax, "device_put_sharded"):
        return  # Colab's pair, on which Flax's own function fails
    first = loader.peek()
    assert_same(next(flax.jax_utils.prefetch_to_device(loader.stream(3), 2)), first)


@pytest.mark.parametrize("mapped", ["pmap", "shard_map"])
@pytest.mark.devices(8)
def test_each_device_can_batch_its_own_data(mapped):
    keys, data = jax.random.split(KEY, 4), DATA["y"].reshape(4, 10)
    samplers = (
        jb.Epochs(10, 4, remainder="wrap"),
        jb.Poisson(10, 1, max_size=2),
        jb.Weighted([1] * 10, 2),
    )

    def own(key, rows):
        scanned = [jb.scan(lambda c, b: (c, b), None, key, rows, s, steps=3)[1] for s in samplers]
        return scanned, jb.batch_at(key, rows, 5, 3, transform=lambda key, x: -x)

    if mapped == "pmap":
        actual = jax.pmap(own)(keys, data)
    else:
        spec = {"mesh": mesh("A"), "in_specs": jax.P("data"), "out_specs": jax.P("data")}
        stacked = lambda k, x: jax.tree.map(lambda y: y[None], own(k[0], x[0]))  # noqa: E731
        actual = jax.jit(jax.shard_map(stacked, **spec))(keys, data)
    assert_same(actual, stack(map(own, keys, data)))


@pytest.mark.parametrize("kinds", ["E", "A"])
@pytest.mark.devices(8)
def test_data_sharded_by_uneven_rows_is_never_gathered_whole(kinds):
    rows = named(mesh(kinds, (8,)), "data")
    x = np.arange(10_001 * 16, dtype=np.float32).reshape(-1, 16)
    data = jb.shard_data(x, rows)
    assert {shard.data.shape for shard in jax.tree.leaves(data)[0].addressable_shards} == {
        (1251, 16)
    }

    def run(data):
        return jb.scan(lambda c, b: (c, b), None, KEY, data, 16, steps=2, sharding=rows)[1]

    program = jax.jit(run).lower(data).compile()
    assert program.memory_analysis().temp_size_in_bytes < x.nbytes / 50
    assert not re.search(r"\[10008,", program.as_text())
    assert_same(program(data), jb.epoch_batches(KEY, x, 16)[:2])


@pytest.mark.devices(8)
def test_a_batch_that_does_not_divide_is_refused_at_the_call():
    sharding = named(mesh("E"), "data")
    for call in jb.Loader, jb.epoch_batches:
        with pytest.raises(ValueError, match=r"\b10\b.*divide.* 4\b.* 8 or 12"):
            call(KEY, DATA, 10, sharding=sharding)
    with pytest.raises(ValueError, match=r'\b2\b.*divide.*remainder="pad"'):
        jb.Loader(KEY, np.ones(10), 8, remainder="keep", sharding=sharding)
    with pytest.raises(ValueError, match="8 or 16"):
        jb.shard(np.ones(10), jb.PerDevice())
    with pytest.raises(ValueError, match=r"[Aa]xis 1.*batch\['x'\].* 3\b"):
        jb.Loader(KEY, {"x": np.ones((8, 3))}, 4, sharding=named(mesh("EE"), "data", "model"))


@pytest.mark.parametrize(
    ("sharding", "error", "message"),
    [
        (jax.P("data"), TypeError, "NamedSharding"),
        (jb.PerDevice, TypeError, r"PerDevice\(\).*whole batch"),
        ({"z": jax.devices()[0]}, ValueError, "prefix"),
    ],
)
def test_what_is_not_a_sharding_is_refused(sharding, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(KEY, DATA, 8, sharding=sharding)


def test_unshard_undoes_per_device():
    assert_same(jb.unshard(jb.shard(DATA, jb.PerDevice())), DATA)
    with pytest.raises(ValueError, match="PerDevice"):
        jb.unshard(jnp.ones(8))
