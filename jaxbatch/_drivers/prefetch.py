"""Prefetching for any iterator of batches."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._placement.layout import Layout, PerLocalDevice, layout_of
from jaxbatch._placement.shard import detach, place
from jaxbatch._running import settings
from jaxbatch._running.background import in_background, one_behind


class _Item(NamedTuple):
    batch: PyTree
    position: Any
    """The iterator's position after the batch."""
    is_placed: bool = False


def prefetch_to_device(
    iterator: Iterable[PyTree],
    size: int = 2,
    devices: Sequence[Any] | None = None,
    *,
    sharding: Any = None,
    state: Callable[[], Any] | None = None,
) -> Any:
    """Advance an iterator of batches in a thread, and transfer them ahead of use.

    Without `sharding`, this has the contract of Flax's function of the same name: the first axis
    of every leaf has one entry per device, and each goes to its device, ready for `pmap`.

    Args:
        iterator: Pytrees of arrays. It may reuse its buffers. With several processes it must not
            launch computations that communicate, unless `size` is 0.
        size: How many batches to fetch ahead. With 0 there is no thread.
        devices: The devices, in order; all the local ones by default.
        sharding: Place each batch as `shard` does, in place of `devices`.
        state: A function that gives the iterator's position, such as Grain's `get_state`. The
            result's `get_state()` then gives the position as of the last batch handed out, where
            the iterator itself has run ahead.

    Returns:
        An iterator of the batches, with `close()`.

    Examples:
        >>> batches = (np.full((2, 4), i) for i in range(3))
        >>> [int(x.sum()) for x in jb.prefetch_to_device(batches, devices=jax.devices()[:2])]
        [0, 8, 16]
    """
    size = checks.integer("size", size, low=0)
    if devices is not None and sharding is not None:
        raise ValueError("Give devices or sharding, not both. PerDevice(devices) is a sharding.")
    if state is not None:
        checks.function("state", state)
    layout = layout_of(sharding)
    first_axis = None
    if sharding is None:
        layout = dataclasses.replace(layout_of(PerLocalDevice(devices)), per_device=False)
        first_axis = len(layout.devices)

    def position() -> Any:
        return None if state is None else copy.deepcopy(state())

    items = (_Item(batch, position()) for batch in iterator)
    placed = _prefetch(items, size, layout, first_axis)
    if state is None:
        return _without_state(placed)
    return _WithState(placed, position())


def _without_state(placed: Generator[_Item, None, None]) -> Iterator[PyTree]:
    with contextlib.closing(placed):
        for item in placed:
            yield item.batch


class _WithState(Iterator[PyTree]):
    def __init__(self, placed: Generator[_Item, None, None], position: Any) -> None:
        self._placed = placed
        self._position = position

    def __next__(self) -> PyTree:
        item = next(self._placed)
        self._position = item.position
        return item.batch

    def get_state(self) -> Any:
        return copy.deepcopy(self._position)

    def close(self) -> None:
        self._placed.close()


def _prefetch(
    items: Iterator[_Item], size: int, layout: Layout, first_axis: int | None
) -> Generator[_Item, None, None]:
    had_x64 = dtypes.x64_enabled()
    transfer = functools.partial(_transfer, layout, first_axis, settings.transfer_guards())
    with contextlib.closing(in_background(items, transfer, size)) as transferred:
        placed = (_placed(item, layout) for item in transferred)
        for item in one_behind(placed) if size else placed:
            if had_x64 and not dtypes.x64_enabled():  # The thread still has the old setting.
                item = item._replace(batch=_narrowed(item.batch))
            yield item


def _transfer(
    layout: Layout, first_axis: int | None, guards: settings.Settings, item: _Item
) -> _Item:
    """Copy a batch and start its transfer. This is the work of the background thread."""
    batch = detach(item.batch, dtypes.x64_enabled())
    for path, leaf in jax.tree.leaves_with_path(batch):
        if first_axis is not None and leaf.shape[:1] != (first_axis,):
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} has shape {leaf.shape}, but its first axis "
                f"must be the number of devices, {first_axis}. Pass sharding=PerDevice() to have "
                "it reshaped, or sharding=jax.devices()[0] to keep it whole."
            )
    # Moving an array that is spread over hosts takes a program, which only the caller may launch.
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(batch)):
        return _Item(batch, item.position)
    with settings.applied(guards):
        return _Item(place(batch, layout), item.position, is_placed=True)


def _placed(item: _Item, layout: Layout) -> _Item:
    if item.is_placed:
        return item
    return _Item(place(item.batch, layout), item.position, is_placed=True)


def _narrowed(batch: PyTree) -> PyTree:
    """Return a batch that was transferred with x64 on as it would be with x64 off."""

    def narrow(path: Any, leaf: jax.Array) -> jax.Array:
        if not dtypes.needs_x64(leaf.dtype):
            return leaf
        name = f"batch{jax.tree_util.keystr(path)}"
        pieces = []
        for piece in leaf.addressable_shards:
            values = dtypes.narrow(jax.device_get(piece.data), name, x64=False)
            pieces.append(jax.device_put(values, piece.device))
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, pieces)

    return jax.tree.map_with_path(narrow, batch)
