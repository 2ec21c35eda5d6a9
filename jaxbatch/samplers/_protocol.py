"""What every driver asks of a sampler."""

import abc
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import NotData
from jaxbatch._sources.ragged import Ragged

Size = TypeVar("Size", int, np.ndarray)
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
    """How a sampler goes through a range of rows, for the cache of chunks."""

    start: int
    size: int
    lanes: int | None = None
    """How many places it reads from in turn; `None` for anywhere."""
    chunk_rows: int = 0
    """How many rows a lane shuffles among themselves."""
    share: float = 1.0
    was_weighed: bool = False
    """Whether the user has been told already if the lanes need much memory."""
    chunks: np.ndarray | None = None
    """The rows in each of the chunks that its lanes shuffle."""
    burst: int = 0
    """In a mixture of whole batches, the most rows that it reads together before a long wait."""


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
    _changes: tuple[int, ...] = ()  # the steps at which later stages begin
    _selects: int = 1  # how many samplers choose its rows, each in a call of its own
    _draws_independently: ClassVar[bool] = False  # of the steps before, so any change is safe

    @abc.abstractmethod
    def select(self, rng: Rng, steps: Array) -> Selection:
        """The rows of `steps`, a `(steps, 1)` column of uint32.

        The keys, the steps and the tables are either all NumPy or all JAX, and the result has to
        be the same in both: use integer arithmetic, and `steps.__array_namespace__()` for
        functions. A step's rows must not depend on which other steps are asked for.
        """

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs. An override must not use `tables`."""
        if self.steps_per_epoch is None:
            raise TypeError(f"{type(self).__name__} must set steps_per_epoch or define num_steps.")
        return epoch_count(epochs) * self.steps_per_epoch

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        """Raise `ValueError` for a call that this sampler cannot serve. By default it serves all.

        Args:
            keyed: False for `key=None`.
            ragged: The data's `Ragged` leaves, by name. They may be traced.
        """
        return

    def fingerprint(self) -> dict[str, Any]:
        """The settings that decide the rows: numbers, strings, arrays and tuples of those.

        A saved state is refused if any differs. The default is every attribute.
        """
        return dict(vars(self))

    def _before_joining(self, num_examples: int, step: int) -> Iterator[dict[str, Any]]:
        """The `settings_at` of any samplers of fewer examples, from which this one can go on."""
        return iter(())

    def _staged(self, step: int) -> dict[str, Any]:
        """The settings that can have stages, as far as they bear on the steps before `step`."""
        return {}

    def _streams(self, keyed: bool) -> list[Stream]:
        return [Stream(0, self.num_examples)]

    def _check_parts(self, sizes: tuple[int, ...]) -> None:
        """Told the sizes of the datasets in a lazy `concat`."""
        return

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        raise TypeError(
            f"step_of needs Epochs, Chunks or Mixture, which give a row once in a pass; got "
            f"{self!r}. Search the rows that indices_at gives in its place."
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
        static = tuple(item for item in vars(self).items() if item[0] not in self.tables)
        return [getattr(self, name) for name in self.tables], static

    @classmethod
    def _unflatten(cls, static: Any, tables: Any) -> Self:
        sampler = object.__new__(cls)
        vars(sampler).update(static, **dict(zip(cls.tables, tables, strict=True)))
        return sampler

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"A sampler is immutable. Build a new one to change {name}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if not name.startswith("_")
            and (isinstance(value, int | float | str) or name == "batch_size")
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def select(sampler: Sampler, rng: Rng, steps: Array) -> Selection:
    """Call a sampler on a vector of steps, and hold it to the protocol."""
    rows, mask, shape = sampler.select(rng, steps[:, None])
    table = (len(steps), max(shape.size for shape in sampler.shapes))
    several = len(sampler.shapes) > 1
    got = tuple(getattr(x, "shape", None) for x in (rows, mask, shape if several else None))
    wanted = table, table if sampler.masked else None, table[:1] if several else None
    if got != wanted or rows.dtype.kind not in "iu":
        raise ValueError(
            f"{type(sampler).__name__}.select must give integer rows, a mask and shape indices of "
            f"shapes {wanted}, to match its `shapes` and `masked`; got {got}, with "
            f"{rows.dtype} rows."
        )
    indices = shape.astype(np.int32) if several and shape is not None else None
    return Selection(rows.astype(np.int32), mask, indices)


def select_on_host(sampler: Sampler, rng: Rng, steps: np.ndarray) -> Selection:
    """`select` in NumPy, where the rows can be checked too."""
    with np.errstate(over="ignore"):
        selection = jax.tree.map(np.asarray, select(sampler, rng, steps))
    checks.indices(f"The rows of {type(sampler).__name__}", selection.rows, sampler.num_examples)
    return selection


def settings_at(sampler: Sampler, step: int) -> dict[str, Any]:
    """All that a state which is saved at `step` says about the sampler."""
    staged = sampler._staged(step) if sampler._changes else {}
    return {"kind": type(sampler).__name__} | sampler.fingerprint() | staged


def once_for_a_dataset(check: Check) -> Check:
    """For a `check` that goes through all rows, so that calls of `batch_at` do not repeat it."""
    accepted: weakref.WeakKeyDictionary[Sampler, Any] = weakref.WeakKeyDictionary()

    @functools.wraps(check)
    def remembering(sampler: Sampler, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        call = keyed, {name: weakref.ref(leaf) for name, leaf in ragged.items()}
        if accepted.get(sampler) != call:
            check(sampler, keyed, ragged)
            accepted[sampler] = call

    return cast(Check, remembering)


def name_for(leaf: str, names: Iterable[str]) -> str | None:
    """Which of `names` is the leaf's path, or else the longest ending of it."""
    return max((name for name in names if f"/{leaf}".endswith(f"/{name}")), key=len, default=None)


def length_in(shape: Shape, leaf: str) -> int | None:
    """What a shape pads a leaf to, or `None` if it leaves that to the leaf."""
    if not isinstance(shape.length, tuple):
        return shape.length
    lengths = dict(shape.length)
    return None if (name := name_for(leaf, lengths)) is None else lengths[name]


def slots(steps: Array, width: int) -> Array:
    """`0 .. width - 1` as a row, to broadcast against the column `steps`."""
    return steps.__array_namespace__().arange(width, dtype=np.uint32)[None]


def running_on(start: Wide, slot: Array, n: int) -> tuple[Array, Array]:
    """The epoch and the position of each slot from `start` on, with all epochs laid end to end."""
    epoch, offset = start.divmod(n)
    later, positions = divmod(offset + slot, uint32(n))
    return epoch + later, positions


def epoch_count(epochs: Any) -> int:
    # A batch larger than the data spans many epochs, so epochs can far outnumber steps.
    return checks.integer("epochs", epochs, low=0, high=2**64)


def round_up(size: Size, multiple: int) -> Size:
    return -(-size // multiple) * multiple


def require_key(sampler: Sampler, keyed: bool) -> None:
    if not keyed:
        raise ValueError(
            f"{type(sampler).__name__} draws at random, so key=None has no meaning for it. "
            "Pass a key, such as jax.random.key(0)."
        )
