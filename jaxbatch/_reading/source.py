"""The one interface through which rows are read, whatever holds them.

Every leaf of a dataset is wrapped in a `Source`. The feed makes a `Request` for each leaf, and
passes it to `read_shaped`. A view is a source that passes the request on to other sources.

Three methods give the same rows in three forms.

| Method     | Gives                                         | Is called by                      |
| `read`     | One batch of arrays                           | The feed                          |
| `examples` | A list, with each row as `source[i]` gives it | Indexing, and a `Records` over it |
| `fetch`    | A list of records before any `map`            | `collate.py`, to make the batch   |
"""

import abc
import contextlib
import dataclasses
import datetime
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import Array, PyTree, is_traced, locate, offsets_of
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.snapshot import BatchArrays
from jaxbatch._reading.spans import Extents, Spans, spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending, wait_for

# What an array compares value by value. A NumPy array is missing, since it reads the source itself.
_VALUES = (numbers.Number, str, bytes, datetime.date, np.generic, list, tuple, range, jax.Array)


class Request(NamedTuple):
    """Everything that a read needs. Most sources look only at `rows`."""

    rows: Array
    """Row numbers that are in range. They are JAX for a source on a device, and otherwise NumPy."""
    keys: np.ndarray | None = None
    """Two uint32 for each row, if the source `needs_keys` and the user gave a key."""
    lengths: Mapping[str, int] = {}
    """The length to pad each field to, where that is not its greatest length."""
    cache: LeafCache | None = None
    """Where decoded chunks are kept. Without it, nothing is kept between reads."""
    x64: bool = False
    """Whether 64-bit values stay as they are: x64 is on for the caller, or no device gets them."""
    stays_on_host: bool = False
    """Whether the batch is given to the user as NumPy, in which case it may hold strings."""
    batch_arrays: BatchArrays | None = None
    """The arrays that the records of one batch are copied to as they are read."""

    def flat(self) -> "Request":
        """Return the request for the same rows as one vector."""
        keys = None if self.keys is None else self.keys.reshape(-1, 2)
        return self._replace(rows=self.rows.ravel(), keys=keys)

    def only(self, slots: Any) -> "Request":
        """Return the request for `rows[slots]`."""
        keys = None if self.keys is None else self.keys[slots]
        return self._replace(rows=self.rows[slots], keys=keys)


@dataclasses.dataclass(slots=True)
class Fetched:
    """One record on its way from `Source.fetch` to a batch. `collate.py` takes it there."""

    number: Any
    """Its index in its own dataset, for messages."""
    record: Any
    error: Exception | None = None
    """Why it could not be read, under `errors="mask"`."""
    whole_batch: Any = None
    """What the user's `__getitems__` gave for all the rows, if that was no list of records."""
    is_mapped: bool = False
    """Whether the user's `map` has been applied to it."""
    part: tuple[int, ...] = ()
    """The part that it came from in each view, from the outermost view in."""
    collator: Any = None
    """The `Collator` of that part. It is looked up late, so that the record pickles by itself."""


class LeafError(ValueError):
    """A fault in the data. Its message has no subject, since `naming` puts the leaf's in front."""


class _ArrayLike:
    """What users can do with a source as with an array. It all goes through `Source`'s methods."""

    @property
    def shape(self: Any) -> tuple[int, ...]:
        return (len(self), *_array_row(self).shape)

    @property
    def dtype(self: Any) -> np.dtype:
        return _array_row(self).dtype

    def __getitem__(self: Any, index: Any) -> PyTree:
        """Return one row by its number, or a batch by a slice or an array of numbers."""
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index  # `np.nonzero` gives such a tuple.
        with naming(repr(self)):
            if isinstance(index, slice):
                return _read_range(self, range(len(self))[index])
            return _read_indices(self, index)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.spec.is_array:
            raise TypeError(f"{self!r} is not one array. Use jaxbatch.take to read rows of it.")
        return np.asarray(self[:], dtype)

    def __eq__(self, other: object) -> bool:
        if other is not self:  # A table of weak references compares a source with itself.
            _refuse_comparison(self, other)
        return NotImplemented

    def __ne__(self, other: object) -> bool:
        _refuse_comparison(self, other)
        return NotImplemented

    __hash__ = object.__hash__

    def __repr__(self: Any) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"

    def __str__(self: Any) -> str:
        # JAX prints this when it refuses a source that is no pytree, so it gives the way round.
        if jax.tree_util.all_leaves([self]) and self.spec.is_array:
            return f"{self!r}, which jaxbatch.shard_data(data, device) puts on a device"
        return repr(self)


class Source(_ArrayLike, abc.ABC):
    """A leaf of a dataset, whose rows can be read in any order.

    A source has to define the first three methods. The others have defaults that are right for any
    source that holds its own values.

    A source on a device is read inside a compiled program. Any other makes no JAX call, may be
    read from several threads at once, and is pickled for worker processes.
    """

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of rows."""

    @abc.abstractmethod
    def describe(self) -> Spec:
        """Return what the rows are, and where they come from. Others get it from `spec`."""

    @abc.abstractmethod
    def read(self, request: Request) -> PyTree:
        """Return new arrays with the rows `request.rows`. That vector may be empty, or repeat."""

    @functools.cached_property
    def spec(self) -> Spec:
        return self.describe()

    # A source overrides these if it has a better way.

    def examples(self, request: Request) -> list[Any]:
        """Return each row by itself, as `source[i]` gives it and a `Records` over it gets it."""
        if not self.spec.is_typed:
            raise NotImplementedError("A source whose Spec has no row has to define examples.")
        arrays, structure = jax.tree.flatten(self.read(request))
        return [jax.tree.unflatten(structure, row) for row in zip(*arrays, strict=True)]

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        """Start to copy spans of consecutive rows into `out`, for a source of single arrays.

        It returns the copies that are not done yet, so that a view can ask all its parts before it
        waits for any. This default reads the rows by their numbers.
        """
        starts, counts, at = spans.T
        offsets = offsets_of(counts)
        for positions in _in_pieces(self, offsets[-1]):
            span = locate(offsets, positions)
            within = positions - offsets[span]
            out[at[span] + within] = self.read(Request(starts[span] + within, cache=cache))
        return []

    def is_in_memory(self) -> bool:
        """Return whether a read would only copy memory now, as that of a cached file does."""
        if self.spec.place == "memory":
            return True
        inner = self.inner()
        return bool(inner) and all(source.is_in_memory() for source in inner)

    # A source that reads from other sources overrides these.

    def inner(self) -> Sequence["Source"]:
        """Return the sources that this one reads from."""
        return ()

    def resolve(self, rows: Array) -> tuple["Source", Array]:
        """Return a simpler source, and the rows of it that hold the same values as these `rows`.

        A view returns the data behind it. `scan` calls this once for many steps.
        """
        return self, rows

    def extents(self, spans: Spans) -> Iterator[Extents]:
        """Yield the ranges of remote sources that hold the spans, which `Chunks` fetches whole."""
        return iter(())

    def fetch(self, request: Request) -> list[Fetched]:
        """Return each row before any `map` or `collate`, so that a view collates a batch once."""
        return list(map(Fetched, request.rows.tolist(), self.examples(request)))


def read_shaped(source: Source, request: Request) -> PyTree:
    """Read rows of any shape, such as `(steps, batch)`. The arrays get that shape in front."""
    shape = request.rows.shape
    if len(shape) == 1:
        return source.read(request)
    if source.spec.place == "device":
        return _read_shaped_on_device(source, request)
    if source.spec.is_typed or math.prod(shape[:-1]) <= 1:
        flat = source.read(request.flat())
        return jax.tree.map(lambda array: array.reshape(shape + array.shape[1:])[()], flat)
    # The types come from collating, and `collate` has to see one batch at a time.
    batches = [read_shaped(source, request.only(i)) for i in range(shape[0])]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *batches)


def read_all(source: Source, size: int, index: Callable[[Array], Array]) -> np.ndarray:
    """Return the rows `index(range(size))` of a source of single arrays, in little spare memory."""
    out = np.empty((size, *source.spec.row.shape), source.dtype)
    for positions in _in_pieces(source, size):
        out[positions[0] : positions[-1] + 1] = source.read(Request(index(positions)))
    return out


def innermost(source: Source) -> Iterator[Source]:
    """Yield the sources behind all the views in `source`, which read from no other."""
    inner = source.inner()
    if not inner:
        yield source
    for part in inner:
        yield from innermost(part)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Surround the reading of a leaf, to put its name in the errors."""
    try:
        yield
    except LeafError as error:
        raise ValueError(f"{name} {error}") from error.__cause__
    except StopIteration as error:  # It would end the caller's loop in silence.
        # With `from error`, `contextmanager` would raise the `StopIteration` again in its place.
        raise RuntimeError(f"Reading {name} raised {error!r}.")  # noqa: B904


def check_not_shrunk(source: Source, length: int) -> None:
    """Raise if a source has fewer rows than the `length` that it had when it was wrapped."""
    now = len(source)
    if now < length:
        raise LeafError(
            f"has shrunk from {length:,} rows to {now:,} since it was given to jaxbatch, so its "
            "row numbers no longer hold. Build your views and the Loader again from the data as it "
            "is."
        )


def _read_shaped_on_device(source: Source, request: Request) -> PyTree:
    """Map `read` over the leading axes. Reshaping the rows would lose their sharding."""

    def read(rows: Array) -> PyTree:
        return source.read(request._replace(rows=rows))

    if request.rows.ndim == 0:
        return jax.tree.map(lambda array: array[0], read(request.rows[None]))
    for _ in request.rows.shape[1:]:
        read = jax.vmap(read)
    return read(request.rows)


def _in_pieces(source: Source, size: int) -> Iterator[np.ndarray]:
    """Yield `range(size)` in pieces, since row numbers can take far more memory than the rows."""
    if source.spec.chunks:
        most = size  # Each piece would decode the chunks again.
    else:
        most = min(2**13, 2**20 // max(source.spec.row_bytes, 1))
    most = max(most, 1)
    for start in range(0, size, most):
        yield np.arange(start, min(start + most, size))


def _array_row(source: Source) -> RowType:
    if not source.spec.is_array:
        raise AttributeError(f"The rows of {source!r} are not plain arrays of one shape.")
    return source.spec.row


def _refuse_comparison(source: _ArrayLike, other: object) -> None:
    """Raise where an array would give an answer for each value, and Python only one for all."""
    if isinstance(other, _VALUES) or (isinstance(other, Source) and other.spec.is_array):
        raise TypeError(
            f"{source!r} is lazy, so it cannot be compared with {other!r:.40}. Read its values "
            "first: x[:] == value."
        )


def _read_range(source: Source, rows: range) -> PyTree:
    if source.spec.place == "device" or not source.spec.is_array:
        return _read_indices(source, np.arange(rows.start, rows.stop, rows.step))
    if rows.step != 1 or not rows:
        return read_all(source, len(rows), lambda positions: rows.start + rows.step * positions)
    out = np.empty((len(rows), *source.spec.row.shape), source.dtype)
    wait_for(source.copy_spans(spans_of([rows.start], len(rows), 0), out, None))
    return out


def _read_indices(source: Source, index: Any) -> PyTree:
    if isinstance(index, tuple | bool):
        raise TypeError(
            f"{source!r} is indexed by rows alone, got {index}. Read the rows first, as in x[3][1] "
            "or x[:100][:, 0]. For several rows, pass a list."
        )
    if hasattr(index, "__index__") and np.ndim(index) == 0 and not is_traced(index):
        index = range(len(source))[index]  # A negative number counts from the end.
        if source.spec.place != "device":
            return source.examples(Request(np.array([index]), x64=dtypes.x64_enabled()))[0]
    rows = checks.indices("indices", index, len(source))
    if source.spec.place == "device":
        rows = jnp.asarray(rows)
    request = Request(rows, x64=dtypes.x64_enabled())
    if rows.ndim == 0:
        return source.examples(request.flat())[0]
    return read_shaped(source, request)
