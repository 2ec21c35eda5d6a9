"""What `pack` is given, sorted into budgets and other leaves, and checked."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import first_difference, is_traced, short_name
from jaxbatch._data.dataset import Dataset
from jaxbatch._reading.fetched import RecordSource
from jaxbatch._reading.source import Source
from jaxbatch._sources.ragged import Ragged

NUMBERS = "segment_ids", "positions"


class _Column(NamedTuple):
    name: str
    """As `fill` and `shift` name it."""
    ragged: Ragged


class Entries:
    """A plain length counts as one budget, whose name is `None`."""

    def __init__(self, data: Any, length: Any, too_long: str, shift: Any) -> None:
        if isinstance(data, list | tuple):
            raise TypeError(
                f"ragged must be a Ragged, or a dict with one in it; got a {type(data).__name__}. "
                "Use Ragged.from_list, once for each field if the examples are dicts."
            )
        self.rest = dict(data) if isinstance(data, Mapping) else {"tokens": data}
        """What is left of the data once the sequences are taken out."""
        if isinstance(length, Mapping):
            self.budgets = _budgets(length, self.rest, too_long)
            self.groups = {name: _group(self.rest.pop(name), name) for name in self.budgets}
        else:
            self.budgets = {None: checks.integer("length", length)}
            self.groups = {None: _only_group(self.rest)}
        self.others, self.shift = _others(self.rest, self.groups), shift
        columns = dict(column for group in self.groups.values() for column in group.values())
        self.on_device = any(x.spec.place == "device" for x in (columns | self.others).values())
        self.stores: dict[str, Source] = {name: _on_host(x).store for name, x in columns.items()}
        """The values of every leaf, on the host, by name."""
        self.stores |= {name: _on_host(source) for name, source in self.others.items()}
        _check_shift(shift, self.stores, self.budgets)

    def offsets(self, budget: Any) -> np.ndarray:
        first, *_ = self.groups[budget].values()
        return checks.concrete("ragged", first.ragged.offsets).astype(np.int64, copy=False)

    def fills(self, fill: Any) -> dict[str, np.ndarray]:
        arrays, shift = {name: x for name, x in self.stores.items() if x.spec.is_array}, self.shift
        if not isinstance(fill, Mapping):
            fill = {name: fill for name in arrays if name not in self.others and name not in shift}
        if unknown := [name for name in fill if name not in arrays]:
            raise ValueError(f"fill names {unknown}, but the columns are {list(arrays)}.")
        if shifted := [name for name in fill if name in shift]:
            raise ValueError(
                f"fill names {shifted[0]!r}, whose padding has to point at the last slot of "
                f"{shift[shifted[0]]!r}, since it is shifted. Leave it out of fill."
            )
        zeros = {name: np.zeros((), x.dtype) for name, x in arrays.items()}
        return zeros | {
            name: checks.scalar_of(f"fill for {name!r}", value, arrays[name].dtype)
            for name, value in fill.items()
        }


def is_source(node: Any) -> bool:
    return isinstance(node, Source)


def _budgets(length: Mapping[str, int], data: dict[str, Any], too_long: str) -> dict[Any, int]:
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


def _group(entry: Any, budget: str) -> dict[str, _Column]:
    """The columns under one budget, by their keys in the result."""
    if not isinstance(entry, Mapping):
        return _checked({"tokens": _Column(str(budget), entry)})
    if not entry:
        raise ValueError(f"{budget!r} has a budget, but holds no Ragged.")
    _refuse_reserved(entry)
    return _checked({key: _Column(f"{budget}/{key}", x) for key, x in entry.items()})


def _only_group(data: dict[str, Any]) -> dict[str, _Column]:
    """The columns for a plain length, which are taken out of `data`."""
    _refuse_reserved(data)
    if not (names := [key for key, x in data.items() if isinstance(x, Ragged)]):
        kinds = {key: type(x).__name__ for key, x in data.items()}
        raise (TypeError if data else ValueError)(
            f"ragged must be a Ragged, or a dict with one in it; got {kinds}. Use "
            "Ragged.from_list, or precompute's ragged=. Give dicts of Ragged a budget each, as in "
            "pack(data, {name: 128})."
        )
    return _checked({key: _Column(key, data.pop(key)) for key in names})


def _refuse_reserved(columns: Mapping[str, Any]) -> None:
    if taken := [name for name in NUMBERS if name in columns]:
        raise ValueError(
            f"Columns need names other than {NUMBERS}, since pack adds those. Rename "
            f'{taken[0]!r}; coordinates could be "xyz".'
        )


def _checked(columns: dict[str, _Column]) -> dict[str, _Column]:
    first, *_ = columns.values()
    for name, column in columns.values():
        if not isinstance(column, Ragged):
            raise TypeError(
                f"{name!r} is under a budget, so it must be a Ragged; got {type(column).__name__}. "
                "Use Ragged.from_list, or precompute's ragged=; or, for one value an example, make "
                "it an entry of its own, with no budget."
            )
        at = (
            None
            if column is first.ragged
            else first_difference(column.lengths, first.ragged.lengths)
        )
        if at is not None:
            raise ValueError(
                f"{name!r} and {first.name!r} differ in length at sequence {at}. Columns that are "
                "packed together need one value for each token. Others need a budget of their own."
            )
    return columns


def _others(data: dict[str, Any], groups: dict[Any, dict[str, _Column]]) -> dict[str, Source]:
    """The leaves with one value an example, by name. All must have as many as the sequences."""
    others = {}
    if jax.tree.leaves(data, is_source):
        dataset = Dataset(data, "ragged", numeric=False)
        others = dict(zip(map(short_name, dataset.paths), dataset.sources, strict=True))
    sizes = dict(next(iter(group.values())) for group in groups.values()) | others
    first, *_ = sizes
    for name, source in sizes.items():
        if name in others and source.spec.padded and not isinstance(source, RecordSource):
            raise ValueError(
                f"{name!r} is a Ragged with no budget. Give its entry one, as in "
                f"pack(data, {{{name.partition('/')[0]!r}: 128, ...}}), or leave it out."
            )
        if len(source) != len(sizes[first]):
            raise ValueError(
                f"{name!r} has {len(source)} examples, but {first!r} has {len(sizes[first])}. A "
                "column with a value for each token has to be a Ragged."
            )
    return others


def _check_shift(shift: Any, stores: dict[str, Source], budgets: dict[Any, int]) -> None:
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
        if name not in stores:
            raise ValueError(f"shift names {name!r}, but the columns are {list(stores)}.")
        if target not in budgets:
            raise ValueError(f"shift points into {target!r}, but the budgets are {list(budgets)}.")
        dtype: Any = stores[name].dtype if stores[name].spec.is_array else np.dtype(object)
        if dtype.kind not in "iu" or np.iinfo(dtype).max < budgets[target] - 1:
            raise ValueError(
                f"{name!r} holds {dtype}, which cannot count to the {budgets[target]} slots of "
                f"{target!r}. Cast it to int32, with Ragged(x.values.astype(np.int32), x.offsets) "
                "if it is a Ragged."
            )


def _on_host(source: Any) -> Any:
    if source.spec.place == "device" and is_traced(source):
        raise TypeError("ragged must be concrete, but is traced. Pack it outside jit.")
    return jax.device_get(source) if source.spec.place == "device" else source
