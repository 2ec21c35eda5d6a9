"""Whole examples packed into rows: of one length, or of a budget for each kind of sequence."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked, is_masked, restrict
from jaxbatch._core.rng import PACK, from_key
from jaxbatch._data.pack_entries import NUMBERS, Entries, is_source
from jaxbatch._data.pack_plan import PackPlan, plan_budgets, plan_length
from jaxbatch._reading.source import Request, Source, naming, read_all
from jaxbatch._sources.gathered_records import gathered
from jaxbatch._sources.packed import Indices, Numbers, Packing, Values
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.stencil import Table


def pack(
    ragged: Ragged | Mapping[str, PyTree],
    length: int | Mapping[str, int],
    *,
    too_long: Literal["error", "split", "truncate"] = "error",
    key: jax.Array | None = None,
    fill: Any = 0,
    max_segments: int | None = None,
    shift: Mapping[str, str] | None = None,
    lazy: bool = False,
) -> dict[str, Any]:
    """Put whole examples side by side in rows of a fixed size.

    With one length, rows are filled from the longest sequence down, which wastes least, and so a
    row holds similar lengths. With budgets, examples are placed as they come, so a row is a fair
    sample of sizes.

    Args:
        ragged: The sequences; or a dict of `Ragged` with equal lengths, such as tokens and their
            labels. Its other leaves have one value for each example.
        length: The length of a row. Empty sequences then get no segment. Or a dict of budgets, each
            the length for one entry of `ragged`: a `Ragged`, or a dict of them with equal lengths.
        too_long: For a sequence longer than a plain `length`: raise an `"error"`, `"split"` it into
            pieces that each count as a sequence, or `"truncate"` it.
        key: Shuffles the examples, or with one length those of equal length, so that neighbours
            share no row.
        fill: The value of the sequences' padding, or a dict of values by name; 0 for the names left
            out. A nested column is named like `"edges/weight"`.
        max_segments: The most examples in one row.
        shift: Columns of indices, each with the budget that it points into. They are moved by their
            example's start there. Their padding points at that budget's last slot, kept free.
        lazy: Plan from the lengths alone, and read values, on the host, only for a batch.

    Returns:
        `"tokens"`, or the dict's names, beside `"segment_ids"` and `"positions"`; with budgets,
        such a dict for each one. Each is `(rows, length)`, with the feature axes behind. Segments
        count from 1 in each row, and 0 is padding. Positions count from 0 in each segment. Any
        other leaf is a `Masked` of `(rows, max_segments, ...)`, with segment `s` at `s - 1`. Unless
        lazy, they are arrays, on a device if any of the data is.

    Examples:
        >>> packed = jb.pack(jb.Ragged.from_list([[1, 2], [3, 4, 5], [6]]), 4)
        >>> packed["tokens"].tolist(), packed["segment_ids"].tolist()
        ([[3, 4, 5, 6], [1, 2, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])
        >>> atoms, bonds = jb.Ragged.from_list([[6, 8], [7, 7]]), jb.Ragged.from_list([[1], [0]])
        >>> graphs = {"atoms": atoms, "to": bonds, "label": np.array([5, 9])}
        >>> row = jb.take(jb.pack(graphs, {"atoms": 5, "to": 3}, shift={"to": "atoms"}), 0)
        >>> row["atoms"]["tokens"], row["to"]["tokens"], row["label"].data
        (array([6, 8, 7, 7, 0]), array([1, 2, 4]), array([5, 9]))
    """
    checks.choice("too_long", too_long, ("error", "split", "truncate"))
    most = None if max_segments is None else checks.integer("max_segments", max_segments)
    entries, rng = Entries(ragged, length, too_long, shift or {}), from_key(key).fold(PACK)
    stores, budgets, fills = entries.stores, entries.budgets, entries.fills(fill)
    offsets = {name: entries.offsets(name) for name in budgets}
    if None in budgets:
        plan = plan_length(offsets[None], budgets[None], too_long, rng, most, bool(entries.others))
    else:
        plan = plan_budgets(offsets, budgets, set(entries.shift.values()), rng, most)

    def column(name: str, rows: Packing) -> Any:
        if (target := entries.shift.get(name)) is not None:
            source: Source = Indices(rows, stores[name], plan.budgets[target], plan.examples)
        elif stores[name].spec.is_array:
            source = Values(rows, stores[name], fills[name])
        else:
            source = gathered(stores[name], _table(plan, rows))
        return delivered(source, name)

    def delivered(source: Source, name: str) -> Any:
        return source if lazy else _loaded(source, name, entries.on_device)

    packed: dict[Any, Any] = {}
    for name, group in entries.groups.items():
        rows = plan.budgets[name]
        entry = {key: column(x.name, rows) for key, x in group.items()}
        entry |= {key: delivered(Numbers(rows, key), key) for key in NUMBERS}
        packed |= entry if name is None else {name: entry}
    if entries.others:
        rows, names = plan.by_example(most), iter(entries.others)
        mask = delivered(Numbers(rows, "mask"), "mask")

        def by_example(node: Any) -> Masked:
            """A `Masked` needs no other mask, since its own is padded with false."""
            if is_masked(node):
                return jax.tree.map(lambda _: column(next(names), rows), node, is_leaf=is_source)
            values = column(next(names), rows)
            values = values if lazy else restrict(values, mask)
            return values if is_masked(values) else Masked(values, mask)

        packed |= jax.tree.map(
            by_example, entries.rest, is_leaf=lambda x: is_masked(x) or is_source(x)
        )
    return packed


def _table(plan: PackPlan, rows: Packing) -> Table:
    """The examples of each row. Its empty slots repeat the last."""
    pieces = rows.firsts[:-1, None] + np.arange(rows.length)
    return Table(plan.examples[np.minimum(pieces, rows.firsts[1:, None] - 1)])


def _loaded(source: Source, name: str, on_device: bool) -> PyTree:
    x64 = dtypes.x64_enabled()

    def place(x: np.ndarray) -> Any:
        fits = on_device and dtypes.is_numeric(x.dtype)
        return jnp.asarray(dtypes.narrow(x, repr(name), x64)) if fits else x

    with naming(repr(name)):
        if source.spec.is_array:
            return place(read_all(source, len(source), np.asarray))
        return jax.tree.map(place, source.read(Request(np.arange(len(source)), x64=x64)))
