import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbatch as jb
from tests.helpers import KEY, compilations
from tests.samplers.draws import draws


def test_slots_and_steps_are_independent_and_uniform_over_the_filled_rows():
    rows = draws(jb.Uniform(100, 2, filled=7), 40_000)
    assert rows.max() == 6
    for first, second in (rows[:, 0], rows[:, 1]), (rows[::2, 0], rows[1::2, 0]):
        assert stats.chisquare(np.bincount(7 * first + second, minlength=49)).pvalue > 1e-4


@pytest.mark.parametrize("filled", [1, 1000, 3 * 2**29, 2**31 - 1])
def test_a_row_is_the_share_of_filled_that_its_own_key_gives(filled):
    step_key = jax.random.fold_in(jax.random.fold_in(KEY, 0xBA7C0001), 5)
    expected = []
    for slot in range(16):
        high, low = jax.random.key_data(jax.random.fold_in(step_key, slot)).tolist()
        expected.append((high * 2**32 + low) * filled // 2**64)

    def rows_of(filled):
        return jb.indices_at(KEY, 2**31 - 1, jb.Uniform(2**31 - 1, 16, filled=filled), 5)

    assert rows_of(filled).tolist() == expected
    assert jax.jit(rows_of)(filled).tolist() == expected


def test_a_buffer_that_gains_a_row_in_each_step_gives_fresh_batches():
    buffer = np.arange(100_000)
    batches = [
        jb.batch_at(KEY, buffer, jb.Uniform(buffer, 128, filled=step + 1), step)
        for step in range(50_000, 50_050)
    ]
    assert len(np.unique(batches)) > 0.9 * 50 * 128  # Independent draws give 94%.


def test_a_loop_that_fills_its_buffer_draws_what_a_python_loop_does():
    def fill_and_draw(buffer, step):
        buffer = buffer.at[step % 8].set(step + 1)
        return buffer, jb.batch_at(KEY, buffer, jb.Uniform(buffer, 4, filled=step + 1), step)

    _, batches = jax.lax.scan(fill_and_draw, jnp.zeros(8, np.int32), np.arange(20, dtype=np.int32))

    buffer = np.zeros(8, np.int32)
    for step in range(20):
        buffer[step % 8] = step + 1
        sampler = jb.Uniform(buffer, 4, filled=min(step + 1, 8))
        assert batches[step].tolist() == jb.batch_at(KEY, buffer, sampler, step).tolist()
    assert batches.min() > 0


@pytest.mark.parametrize(
    ("filled", "clamped"),
    [(np.int32(0), 1), (np.int32(-5), 1), (np.uint32(2**32 - 1), 300), (np.int8(100), 100)],
)
def test_a_traced_count_is_clamped(filled, clamped):
    def rows_of(filled):
        return jb.indices_at(KEY, 300, jb.Uniform(300, 64, filled=filled), 0)

    assert jax.jit(rows_of)(filled).tolist() == rows_of(clamped).tolist()


@pytest.mark.parametrize("filled", [0, -1, 11, 2**40, np.int64(11)])
def test_a_concrete_count_outside_the_buffer_is_refused(filled):
    with pytest.raises(ValueError, match="filled must be from 1 to the buffer's 10 rows"):
        jb.Uniform(10, 4, filled=filled)


def test_a_count_has_to_be_one_integer_and_a_key_is_needed():
    for filled in 2.0, np.array([1, 2]):
        with pytest.raises(TypeError, match="filled must be an integer"):
            jb.Uniform(10, 4, filled=filled)
        with pytest.raises(TypeError, match="filled must be one integer"):
            jax.jit(lambda filled: jb.Uniform(10, 4, filled=filled))(filled)
    with pytest.raises(ValueError, match="key=None"):
        jb.indices_at(None, 10, jb.Uniform(10, 4), 0)


def test_a_new_count_compiles_nothing():
    data = jax.device_put(np.arange(100, dtype=np.int32))
    draw = jax.jit(lambda data, sampler: jb.batch_at(KEY, data, sampler, 0))

    def collect(carry, batch):
        return carry, batch

    def largest_rows(filled):
        sampler = jb.Uniform(data, 50, filled=filled)
        _, scanned = jb.scan(collect, None, KEY, data, sampler)
        batches = draw(data, sampler), scanned, jb.Loader(KEY, data, sampler).peek()
        return [np.asarray(batch).max() for batch in batches]

    largest_rows(None)
    with compilations() as compiled:
        assert largest_rows(3) == [2, 2, 2]
    assert not compiled


def test_the_count_is_no_part_of_a_state_or_of_an_epoch():
    rows = np.arange(10)
    before = jb.Loader(KEY, rows, jb.Uniform(rows, 4, filled=2), start=7)
    after = jb.Loader(KEY, rows, jb.Uniform(rows, 4, filled=9))
    after.set_state(before.get_state())
    assert (after.step, after.epoch, len(before)) == (7, 2, 3)


def test_the_advice_for_a_dataset_that_has_grown():
    records = list(range(8))
    buffer = jb.Records(records)
    loader = jb.Loader(KEY, buffer, 4)
    records += range(8, 12)
    with pytest.warns(UserWarning, match=r"Uniform\(buffer, batch_size\)"):
        list(loader)
    assert set(jb.batch_at(KEY, buffer, jb.Uniform(buffer, 200), 0).tolist()) == set(range(12))
