"""What every sampler has to keep."""

import json
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.samplers import Selection
from tests.helpers import KEY
from tests.reference import real_rows
from tests.samplers.cases import SAMPLERS, Backwards, N

every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
ROWS = np.arange(N, dtype=np.int32)


def record(_, batch):
    """Return the real rows of a batch of any size, padded with -1."""
    rows = batch
    if isinstance(batch, jb.Masked):
        rows = jnp.where(batch.mask, batch.data, -1)
    return None, jnp.pad(rows, (0, 40 - len(rows)), constant_values=-1)


@every_sampler
def test_jax_equals_numpy_at_the_first_and_the_last_steps(sampler):
    run = jax.jit(lambda key, data, s, at: jb.scan(record, None, key, data, s, start=at, steps=12))
    for start in 0, 2**31 - 12:
        for step, rows in enumerate(np.asarray(run(KEY, ROWS, sampler, start)[1]), start):
            assert rows[rows >= 0].tolist() == real_rows(jb.batch_at(KEY, ROWS, sampler, step))


@every_sampler
def test_batches_have_a_declared_shape_and_valid_rows_that_cover_the_data(sampler):
    seen = set()
    for batch in jb.Loader(KEY, ROWS, sampler).stream(sampler.num_steps(25)):
        assert isinstance(batch, jb.Masked) == sampler.masked
        chex.assert_shape(jax.tree.leaves(batch), ({shape.size for shape in sampler.shapes},))
        seen.update(real_rows(batch))
    assert seen == set(range(N))


@every_sampler
def test_resumes_exactly_after_every_step(sampler):
    loader = jb.Loader(KEY, ROWS, sampler)
    states = []
    batches = []
    for epoch in range(3):
        for batch in loader:
            batches.append((epoch, real_rows(batch)))
            states.append(json.dumps(loader.get_state()))
    assert len(batches) == sampler.num_steps(3)
    for done, state in enumerate(states, 1):
        resumed = jb.Loader(KEY, ROWS, sampler)
        resumed.set_state(json.loads(state))
        rest = [(e, real_rows(batch)) for e in range(resumed.epoch, 3) for batch in resumed]
        assert rest == batches[done:]


@every_sampler
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_scan_traces_the_step_once_for_each_size(sampler, place):
    sizes = {shape.size for shape in sampler.shapes}
    traced_sizes = set()
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=len(sizes))
    def count(total, batch):
        traced_sizes.add(len(jax.tree.leaves(batch)[0]))
        return total + 1, None

    total, _ = jb.scan(count, 0, KEY, place(ROWS), sampler, epochs=3)
    assert total == sampler.num_steps(3)
    assert traced_sizes == sizes


@every_sampler
def test_is_immutable_and_survives_copying(sampler):
    with pytest.raises(AttributeError, match="immutable"):
        sampler.num_examples = 3
    expected = jb.indices_at(KEY, N, sampler, 9)
    for copy in pickle.loads(pickle.dumps(sampler)), jax.device_put(sampler):
        chex.assert_trees_all_equal(jb.indices_at(KEY, N, copy, 9), expected)
        assert jb.Loader(KEY, ROWS, copy).get_state() == jb.Loader(KEY, ROWS, sampler).get_state()


@every_sampler
def test_another_key_gives_other_rows(sampler):
    def rows(key):
        return [real_rows(jb.indices_at(key, N, sampler, step)) for step in range(3)]

    assert rows(KEY) != rows(jax.random.key(8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: Selection(rows + N), "out of range"),
        (lambda rows: Selection(rows[:, 1:]), "select must give"),
        (lambda rows: Selection(rows, rows > 0), "select must give"),
    ],
)
def test_a_sampler_that_breaks_the_protocol_is_told_so(change, message):
    class Broken(Backwards):
        def select(self, rng, steps):
            return change(super().select(rng, steps).rows)

    with pytest.raises(ValueError, match=message):
        jb.batch_at(KEY, ROWS, Broken(N, 8), 0)
