"""The one time that processes talk: to check that they were given the same arguments."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbatch._placement.transfer import own_context


def check_agreement(values: Mapping[str, int], devices: tuple[Any, ...]) -> None:
    """Raise on every process with one of `devices`, unless all have the same int32 `values`."""
    mesh = Mesh(np.array(devices), ("devices",))
    row = np.array([list(values.values())], np.int32)
    with own_context():
        rows = jax.make_array_from_callback(
            (len(devices), len(values)),
            NamedSharding(mesh, PartitionSpec("devices")),
            lambda _: row,
        )
        gather = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))
        table = np.asarray(gather(rows))
    differs = table != table[0]
    if differs.any():
        names = [name for name, column in zip(values, differs.T, strict=True) if column.any()]
        other = devices[differs.any(axis=1).argmax()].process_index
        raise ValueError(
            f"Processes {devices[0].process_index} and {other} disagree on the "
            f"{' and the '.join(names)}, so they would train on overlapping rows. Give every "
            "process the same key, the whole dataset and the same sampler; each reads only its "
            "own rows."
        )


def _identity(x: jax.Array) -> jax.Array:
    return x
