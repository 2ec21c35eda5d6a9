"""Sequences of different lengths, stored end to end."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _checks, _dtypes
from jaxbatch._arrays import Array, is_traced, namespace
from jaxbatch._masked import Masked
from jaxbatch._sources.arrays import DeviceArray, as_array_source, as_source
from jaxbatch._sources.base import Composite, Source


class Ragged(Composite):
    """A leaf whose row `i` is `values[offsets[i]:offsets[i + 1]]`.

    In a batch it is a `Masked` of shape `(batch, length, ...)`, zero-padded to the length of its
    bucket, or to `longest` without buckets. It is a pytree, so `jax.device_put` moves it and `jit`
    accepts it.

    Args:
        values: `(total, ...)`, in memory, memory-mapped or on a device.
        offsets: `(n + 1,)` integers that rise from 0 to `total`.
        longest: The length to pad to; that of the longest sequence by default. It is static, so
            traced offsets need it.

    Examples:
        >>> tokens = jb.Ragged.from_list([[5, 6, 7], [], [8]])
        >>> tokens.lengths
        array([3, 0, 1])
        >>> jb.take(tokens, [2, 0]).data
        array([[8, 0, 0],
               [5, 6, 7]])
    """

    children, static = ("values", "offsets"), ("longest",)

    def __init__(self, values: Array, offsets: Array, *, longest: int | None = None) -> None:
        source = as_array_source(values, "values")
        self.values = np.asarray(values) if isinstance(values, list | tuple) else values
        if is_traced(offsets):
            if longest is None:
                raise TypeError("Traced offsets need longest=. Or build the Ragged outside jit.")
            self.offsets, self.longest = offsets, _checks.integer("longest", longest, low=0)
            return
        limit = _checks.LIMIT if source.on_device else 2**62
        self.offsets = _checked_offsets(_checks.counts("offsets", offsets, limit), len(source))
        least = int(self.lengths.max(initial=0))
        self.longest = _checks.integer("longest", least if longest is None else longest, low=least)
        if source.on_device:
            with jax.ensure_compile_time_eval():
                self.offsets = jnp.asarray(self.offsets.astype(np.int32))

    @classmethod
    def from_list(cls, sequences: Iterable[Any]) -> "Ragged":
        """Join sequences, which may be empty and may have trailing feature axes, on the host."""
        arrays = [_dtypes.to_numpy(x, f"sequences[{i}]") for i, x in enumerate(sequences)]
        first = next((x for x in arrays if x.shape[:1] != (0,)), np.zeros(0, np.int32))
        for i, array in enumerate(arrays):
            if array.dtype.kind not in "biuf":
                _dtypes.check_numeric(array.dtype, f"sequences[{i}]")
            if not array.ndim:
                raise ValueError(f"sequences[{i}] is the scalar {array}. Pass a list of sequences.")
            if len(array) and array.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"sequences[{i}] has shape {array.shape}, and an earlier one {first.shape}. "
                    "Only the first axis may differ."
                )
        # An empty list is float64 to NumPy, and must not decide the dtype.
        values = np.concatenate([x for x in arrays if len(x)] or [first])
        return cls(values, offsets_of(np.array([len(x) for x in arrays], np.int64)))

    @classmethod
    def from_padded(cls, array: Array, lengths: Array) -> "Ragged":
        """Keep the first `lengths[i]` entries of each `array[i]`, of shape `(n, length, ...)`."""
        if not isinstance(array, jax.Array):
            array = _dtypes.to_numpy(array, "array")
        if array.ndim < 2:
            raise ValueError(f"array must have shape (examples, length, ...), got {array.shape}.")
        counts = _checks.counts("lengths", lengths, array.shape[1])
        if len(counts) != len(array):
            raise ValueError(f"lengths has {len(counts)} entries, for {len(array)} rows of array.")
        return cls(array[np.arange(array.shape[1]) < counts[:, None]], offsets_of(counts))

    @functools.cached_property
    def lengths(self) -> Array:
        """The length of each sequence, in NumPy unless the offsets are traced."""
        if is_traced(self.offsets):
            return jnp.diff(self.offsets)
        lengths = np.diff(jax.device_get(self.offsets))
        lengths.flags.writeable = False
        return lengths

    @property
    def _flat(self) -> Source:
        """The values, as a source."""
        return as_source(self.values, "values")

    @property
    def on_device(self) -> bool:
        return self._flat.on_device

    @property
    def in_memory(self) -> bool:
        return self._flat.in_memory

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: Array, length: int | None = None) -> Masked:
        xp, width = namespace(rows), self.longest if length is None else length
        offsets = DeviceArray(self.offsets, len(self.offsets)) if xp is jnp else self.offsets
        starts = offsets.take(rows)
        counts = offsets.take(rows + 1) - starts
        mask = xp.arange(width, dtype=np.int32)[None] < counts.astype(np.int32)[:, None]
        return Masked(self._flat.spans(starts, counts, width), mask)

    def row_bytes(self) -> int:
        return self.longest * ((self._flat.row_bytes() or 0) + 1)

    def host_arrays(self) -> list[np.ndarray]:
        return self._flat.host_arrays()

    def __getitem__(self, index: Any) -> Any:
        """One sequence without padding, or several as a `Masked`."""
        taken = super().__getitem__(index)
        return taken.data[: int(taken.mask.sum())] if taken.mask.ndim == 1 else taken


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _checked_offsets(offsets: np.ndarray, total: int) -> np.ndarray:
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != total:
        got = f"from {offsets[0]} to {offsets[-1]}" if len(offsets) else "none"
        raise ValueError(
            f"offsets must run from 0 to the number of values, {total}; got {got}. "
            "Given lengths, pass np.cumsum([0, *lengths])."
        )
    if (falls := np.diff(offsets) < 0).any():
        at = falls.argmax()
        raise ValueError(
            f"offsets must not decrease, but go from {offsets[at]} to {offsets[at + 1]}, which "
            f"gives sequence {at} a negative length."
        )
    return offsets
