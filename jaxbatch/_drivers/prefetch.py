"""Prefetching for any iterator of batches."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._drivers.background import in_background, one_ahead
from jaxbatch._placement.layout import Layout, PerLocalDevice, layout_of
from jaxbatch._placement.transfer import detach, place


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
    batches = iter(iterator)
    if state is None:
        return _prefetch(
            ((batch, None) for batch in batches), size, layout, leading, lambda _: None
        )
    return _WithState(batches, state, size, layout, leading)


class _WithState(Iterator[PyTree]):
    def __init__(self, batches: Iterator[PyTree], state: Callable[[], Any], *placing: Any) -> None:
        self._latest = latest = [copy.deepcopy(state())]
        pairs = ((batch, copy.deepcopy(state())) for batch in batches)
        size, layout, leading = placing
        self._batches = _prefetch(
            pairs, size, layout, leading, functools.partial(latest.__setitem__, 0)
        )

    def __next__(self) -> PyTree:
        return next(self._batches)

    def get_state(self) -> Any:
        return copy.deepcopy(self._latest[0])

    def close(self) -> None:
        self._batches.close()


def _prefetch(
    pairs: Iterator[tuple[PyTree, Any]],
    size: int,
    layout: Layout,
    leading: int | None,
    reached: Callable[[Any], None],
) -> Generator[PyTree, None, None]:
    """`pairs` has each batch with the position after it, which `reached` is told in its turn."""
    x64 = dtypes.x64_enabled()

    def prepare(pair: tuple[PyTree, Any]) -> tuple[PyTree, Any]:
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
        for batch, position in one_ahead(placed) if size else placed:
            reached(position)
            yield batch
