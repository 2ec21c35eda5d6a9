"""The only times that processes talk: to check their arguments, and their shares of records."""

import collections
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbatch._core.arrays import is_compiling
from jaxbatch._placement.shard import our_launches

Item = TypeVar("Item")
_COMPARED_AHEAD = 2


def check_agreement(values: Mapping[str, int], devices: tuple[Any, ...]) -> None:
    """Raise on every process with one of `devices`, unless all have the same int32 `values`."""
    row = list(values.values())
    if is_compiling():
        # The answer is needed now, and another thread is outside the user's `jit` and its mesh.
        with ThreadPoolExecutor(1) as pool:
            table = pool.submit(lambda: jax.device_get(_exchange(row, devices))).result()
    else:
        table = jax.device_get(_exchange(row, devices))
    columns = _differing_columns(table)
    if columns:
        names = [name for i, name in enumerate(values) if i in columns]
        raise ValueError(
            f"{_two_that_differ(table, devices)} disagree on the {' and the '.join(names)}, so "
            "they would train on overlapping rows. Give every process the same key, the whole "
            "dataset, the same sampler and the same steps; each reads only its own rows."
        )


class _Comparison(NamedTuple):
    share: Any
    """It is the error, if reading failed or ended."""
    row_types: list[str]
    table: jax.Array
    """For each device: whether it reads ahead, whether it failed, and a digest of each type."""


def with_same_shapes(
    shares: Iterator[Item],
    names: list[str],
    row_types: Callable[[Item], list[str]],
    devices: tuple[Any, ...],
    reads_ahead: bool,
) -> Iterator[Item]:
    """Yield each of this process's `shares` once all processes are known to have its `row_types`.

    An exchange queues behind the steps that are running. So if every process `reads_ahead`, it is
    started some batches early, and is over by the time that its batch is wanted. All processes have
    to start the same exchanges, so one whose reading has failed or ended still takes part.
    """

    def start_next() -> _Comparison:
        share: Any
        try:
            share = next(shares)
            types = row_types(share)
        except Exception as error:
            share = error
            types = [""] * len(names)
        digests = [zlib.crc32(text.encode()) >> 1 for text in types]
        row = [reads_ahead, isinstance(share, Exception), *digests]
        return _Comparison(share, types, _exchange(row, devices))

    started: collections.deque[_Comparison] = collections.deque()
    while True:
        comparison = started.popleft() if started else start_next()
        if isinstance(comparison.share, StopIteration):
            return
        table = jax.device_get(comparison.table)
        if isinstance(comparison.share, Exception):
            raise comparison.share
        all_read_ahead = table[:, 0].all()
        has_failed = table[:, 1]
        digests = table[:, 2:]
        if has_failed.any():
            failed = devices[has_failed.argmax()].process_index
            raise RuntimeError(
                f"Process {failed} could not read its share of the batch. See its error."
            )
        for i in _differing_columns(digests):
            raise ValueError(
                f"{_two_that_differ(digests, devices)} collated their shares of {names[i]} into "
                f"different shapes or dtypes; here a row is {comparison.row_types[i]}. Pad to a "
                "fixed length, as Records(..., longest=) does."
            )
        while all_read_ahead and len(started) < _COMPARED_AHEAD:
            started.append(start_next())
        yield comparison.share


def _exchange(values: list[int], devices: tuple[Any, ...]) -> jax.Array:
    """Return a table with each device's row of `values`, without waiting for the others."""
    sharding, gather = _gathering(devices)
    row = np.array([values], np.int32)
    with our_launches():
        return gather(
            jax.make_array_from_callback((len(devices), len(values)), sharding, lambda _: row)
        )


def _differing_columns(table: np.ndarray) -> list[int]:
    return np.flatnonzero((table != table[0]).any(axis=0)).tolist()


def _two_that_differ(table: np.ndarray, devices: tuple[Any, ...]) -> str:
    other = devices[(table != table[0]).any(axis=1).argmax()]
    return f"Processes {devices[0].process_index} and {other.process_index}"


@functools.lru_cache(maxsize=16)
def _gathering(devices: tuple[Any, ...]) -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array(devices), ("devices",))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("devices")), gather
