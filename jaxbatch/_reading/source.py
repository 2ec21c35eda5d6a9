"""The one interface through which rows are read, whatever holds them."""

import abc
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import (
    Array,
    PyTree,
    locate,
    offsets_of,
    with_trailing_axes,
)
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.batch_arrays import BatchArrays
from jaxbatch._reading.cache import Extents, LeafCache
from jaxbatch._reading.index import Index
from jaxbatch._reading.spans import Spans, spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending, wait_for


class Request(NamedTuple):
    """Everything that a read needs."""

    rows: Array
    """Valid row numbers: JAX for a source on a device, and otherwise NumPy."""
    keys: np.ndarray | None = None
    """Two uint32 for each row, if the source is `random` and the user gave a key."""
    lengths: Mapping[str, int] = {}
    """What to pad fields to, where that is not their greatest length."""
    cache: LeafCache | None = None
    x64: bool = False
    """The setting of whoever asked. The thread or process that reads may have another."""
    stays: bool = False
    """Whether the batch stays on the host, where the strings of records are Python's own."""
    batch_arrays: BatchArrays | None = None
    """Where the records of one batch are copied to, as they are read."""

    def flat(self) -> "Request":
        keys = None if self.keys is None else self.keys.reshape(-1, 2)
        return self._replace(rows=self.rows.ravel(), keys=keys)

    def only(self, slots: Any) -> "Request":
        """The request for some of these rows."""
        keys = None if self.keys is None else self.keys[slots]
        return self._replace(rows=self.rows[slots], keys=keys)


class LeafError(ValueError):
    """A fault in the data. `naming` puts the name of the leaf in front of its message."""


class Source(abc.ABC):
    """A leaf of a dataset: a length, a `spec`, and rows that can be read in any order.

    A source on a device is read inside a compiled program. Any other makes no JAX call, may be
    read from several threads, and can be pickled. One whose rows are arrays also gives `spans`.
    """

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def describe(self) -> Spec: ...

    @abc.abstractmethod
    def read(self, request: Request) -> PyTree:
        """New arrays that hold a vector of rows."""

    @functools.cached_property
    def spec(self) -> Spec:
        return self.describe()

    def read_shaped(self, request: Request) -> PyTree:
        """`read`, for rows of any shape, whose last axis is a batch."""
        rows = request.rows
        if self.spec.place == "device":

            def read(rows: Array) -> PyTree:
                return self.read(request._replace(rows=rows))

            for _ in rows.shape[1:]:
                read = jax.vmap(read)
            return read(rows) if rows.ndim else jax.tree.map(lambda x: x[0], read(rows[None]))
        if rows.ndim == 1:
            return self.read(request)
        taken = self.read(request.flat())
        return jax.tree.map(lambda x: x.reshape(rows.shape + x.shape[1:])[()], taken)

    def spans(self, starts: Array, counts: Array, width: int, cache: LeafCache | None) -> Array:
        """`counts[i]` consecutive rows from each `starts[i]`, zero-padded to `width`."""
        if self.spec.place == "device":
            return self.gather_spans(starts, counts, width)
        row = self.spec.row
        out = aligned_empty((len(starts) * width, *row.shape), row.dtype)
        if (counts < width).any():
            out[...] = 0
        spans = spans_of(starts, counts, np.arange(len(starts)) * width)
        wait_for(self.copy_spans(spans[counts > 0], out, cache))
        return out.reshape(len(starts), width, *row.shape)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        """Copy each span into `out`. Storage overrides it with a quicker way than row by row."""
        starts, counts, at = spans.T
        before = offsets_of(counts)
        for numbers in _pieces(self, before[-1]):
            span = locate(before, numbers)
            within = numbers - before[span]
            out[at[span] + within] = self.read(Request(starts[span] + within, cache=cache))
        return []

    def gather_spans(self, starts: Array, counts: Array, width: int) -> Array:
        """`spans`, as one gather."""
        xp, row = starts.__array_namespace__(), self.spec.row
        within = xp.arange(width, dtype=starts.dtype)[None]
        real = within < counts[:, None]
        if not len(self):
            return xp.zeros(real.shape + row.shape, row.dtype)
        values = self.read_shaped(Request(xp.where(real, starts[:, None] + within, 0)))
        return xp.where(with_trailing_axes(real, values), values, xp.zeros((), values.dtype))

    def resolve(self, rows: Array) -> tuple["Source", Array]:
        """A source and rows of it that give the same, with all the arithmetic on `rows` done."""
        return self, rows

    def examples(self, request: Request) -> list[Any]:
        """Each row by itself, as indexing gives it."""
        leaves, structure = jax.tree.flatten(self.read(request))
        return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]

    def inner(self) -> Sequence["Source"]:
        """The sources that this one reads from."""
        return ()

    def stores(self) -> Iterator["Source"]:
        """The sources at the bottom of this one, which read from no other."""
        if not (inner := self.inner()):
            yield self
        for source in inner:
            yield from source.stores()

    def extents(self, spans: Spans) -> Iterator[Extents]:
        """The ranges of remote stores that hold some spans of rows, where a span has just one."""
        return iter(())

    def is_in_memory(self) -> bool:
        """Whether a read would only copy memory now. For a file, that changes with its caching."""
        if self.spec.place == "memory":
            return True
        return bool(inner := self.inner()) and all(source.is_in_memory() for source in inner)

    def runs_user_code(self) -> bool:
        """Whether a read enters the user's code or handles, which need not be safe for threads."""
        return any(source.runs_user_code() for source in self.inner())

    def arrays_in_memory(self) -> list[np.ndarray]:
        """The values that are in host memory, for checking them ahead of use."""
        return [array for source in self.inner() for array in source.arrays_in_memory()]

    def gaps(self) -> np.ndarray:
        """The rows before which a view has left out some of what it is a view of."""
        return np.zeros(0, np.int64)

    def as_leaf(self) -> Any:
        """What the user is given for it. A source that only wraps an array gives the array."""
        return self

    def select(self, index: Index, size: int) -> "Source | None":
        """The source of `size` chosen rows, which may be a copy; or `None` if a view serves."""
        return None

    def view(self, index: Index, size: int) -> "Source | None":
        """The same with no copy of the values, or `None` if a plain view serves."""
        return None

    def join(self, parts: Sequence["Source"], names: Sequence[str]) -> "Source | None":
        """`parts` end to end, of which this is the first; or `None` if a plain view serves."""
        return None

    def stored(self) -> "Source":
        """The one array that holds its values."""
        return self

    def over(self, values: Any, place_table: Callable[[Any], Array]) -> Any:
        """The same rows, with `values` in place of `stored()`, and its tables placed anew."""
        return values

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._array_row().shape)

    @property
    def dtype(self) -> np.dtype:
        return self._array_row().dtype

    def __getitem__(self, index: Any) -> PyTree:
        """Rows by number, slice or array of numbers."""
        if isinstance(index, slice) and self.spec.is_array and self.spec.place != "device":
            with naming(repr(self)):
                return self._read_range(range(len(self))[index])
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        elif isinstance(index, int | np.integer):
            index = range(len(self))[index]
        elif isinstance(index, tuple):
            advice = (
                f"{self!r} is indexed by rows alone, got {index}. Read the rows first, as in "
                "x[3][1] or x[:100][:, 0]. For several rows, pass a list."
            )
            if any(x is ... or isinstance(x, slice) for x in index):
                raise TypeError(advice)
            warnings.warn(advice, stacklevel=2)
        rows = checks.indices("indices", index, len(self))
        rows = jax.numpy.asarray(rows) if self.spec.place == "device" else rows
        with naming(repr(self)):
            return self.read_shaped(Request(rows, x64=dtypes.x64_enabled()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.spec.is_array:
            raise TypeError(f"{self!r} is not one array. Use jaxbatch.take to read rows of it.")
        return np.asarray(self[:], dtype)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | str | np.generic):
            warnings.warn(
                f"{self!r} is lazy, so it never equals {other!r:.40}. To compare its values, read "
                "them first: x[:] == value.",
                stacklevel=2,
            )
        return NotImplemented

    __hash__ = object.__hash__

    def _read_range(self, rows: range) -> np.ndarray:
        if rows.step != 1 or not rows:
            return read_all(self, len(rows), lambda i: rows.start + rows.step * i)
        out = np.empty((len(rows), *self.spec.row.shape), self.dtype)
        wait_for(self.copy_spans(spans_of([rows.start], len(rows), 0), out, None))
        return out

    def _array_row(self) -> RowType:
        if not self.spec.is_array:
            raise AttributeError(f"The rows of {self!r} are not plain arrays of one shape.")
        return self.spec.row

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"

    def __str__(self) -> str:
        """JAX prints this when it refuses a source that is no pytree, so it gives the way round."""
        if jax.tree_util.all_leaves([self]) and self.spec.is_array:
            return f"{self!r}, which jaxbatch.shard_data(data, device) puts on a device"
        return repr(self)


def read_all(source: Source, size: int, index: Callable[[Array], Array]) -> np.ndarray:
    """The rows `index(range(size))`, as one array."""
    out = np.empty((size, *source.spec.row.shape), source.dtype)
    for numbers in _pieces(source, size):
        out[numbers[0] : numbers[-1] + 1] = source.read(Request(index(numbers)))
    return out


def _pieces(source: Source, size: int) -> Iterator[np.ndarray]:
    """`range(size)` a piece at a time, since row numbers can take far more memory than the rows.

    Storage in chunks gets them all at once, or it would decode its chunks again for each piece.
    """
    most = max(
        1, size if source.spec.chunks else min(2**13, 2**20 // max(source.spec.row_bytes, 1))
    )
    return (np.arange(start, min(start + most, size)) for start in range(0, size, most))


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Around the reading of a leaf, to put its name in the errors."""
    try:
        yield
    except LeafError as error:
        raise ValueError(f"{name} {error}") from error.__cause__
    except StopIteration as error:  # it would end the caller's loop
        raise RuntimeError(f"Reading {name} raised {error!r}.") from error


def shrunk(was: int, now: int) -> LeafError:
    return LeafError(
        f"has shrunk from {was:,} rows to {now:,} since it was given to jaxbatch, so its row "
        "numbers no longer hold. Build your views and the Loader again from the data as it is."
    )
