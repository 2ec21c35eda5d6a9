"""`Uniform` draws rows with replacement from the part of a buffer that has been filled."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, ceil_div, is_traced
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, require_key, slot_numbers


class Uniform(Sampler):
    """Fills every slot independently, with one of the first `filled` rows.

    It serves a replay buffer, in a Python loop or inside your own `lax.scan`, and any other
    sampling with replacement. An epoch is `ceil(n / batch_size)` steps, whatever `filled` is.

    Args:
        data: The whole buffer, or its number of rows.
        batch_size: The size over all devices and hosts.
        filled: How many rows may be drawn; all of them by default. A new value compiles nothing,
            and a saved state does not hold it. A concrete value has to be from 1 to the number of
            rows. A traced value is clamped to that range.

    Examples:
        >>> buffer = np.array([7, 0, 0, 0])
        >>> jb.batch_at(jax.random.key(0), buffer, jb.Uniform(buffer, 3, filled=1), step=0)
        array([7, 7, 7])
    """

    tables = ("filled",)

    def __init__(
        self, data: PyTree | int, batch_size: int, *, filled: Array | int | None = None
    ) -> None:
        self.num_examples = count_examples(data)
        self.batch_size = checks.integer("batch_size", batch_size)
        self.shapes = (Shape(self.batch_size),)
        self.steps_per_epoch = ceil_div(self.num_examples, self.batch_size)
        self.filled = _read_filled(filled, self.num_examples)

    def select(self, rng: Rng, steps: Array) -> Selection:
        slots = slot_numbers(steps, self.batch_size)
        return Selection(rng.fold(steps).fold(slots).below(self.filled))

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        require_key(self, keyed)

    def fingerprint(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size}


def _read_filled(filled: Any, size: int) -> Array:
    """Return the argument `filled` as an int32 scalar from 1 to `size`."""
    if filled is None:
        filled = size
    if is_traced(filled):
        checks.counter("filled", filled)
        # The limit has to fit the dtype, and the dtype cannot be narrowed before the clamp.
        highest = min(size, jnp.iinfo(filled.dtype).max)
        return jnp.clip(filled, 1, highest).astype(np.int32)

    count = checks.integer("filled", filled, low=-(2**63), high=2**64)
    if not 1 <= count <= size:
        raise ValueError(
            f"filled must be from 1 to the buffer's {size:,} rows, got {count:,}. Add a row before "
            "the first draw. For a buffer that wraps round, pass min(count, capacity)."
        )
    return np.asarray(count, np.int32)
