"""Joining small arrays for their transfer, and parting them again on the device.

A transfer costs about as much for a kilobyte as for a megabyte, and a table may have hundreds of
columns. So the small arrays of one dtype travel as one *pack*. A batch may be divided among
devices, and so a pack has a row for each *part* of the batch, which holds that part of every array:

    x[:4], y[:4], z[:4]    (for the first device)
    x[4:], y[4:], z[4:]    (for the second)
"""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._placement.layout import Layout
from jaxbatch._placement.shard import reshape_rows

_LARGEST_PACKED = 2**20  # Copying more bytes than this takes longer than a transfer of their own.


class Place(NamedTuple):
    """Where an array lies in the packs."""

    pack: int
    start: int
    stop: int
    rows_per_part: int
    row_shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree of arrays, as few arrays."""

    packs: list[Any]
    alone: list[Any]
    """The arrays that are in no pack, in their order."""
    places: tuple[Place | None, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})


def pack(tree: PyTree, axis: int, parts: int) -> Packed:
    """Pack NumPy arrays, whose rows lie along `axis` and are divided into `parts`."""
    arrays, structure = jax.tree.flatten(tree)
    small = collections.defaultdict(list)
    for i, array in enumerate(arrays):
        if 0 < array.nbytes <= _LARGEST_PACKED:
            small[array.dtype].append(i)

    packs: list[np.ndarray] = []
    places: list[Place | None] = [None] * len(arrays)
    for dtype, members in small.items():
        if len(members) == 1:
            continue
        pieces = []
        width = 0
        for i in members:
            array = arrays[i]
            piece = array.reshape(*array.shape[:axis], parts, -1)
            pieces.append(piece)
            stop = width + piece.shape[-1]
            rows_per_part = array.shape[axis] // parts
            places[i] = Place(len(packs), width, stop, rows_per_part, array.shape[axis + 1 :])
            width = stop
        joined = aligned_empty((*pieces[0].shape[:-1], width), dtype)
        packs.append(np.concatenate(pieces, axis=-1, out=joined))

    alone = [array for array, place in zip(arrays, places, strict=True) if place is None]
    return Packed(packs, alone, tuple(places), structure)


def unpack(packed: Packed, layout: Layout) -> PyTree:
    """Undo `pack` for one step, inside a program."""
    alone = iter(packed.alone)
    arrays = []
    for place in packed.places:
        if place is None:
            arrays.append(next(alone))
            continue
        parts = jax.lax.slice_in_dim(packed.packs[place.pack], place.start, place.stop, axis=1)
        shape = (len(parts) * place.rows_per_part, *place.row_shape)
        arrays.append(reshape_rows(parts, shape, layout.lead))
    return jax.tree.unflatten(packed.structure, arrays)
