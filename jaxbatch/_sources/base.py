"""The one interface through which rows are read, whatever holds them."""

import abc
import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxbatch import _checks, _dtypes
from jaxbatch._arrays import Array, PyTree, align, namespace


class Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Source(abc.ABC):
    """A leaf of a dataset: something with a length, whose rows can be read in any order.

    A source on a device takes JAX row numbers, inside a compiled program. One on the host takes
    NumPy row numbers, makes no JAX call, and may be read from several threads.
    """

    @property
    def on_device(self) -> bool:
        return False

    @property
    def in_memory(self) -> bool:
        """Whether copying rows is the natural way to split it or to join it to others."""
        return False

    @property
    def example(self) -> "Example | None":
        """What a row looks like, if rows are plain arrays."""
        return None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, rows: Array) -> PyTree:
        """New arrays that hold `rows`, a vector of valid row numbers."""

    def spans(self, starts: Array, counts: Array, width: int) -> Array:
        """`counts[i]` consecutive rows from each `starts[i]`, zero-padded to `width`."""
        assert self.example is not None
        xp = namespace(starts)
        within = xp.arange(width, dtype=starts.dtype)[None]
        rows, real = starts[:, None] + within, within < counts[:, None]
        if self.on_device and len(self):
            values = self.take(xp.where(real, rows, 0))
            return xp.where(align(real, values), values, xp.zeros((), values.dtype))
        out = xp.zeros(rows.shape + self.example.shape, self.example.dtype)
        if len(self):
            out[real] = self.take(rows[real])
        return out

    def row_bytes(self) -> int | None:
        """The size of a row, or `None` if only reading one would tell."""
        if self.example is None:
            return None
        return math.prod(self.example.shape) * self.example.dtype.itemsize

    def host_arrays(self) -> list[np.ndarray]:
        """The arrays in host memory behind this source, for checking values ahead of use."""
        return []

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._require_example().shape)

    @property
    def dtype(self) -> np.dtype:
        return self._require_example().dtype

    def __getitem__(self, index: Any) -> PyTree:
        """Rows by number, slice or array of numbers."""
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        elif isinstance(index, int | np.integer):
            index = range(len(self))[index]
        rows = _checks.indices("indices", index, len(self))
        taken = self.take(jax.numpy.ravel(rows) if self.on_device else rows.ravel())
        return jax.tree.map(lambda x: x.reshape(rows.shape + x.shape[1:]), taken)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.example is None:
            raise TypeError(f"{self!r} is not one array. Use jaxbatch.take to read rows of it.")
        return np.asarray(self[:], dtype)

    def _require_example(self) -> Example:
        if self.example is None:
            raise AttributeError(f"The rows of {self!r} are not plain arrays of one shape.")
        return self.example

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"


class NumpyArray(Source):
    """Any NumPy array, read by plain indexing. Its subclasses have quicker ways for most."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    @property
    def example(self) -> Example:
        return Example(self.array.shape[1:], _dtypes.native(self.array.dtype))

    def take(self, rows: Array) -> np.ndarray:
        return np.ascontiguousarray(self.array[rows], self.dtype)


class Composite(Source):
    """A source that is a pytree of the attributes in `children`, so that it can enter `jit`."""

    children: ClassVar[tuple[str, ...]]
    static: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self.children]
        return children, tuple(getattr(self, name) for name in self.static)

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        source = object.__new__(cls)
        vars(source).update(zip(cls.static + cls.children, (*static, *children), strict=True))
        return source
