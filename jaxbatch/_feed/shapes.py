"""What a sampler's shapes mean for the leaves of one dataset."""

import functools
from typing import NamedTuple, TypeAlias

from jaxbatch._core.arrays import short_name
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import BatchShape
from jaxbatch.samplers import Shape
from jaxbatch.samplers._protocol import length_in, name_for

Leaves: TypeAlias = tuple[tuple[str, tuple[tuple[str, int], ...]], ...]
"""The name of each leaf, with the name and the greatest length of each field that it pads."""


class Shapes(NamedTuple):
    distinct: tuple[BatchShape, ...]
    """The sampler's shapes that differ on this dataset, as a `Block` has them."""
    numbers: tuple[int, ...]
    """Which of those each of the sampler's shapes is."""
    width: int
    """The largest batch size."""


def batch_shapes(shapes: tuple[Shape, ...], dataset: Dataset | None) -> Shapes:
    leaves = []
    if dataset and any(source.spec.padded for source in dataset.sources):
        for path, source in zip(dataset.paths, dataset.sources, strict=True):
            leaves.append((short_name(path), tuple(source.spec.padded.items())))
    return _for_leaves(tuple(shapes), tuple(leaves))


@functools.lru_cache(maxsize=64)  # A mixture may have hundreds, and `batch_at` asks at every call.
def _for_leaves(shapes: tuple[Shape, ...], leaves: Leaves) -> Shapes:
    number_of: dict[BatchShape, int] = {}
    numbers = []
    for shape in shapes:
        numbers.append(number_of.setdefault(_batch_shape(shape, leaves), len(number_of)))
    return Shapes(tuple(number_of), tuple(numbers), max(shape.size for shape in number_of))


def _batch_shape(shape: Shape, leaves: Leaves) -> BatchShape:
    if isinstance(shape.length, tuple):
        _refuse_misspelling([name for name, _ in shape.length], leaves)
    lengths = []
    for leaf, fields in leaves:
        padded_to = []
        for field, longest in fields:
            length = length_in(shape, _joined(leaf, field))
            padded_to.append((field, longest if length is None else int(length)))
        lengths.append(tuple(padded_to))
    return BatchShape(int(shape.size), tuple(lengths))


def _refuse_misspelling(names: list[str], leaves: Leaves) -> None:
    """A leaf may be left out of the lengths, but not beside a name that was likely meant for it."""
    padded = [_joined(leaf, field) for leaf, fields in leaves for field, _ in fields]
    others = [leaf for leaf, fields in leaves if not fields]
    left_out = [leaf for leaf in padded if name_for(leaf, names) is None]
    unused = [x for x in names if all(name_for(leaf, [x]) is None for leaf in padded + others)]
    if left_out and unused:
        raise ValueError(
            f"The sampler has lengths for {unused}, which name no leaf, and none for the ragged "
            f"leaf {left_out[0]!r}. Name them like the leaves, which are {padded}, or pass one "
            "array of lengths for all."
        )


def _joined(leaf: str, field: str) -> str:
    return "/".join(filter(None, [leaf, field]))
