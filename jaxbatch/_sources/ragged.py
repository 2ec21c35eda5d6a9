"""Sequences of different lengths, stored end to end."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import Array, is_traced, offsets_of, pick
from jaxbatch._core.masked import Masked
from jaxbatch._reading.padding import mask_of, read_padded, value_type
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Extents, Spans, spans_of
from jaxbatch._reading.spec import Chunking, Spec
from jaxbatch._sources import arrow
from jaxbatch._sources.composite import TABLES_FIX, Composite
from jaxbatch._sources.index import Runs, consecutive, tables_on_device
from jaxbatch._sources.recognise import array_source, is_sliceable
from jaxbatch._sources.view import View, end_to_end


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

    data_field = "values"
    table_field = "offsets"
    static_fields = ("longest", "_has_fixed_width")

    _has_fixed_width = False
    """Whether a subset of it is padded to `longest` too, and not to its own longest sequence."""
    _concat_sizes: tuple[int, ...] = ()
    """The sizes of the datasets that it is a lazy `concat` of."""

    def __init__(self, values: Any, offsets: Any, *, longest: int | None = None) -> None:
        self.values: Any = list_as_array(values, "values")
        self.store = values_source(self.values, "values")
        if is_traced(offsets):
            if longest is None:
                raise TypeError("Traced offsets need longest=. Or build the Ragged outside jit.")
            self.offsets = offsets
            self.longest = checks.integer("longest", longest, low=0)
            return

        is_on_device = self.store.spec.place == "device"
        self.offsets = checks.counts("offsets", offsets, checks.LIMIT if is_on_device else 2**62)
        self.offsets.flags.writeable = False  # It is our own copy, and `lengths` depends on it.
        _check_offsets(self.offsets, len(self.store))
        actual = int(self.lengths.max(initial=0))
        self.longest = checks.integer("longest", actual if longest is None else longest, low=actual)
        self._remember_table()
        if is_on_device:
            self.offsets = tables_on_device(self.offsets)

    @classmethod
    def from_list(cls, sequences: Iterable[Any]) -> "Ragged":
        """Join sequences, which may be empty and may have trailing feature axes, on the host."""
        if isinstance(sequences, Mapping):
            _refuse_several_columns(sequences, "sequences")
        arrays = []
        names = []
        for i, sequence in enumerate(sequences):
            name = f"sequences[{i}]"
            array = dtypes.to_numpy(sequence, name)
            dtypes.check_numeric(array.dtype, name)
            if not array.ndim:
                raise ValueError(f"{name} is the scalar {array}. Pass a list of sequences.")
            arrays.append(array)
            names.append(name)

        offsets = offsets_of([len(array) for array in arrays])
        if not offsets[-1]:
            return cls(np.zeros(0, np.int32), offsets)
        value_type(arrays, names, dtypes.x64_enabled())  # It raises if they do not go together.
        return cls(np.concatenate([array for array in arrays if len(array)]), offsets)

    @classmethod
    def from_padded(cls, array: Array, lengths: Array) -> "Ragged":
        """Keep the first `lengths[i]` entries of each `array[i]`, of shape `(n, length, ...)`."""
        if not isinstance(array, jax.Array):
            array = dtypes.to_numpy(array, "array")
        if array.ndim < 2:
            raise ValueError(f"array must have shape (examples, length, ...), got {array.shape}.")
        counts = checks.counts("lengths", lengths, array.shape[1])
        if len(counts) != len(array):
            raise ValueError(f"lengths has {len(counts)} entries, for {len(array)} rows of array.")
        return cls(array[mask_of(counts, array.shape[1])], offsets_of(counts))

    def truncate(self, length: int) -> "Ragged":
        """Return a view of the first `length` entries of each sequence. Nothing is read or copied.

        Examples:
            >>> jb.Ragged.from_list([[5, 6, 7], [8]]).truncate(2)[0]
            array([5, 6])
        """
        length = checks.integer("length", length, low=0)
        starts = checks.concrete("The offsets of a Ragged", self.offsets)[:-1].astype(np.int64)
        offsets = offsets_of(np.minimum(self.lengths, length))
        values = View([self.store], Runs(starts, offsets), int(offsets[-1]))
        truncated = Ragged(values, offsets, longest=min(self.longest, length))
        truncated._has_fixed_width = self._has_fixed_width
        return truncated

    @functools.cached_property
    def lengths(self) -> Array:
        """The length of each sequence, in NumPy unless the offsets are traced."""
        if is_traced(self.offsets):
            return jnp.diff(self.offsets)
        lengths = np.diff(jax.device_get(self.offsets))
        lengths.flags.writeable = False
        return lengths

    @functools.cached_property
    def store(self) -> Source:
        # This is the source of the values. The constructor sets it itself, so we get here only
        # after `jax.tree.map` or the like, which may have changed the offsets.
        store = values_source(self.values, "values")
        if not self._offsets_fit(len(store)):
            raise ValueError(f"The offsets of a Ragged no longer fit its values. {TABLES_FIX}")
        if self._table_was_changed():
            raise ValueError(f"The offsets of a Ragged were changed. {TABLES_FIX}")
        return store

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def inner(self) -> Sequence[Source]:
        return [self.store]

    def describe(self) -> Spec:
        values = self.store.spec
        return dataclasses.replace(
            values,
            row=values.row.padded(self.longest),
            chunks=self._chunks(values.chunks),
            padded={"": self.longest},
        )

    def read(self, request: Request) -> Masked:
        rows = request.rows
        if isinstance(rows, jax.Array):
            starts = pick(self.offsets, rows).astype(np.int32)
            stops = pick(self.offsets, rows + 1).astype(np.int32)
        else:
            offsets = np.asarray(self.offsets)
            starts = offsets[rows].astype(np.int64)
            stops = offsets[rows + 1].astype(np.int64)
        lengths = stops - starts
        width = request.lengths.get("", self.longest)
        values = read_padded(self.store, starts, lengths, width, request.cache)
        return Masked(values, mask_of(lengths, width))

    def examples(self, request: Request) -> list[np.ndarray]:
        lengths = self.lengths[request.rows]
        padded, _ = self.read(request._replace(lengths={"": int(lengths.max(initial=0))}))
        return [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]

    def extents(self, spans: Spans) -> Iterator[Extents]:
        first_rows, counts, _ = spans.T
        starts = np.take(self.offsets, first_rows)
        stops = np.take(self.offsets, first_rows + counts)
        return self.store.extents(spans_of(starts, stops - starts, 0)[stops > starts])

    def _stretch(self, start: int, size: int, at_most: int) -> "Ragged":
        """Return a view of consecutive rows. If their lengths are traced, `at_most` bounds them.

        A `Mixture` uses it to show each of its samplers the sequences of that sampler's dataset.
        """
        if is_traced(self.offsets):
            return Ragged(self.values, self.offsets[start : start + size + 1], longest=at_most)
        offsets = np.asarray(self.offsets)[start : start + size + 1]
        total = int(offsets[-1] - offsets[0])
        values = View([self.store], consecutive(offsets[0], total), total)
        return Ragged(values, offsets - offsets[0])

    def _chunks(self, of_values: Chunking | None) -> Chunking | None:
        """Return the values' chunks in our rows. A sequence belongs to the one it begins in."""
        if of_values is None or of_values.edges is None:
            return of_values

        def sequences_before(edges: np.ndarray) -> np.ndarray:
            inner = np.searchsorted(self.offsets, edges[:-1])
            return np.concatenate([[0], inner, [len(self)]])

        next_starts = np.asarray(self.offsets)[np.searchsorted(self.offsets, of_values.edges)]
        crosses_edges = bool((next_starts != of_values.edges).any())
        chunks = of_values.renumbered(sequences_before)
        return chunks._replace(is_shared=chunks.is_shared or crosses_edges)

    def _offsets_fit(self, total: int) -> bool:
        dtype = self.offsets.dtype
        if dtype.kind not in "iu" or np.iinfo(dtype).max < min(total, checks.LIMIT):
            return False
        if is_traced(self.offsets):
            return True
        offsets = jax.device_get(self.offsets).astype(np.int64)
        if offsets[0] != 0 or offsets[-1] != total:
            return False
        lengths = np.diff(offsets)
        return lengths.min(initial=0) >= 0 and lengths.max(initial=0) <= self.longest


def with_fixed_width(values: Any, offsets: Any, longest: int | None) -> Ragged:
    """Return the `Ragged` for a table's column. If `longest` is given, subsets keep that width."""
    ragged = Ragged(values, offsets, longest=longest)
    ragged._has_fixed_width = longest is not None
    return ragged


def ragged_like(originals: Sequence[Ragged], values: Any, offsets: np.ndarray) -> Ragged:
    """Return a subset or a concat of some `Ragged`, which keeps any fixed width that they have."""
    ragged = Ragged(values, offsets)
    for original in originals:
        if original._has_fixed_width:
            ragged.longest = max(ragged.longest, original.longest)
            ragged._has_fixed_width = True
    return ragged


def values_source(values: Any, name: str) -> Source:
    """Return the source for an argument of `Ragged` or `Windows`, which is one numeric array."""
    _refuse_several_columns(values, name)
    if arrow.is_column(values):
        chunks, lengths, _ = arrow.decode_column(values, name, allows_nulls=False)
        if lengths is not None:
            raise TypeError(f"{name} must be one array, got a column of lists.")
        values = end_to_end(chunks)

    is_array = (
        isinstance(values, Source) or dtypes.is_pandas_or_torch(values) or is_sliceable(values)
    )
    if not is_array and hasattr(values, "__len__") and hasattr(values, "__getitem__"):
        raise TypeError(f"{name} must be one array, got a {type(values).__name__}. Use np.asarray.")
    source = array_source(values, name)
    if not source.spec.is_array:
        raise TypeError(f"{name} must be one array, got {source!r}.")
    if source.spec.place != "device":
        dtypes.check_numeric(source.dtype, name)
    return source


def list_as_array(values: Any, name: str) -> Any:
    """Return a list or a tuple as NumPy, and anything else as it is."""
    if isinstance(values, list | tuple) and not isinstance(values, Masked):
        return dtypes.to_numpy(values, name)
    return values


def _refuse_several_columns(values: Any, name: str) -> None:
    for_each = "Make one for each entry, as in {{name: Windows(x, 8) for name, x in {}.items()}}"
    if isinstance(values, Masked):
        fix = "Make one of its data and one of its mask, and pair those in a Masked"
    elif arrow.is_table(values):
        fix = for_each.format("jaxbatch.datasets.from_arrow(table)")
    elif isinstance(values, Mapping):
        fix = for_each.format("data")
    else:
        return
    raise TypeError(
        f"Ragged and Windows take one column, but {name} is a {type(values).__name__}. {fix}."
    )


def _check_offsets(offsets: np.ndarray, total: int) -> None:
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != total:
        got = f"from {offsets[0]} to {offsets[-1]}" if len(offsets) else "none"
        raise ValueError(
            f"offsets must run from 0 to the number of values, {total}; got {got}. "
            "Given lengths, pass np.cumsum([0, *lengths])."
        )
    falls = np.diff(offsets) < 0
    if falls.any():
        at = falls.argmax()
        raise ValueError(
            f"offsets must not decrease, but go from {offsets[at]} to {offsets[at + 1]}, which "
            f"gives sequence {at} a negative length."
        )
