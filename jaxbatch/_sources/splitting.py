"""Disjoint parts of a dataset."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _checks, _rng
from jaxbatch._arrays import Array, PyTree, is_traced, namespace, uint32
from jaxbatch._rng import Rng
from jaxbatch._sources.arrays import as_source
from jaxbatch._sources.base import Composite, Example, Source
from jaxbatch._sources.dataset import Dataset, count_examples
from jaxbatch._sources.ragged import Ragged, offsets_of


def split(key: jax.Array | None, data: PyTree, sizes: Sequence[float]) -> tuple[PyTree, ...]:
    """Cut `data` into disjoint parts that together cover it.

    Arrays in memory or on a device are copied. Data on disk, `Records` and `Windows` become lazy
    views, which every driver accepts and which can be indexed.

    Args:
        key: Chooses the rows of each part. `None` gives consecutive rows.
        data: A dataset.
        sizes: Counts that sum to the number of examples, or fractions that sum to 1. Each part but
            the last gets the floor of its fraction.

    Examples:
        >>> train, test = jb.split(jax.random.key(0), {"x": np.arange(100)}, [0.29, 0.71])
        >>> len(train["x"]), len(test["x"])
        (29, 71)
    """
    rng = _rng.from_key(key).fold(_rng.SPLIT)
    dataset = Dataset(data, numeric=False)
    if is_traced(rng):
        dataset.require_on_device("the key is traced")
    counts = _counts(sizes, count_examples(dataset.size))
    return tuple(
        jax.tree.unflatten(dataset.structure, [_cut(x, rng, start, size) for x in dataset.sources])
        for start, size in zip(itertools.accumulate([0, *counts]), counts, strict=False)
    )


def _counts(sizes: Any, n: int) -> list[int]:
    if np.ndim(sizes) != 1:
        raise TypeError(f"sizes must list every part, as in [0.8, 0.2]; got {sizes!r}.")
    sizes = list(jax.device_get(sizes))
    values = [_checks.exact("sizes", size) for size in sizes]
    shown = f"got [{', '.join(map(str, sizes))}]"
    if any(value < 0 for value in values):
        raise ValueError(f"sizes must not be negative, {shown}.")
    if all(isinstance(size, numbers.Integral) for size in sizes):
        if sum(values) != n:
            raise ValueError(
                f"sizes must sum to the {n} examples, {shown}. Add a part for the rest."
            )
        return list(map(int, values))
    if abs(float(sum(values)) - 1) > 1e-6:
        raise ValueError(f"Fractional sizes must sum to 1, {shown}. Add a part for the rest.")
    ends = [min(end, n) for end in itertools.accumulate(math.floor(v * n) for v in values[:-1])]
    return np.diff([0, *ends, n]).tolist()


def _cut(source: Source, rng: Rng, start: int, size: int) -> Any:
    part = Part(source, rng, start, size)
    if isinstance(source, Ragged):
        return _ragged_part(source, part)
    if not source.in_memory:
        return part
    return _materialise(part) if source.on_device else part.take(np.arange(size))


@jax.jit
def _materialise(source: Source) -> jax.Array:
    return source.take(jnp.arange(len(source), dtype=np.int32))


def _ragged_part(source: Ragged, part: "Part") -> Ragged:
    if is_traced(source.offsets, part.rng):
        raise ValueError("The sizes of a Ragged's parts depend on the key. Split it outside jit.")
    rows = part.rows(np.arange(len(part)))
    offsets = offsets_of(source.lengths[rows])
    spliced = Spliced(source._flat, np.asarray(source.offsets)[rows], offsets)
    if not source.in_memory:
        return Ragged(spliced, offsets)
    return Ragged(source._flat[spliced.locate(np.arange(offsets[-1]))], offsets)


class Part(Composite):
    """`size` rows of another source: those from position `start` on in a keyed order."""

    children, static = ("whole", "rng"), ("start", "size")

    def __init__(self, whole: Source, rng: Rng, start: int, size: int) -> None:
        self.whole, self.rng, self.start, self.size = whole, rng, start, size

    def __len__(self) -> int:
        return self.size

    @property
    def on_device(self) -> bool:
        return self.whole.on_device

    @property
    def example(self) -> Example | None:
        return self.whole.example

    def rows(self, positions: Array) -> Array:
        rng = jax.tree.map(namespace(positions).asarray, self.rng)
        return rng.permute(len(self.whole), uint32(positions) + uint32(self.start))

    def take(self, rows: Array) -> PyTree:
        return self.whole.take(self.rows(rows))

    def host_arrays(self) -> list[np.ndarray]:
        return self.whole.host_arrays()


class Spliced(Source):
    """Ranges of another source, end to end: the values of a part of a `Ragged` on disk."""

    def __init__(self, whole: Any, starts: np.ndarray, offsets: np.ndarray) -> None:
        self.whole, self.starts, self.offsets = as_source(whole), starts, offsets

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def example(self) -> Example | None:
        return self.whole.example

    def locate(self, rows: np.ndarray) -> np.ndarray:
        which = np.searchsorted(self.offsets[:-1], rows, side="right") - 1
        return self.starts[which] + (rows - self.offsets[which])

    def take(self, rows: Array) -> Array:
        return self.whole.take(self.locate(rows))

    def spans(self, starts: Array, counts: Array, width: int) -> Array:
        ends = self.offsets[1:][np.searchsorted(self.offsets[:-1], starts, side="right") - 1]
        if (starts + counts > ends).any():
            return super().spans(starts, counts, width)
        return self.whole.spans(self.locate(starts), counts, width)
