"""Checks of the user's plain arguments, such as sizes, steps, weights and indices.

A public function calls these first, with the argument's `name`. Most return the value in the one
form that the rest of the package expects. Each error gives the argument, the value received and the
fix. The data itself is checked by `dtypes`.
"""

import inspect
import math
import numbers
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, is_traced

LIMIT = 2**31 - 1
"""The largest number of examples, batch size and step."""

_MAX_WORKERS = 1024


def integer(name: str, value: Any, low: int = 1, high: int = LIMIT) -> int:
    """Return `value` as an `int`, which has to be from `low` to `high`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} decides a shape, so it cannot be traced. Pass a Python int, or list it in "
            "jit's static_argnames."
        )
    if isinstance(value, bool):
        raise _not_an_integer(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        raise _not_an_integer(name, value) from None
    if number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}.")
    if number > high:
        raise ValueError(f"{name} must be at most {high:,}, got {number}.")
    return number


def _not_an_integer(name: str, value: Any) -> TypeError:
    fix = "pass an int"
    if isinstance(value, float):
        fix = "use // or int()"
    return TypeError(f"{name} must be an integer, got {_short_repr(value)}; {fix}.")


def workers(count: Any, processes: Any) -> int:
    """Check the arguments `workers` and `processes`, and return the number of workers."""
    if processes not in (False, True):
        raise TypeError(
            f"processes must be True or False. Pass workers={processes!r}, processes=True."
        )
    if count is None:
        return 1
    count = integer("workers", count, low=0, high=_MAX_WORKERS)
    return max(count, 1)


def counter(name: str, value: Any) -> Array | int:
    """Return a step or an epoch as an `int`, or as a uint32 scalar if it is traced."""
    if not isinstance(value, jax.core.Tracer):
        return integer(name, value, low=0)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be one integer, got {value.dtype}{list(value.shape)}. "
            "Use jax.vmap for several."
        )
    return value.astype(np.uint32)


def exact(name: str, value: Any) -> Fraction:
    """Return the fraction that the user wrote: 0.29 is 29/100, and 1/3 is a third.

    The float itself is only near that fraction, so that `int(0.29 * 100)` is 28.
    """
    if isinstance(value, jax.Array | np.ndarray) and not value.shape:
        value = concrete(name, value)[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {_short_repr(value)}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")

    # A float prints as the shortest decimal that gives it back, which recovers 0.29.
    decimal = Fraction(str(value))
    # A third has no such decimal. But it agrees with one in all the 15 digits that a float holds.
    simple = decimal.limit_denominator(10**6)
    if abs(simple - decimal) <= abs(decimal) / 10**15:
        return simple
    return decimal


def scalar_of(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Return `value` as a scalar of `dtype`. Only a float may be rounded, and not to 0 or inf."""
    given = concrete(name, value)
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)

    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if given.ndim:
        fits = False
    elif is_float:
        fits = np.isfinite(cast) == np.isfinite(given) and (cast == 0) == (given == 0)
    else:
        fits = cast == given
    if not fits:
        raise ValueError(
            f"{name} is {value}, which is not one value that {dtype} can hold. Cast the data to a "
            "dtype that does, such as int32 or float32."
        )

    if given.dtype.kind in "iu" and is_float and cast.item() != given.item():
        raise ValueError(
            f"{name} is the integer {value}, which {dtype} rounds to {cast.item()}. Write it as a "
            "float to allow that."
        )
    return cast


def choice(name: str, value: Any, options: Sequence[str | None]) -> None:
    """Raise unless `value` is one of the `options`."""
    has_right_type = isinstance(value, str | None)
    if has_right_type and value in options:
        return
    listed = ", ".join(repr(option) for option in options)
    message = f"{name} must be one of {listed}; got {value!r}."
    if has_right_type:
        raise ValueError(message)
    raise TypeError(message)


def function(name: str, value: Any, *parameters: str) -> None:
    """Raise unless `value` can be called with one positional argument for each of `parameters`."""
    rule = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(value):
        raise TypeError(f"{rule}, got {_short_repr(value)}.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # A compiled function may have no signature to check.
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TypeError(f"{rule}, but its arguments are {signature}.") from None


def concrete(name: str, value: Any) -> np.ndarray:
    """Return `value` as a NumPy array, fetched from its device if need be. It may not be traced."""
    if is_traced(value):
        raise TypeError(f"{name} must be concrete, but is traced. Build this outside jit.")
    if hasattr(value, "__array__") and not isinstance(value, jax.Array):
        # This may be a lazy column. That is a pytree too, which `device_get` would take apart.
        return np.asarray(value)
    return np.asarray(jax.device_get(value))


def counts(name: str, value: Any, high: int = LIMIT) -> np.ndarray:
    """Return a vector of integers from 0 to `high`, as a new int64 array."""
    array = _vector(name, value, kinds="iu", description="integers")
    _refuse_entries(name, array, array < 0, "negative")
    _refuse_entries(name, array, array > high, f"above {high:,}")
    return array.astype(np.int64)


def _refuse_entries(name: str, array: np.ndarray, is_wrong: np.ndarray, fault: str) -> None:
    if is_wrong.any():
        entry = is_wrong.argmax()
        raise ValueError(f"{name} must not be {fault}, but entry {entry} is {array[entry]}.")


def weights(value: Any) -> np.ndarray:
    """Return the argument `weights` as a float64 vector, with at least one positive entry."""
    array = _vector("weights", value, kinds="biuf", description="numbers").astype(np.float64)
    is_wrong = ~np.isfinite(array) | (array < 0)
    if is_wrong.any():
        entry = is_wrong.argmax()
        raise ValueError(
            f"weights must be finite and not negative, but entry {entry} is {array[entry]}. "
            "Use 0 to leave something out."
        )
    if not array.any():
        raise ValueError("weights are all zero or empty. At least one must be positive.")
    return array


def indices(name: str, value: Any, size: int) -> Array:
    """Return an array of indices into `range(size)`. Traced ones are clipped, and not checked."""
    if is_traced(value):
        traced = jnp.asarray(value)
        _require_integer_indices(name, value, traced)
        last = min(size - 1, jnp.iinfo(traced.dtype).max)
        return jnp.clip(traced, 0, last).astype(np.int32)

    array = concrete(name, value)
    _require_integer_indices(name, value, array)
    if array.size and (array.min() < 0 or array.max() >= size):
        outside = array[(array < 0) | (array >= size)]
        raise ValueError(
            f"{name} must be from 0 to {size - 1}, got {outside[0]}, which is out of range."
        )
    if size > LIMIT:
        return array.astype(np.int64, copy=False)
    return array.astype(np.int32, copy=False)


def _require_integer_indices(name: str, value: Any, array: Array) -> None:
    if array.dtype.kind in "iu" or not array.size:  # NumPy takes an empty list for floats.
        return
    if isinstance(value, str):
        fix = f"a row's number, and then the field's name, as in data[0][{value!r}]"
    elif array.dtype == bool:
        fix = "np.flatnonzero(mask)"
    else:
        fix = f"{name}.astype(int)"
    raise TypeError(f"{name} must be integers, got {array.dtype}; use {fix}.")


def _vector(name: str, value: Any, *, kinds: str, description: str) -> np.ndarray:
    """Return `value` as a NumPy vector, whose `dtype.kind` has to be among `kinds`."""
    array = concrete(name, value)
    kind = array.dtype.kind
    if jnp.issubdtype(array.dtype, jnp.floating):
        kind = "f"  # NumPy's own kind for bfloat16 is "V".
    if array.size and kind not in kinds:
        raise TypeError(f"{name} must be {description}, got {array.dtype}: {_short_repr(value)}.")
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be a flat sequence of {description}, got shape {array.shape}."
        )
    return array


def _short_repr(value: Any) -> str:
    text = repr(value)
    if len(text) > 60:
        return f"a value of type {type(value).__name__}"
    return text
