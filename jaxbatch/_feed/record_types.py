"""The shapes and dtypes of `Records`, which the user's code decides anew for every batch.

If they change between steps, the user's step is compiled again. If they differ between hosts, a
program that communicates would hang.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxbatch._core import dtypes
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import Block
from jaxbatch._reading.spec import RowType

RecordTypes: TypeAlias = dict[str, dict[str, RowType]]
"""For each leaf of records, the type of a row of each of its fields. Both go by their names."""

ONE_TYPE = "Give the field one dtype and shape in Records(..., map=), as with np.float32(value)."


def types_of(dataset: Dataset, block: Block) -> RecordTypes:
    types: RecordTypes = {}
    for i in dataset.untyped:
        name = dataset.names[i]
        types[name] = {}
        for path, array in jax.tree.leaves_with_path(block.leaves[i]):
            row = RowType(array.shape[block.rows.ndim :], array.dtype)
            types[name][name + jax.tree_util.keystr(path)] = row
    return types


def describe(fields: dict[str, RowType]) -> str:
    return ", ".join(f"{_shown(row)} in {name}" for name, row in fields.items())


class Change(NamedTuple):
    field: str
    description: str
    is_of_dtype: bool


class FirstTypes:
    """Remembers the types of the first batch of each shape, to tell when later ones differ."""

    def __init__(self) -> None:
        self._first: dict[Any, RecordTypes] = {}
        self._warned: set[str] = set()

    def changes(self, block: Block, types: RecordTypes) -> Iterator[Change]:
        first = self._first.setdefault((block.shape, dtypes.x64_enabled()), types)
        for leaf, fields in first.items():
            for field, was in fields.items():
                now = types[leaf].get(field, was)
                if now != was:
                    description = (
                        f"{field} was {_shown(was)} in the first batch, and is {_shown(now)} at "
                        f"step {block.steps[0]}"
                    )
                    yield Change(field, description, now.dtype != was.dtype)

    def warn_of_new_dtypes(self, block: Block, types: RecordTypes) -> None:
        if not types:
            return
        for change in self.changes(block, types):
            if change.is_of_dtype and change.field not in self._warned:
                self._warned.add(change.field)
                message = f"{change.description}, so your step is compiled again. {ONE_TYPE}"
                warnings.warn(message, stacklevel=1)


def _shown(row: RowType) -> str:
    return f"{row.dtype}{list(row.shape)}"
