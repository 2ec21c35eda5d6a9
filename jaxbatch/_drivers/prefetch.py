"""Prefetching for any iterator of batches."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxbatch import _checks, _dtypes
from jaxbatch._arrays import PyTree
from jaxbatch._drivers.background import in_background, one_ahead
from jaxbatch._placement.layout import Layout, PerLocalDevice, layout_of
from jaxbatch._placement.transfer import detach, place


def prefetch_to_device(
    iterator: Iterable[PyTree],
    size: int = 2,
    devices: Sequence[Any] | None = None,
    *,
    sharding: Any = None,
) -> Iterator[PyTree]:
    """Advance an iterator of batches in a thread, and transfer them ahead of use.

    Without `sharding`, this has the contract of Flax's function of the same name: the first axis
    of every leaf has one entry per device, and each goes to its device, ready for `pmap`.

    Args:
        iterator: Pytrees of arrays. It may reuse its buffers. With several processes it must not
            launch computations that communicate, unless `size` is 0.
        size: How many batches to fetch ahead. With 0 there is no thread.
        devices: The devices, in order; all the local ones by default.
        sharding: Place each batch as `shard` does, in place of `devices`.

    Examples:
        >>> batches = (np.full((2, 4), i) for i in range(3))
        >>> [int(x.sum()) for x in jb.prefetch_to_device(batches, devices=jax.devices()[:2])]
        [0, 8, 16]
    """
    size = _checks.integer("size", size, low=0)
    if devices is not None and sharding is not None:
        raise ValueError("Give devices or sharding, not both. PerDevice(devices) is a sharding.")
    if sharding is not None:
        return _prefetch(iter(iterator), size, layout_of(sharding), None)
    layout = dataclasses.replace(layout_of(PerLocalDevice(devices)), per_device=False)
    return _prefetch(iter(iterator), size, layout, len(layout.devices))


def _prefetch(
    batches: Iterator[PyTree], size: int, layout: Layout, leading: int | None
) -> Iterator[PyTree]:
    x64 = _dtypes.x64_enabled()

    def prepare(batch: PyTree) -> PyTree:
        batch = detach(batch, x64)
        for path, leaf in jax.tree.leaves_with_path(batch):
            if leading is not None and leaf.shape[:1] != (leading,):
                raise ValueError(
                    f"batch{jax.tree_util.keystr(path)} has shape {leaf.shape}, but its first axis "
                    f"must be the number of devices, {leading}. Pass sharding=PerDevice() to have "
                    "it reshaped, or sharding=jax.devices()[0] to keep it whole."
                )
        return batch

    with contextlib.closing(in_background(batches, prepare, size)) as prepared:
        placed = (place(batch, layout) for batch in prepared)
        yield from one_ahead(placed) if size else placed
