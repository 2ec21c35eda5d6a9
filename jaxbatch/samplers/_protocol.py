"""What a sampler is, and how the rest of the package calls one.

A sampler is a pure function from a key and a step to row numbers. This file has three sections:

1. The protocol: `Sampler`, and the tuples with which it describes its batches.
2. The functions through which the drivers, and a `Mixture`, use any sampler.
3. Small helpers that several of our samplers share.

Throughout the folder, a *row* is an example's number in the data, a *position* is a place in an
epoch's order, and a *slot* is a place in a batch.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import NotData
from jaxbatch._sources.ragged import Ragged

Check = TypeVar("Check", bound=Callable[..., None])


class Shape(NamedTuple):
    """One shape that a sampler's batches can have.

    Attributes:
        size: The number of slots.
        length: What `Ragged` leaves are padded to: one length for all, `(name, length)` pairs,
            or `None`. A leaf that is given no length is padded to its own longest sequence.
    """

    size: int
    length: int | tuple[tuple[str, int], ...] | None = None


class Selection(NamedTuple):
    """The rows of several steps. `width` is the largest size among the sampler's shapes.

    Attributes:
        rows: `(steps, width)` integers. All are valid row numbers, in empty slots too.
        mask: `(steps, width)` booleans that mark the real slots, if the sampler is `masked`.
        shape: `(steps,)` indices into the sampler's `shapes`, if it has more than one. A step
            uses as many leading slots as its shape has.
    """

    rows: Array
    mask: Array | None = None
    shape: Array | None = None


class Stream(NamedTuple):
    """How a sampler reads one range of rows. `_feed/caching.py` plans the chunk cache from it.

    Attributes:
        start: The first row of the range.
        size: The number of rows in the range.
        lanes: The number of places at which it reads on sequentially, or `None` for random access.
        chunk_rows: The size of the largest chunk that `Chunks` shuffles, or 0 for other samplers.
        chunks: The size of each of those chunks, or `None` if it does not shuffle by chunks.
        share: The least share of all the rows read that come from this range.
        rows_at_once: In a mixture of whole batches, the most rows that it reads close together,
            before it waits for the other parts.
        is_memory_checked: Whether the user has already been warned, if the lanes need much memory.
    """

    start: int
    size: int
    lanes: int | None = None
    chunk_rows: int = 0
    chunks: np.ndarray | None = None
    share: float = 1.0
    rows_at_once: int = 0
    is_memory_checked: bool = False

    @classmethod
    def of_epochs(cls, size: int, keyed: bool) -> "Stream":
        """Return the stream of a full shuffle, which without a key reads the rows in order."""
        if keyed:
            return cls(0, size)
        return cls(0, size, lanes=1)


class Sampler(NotData, abc.ABC):
    """The base of all samplers. A subclass sets the attributes below and defines `select`.

    Subclasses are pytrees, and an attribute can be set only once. The attributes named in
    `tables` are the leaves. All others are static, and have to be hashable.

    Attributes:
        num_examples: The number of rows in the data.
        shapes: Every `Shape` that a batch can have.
        steps_per_epoch: The length of every epoch. If epochs differ, leave it `None` and
            override `num_steps`.
        masked: Whether slots can be empty.
        tables: The names of the attributes that hold arrays, in dtypes of 32 bits or fewer.
    """

    num_examples: int
    shapes: tuple[Shape, ...]
    steps_per_epoch: int | None = None
    masked: bool = False
    tables: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def select(self, rng: Rng, steps: Array) -> Selection:
        """Return the rows of `steps`, which is a `(steps, 1)` column of uint32.

        The keys, the steps and the tables are either all NumPy or all JAX, and the result has to
        be the same in both: use integer arithmetic, and `steps.__array_namespace__()` for
        functions. A step's rows must not depend on which other steps are asked for.
        """

    def num_steps(self, epochs: int = 1) -> int:
        """Return the number of steps in the first `epochs` epochs.

        An override must not use `tables`, since they may be traced.
        """
        if self.steps_per_epoch is None:
            raise TypeError(f"{type(self).__name__} must set steps_per_epoch or define num_steps.")
        return read_epochs(epochs) * self.steps_per_epoch

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        """Raise `ValueError` for a call that this sampler cannot serve. By default it serves all.

        Args:
            keyed: False for `key=None`.
            ragged: The data's `Ragged` leaves, by name. They may be traced.
        """
        return

    def fingerprint(self) -> dict[str, Any]:
        """Return the settings that decide the rows: numbers, strings, arrays and tuples of those.

        A saved state is refused if any differs. The default is every attribute.
        """
        return dict(vars(self))

    # The four hooks below are private to our own samplers. Their defaults are safe for any other.

    _stage_starts: tuple[int, ...] = ()
    """The steps after 0 at which a setting changes, in rising order."""

    def _staged_settings(self, step: int) -> dict[str, Any]:
        """Return the entries of `fingerprint` that can have stages, with only those before `step`.

        A state holds these, so that the user can add a later stage and still restore it.
        """
        return {}

    def _streams(self, keyed: bool) -> list[Stream]:
        """Return how the sampler reads the data, for the chunk cache."""
        return [Stream(0, self.num_examples)]

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        """Return the step at which each row comes in `epoch`, or -1. `step_of` calls this."""
        raise TypeError(
            f"step_of needs Epochs, Chunks or Mixture, which give a row once in an epoch; got "
            f"{self!r}. For this sampler, search the rows that indices_at gives."
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"A sampler is immutable. Build a new one to change {name}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = []
        for name, value in vars(self).items():
            is_short = isinstance(value, int | float | str) or name == "batch_size"
            if is_short and not name.startswith("_"):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _flatten(sampler: Sampler) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
    tables = [getattr(sampler, name) for name in sampler.tables]
    static = [(name, value) for name, value in vars(sampler).items() if name not in sampler.tables]
    return tables, tuple(static)


def _unflatten(cls: type[Sampler], static: Any, tables: Any) -> Sampler:
    sampler = object.__new__(cls)
    vars(sampler).update(static)
    vars(sampler).update(zip(cls.tables, tables, strict=True))
    return sampler


# Using any sampler


def select(sampler: Sampler, rng: Rng, steps: Array) -> Selection:
    """Return the selection of a vector of steps, in int32, after checking its shapes."""
    rows, mask, shape = sampler.select(rng, steps[:, None])

    width = max(shape.size for shape in sampler.shapes)
    rows_shape = (len(steps), width)
    mask_shape = None
    if sampler.masked:
        mask_shape = rows_shape
    indices_shape = None
    if len(sampler.shapes) > 1:
        indices_shape = (len(steps),)
    else:
        shape = None  # A sampler with one shape may give indices, but they say nothing.

    expected = (rows_shape, mask_shape, indices_shape)
    actual = tuple(getattr(array, "shape", None) for array in (rows, mask, shape))
    if actual != expected or rows.dtype.kind not in "iu":
        raise ValueError(
            f"{type(sampler).__name__}.select must give integer rows, a mask and shape indices of "
            f"shapes {expected}, to match its `shapes` and `masked`; got {actual}, with "
            f"{rows.dtype} rows."
        )
    if shape is not None:
        shape = shape.astype(np.int32)
    return Selection(rows.astype(np.int32), mask, shape)


def select_on_host(sampler: Sampler, rng: Rng, steps: np.ndarray) -> Selection:
    """Return what `select` does, in NumPy, after also checking that the rows are in range."""
    with np.errstate(over="ignore"):
        selection = jax.tree.map(np.asarray, select(sampler, rng, steps))
    checks.indices(f"The rows of {type(sampler).__name__}", selection.rows, sampler.num_examples)
    return selection


def settings_at(sampler: Sampler, step: int) -> dict[str, Any]:
    """Return all that a state which is saved at `step` says about the sampler."""
    settings = {"kind": type(sampler).__name__} | sampler.fingerprint()
    if sampler._stage_starts:
        settings |= sampler._staged_settings(step)
    return settings


def name_for(leaf: str, names: Iterable[str]) -> str | None:
    """Return the longest of `names` that the leaf's path ends with, or `None` if there is none.

    The path `"pair/source"` ends with `"source"` and with `"pair/source"`, but not with `"rce"`.
    """
    matches = [name for name in names if f"/{leaf}".endswith(f"/{name}")]
    return max(matches, key=len, default=None)


def length_in(shape: Shape, leaf: str) -> int | None:
    """Return the length that a shape pads a leaf to, or `None` if it gives the leaf none."""
    if not isinstance(shape.length, tuple):
        return shape.length
    lengths = dict(shape.length)
    name = name_for(leaf, lengths)
    if name is None:
        return None
    return lengths[name]


# Writing a sampler


def slot_numbers(steps: Array, width: int) -> Array:
    """Return `0 .. width - 1` in the shape `(1, width)`, to broadcast against a column of steps."""
    return steps.__array_namespace__().arange(width, dtype=np.uint32)[None]


def epochs_and_positions(examples_before: Wide, slots: Array, n: int) -> tuple[Array, Array]:
    """Return the epoch and the position of each slot, where batches run on across epochs.

    With epochs of 10 examples, a batch that comes after 28 examples has the epochs 2 2 3 3 and the
    positions 8 9 0 1. Only the first division needs 64 bits, and it is done once for each step.
    """
    first_epoch, offset = examples_before.divmod(n)
    later_epochs, positions = divmod(offset + slots, uint32(n))
    return first_epoch + later_epochs, positions


def read_epochs(epochs: Any) -> int:
    """Return the argument of `num_steps` as a checked integer."""
    # A batch larger than the data spans many epochs, so epochs can far outnumber steps.
    return checks.integer("epochs", epochs, low=0, high=2**64)


def plain_number(fraction: Fraction) -> int | float:
    """Return a whole number as an `int`, and any other as a `float`."""
    if fraction.denominator == 1:
        return int(fraction)
    return float(fraction)


def require_key(sampler: Sampler, keyed: bool) -> None:
    """Refuse `key=None`, for the `check` of a sampler that has no unshuffled order."""
    if not keyed:
        raise ValueError(
            f"{type(sampler).__name__} draws at random, so key=None has no meaning for it. "
            "Pass a key, such as jax.random.key(0)."
        )


def once_for_a_dataset(check: Check) -> Check:
    """Wrap a `check` so that it is skipped for the arguments that the sampler last accepted.

    `batch_at` checks at every call, which is too often for a check that goes through all rows. The
    references are weak, so neither the sampler nor the data is kept alive.
    """
    last_accepted: weakref.WeakKeyDictionary[Sampler, Any] = weakref.WeakKeyDictionary()

    @functools.wraps(check)
    def check_once(sampler: Sampler, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        leaves = {name: weakref.ref(leaf) for name, leaf in ragged.items()}
        arguments = (keyed, leaves)
        if last_accepted.get(sampler) != arguments:
            check(sampler, keyed, ragged)
            last_accepted[sampler] = arguments

    return cast(Check, check_once)
