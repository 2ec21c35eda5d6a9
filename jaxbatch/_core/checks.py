"""Checks of plain arguments. Each error gives the argument, the value received and the fix."""

import inspect
import math
import numbers
import operator
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, is_traced

LIMIT = 2**31 - 1
"""The largest number of examples, batch size and step."""


def integer(name: str, value: Any, low: int = 1, high: int = LIMIT) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} decides a shape, so it cannot be traced. Pass a Python int, or list it in "
            "jit's static_argnames."
        )
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        fix = "use // or int()" if isinstance(value, float) else "pass an int"
        raise TypeError(f"{name} must be an integer, got {_brief(value)}; {fix}.")
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high:,}"
        raise ValueError(f"{name} must be {bound}, got {number}.")
    return number


def workers(count: Any, processes: Any) -> int:
    """How many workers there are, given the arguments `workers` and `processes`."""
    if processes not in (False, True):
        raise TypeError(
            f"processes must be True or False. Pass workers={processes!r}, processes=True."
        )
    return 1 if count is None else integer("workers", count, 0, 1024) or 1


def counter(name: str, value: Any) -> Array | int:
    """A step or an epoch: a checked `int`, or a traced scalar."""
    if not isinstance(value, jax.core.Tracer):
        return integer(name, value, low=0)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be one integer, got {value.dtype}{list(value.shape)}. "
            "Use jax.vmap for several."
        )
    return value.astype(np.uint32)


def exact(name: str, value: Any) -> Fraction:
    """A number as it was written: 0.29 is 29/100 and 1/3 is a third, not the nearest float."""
    if isinstance(value, jax.Array | np.ndarray) and not value.shape:
        value = concrete(name, value)[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {_brief(value)}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    written = Fraction(str(value))
    simple = written.limit_denominator(10**6)
    return simple if abs(simple - written) <= abs(written) / 10**15 else written


def scalar_of(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """`value` in `dtype`, if that holds it. A float may be rounded to another float."""
    given = concrete(name, value)
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if given.ndim or not (np.isfinite(cast) == np.isfinite(given) if is_float else cast == given):
        raise ValueError(
            f"{name} is {value}, which is not one value that {dtype} can hold. Cast the data to a "
            "dtype that does, such as int32."
        )
    if given.dtype.kind in "iu" and is_float and cast.item() != given.item():
        warnings.warn(
            f"{name} is the integer {value}, which {dtype} rounds to {cast.item()}. Write it as a "
            "float to allow that.",
            stacklevel=2,
        )
    return cast


def choice(name: str, value: Any, options: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in options:
        error = ValueError if isinstance(value, str | None) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def function(name: str, value: Any, *parameters: str) -> None:
    wanted = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(value):
        raise TypeError(f"{wanted}, got {_brief(value)}.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # compiled functions may not have one
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TypeError(f"{wanted}, but its arguments are {signature}.") from None


def concrete(name: str, value: Any) -> np.ndarray:
    if is_traced(value):
        raise TypeError(f"{name} must be concrete, but is traced. Build this outside jit.")
    # A lazy column is a pytree too, which device_get would take apart.
    is_on_host = hasattr(value, "__array__") and not isinstance(value, jax.Array)
    return np.asarray(value if is_on_host else jax.device_get(value))


def counts(name: str, value: Any, high: int = LIMIT) -> np.ndarray:
    """A vector of integers from 0 to `high`, as a new int64 array."""
    array = _vector(name, value, "iu", "integers")
    for wrong, rule in ((array < 0, "negative"), (array > high, f"above {high:,}")):
        if wrong.any():
            at = wrong.argmax()
            raise ValueError(f"{name} must not be {rule}, but entry {at} is {array[at]}.")
    return array.astype(np.int64)


def weights(value: Any) -> np.ndarray:
    array = _vector("weights", value, "biuf", "numbers").astype(np.float64)
    wrong = ~np.isfinite(array) | (array < 0)
    if wrong.any():
        at = wrong.argmax()
        raise ValueError(
            f"weights must be finite and not negative, but entry {at} is {array[at]}. "
            "Use 0 to leave something out."
        )
    if not array.any():
        raise ValueError("weights are all zero or empty. At least one must be positive.")
    return array


def indices(name: str, value: Any, size: int) -> Array:
    """Indices into `range(size)`. Traced ones cannot be checked, and are clipped."""
    array = jnp.asarray(value) if is_traced(value) else concrete(name, value)
    if array.size and array.dtype.kind not in "iu":
        fix = "np.flatnonzero(mask)" if array.dtype == bool else f"{name}.astype(int)"
        if isinstance(value, str):
            fix = f"a row's number, and then the field's name, as in data[0][{value!r}]"
        raise TypeError(f"{name} must be integers, got {array.dtype}; use {fix}.")
    if is_traced(array):
        return jnp.clip(array, 0, min(size - 1, jnp.iinfo(array.dtype).max)).astype(np.int32)
    if array.size and (array.min() < 0 or array.max() >= size):
        wrong = array[(array < 0) | (array >= size)][0]
        raise ValueError(
            f"{name} must be from 0 to {size - 1}, got {wrong}, which is out of range."
        )
    return array.astype(np.int32 if size <= LIMIT else np.int64, copy=False)


def _vector(name: str, value: Any, kinds: str, what: str) -> np.ndarray:
    array = concrete(name, value)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)  # NumPy's kind for bfloat16 is "V"
    if array.size and ("f" if is_float else array.dtype.kind) not in kinds:
        raise TypeError(f"{name} must be {what}, got {array.dtype}: {_brief(value)}.")
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat sequence of {what}, got shape {array.shape}.")
    return array


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"a value of type {type(value).__name__}"
