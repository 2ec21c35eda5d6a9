"""`Masked` and `masked_mean`, in NumPy and in JAX."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb

VALUES = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
MASK = np.array([True, False, True, False])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("axis", [None, 0, (0, 1), (0, -1)])
def test_equals_the_mean_of_the_real_rows(convert, axis):
    poisoned = np.where(MASK[:, None, None], VALUES, np.nan)
    mean = jb.masked_mean(convert(poisoned), convert(MASK), axis)
    np.testing.assert_allclose(mean, VALUES[MASK].mean(axis), rtol=1e-6)


def test_nothing_real_gives_zero_and_a_zero_gradient():
    value, gradient = jax.value_and_grad(jb.masked_mean)(VALUES, np.zeros(4, bool))
    assert value == 0
    assert not gradient.any()


def test_booleans_and_low_precision_are_counted_exactly():
    assert jb.masked_mean(jnp.array([True, False, False, True]), MASK) == 0.5
    mean = jb.masked_mean(jnp.full(70_000, 3, jnp.float16), jnp.ones(70_000, bool))
    chex.assert_type(mean, jnp.float16)
    assert mean == 3


def test_masks_that_do_not_line_up_are_refused():
    with pytest.raises(ValueError, match="already averaged"):
        jb.masked_mean(jnp.float32(1), MASK)
    with pytest.raises(TypeError, match="boolean"):
        jb.masked_mean(VALUES, MASK * 0.5)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_filling_and_padding_on_the_left(run):
    data = np.arange(12, dtype=np.int32).reshape(2, 3, 2)
    padded = jb.Masked({"x": data}, np.array([[True, True, False], [True, False, False]]))
    filled = run(lambda padded: padded.filled(-100))(padded)["x"]
    chex.assert_trees_all_equal_shapes_and_dtypes(filled, data)
    assert filled[..., 0].tolist() == [[0, 2, -100], [6, -100, -100]]
    left = run(jb.Masked.left_padded)(padded)
    chex.assert_trees_all_equal_shapes_and_dtypes(left, padded)
    assert left.mask.tolist() == [[False, True, True], [False, False, True]]
    assert left.data["x"][left.mask].tolist() == data[padded.mask].tolist()


def test_a_fill_that_the_dtype_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="-100.* uint16"):
        jb.Masked(np.ones(2, np.uint16), np.array([True, False])).filled(-100)
