"""Prefetching for any iterator of batches."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._placement.layout import Layout, PerLocalDevice, layout_of
from jaxbatch._placement.shard import detach, place
from jaxbatch._running.threads import in_background, one_ahead

_Pair: TypeAlias = tuple[PyTree, Any]
"""A batch, and the iterator's position after it."""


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
    layout, leading = layout_of(sharding), None
    if sharding is None:
        layout = dataclasses.replace(layout_of(PerLocalDevice(devices)), per_device=False)
        leading = len(layout.devices)
    pairs = ((batch, copy.deepcopy(state()) if state is not None else None) for batch in iterator)
    placed = _prefetch(pairs, size, layout, leading)
    return _without_state(placed) if state is None else _WithState(placed, copy.deepcopy(state()))


def _without_state(placed: Generator[_Pair, None, None]) -> Iterator[PyTree]:
    with contextlib.closing(placed):
        for batch, _ in placed:
            yield batch


class _WithState(Iterator[PyTree]):
    def __init__(self, placed: Generator[_Pair, None, None], position: Any) -> None:
        self._placed, self._position = placed, position

    def __next__(self) -> PyTree:
        batch, self._position = next(self._placed)
        return batch

    def get_state(self) -> Any:
        return copy.deepcopy(self._position)

    def close(self) -> None:
        self._placed.close()


def _prefetch(
    pairs: Iterator[_Pair], size: int, layout: Layout, leading: int | None
) -> Generator[_Pair, None, None]:
    x64 = dtypes.x64_enabled()

    def prepare(pair: _Pair) -> _Pair:
        batch, position = pair
        batch = detach(batch, x64)
        for path, leaf in jax.tree.leaves_with_path(batch):
            if leading is not None and leaf.shape[:1] != (leading,):
                raise ValueError(
                    f"batch{jax.tree_util.keystr(path)} has shape {leaf.shape}, but its first axis "
                    f"must be the number of devices, {leading}. Pass sharding=PerDevice() to have "
                    "it reshaped, or sharding=jax.devices()[0] to keep it whole."
                )
        return batch, position

    def transfer(batch: PyTree) -> PyTree:
        was_turned_off = x64 and not dtypes.x64_enabled()
        return place(detach(batch, x64=False) if was_turned_off else batch, layout)

    with contextlib.closing(in_background(pairs, prepare, size)) as prepared:
        placed = ((transfer(batch), position) for batch, position in prepared)
        yield from one_ahead(placed) if size else placed
