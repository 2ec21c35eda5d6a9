import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same

DATA = {"image": np.arange(20, dtype=np.float64), "label": np.arange(20)}


def labels(iterator, count):
    return [batch["label"].ravel().tolist() for batch in itertools.islice(iterator, count)]


def test_the_first_order_is_the_published_one():
    assert next(jb.IterateData(np.arange(10), 10)).tolist() == [0, 3, 9, 5, 1, 8, 4, 6, 2, 7]


def test_training_splits_the_key_for_every_epoch():
    iterator, key = jb.IterateData(DATA, 8, key=KEY), KEY
    assert (iterator.n, iterator.steps_per_epoch, iterator.ns) == (20, 2, 0)
    for _ in range(3):
        key, subkey = jax.random.split(key)
        table = jax.random.permutation(subkey, 20)[:16].reshape(2, 8)
        assert labels(iterator, 2) == table.tolist() == iterator.perms.tolist()
        assert (iterator.key == key, iterator.ns) == (True, 2)


def test_evaluation_repeats_in_order_and_obeys_ns_and_reset():
    iterator = jb.IterateData(DATA, 8, train=False)
    first, second = list(range(8)), list(range(8, 16))
    assert labels(iterator, 3) == [first, second, first]
    iterator.reset()
    assert labels(iterator, 2) == [first, second]
    iterator.ns = 1
    assert labels(iterator, 1) == [second]
    assert_same(iterator.key, jax.random.PRNGKey(0))


def test_leaves_keep_their_kind_and_dtype():
    batch = next(jb.IterateData(DATA | {"label": jnp.arange(20)}, 4))
    assert (type(batch["image"]), batch["image"].dtype) == (np.ndarray, np.float64)
    assert isinstance(batch["label"], jax.Array)


def test_longer_leaves_warn_and_shorter_ones_are_refused():
    with pytest.warns(UserWarning, match="30 rows"):
        iterator = jb.IterateData(DATA | {"label": np.arange(30)}, 5)
    assert labels(iterator, 9) == labels(jb.IterateData(DATA, 5), 9)
    with pytest.raises(ValueError, match="19 rows"):
        jb.IterateData(DATA | {"label": np.arange(19)}, 5)
    with pytest.raises(ValueError, match=r"batch_size.*\b20\b"):
        jb.IterateData(DATA, 21)


@pytest.mark.parametrize(
    "leaf",
    [
        jb.Records(range(30)),
        jb.Records(range(30), map=lambda _, row: {"row": row}),
        jb.Records([[row] for row in range(30)], longest=1),
        jb.Ragged.from_list([[row] for row in range(30)]),
    ],
)
def test_a_longer_leaf_that_is_no_array_gives_its_rows(leaf):
    data = {"image": np.arange(20), "label": leaf}
    for build in jb.IterateData, lambda *given: jb.create_input_iter(None, *given):
        with pytest.warns(UserWarning, match="30 rows"):
            batch = next(build(data, 8))
        values = jax.tree.leaves(batch["label"])[0]
        assert values.ravel().tolist() == batch["image"].ravel().tolist()


@pytest.mark.devices(8)
def test_prepare_data_only_reshapes():
    prepared = jb.prepare_data({"x": DATA["image"][:16]})["x"]
    chex.assert_shape(prepared, (8, 2))
    assert np.shares_memory(prepared, DATA["image"])
    with pytest.raises(ValueError, match="16 or 24"):
        jb.prepare_data(DATA)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.devices(8)
def test_create_input_iter_lays_the_same_batches_out_for_pmap(train, prefetch):
    batches = jb.create_input_iter(KEY, DATA, 8, prefetch, train=train)
    assert labels(batches, 5) == labels(jb.IterateData(DATA, 8, train, KEY), 5)
    batch = next(batches)
    with jax.transfer_guard("disallow"):
        chex.assert_shape(jax.pmap(lambda batch: batch["image"])(batch), (8, 1))


def test_dtype_casts_the_floating_leaves_alone():
    batch = next(jb.create_input_iter(KEY, DATA, 8, dtype=jnp.bfloat16))
    assert (batch["image"].dtype, batch["label"].dtype.kind) == (jnp.bfloat16, "i")


@pytest.mark.parametrize("name", ["IterateData", "prepare_data", "create_input_iter"])
def test_the_names_are_in_compat_too(name):
    assert name in jb.compat.__all__
    assert getattr(jb.compat, name) is getattr(jb, name)
