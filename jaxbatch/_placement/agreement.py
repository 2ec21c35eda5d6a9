"""The only times that processes talk: to check their arguments, and their shares of records."""

import collections
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbatch._placement.shard import our_launches

Item = TypeVar("Item")
FILES = "names and sizes of the files"
_COMPARED_AHEAD = 2


def check_agreement(values: Mapping[str, int], devices: tuple[Any, ...]) -> None:
    """Raise on every process with one of `devices`, unless all have the same int32 `values`."""
    if found := _differences(jax.device_get(_exchange(list(values.values()), devices)), devices):
        columns, processes = found
        names = [name for i, name in enumerate(values) if i in columns]
        raise ValueError(
            f"{processes} disagree on the {' and the '.join(names)}, so they would train on "
            "overlapping rows. Give every process the same key, the whole dataset and the same "
            "sampler; each reads only its own rows."
        )


def with_same_shapes(
    shares: Iterator[Item],
    names: list[str],
    row_types: Callable[[Item], list[str]],
    devices: tuple[Any, ...],
    reads_ahead: bool,
) -> Iterator[Item]:
    """Each of this process's `shares`, once it is known that all processes have its `row_types`.

    An exchange queues behind the steps that are running. So if every process `reads_ahead`, it is
    started some batches early, and is over by the time that its batch is wanted. All processes have
    to start the same exchanges, so one whose reading has failed or ended still takes part.
    """

    def start() -> tuple[Any, list[str], jax.Array]:
        share: Any
        try:
            share = next(shares)
            kinds = row_types(share)
        except Exception as error:
            share, kinds = error, [""] * len(names)
        digests = [zlib.crc32(kind.encode()) >> 1 for kind in kinds]
        return (
            share,
            kinds,
            _exchange([reads_ahead, isinstance(share, Exception), *digests], devices),
        )

    started: collections.deque[tuple[Any, list[str], jax.Array]] = collections.deque()
    while True:
        share, kinds, exchanged = started.popleft() if started else start()
        if isinstance(share, StopIteration):
            return
        table = jax.device_get(exchanged)
        if isinstance(share, Exception):
            raise share
        if table[:, 1].any():
            failed = devices[table[:, 1].argmax()].process_index
            raise RuntimeError(
                f"Process {failed} could not read its share of the batch. See its error."
            )
        if found := _differences(table[:, 2:], devices):
            (i, *_), processes = found
            raise ValueError(
                f"{processes} collated their shares of {names[i]} into different shapes or dtypes; "
                f"here a row is {kinds[i]}. Pad to a fixed length, as Records(..., longest=) does."
            )
        while table[:, 0].all() and len(started) < _COMPARED_AHEAD:
            started.append(start())
        yield share


def _exchange(values: list[int], devices: tuple[Any, ...]) -> jax.Array:
    """A table with a row of `values` for each device. It does not wait for the other processes."""
    sharding, gather = _gathering(devices)
    row = np.array([values], np.int32)
    with our_launches():
        return gather(
            jax.make_array_from_callback((len(devices), len(values)), sharding, lambda _: row)
        )


def _differences(table: np.ndarray, devices: tuple[Any, ...]) -> tuple[list[int], str] | None:
    """The columns whose values differ, and two processes between which they do."""
    if not (differs := table != table[0]).any():
        return None
    other = devices[differs.any(axis=1).argmax()].process_index
    columns = np.flatnonzero(differs.any(axis=0)).tolist()
    return columns, f"Processes {devices[0].process_index} and {other}"


@functools.lru_cache(maxsize=16)
def _gathering(devices: tuple[Any, ...]) -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array(devices), ("devices",))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("devices")), gather
