import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, stack
from tests.samplers.cases import SAMPLERS, N

DATA = {"x": np.arange(20, dtype=np.float32).reshape(10, 2), "y": (np.arange(10, dtype=np.int32),)}


def noise(key, example):
    return example | {"noise": jax.random.uniform(key, dtype=np.float32)}


def test_a_table_with_take_equals_epoch_batches():
    table = jb.permutation_table(KEY, DATA, 4, epoch=3, remainder="pad")
    expected = jb.Masked(jax.tree.map(lambda x: x[np.asarray(table.data)], DATA), table.mask)
    for data in DATA, jax.device_put(DATA):
        assert_same(jb.take(data, table), expected)
        assert_same(jb.epoch_batches(KEY, data, 4, epoch=3, remainder="pad"), expected)


def test_each_leaf_stays_numpy_or_jax():
    batch = jb.batch_at(KEY, (np.arange(10), jnp.arange(10)), 4, 0)
    assert (type(batch[0]), batch[0].dtype) == (np.ndarray, np.int64)
    assert isinstance(batch[1], jax.Array)
    assert isinstance(jb.batch_at(KEY, DATA, 4, 0, transform=noise)["noise"], np.ndarray)
    assert isinstance(jb.take(DATA, [1], sharding=jax.devices()[0])["x"], jax.Array)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_take_accepts_one_row_or_none(place):
    assert_same(jb.take(place(DATA["x"]), 3), DATA["x"][3])
    chex.assert_shape(jb.take(place(DATA["x"]), []), (0, 2))


def test_vmap_over_keys_and_a_traced_epoch():
    keys, data = jax.random.split(KEY, 3), jax.device_put(DATA)

    def batches(key, epoch):
        return jb.epoch_batches(key, data, 4, epoch=epoch, transform=noise)

    expected = stack(batches(key, 2) for key in keys)
    assert_same(jax.jit(jax.vmap(batches, (0, None)))(keys, 2), expected)


def test_gradients_reach_the_rows_that_were_drawn():
    gradient = jax.grad(lambda x: jb.batch_at(KEY, x, 4, 1).sum())(jnp.zeros(10))
    assert_same(np.flatnonzero(gradient), np.sort(jb.indices_at(KEY, 10, 4, 1)))


def test_every_draw_has_its_own_transform_key_apart_from_the_users():
    def keys(epoch):
        return jb.epoch_batches(
            KEY, DATA, 5, epoch=epoch, transform=lambda key, _: jax.random.key_data(key)
        ).reshape(-1, 2)

    users = jax.random.key_data(jax.random.split(KEY, 50))
    assert len(np.unique(np.concatenate([keys(0), keys(1), users]), axis=0)) == 70


def test_transform_gets_no_key_in_order_and_cannot_unmask_empty_slots():
    def unmask(key, example):
        assert key is None
        return jb.Masked(example["x"], jnp.ones(2, bool))

    inner, mask = jb.batch_at(None, DATA, 4, 2, remainder="pad", transform=unmask)
    assert inner.mask.all(1).tolist() == inner.mask.any(1).tolist() == mask.tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jb.take(DATA, [10]), ValueError, r"\b9\b.*\b10\b"),
        (lambda: jb.take(jnp.ones(3), jnp.array([-1])), ValueError, r" -1\b"),
        (lambda: jb.take(DATA, np.ones(10, bool)), TypeError, "flatnonzero"),
        (lambda: jb.batch_at(KEY, DATA, 2, -1), ValueError, "step.*-1"),
        (lambda: jb.batch_at(KEY, DATA, 2, 2**31), ValueError, "2,147,483,647.*2,?147,?483,?648"),
        (lambda: jb.permutation_table(KEY, 10, 2, epoch=2**30), ValueError, "last step"),
        (lambda: jb.permutation_table(KEY, 10, 4, remainder="keep"), ValueError, '"pad"'),
        (lambda: jax.jit(lambda s: jb.batch_at(KEY, DATA, 2, s))(0), ValueError, "host.*argument"),
        (lambda: jax.jit(lambda b: jb.indices_at(KEY, 9, b, 0))(3), TypeError, "static_argnames"),
        (
            lambda: jax.jit(lambda e: jb.permutation_table(KEY, 9, 2, epoch=e, remainder="wrap"))(
                0
            ),
            ValueError,
            "epoch.*traced",
        ),
    ],
)
def test_mistakes_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_batch_at_gives_the_same_from_plain_arrays_as_through_sources(sampler):
    plain = {"x": np.arange(3.0 * N).reshape(N, 3), "y": jb.Masked(np.arange(N), np.ones(N, bool))}
    strided = plain | {"x": np.asfortranarray(plain["x"])}
    for step in range(6):
        assert_same(
            jb.batch_at(KEY, plain, sampler, step), jb.batch_at(KEY, strided, sampler, step)
        )


def test_a_key_in_numpy_may_be_written_to_between_calls():
    key = np.array([0, 1], np.uint32)
    jb.batch_at(key, DATA, 4, 0)
    key[1] = 2
    assert_same(jb.batch_at(key, DATA, 4, 0), jb.batch_at(jax.random.key(2), DATA, 4, 0))
