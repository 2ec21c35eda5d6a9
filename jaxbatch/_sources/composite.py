"""The base of sources that are pytrees, which `jax.device_put` moves and `jit` accepts."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxbatch._core.arrays import is_traced
from jaxbatch._reading.source import Source
from jaxbatch._sources.handles import by_reference

TABLES_FIX = (
    "jax.tree.map reaches the row numbers inside it as well as its values. Change the values "
    "before you wrap or split them, or change each batch in transform=."
)


@dataclasses.dataclass(frozen=True)
class _Checksum:
    """It travels in the pytree's structure. It is never compared, so it causes no compiling."""

    value: int | None = dataclasses.field(compare=False)


class Composite(Source):
    """A source over some data, with a table of row numbers that says how to read it.

    A subclass names its attributes in the three class variables below. Only those survive
    `jax.tree.map` and pickling, so anything else has to be worked out from them when it is needed.

    To `jax.tree.map`, a table is an array like any other, so `tree.map(lambda x: x * 2, data)`
    would silently choose other rows. A subclass therefore calls `_remember_table` once it has one,
    and checks for a change before the first read.
    """

    data_field: ClassVar[str]
    table_field: ClassVar[str]
    static_fields: ClassVar[tuple[str, ...]]
    _checksum = _Checksum(None)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._with_keys, cls._unflatten, cls._flatten)

    def __reduce__(self) -> tuple[Any, ...]:
        children, static = self._flatten()
        return self._unflatten, (static, [by_reference(child) for child in children])

    def __copy__(self) -> Self:
        children, static = self._flatten()
        return self._unflatten(static, children)

    def _remember_table(self) -> None:
        self._checksum = _Checksum(self._table_checksum())

    def _table_was_changed(self) -> bool:
        if self._checksum.value is None:
            return False
        return self._table_checksum() not in (None, self._checksum.value)

    def _check_table(self) -> None:
        if self._table_was_changed():
            raise ValueError(f"The rows that {self!r} stands for were changed. {TABLES_FIX}")

    def _with_data(self, data: Any, place_table: Callable[[Any], Any]) -> Self:
        """Return a copy that reads from `data`. `shard_data` moves a source with it."""
        (_, table), static = self._flatten()
        return self._unflatten(static, [data, jax.tree.map(place_table, table)])

    def _table_checksum(self) -> int | None:
        arrays = jax.tree.leaves(getattr(self, self.table_field))
        if is_traced(arrays):
            return None
        checksum = 0
        for array in jax.device_get(arrays):
            numbers = np.ravel(array)
            for start in range(0, len(numbers), 2**16):
                # A device narrows the dtype, which must not count as a change.
                piece = numbers[start : start + 2**16].astype(np.int64)
                checksum = zlib.crc32(piece.data, checksum)
        return checksum

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        data = getattr(self, self.data_field)
        table = getattr(self, self.table_field)
        # A traced table loses its checksum, since a cached program may return another in its place.
        checksum = _Checksum(None) if is_traced(table) else self._checksum
        static = [getattr(self, name) for name in self.static_fields]
        return [data, table], (checksum, *static)

    def _with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        children, static = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, (self.data_field, self.table_field))
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        data, table = children
        for leaf in jax.tree.leaves(table, is_leaf=lambda node: isinstance(node, Source)):
            if isinstance(leaf, Source):
                raise TypeError(
                    f"jax.tree.map looked inside a {cls.__name__}, and wrapped its row numbers in "
                    f"{leaf!r}. Use {{name: f(leaf) for name, leaf in data.items()}}, or pass "
                    "is_leaf=lambda x: isinstance(x, jaxbatch.Ragged)."
                )
        source = object.__new__(cls)
        setattr(source, cls.data_field, data)
        setattr(source, cls.table_field, table)
        for name, value in zip(("_checksum", *cls.static_fields), static, strict=True):
            setattr(source, name, value)
        return source
