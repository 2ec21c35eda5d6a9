"""The one interface through which rows are read, whatever holds them."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import (
    Array,
    PyTree,
    aligned_empty,
    counting_within,
    namespace,
    with_trailing_axes,
)
from jaxbatch._core.masked import Masked

Span: TypeAlias = tuple[int, int, int]
"""`count` consecutive rows from `start`, bound for position `at`: `(start, count, at)`."""

Pending: TypeAlias = list[Callable[[], None]]
"""Reads that storage has been asked for. Calling one waits for it."""


@dataclasses.dataclass(frozen=True)
class RowType:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def repeated(self, length: int) -> "RowType":
        return RowType((length, *self.shape), self.dtype)

    def padded(self, length: int) -> PyTree:
        """That of a sequence of these, which is padded to `length`."""
        return Masked._make([self.repeated(length), RowType((length,), np.dtype(bool))])


class Chunking(NamedTuple):
    """How data is stored that can only be read a chunk at a time."""

    edges: np.ndarray | None
    """The row at which each chunk begins, and the end; `None` if a view has mixed the chunks."""
    total_bytes: int
    chunk_bytes: int
    """The size of the largest chunk. Both sizes are after decoding."""


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """What a source gives, and how it is stored."""

    row: PyTree
    """One row, as a pytree of `RowType`. It is `None` if the source is `collated`."""
    place: Literal["device", "memory", "storage"]
    chunks: Chunking | None = None
    padded: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The greatest length of each field that is padded. The whole row is the field ""."""
    collated: bool = False
    """Whether a batch is made as a whole by code that alone knows its shapes."""
    masks_errors: bool = False
    random: bool = False
    """Whether requests need keys."""
    parts: tuple[int, ...] = ()
    """The sizes of the datasets, if it is a lazy `concat`."""
    overlaps: bool = False
    """Whether different rows share values, as windows may."""

    @property
    def is_array(self) -> bool:
        return isinstance(self.row, RowType)

    @property
    def row_bytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self.row))


class Request(NamedTuple):
    rows: Array
    """Valid row numbers: JAX for a source on a device, and otherwise NumPy."""
    keys: np.ndarray | None = None
    """Two uint32 for each row, if the source is `random` and the user gave a key."""
    lengths: Mapping[str, int] = {}
    """What to pad fields to, where that is not their greatest length."""


class LeafError(ValueError):
    """A fault in the data. Its message follows the name of the leaf, which `read_rows` knows."""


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

    def spans(self, starts: Array, counts: Array, width: int) -> Array:
        """`counts[i]` consecutive rows from each `starts[i]`, zero-padded to `width`."""
        if self.spec.place == "device":
            return self.gather_spans(starts, counts, width)
        row = self.spec.row
        out = aligned_empty((len(starts) * width, *row.shape), row.dtype)
        if (counts < width).any():
            out[...] = 0
        spans = zip(starts.tolist(), counts.tolist(), range(0, len(out), width or 1), strict=False)
        for wait in self.copy_spans([span for span in spans if span[1]], out):
            wait()
        return out.reshape(len(starts), width, *row.shape)

    def copy_spans(self, spans: Sequence[Span], out: np.ndarray) -> Pending:
        """Copy each span into `out`. Storage overrides it with a quicker way than row by row."""
        starts, counts, at = np.array(spans, np.int64).reshape(-1, 3).T
        within = counting_within(counts)
        out[np.repeat(at, counts) + within] = self.read(Request(np.repeat(starts, counts) + within))
        return []

    def gather_spans(self, starts: Array, counts: Array, width: int) -> Array:
        """`spans`, as one gather."""
        xp, row = namespace(starts), self.spec.row
        within = xp.arange(width, dtype=starts.dtype)[None]
        real = within < counts[:, None]
        if not len(self):
            return xp.zeros(real.shape + row.shape, row.dtype)
        values = read_rows(self, Request(xp.where(real, starts[:, None] + within, 0)))
        return xp.where(with_trailing_axes(real, values), values, xp.zeros((), values.dtype))

    def resolve(self, rows: Array) -> tuple["Source", Array]:
        """A source and rows of it that give the same, with all the arithmetic on `rows` done."""
        return self, rows

    def examples(self, rows: np.ndarray) -> list[Any]:
        """Each row by itself, as indexing gives it."""
        leaves, structure = jax.tree.flatten(read_rows(self, Request(rows)))
        return [jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(len(rows))]

    def arrays_in_memory(self) -> list[np.ndarray]:
        """The values that are in host memory, for checking them ahead of use."""
        return []

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._array_row().shape)

    @property
    def dtype(self) -> np.dtype:
        return self._array_row().dtype

    def __getitem__(self, index: Any) -> PyTree:
        """Rows by number, slice or array of numbers."""
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        elif isinstance(index, int | np.integer):
            index = range(len(self))[index]
        rows = checks.indices("indices", index, len(self))
        on_device = self.spec.place == "device"
        return read_rows(self, Request(jax.numpy.asarray(rows) if on_device else rows), repr(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.spec.is_array:
            raise TypeError(f"{self!r} is not one array. Use jaxbatch.take to read rows of it.")
        return np.asarray(self[:], dtype)

    def _array_row(self) -> RowType:
        if not self.spec.is_array:
            raise AttributeError(f"The rows of {self!r} are not plain arrays of one shape.")
        return self.spec.row

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"


def read_rows(source: Source, request: Request, name: str | None = None) -> PyTree:
    """`source.read`, for rows of any shape, whose last axis is a batch. All reads come here."""
    rows, keys, lengths = request
    if source.spec.place == "device":

        def read(rows: Array) -> PyTree:
            return source.read(Request(rows, None, lengths))

        for _ in rows.shape[1:]:
            read = jax.vmap(read)
        return read(rows) if rows.ndim else jax.tree.map(lambda x: x[0], read(rows[None]))
    if source.spec.collated and math.prod(rows.shape[:-1]) > 1:
        requests = zip(rows, [None] * len(rows) if keys is None else keys, strict=True)
        batches = [read_rows(source, Request(*each, lengths), name) for each in requests]
        return jax.tree.map(lambda *xs: np.stack(xs), *batches)
    try:
        flat_keys = None if keys is None else keys.reshape(-1, 2)
        taken = source.read(Request(rows.ravel(), flat_keys, lengths))
    except LeafError as error:
        if name is None:
            raise
        raise ValueError(f"{name} {error}") from error.__cause__
    except StopIteration as error:  # it would end the caller's loop
        raise RuntimeError(f"Reading {name or source} raised {error!r}.") from error
    if rows.ndim == 1:
        return taken
    return jax.tree.map(lambda x: x.reshape(rows.shape + x.shape[1:])[()], taken)


def shrunk(was: int, now: int) -> LeafError:
    return LeafError(
        f"has shrunk from {was:,} rows to {now:,} since it was given to jaxbatch, so its row "
        "numbers no longer hold. Build your views and the Loader again from the data as it is."
    )
