"""Sources that are pytrees, so that `jax.device_put` moves them and `jit` accepts them."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxbatch._core.arrays import is_traced
from jaxbatch._reading.source import Source
from jaxbatch._sources.pickling import by_reference

TABLES_FIX = (
    "jax.tree.map reaches the row numbers inside it as well as its values. Change the values "
    "before you wrap or split them, or change each batch in transform=."
)


@dataclasses.dataclass(frozen=True)
class _Seal:
    """A checksum of the tables. It is part of the pytree's structure, but is not compared."""

    checksum: int | None = dataclasses.field(compare=False)


class Composite(Source):
    """The attributes in `children` and `tables` are subtrees, and those in `static` are not.

    Tables hold row numbers. `jax.tree.map` cannot tell them from values, so they are sealed.
    """

    children: ClassVar[tuple[str, ...]]
    tables: ClassVar[tuple[str, ...]]
    static: ClassVar[tuple[str, ...]] = ()
    _seal = _Seal(None)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._with_keys, cls._unflatten, cls._flatten)

    def seal(self) -> None:
        self._seal = _Seal(self._checksum())

    def tables_were_changed(self) -> bool:
        sealed = self._seal.checksum
        return sealed is not None and self._checksum() not in (None, sealed)

    def refuse_changed_tables(self) -> None:
        if self.tables_were_changed():
            raise ValueError(f"The rows that {self!r} stands for were changed. {TABLES_FIX}")

    def rebuilt(self, child: Any, place_table: Callable[[Any], Any]) -> Self:
        """A copy with another `child` as its only one, and with its tables placed anew."""
        (_, *tables), static = self._flatten()
        return self._unflatten(static, [child, *jax.tree.map(place_table, tables)])

    def _checksum(self) -> int | None:
        tables, checksum = jax.tree.leaves([getattr(self, name) for name in self.tables]), 0
        if is_traced(tables):
            return None
        for table in map(np.ravel, jax.device_get(tables)):
            for start in range(0, len(table), 2**16):  # as int64, since a device narrows them
                checksum = zlib.crc32(table[start : start + 2**16].astype(np.int64).data, checksum)
        return checksum

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        # Traced tables lose their checksum, since a cached program may return others for them.
        children = [getattr(self, name) for name in self.children + self.tables]
        seal = _Seal(None) if is_traced(children[len(self.children) :]) else self._seal
        return children, (seal, *(getattr(self, name) for name in self.static))

    def _with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        children, static = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, self.children + self.tables)
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        source = object.__new__(cls)
        names = ("_seal", *cls.static, *cls.children, *cls.tables)
        vars(source).update(zip(names, (*static, *children), strict=True))
        tables = jax.tree.leaves(children[len(cls.children) :], lambda x: isinstance(x, Source))
        if wrapped := [x for x in tables if isinstance(x, Source)]:
            raise TypeError(
                f"jax.tree.map looked inside a {cls.__name__}, and wrapped its row numbers in "
                f"{wrapped[0]!r}. Use {{name: f(leaf) for name, leaf in data.items()}}, or pass "
                "is_leaf=lambda x: isinstance(x, jaxbatch.Ragged)."
            )
        return source

    def __reduce__(self) -> tuple[Any, ...]:
        children, static = self._flatten()
        return self._unflatten, (static, [by_reference(child) for child in children])

    def __copy__(self) -> Self:
        return self._unflatten(*reversed(self._flatten()))
