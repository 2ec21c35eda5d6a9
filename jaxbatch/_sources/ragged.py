"""Sequences of different lengths, stored end to end."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import Array, is_traced, offsets_of, pick
from jaxbatch._core.masked import Masked
from jaxbatch._reading.cache import Extents
from jaxbatch._reading.index import Index, Runs, consecutive, table_on_device
from jaxbatch._reading.padding import mask_of, value_type
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans, spans_of
from jaxbatch._reading.spec import Spec
from jaxbatch._sources.composite import TABLES_FIX, Composite
from jaxbatch._sources.values import as_values, list_as_array, refuse_dict
from jaxbatch._sources.view import View, join_rows, select_rows, view_rows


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

    children, tables, static = ("values",), ("offsets",), ("longest", "_keeps_longest")
    _keeps_longest = False
    """Whether a part of it is padded to `longest` too, and not to its own longest sequence."""
    _parts: tuple[int, ...] = ()

    def __init__(self, values: Any, offsets: Any, *, longest: int | None = None) -> None:
        self.values: Any = list_as_array(values, "values")
        self.store = as_values(self.values, "values")
        if is_traced(offsets):
            if longest is None:
                raise TypeError("Traced offsets need longest=. Or build the Ragged outside jit.")
            self.offsets, self.longest = offsets, checks.integer("longest", longest, low=0)
            return
        on_device = self.store.spec.place == "device"
        limit = checks.LIMIT if on_device else 2**62
        self.offsets = _checked_offsets(checks.counts("offsets", offsets, limit), len(self.store))
        least = int(self.lengths.max(initial=0))
        self.longest = checks.integer("longest", least if longest is None else longest, low=least)
        self.seal()
        if on_device:
            self.offsets = table_on_device(self.offsets)

    @classmethod
    def from_list(cls, sequences: Iterable[Any]) -> "Ragged":
        """Join sequences, which may be empty and may have trailing feature axes, on the host."""
        if isinstance(sequences, Mapping):
            refuse_dict(sequences, "sequences")
        arrays, names = [], []
        for i, sequence in enumerate(sequences):
            names.append(name := f"sequences[{i}]")
            arrays.append(array := dtypes.to_numpy(sequence, name))
            dtypes.check_numeric(array.dtype, name)
            if not array.ndim:
                raise ValueError(f"{name} is the scalar {array}. Pass a list of sequences.")
        filled = [array for array in arrays if len(array)]
        if filled:
            value_type(arrays, names, dtypes.x64_enabled())
        values = np.concatenate(filled or [np.zeros(0, np.int32)])
        return cls(values, offsets_of(np.array([len(x) for x in arrays], np.int64)))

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
        return cls(array[np.arange(array.shape[1]) < counts[:, None]], offsets_of(counts))

    def truncate(self, length: int) -> "Ragged":
        """A view of the first `length` entries of each sequence. Nothing is read or copied.

        Examples:
            >>> jb.Ragged.from_list([[5, 6, 7], [8]]).truncate(2)[0]
            array([5, 6])
        """
        length = checks.integer("length", length, low=0)
        starts = checks.concrete("The offsets of a Ragged", self.offsets)[:-1].astype(np.int64)
        offsets = offsets_of(np.minimum(self.lengths, length))
        values = View([self.store], Runs(starts, offsets), int(offsets[-1]))
        cut = Ragged(values, offsets, longest=min(self.longest, length))
        cut._keeps_longest = self._keeps_longest
        return cut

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
        # The constructor sets this itself. We get here after `jax.tree.map` or the like, which
        # may have changed the offsets.
        store = as_values(self.values, "values")
        self._check_offsets(len(store))
        return store

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def describe(self) -> Spec:
        store = self.store.spec
        row = store.row.padded(self.longest)
        if (chunks := store.chunks) and chunks.edges is not None:
            # A sequence belongs to the chunk in which it starts.
            ends = np.asarray(self.offsets)[np.searchsorted(self.offsets, chunks.edges)]
            chunks = chunks._replace(
                is_shared=chunks.is_shared or bool((ends != chunks.edges).any())
            )
            chunks = chunks.renumbered(
                lambda x: np.r_[0, np.searchsorted(self.offsets, x[:-1]), len(self)]
            )
        return Spec(row, store.place, chunks, {"": self.longest}, parts=self._parts)

    def read(self, request: Request) -> Masked:
        rows, width = request.rows, request.lengths.get("", self.longest)
        on_device = isinstance(rows, jax.Array)
        offsets, dtype = (self.offsets, np.int32) if on_device else (np.asarray(self.offsets), int)
        starts, ends = (pick(offsets, at).astype(dtype) for at in (rows, rows + 1))
        values = self.store.spans(starts, ends - starts, width, request.cache)
        return Masked(values, mask_of(ends - starts, width))

    def examples(self, request: Request) -> list[np.ndarray]:
        lengths = self.lengths[request.rows]
        padded = self.read(request._replace(lengths={"": int(lengths.max(initial=0))})).data
        return [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]

    def extents(self, spans: Spans) -> Iterator[Extents]:
        starts, stops = np.take(self.offsets, [spans[:, 0], spans[:, 0] + spans[:, 1]])
        return self.store.extents(spans_of(starts, stops - starts, 0)[stops > starts])

    def inner(self) -> Sequence[Source]:
        return [self.store]

    def select(self, index: Index, size: int) -> "Ragged":
        return self._chosen(index, size, select_rows)

    def view(self, index: Index, size: int) -> "Ragged":
        return self._chosen(index, size, view_rows)

    def _stretch(self, start: int, size: int, at_most: int) -> "Ragged":
        """A view of consecutive rows. If their lengths are traced, `at_most` is its longest."""
        if is_traced(self.offsets):
            offsets = self.offsets[start : start + size + 1]
            return Ragged(self.values, offsets, longest=at_most)
        offsets = np.asarray(self.offsets)[start : start + size + 1]
        total = int(offsets[-1] - offsets[0])
        return Ragged(
            View([self.store], consecutive(offsets[0], total), total), offsets - offsets[0]
        )

    def _chosen(self, index: Index, size: int, choose: Callable[..., Source]) -> "Ragged":
        if is_traced(self.offsets, index):
            raise ValueError(
                "The sizes of a Ragged's parts depend on its rows. Cut it outside jit."
            )
        rows = jax.device_get(index)(np.arange(size))
        offsets = offsets_of(np.asarray(self.lengths)[rows])
        runs = Runs(np.asarray(self.offsets)[rows].astype(np.int64), offsets)
        return _made_from([self], choose(self.store, runs, int(offsets[-1])).as_leaf(), offsets)

    def join(self, parts: Sequence[Any], names: Sequence[str]) -> "Ragged":
        values = join_rows([part.store for part in parts], names).as_leaf()
        joined = _made_from(parts, values, offsets_of(np.concatenate([x.lengths for x in parts])))
        if isinstance(values, View):
            joined._parts = tuple(map(len, parts))
        return joined

    def stored(self) -> Source:
        return self.store

    def over(self, values: Any, place_table: Callable[[Any], Array]) -> Any:
        return self.rebuilt(values, place_table)

    def __getitem__(self, index: Any) -> Any:
        """One sequence without padding, or several as a `Masked`."""
        taken = super().__getitem__(index)
        return taken.data[: int(taken.mask.sum())] if taken.mask.ndim == 1 else taken

    def _check_offsets(self, total: int) -> None:
        dtype = self.offsets.dtype
        is_sound = dtype.kind in "iu" and np.iinfo(dtype).max >= min(total, checks.LIMIT)
        if is_sound and not is_traced(self.offsets):
            offsets = jax.device_get(self.offsets).astype(np.int64)
            lengths = np.diff(offsets)
            is_sound = offsets[0] == 0 and offsets[-1] == total
            is_sound &= 0 <= lengths.min(initial=0) <= lengths.max(initial=0) <= self.longest
        if not is_sound:
            raise ValueError(f"The offsets of a Ragged no longer fit its values. {TABLES_FIX}")
        if self.tables_were_changed():
            warnings.warn(f"The offsets of a Ragged were changed. {TABLES_FIX}", stacklevel=1)


def _made_from(sources: Sequence[Ragged], values: Any, offsets: np.ndarray) -> Ragged:
    ragged = Ragged(values, offsets)
    if kept := [source.longest for source in sources if source._keeps_longest]:
        ragged.longest, ragged._keeps_longest = max(ragged.longest, *kept), True
    return ragged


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
