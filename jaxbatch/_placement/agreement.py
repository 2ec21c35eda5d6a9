"""The only times that processes talk: to check their arguments, and their shares of records."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbatch._core.arrays import PyTree
from jaxbatch._placement.transfer import our_launches


def check_agreement(values: Mapping[str, int], devices: tuple[Any, ...]) -> None:
    """Raise on every process with one of `devices`, unless all have the same int32 `values`."""
    if found := _differences(values, devices):
        names, processes = found
        raise ValueError(
            f"{processes} disagree on the {' and the '.join(names)}, so they would train on "
            "overlapping rows. Give every process the same key, the whole dataset and the same "
            "sampler; each reads only its own rows."
        )


def check_same_shapes(shares: Mapping[str, PyTree], axes: int, devices: tuple[Any, ...]) -> None:
    """Likewise for the rows that lie behind the first `axes` axes of each process's arrays."""
    kinds = {
        name: str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[axes:])}", share))
        for name, share in shares.items()
    }
    digests = {name: zlib.crc32(kind.encode()) >> 1 for name, kind in kinds.items()}
    if found := _differences(digests, devices):
        (name, *_), processes = found
        raise ValueError(
            f"{processes} collated their shares of {name} into different shapes or dtypes; here "
            f"a row is {kinds[name]}. Pad to a fixed length, as Records(..., longest=) does."
        )


def _differences(
    values: Mapping[str, int], devices: tuple[Any, ...]
) -> tuple[list[str], str] | None:
    """The names of the values that differ, and two processes between which they do."""
    sharding, gather = _gathering(devices)
    row = np.array([list(values.values())], np.int32)
    with our_launches():
        rows = jax.make_array_from_callback((len(devices), len(values)), sharding, lambda _: row)
        table = np.asarray(gather(rows))
    if not (differs := table != table[0]).any():
        return None
    names = [name for name, column in zip(values, differs.T, strict=True) if column.any()]
    other = devices[differs.any(axis=1).argmax()].process_index
    return names, f"Processes {devices[0].process_index} and {other}"


@functools.lru_cache(maxsize=16)
def _gathering(devices: tuple[Any, ...]) -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array(devices), ("devices",))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("devices")), gather
