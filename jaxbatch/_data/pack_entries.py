"""What `pack` is given, sorted into budgets and other leaves, and checked."""

from collections.abc import Hashable, Mapping
from typing import Any, Final, NamedTuple

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import first_difference, is_traced, short_name
from jaxbatch._data.dataset import Dataset
from jaxbatch._reading.source import Source
from jaxbatch._sources.ragged import Ragged

NUMBERS: Final = ("segment_ids", "positions")
"""The columns that `pack` adds."""


class _Column(NamedTuple):
    name: str
    """Its name in `fill` and `shift`, such as `"edges/weight"`."""
    ragged: Ragged


class Entries:
    """The arguments of `pack`. A plain length counts as one budget, whose name is `None`.

    Attributes:
        budgets: The length of a row under each budget.
        groups: The columns under each budget, by their keys in the result.
        rest: The data without those columns. Its leaves have one value for each example.
        others: The leaves of `rest` by name.
        values: The values of every column and every other leaf, on the host, by name.
        fills: The padding of each of those that is a single array.
        shift: The budget that each column of indices points into.
        is_on_device: Whether any of the data is.
    """

    def __init__(self, data: Any, length: Any, too_long: str, shift: Any, fill: Any) -> None:
        if isinstance(data, list | tuple):
            raise TypeError(
                f"ragged must be a Ragged, or a dict with one in it; got a {type(data).__name__}. "
                "Use Ragged.from_list, once for each field if the examples are dicts."
            )
        self.rest = dict(data) if isinstance(data, Mapping) else {"tokens": data}
        if isinstance(length, Mapping):
            self.budgets = _checked_budgets(length, self.rest, too_long)
            self.groups = {name: _budgets_group(self.rest.pop(name), name) for name in self.budgets}
        else:
            self.budgets = {None: checks.integer("length", length)}
            self.groups = {None: _pop_ragged(self.rest)}
        self.others = _other_leaves(self.rest, self.groups)

        self.values: dict[str, Source] = {}
        self.is_on_device = False
        for group in self.groups.values():
            for name, ragged in group.values():
                self.values[name] = _on_host(ragged).store
                self.is_on_device |= ragged.spec.place == "device"
        for name, source in self.others.items():
            self.values[name] = _on_host(source)
            self.is_on_device |= source.spec.place == "device"

        _check_shift(shift, self.values, self.budgets)
        self.shift = shift
        self.fills = self._checked_fills(fill)

    def offsets(self, budget: Any) -> np.ndarray:
        """Return the offsets that all the columns under a budget share."""
        offsets = _first_column(self.groups[budget]).ragged.offsets
        return checks.concrete("ragged", offsets).astype(np.int64, copy=False)

    def _checked_fills(self, fill: Any) -> dict[str, np.ndarray]:
        dtype_of = {name: x.dtype for name, x in self.values.items() if x.spec.is_array}
        if not isinstance(fill, Mapping):  # A single value is for the plain sequences alone.
            plain = dtype_of.keys() - self.others.keys() - self.shift.keys()
            fill = {name: fill for name in dtype_of if name in plain}

        fills = {name: np.zeros((), dtype) for name, dtype in dtype_of.items()}
        for name, value in fill.items():
            if name not in dtype_of:
                raise ValueError(f"fill names {[name]}, but the columns are {list(dtype_of)}.")
            if name in self.shift:
                raise ValueError(
                    f"fill names {name!r}, whose padding has to point at the last slot of "
                    f"{self.shift[name]!r}, since it is shifted. Leave it out of fill."
                )
            fills[name] = checks.scalar_of(f"fill for {name!r}", value, dtype_of[name])
        return fills


def is_source(node: Any) -> bool:
    return isinstance(node, Source)


def _first_column(group: dict[str, _Column]) -> _Column:
    return next(iter(group.values()))


def _checked_budgets(
    length: Mapping[str, int], data: dict[str, Any], too_long: str
) -> dict[Any, int]:
    if not length or not set(length) <= set(data):
        raise ValueError(
            f"The budgets name {list(length)}, but the entries of the data are {list(data)}. Give "
            "a budget to each entry that holds sequences."
        )
    if too_long != "error":
        raise ValueError(
            f"too_long={too_long!r} would cut an example apart, so it needs a plain length. Cut a "
            "Ragged beforehand with its truncate, or leave examples out with subset."
        )
    return {name: checks.integer(f"The budget for {name!r}", n) for name, n in length.items()}


def _budgets_group(entry: Any, budget: str) -> dict[str, _Column]:
    """Return the columns of the entry that has a budget, which is a `Ragged` or a dict of them."""
    if not isinstance(entry, Mapping):
        return _checked_group({"tokens": _Column(str(budget), entry)})
    if not entry:
        raise ValueError(f"{budget!r} has a budget, but holds no Ragged.")
    _refuse_reserved_names(entry)
    return _checked_group({key: _Column(f"{budget}/{key}", x) for key, x in entry.items()})


def _pop_ragged(data: dict[str, Any]) -> dict[str, _Column]:
    """Take the columns for a plain length out of `data`, and return them."""
    _refuse_reserved_names(data)
    names = [name for name, entry in data.items() if isinstance(entry, Ragged)]
    if not names:
        types = {name: type(entry).__name__ for name, entry in data.items()}
        error = TypeError if data else ValueError
        raise error(
            f"ragged must be a Ragged, or a dict with one in it; got {types}. Use "
            "Ragged.from_list, or precompute's ragged=. Give dicts of Ragged a budget each, as in "
            "pack(data, {name: 128})."
        )
    return _checked_group({name: _Column(name, data.pop(name)) for name in names})


def _refuse_reserved_names(columns: Mapping[str, Any]) -> None:
    for name in NUMBERS:
        if name in columns:
            raise ValueError(
                f"Columns need names other than {NUMBERS}, since pack adds those. Rename "
                f'{name!r}; coordinates could be "xyz".'
            )


def _checked_group(group: dict[str, _Column]) -> dict[str, _Column]:
    first = _first_column(group)
    for name, ragged in group.values():
        if not isinstance(ragged, Ragged):
            raise TypeError(
                f"{name!r} is under a budget, so it must be a Ragged; got {type(ragged).__name__}. "
                "Use Ragged.from_list, or precompute's ragged=; or, for one value an example, make "
                "it an entry of its own, with no budget."
            )
        if ragged is first.ragged:
            continue
        sequence = first_difference(ragged.lengths, first.ragged.lengths)
        if sequence is not None:
            raise ValueError(
                f"{name!r} and {first.name!r} differ in length at sequence {sequence}. Columns "
                "that are packed together need one value for each token. Others need a budget of "
                "their own."
            )
    return group


def _other_leaves(rest: dict[str, Any], groups: dict[Any, dict[str, _Column]]) -> dict[str, Source]:
    """Return the leaves of `rest` by name, and check that all the data has as many examples."""
    others = {}
    if jax.tree.leaves(rest, is_source):
        dataset = Dataset(rest, "ragged", numeric=False)
        others = dict(zip(map(short_name, dataset.paths), dataset.sources, strict=True))
    for name, source in others.items():
        if source.spec.padded and source.spec.is_typed:
            entry = name.partition("/")[0]
            raise ValueError(
                f"{name!r} is a Ragged with no budget. Give its entry one, as in "
                f"pack(data, {{{entry!r}: 128, ...}}), or leave it out."
            )

    leaves = [*map(_first_column, groups.values()), *others.items()]
    first_name, first = leaves[0]
    for name, source in leaves:
        if len(source) != len(first):
            raise ValueError(
                f"{name!r} has {len(source)} examples, but {first_name!r} has {len(first)}. A "
                "column with a value for each token has to be a Ragged."
            )
    return others


def _check_shift(shift: Any, values: dict[str, Source], budgets: dict[Any, int]) -> None:
    if not isinstance(shift, Mapping) or not all(isinstance(x, Hashable) for x in shift.values()):
        raise TypeError(
            "shift must be a flat dict from each column of indices to the budget that it points "
            f"into, such as {{'edges/senders': 'nodes'}}; got {shift!r:.80}."
        )
    if shift and None in budgets:
        raise ValueError(
            "shift needs budgets to point into, as in pack(data, {'nodes': 256, ...})."
        )
    for name, target in shift.items():
        if name not in values:
            raise ValueError(f"shift names {name!r}, but the columns are {list(values)}.")
        if target not in budgets:
            raise ValueError(f"shift points into {target!r}, but the budgets are {list(budgets)}.")
        dtype: Any = values[name].dtype if values[name].spec.is_array else np.dtype(object)
        if dtype.kind not in "iu" or np.iinfo(dtype).max < budgets[target] - 1:
            raise ValueError(
                f"{name!r} holds {dtype}, which cannot count to the {budgets[target]} slots of "
                f"{target!r}. Cast it to int32, with Ragged(x.values.astype(np.int32), x.offsets) "
                "if it is a Ragged."
            )


def _on_host(source: Any) -> Any:
    if source.spec.place != "device":
        return source
    if is_traced(source):
        raise TypeError("ragged must be concrete, but is traced. Pack it outside jit.")
    return jax.device_get(source)
