"""The fields of records that `longest=` names. They are padded once the whole batch is known."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, short_name
from jaxbatch._reading.source import Request


@dataclasses.dataclass
class Uneven:
    """Stands for such a field in a batch until then. It is a leaf to JAX."""

    field: str
    sequences: list[np.ndarray]

    def has_no_type(self) -> bool:
        """An empty list or vector tells neither the shape nor the dtype of what it would hold."""
        return all(sequence.shape == (0,) for sequence in self.sequences)

    def name(self, number: Any) -> str:
        return f"Record {number}" + (f"[{self.field!r}]" if self.field else "")


def mark_uneven(batch: PyTree, numbers: Sequence[Any], request: Request) -> PyTree:
    """`batch`, with an `Uneven` in place of each field that the request has a length for."""
    if not (missing := set(request.lengths)):
        return batch

    def marked(field: str, node: Any) -> Uneven:
        uneven = Uneven(field, [])
        missing.discard(field)
        for number, value in zip(numbers, node, strict=True):
            uneven.sequences.append(_sequence(value, uneven.name(number), request.x64))
        return uneven

    batch = _map_fields(marked, batch, request.lengths)
    if missing:
        fields = [short_name(path) for path, _ in jax.tree.leaves_with_path(batch)]
        raise ValueError(f"longest names {sorted(missing)}, but the records' fields are {fields}.")
    return batch


def _sequence(value: Any, name: str, x64: bool) -> np.ndarray:
    array = dtypes.to_numpy(value, name, x64)
    if not array.ndim:
        raise ValueError(
            f"{name} is {value!r:.40}, but longest= wants a sequence of numbers there. Name the "
            'fields that are sequences, as in longest={"ids": 512}, or tokenise text with map=.'
        )
    # An empty list is float64 to NumPy, but token ids are the likelier.
    return array.astype(np.int64) if isinstance(value, list) and not value else array


def truncated(record: PyTree, longest: Mapping[str, int]) -> PyTree:
    """One record, with each field of `longest` cut to that length."""
    return _map_fields(lambda field, node: node[: longest[field]], record, longest)


def _map_fields(f: Callable[[str, Any], Any], tree: PyTree, fields: Container[str]) -> PyTree:
    """`tree`, with `f(field, node)` in place of each of the `fields`, even one that is a list."""

    def is_field(path: Any, _: Any) -> bool:
        return short_name(path) in fields

    def visit(path: Any, node: Any) -> Any:
        return f(short_name(path), node) if is_field(path, node) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=is_field, is_leaf_takes_path=True)


def check_length(length: int, name: str, longest: int, width: int) -> None:
    if length > min(longest, width):
        limit = f"its bucket's {width}. Give Buckets the lengths that records have after map"
        if length > longest:
            limit = f"longest={longest}. Raise that"
        raise ValueError(
            f"{name} has length {length}, more than {limit}, or cut it: pass "
            'too_long="truncate" to Records.'
        )
