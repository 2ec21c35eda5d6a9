"""The first stage: from a key and steps to row numbers."""

import bisect
import functools
import itertools
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _checks, _rng
from jaxbatch._arrays import Array, PyTree, is_traced, uint32
from jaxbatch._placement.transfer import own_context
from jaxbatch._sources.dataset import Dataset, count_examples, lookup
from jaxbatch.samplers import Epochs, Rng, Sampler, Selection, Shape

# NumPy's cost per call is shared by this many rows, whose temporaries still fit in the cache.
_ROWS_AT_ONCE = 2**15
_STEPS_WORTH_COMPILING = 2**10


class Form(NamedTuple):
    """A sampler's `Shape` as it applies to one dataset: a size, and the ragged leaves' lengths."""

    size: int
    lengths: tuple[tuple[int, int | None], ...] = ()

    def length(self, leaf: int) -> int | None:
        return dict(self.lengths).get(leaf)


class Block(NamedTuple):
    """Consecutive steps of one form. `steps`, `rows` and `mask` have an axis for them in front."""

    form: Form
    steps: Array
    rows: Array
    mask: Array | None

    def part(self, start: int, stop: int) -> "Block":
        return Block(self.form, *(None if x is None else x[start:stop] for x in self[1:]))


class Schedule:
    """A key and a sampler, checked against the data (or its size) that they are for."""

    def __init__(self, key: Any, data: Dataset | PyTree, sampler: Any, remainder: Any) -> None:
        self.key = _rng.from_key(key)
        self.rng = self.key.fold(_rng.SAMPLING)
        dataset = data if isinstance(data, Dataset) else None
        sampler = _as_sampler(sampler, count_examples(dataset.size if dataset else data), remainder)
        ragged = dataset.ragged() if dataset else {}
        sampler.check(self.key.keyed, dict(ragged.values()))
        self.sampler = sampler if is_traced(sampler) else jax.tree.map(jax.device_get, sampler)

        forms = [
            Form(shape.size, tuple((i, _length(shape, name)) for i, (name, _) in ragged.items()))
            for shape in sampler.shapes
        ]
        self.forms = tuple(dict.fromkeys(forms))
        self.form_of_shape = tuple(map(self.forms.index, forms))
        self.width = max(form.size for form in forms)

    def is_traced(self) -> bool:
        return is_traced(self.rng, self.sampler)

    def require_one_form(self, what: str) -> None:
        if len(self.forms) > 1:
            raise ValueError(
                f"{what} needs batches of one shape, but {self.sampler!r} gives {len(self.forms)} "
                "shapes. Use scan or Loader, or batch_at with a concrete step. Or ask for one "
                'shape, with remainder="pad", Buckets(boundaries=1) or Ramp(shapes=1).'
            )

    def epoch_range(self, epoch: Any, epochs: int = 1) -> tuple[Array | int, int]:
        """The first step of `epoch`, and the number of steps in `epochs` epochs from there."""
        epoch, per_epoch = _checks.counter("epoch", epoch), self.sampler.steps_per_epoch
        if not is_traced(epoch):
            first = self.sampler.num_steps(epoch)
            return first, self.sampler.num_steps(epoch + epochs) - first
        if per_epoch is None:
            raise ValueError(
                f"The epochs of {self.sampler!r} differ in length, so epoch cannot be traced. "
                "Pass a Python int, or count steps: scan(start=, steps=) or batch_at."
            )
        return epoch * uint32(per_epoch), epochs * per_epoch

    def block(self, first: Array | int, count: int) -> Block:
        """`count` steps from `first` on, which must have one form."""
        check_steps(first, count)
        if self.is_traced() or is_traced(first):
            steps, (rows, mask, _) = _select_in_jax(self.sampler, self.rng, uint32(first), count)
            return Block(self.forms[0], steps, rows, mask)
        if not count:
            return next(self.blocks(0, 1, 1)).part(0, 0)
        blocks = list(self.blocks(first, first + count, max(1, _ROWS_AT_ONCE // self.width)))
        arrays = jax.tree.map(lambda *xs: np.concatenate(xs), *(block[1:] for block in blocks))
        return Block(blocks[0].form, *arrays)

    def blocks(self, start: int, stop: int, length: int, *, even: bool = False) -> Iterator[Block]:
        """The steps from `start` to `stop` in NumPy, in blocks of at most `length`.

        With `even`, a block has either `length` steps or one, so that few programs serve them all.
        """
        most = max(1, _ROWS_AT_ONCE // (self.width * length)) * length
        count = length  # small at first, for a quick first batch
        while start < stop:
            check_steps(start, 1)
            count = min(count, stop - start, _checks.LIMIT + 1 - start)
            try:
                runs = self._runs(start, count)
            except Exception:
                if count == 1:
                    raise
                count = most = 1  # deliver the steps before the one at fault
                continue
            for run in runs:
                whole = len(run.steps) // length * length if even else len(run.steps)
                yield from (run.part(i, i + length) for i in range(0, whole, length))
                yield from (run.part(i, i + 1) for i in range(whole, len(run.steps)))
            start, count = start + count, min(8 * count, most)

    def device_blocks(self, start: int, stop: int, length: int) -> Iterator[Block]:
        """`blocks`, but a long run is chosen on the default device, always `length` rows at once.

        Only `Epochs` is known to have no tables to transfer, and no rows that need checking.
        """
        is_safe = type(self.sampler) is Epochs and len(self.forms) == 1
        if is_safe and stop - start >= _STEPS_WORTH_COMPILING:
            yield from self.blocks(start, start + length, length)  # before waiting for the compiler
            start += length
            with own_context():
                rng = jax.device_put(self.rng)
            while start < stop and start + length <= _checks.LIMIT:
                with own_context():
                    _, (rows, mask, _) = _select_in_jax(self.sampler, rng, uint32(start), length)
                steps = np.arange(start, min(start + length, stop), dtype=np.uint32)
                yield Block(self.forms[0], steps, rows, mask)
                start += length
        yield from self.blocks(start, stop, length)

    def _runs(self, first: int, count: int) -> list[Block]:
        steps = np.arange(first, first + count, dtype=np.uint32)
        with np.errstate(over="ignore"):
            rows, mask, shapes = jax.tree.map(np.asarray, select(self.sampler, self.rng, steps))
        _checks.indices(
            f"The rows of {type(self.sampler).__name__}", rows, self.sampler.num_examples
        )
        forms = np.zeros(count, int) if shapes is None else np.take(self.form_of_shape, shapes)
        edges = [0, *(np.flatnonzero(np.diff(forms)) + 1).tolist(), count]
        runs = []
        for a, b in itertools.pairwise(edges):
            form = self.forms[forms[a]]
            real = None if mask is None else mask[a:b, : form.size]
            runs.append(Block(form, steps[a:b], rows[a:b, : form.size], real))
        return runs


def select(sampler: Sampler, rng: Rng, steps: Array) -> Selection:
    """Call a sampler on a vector of steps, and hold it to the protocol."""
    rows, mask, shape = sampler.select(rng, steps[:, None])
    table = (len(steps), max(shape.size for shape in sampler.shapes))
    several = len(sampler.shapes) > 1
    got = (
        rows.shape,
        getattr(mask, "shape", None),
        getattr(shape, "shape", None) if several else None,
    )
    wanted = table, table if sampler.masked else None, table[:1] if several else None
    if got != wanted or rows.dtype.kind not in "iu":
        raise ValueError(
            f"{type(sampler).__name__}.select must give integer rows, a mask and shape indices of "
            f"shapes {wanted}, to match its `shapes` and `masked`; got {got}, with "
            f"{rows.dtype} rows."
        )
    indices = shape.astype(np.int32) if several and shape is not None else None
    return Selection(rows.astype(np.int32), mask, indices)


@functools.partial(jax.jit, static_argnums=3)
def _select_in_jax(sampler: Sampler, rng: Rng, first: Array, count: int) -> tuple[Array, Selection]:
    steps = first + jnp.arange(count, dtype=np.uint32)
    return steps, select(sampler, rng, steps)


def check_steps(first: Array | int, count: int) -> None:
    if not is_traced(first) and first + count - 1 > _checks.LIMIT:
        raise ValueError(
            f"This reaches step {first + count - 1:,}, but the last step is {_checks.LIMIT:,}. "
            "Go on from step 0 with a new key."
        )


def epoch_of(sampler: Sampler, step: int) -> int:
    """The epoch that `step` belongs to."""
    if sampler.steps_per_epoch is not None:
        return step // sampler.steps_per_epoch
    bound = 1
    while sampler.num_steps(bound) <= step:
        bound *= 2
    return bisect.bisect_right(range(bound), step, key=sampler.num_steps) - 1


def _as_sampler(sampler: Any, size: int, remainder: Any) -> Sampler:
    if isinstance(sampler, np.ndarray | jax.Array) and sampler.ndim:
        raise TypeError(
            f"sampler must be a batch size or a sampler, got an array of shape {sampler.shape}. "
            "Pass all the data as one pytree, such as (x, y), and then the batch size."
        )
    if isinstance(sampler, numbers.Number | np.ndarray | jax.Array):
        return Epochs(size, sampler, remainder=remainder)  # type: ignore[arg-type]
    if not isinstance(sampler, Sampler):
        raise TypeError(
            "sampler must be a batch size or a jaxbatch sampler, such as Epochs(data, 128); "
            f"got {sampler!r}."
        )
    if remainder is not None:
        raise ValueError(
            f"remainder={remainder!r} only goes with a plain batch size. Leave it out, and pass it "
            "to the sampler if that takes one."
        )
    if sampler.num_examples != size:
        raise ValueError(
            f"The sampler was built for {sampler.num_examples} examples, but the data has {size}. "
            "Build it from this data."
        )
    return sampler


def _length(shape: Shape, name: str) -> int | None:
    if not isinstance(shape.length, tuple):
        return shape.length
    return shape.length[lookup(name, [name for name, _ in shape.length])][1]
