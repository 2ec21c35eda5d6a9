"""Whole examples packed into rows: of one length, or with a budget for each kind of sequence.

`pack_entries.py` sorts and checks the arguments, `pack_plan.py` decides which examples share a
row, and `_sources/packed.py` reads such rows. This file makes the leaves of the result.
"""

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
from jaxbatch._sources.gathered import gathered
from jaxbatch._sources.neighbours import Members
from jaxbatch._sources.packed import PackedIndices, PackedNumbers, PackedValues, Packing
from jaxbatch._sources.ragged import Ragged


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
    if max_segments is not None:
        max_segments = checks.integer("max_segments", max_segments)
    entries = Entries(ragged, length, too_long, shift or {}, fill)
    rng = from_key(key).fold(PACK)

    budgets = entries.budgets
    offsets = {name: entries.offsets(name) for name in budgets}
    if isinstance(length, Mapping):
        pointed_at = set(entries.shift.values())
        plan = plan_budgets(offsets, budgets, pointed_at, rng, max_segments)
    else:
        has_others = bool(entries.others)
        plan = plan_length(offsets[None], budgets[None], too_long, rng, max_segments, has_others)

    leaves = _Leaves(entries, plan, lazy)
    if isinstance(length, Mapping):
        packed = {name: leaves.of_budget(name) for name in budgets}
    else:
        packed = leaves.of_budget(None)
    if entries.others:
        packed |= leaves.of_examples(plan.by_example(max_segments))
    return packed


class _Leaves:
    """Makes the leaves of the result: as sources if it is `lazy`, and otherwise as arrays."""

    def __init__(self, entries: Entries, plan: PackPlan, lazy: bool) -> None:
        self._entries = entries
        self._plan = plan
        self._lazy = lazy

    def of_budget(self, budget: Any) -> dict[str, Any]:
        """Return the sequences under one budget, beside their segments and positions."""
        packing = self._plan.budgets[budget]
        leaves = {}
        for key, column in self._entries.groups[budget].items():
            leaves[key] = self._column(column.name, packing)
        for name in NUMBERS:
            leaves[name] = self._delivered(PackedNumbers(packing, name), name)
        return leaves

    def of_examples(self, packing: Packing) -> dict[str, Any]:
        """Return the leaves that have one value for each example. Each is a `Masked`."""
        names = iter(self._entries.others)  # They are in the order of the pytree's leaves.
        mask = self._delivered(PackedNumbers(packing, "mask"), "mask")

        def next_column(_: Any) -> Any:
            return self._column(next(names), packing)

        def with_mask(node: Any) -> Masked:
            if is_masked(node):  # It needs no other mask, since its own is padded with false.
                return jax.tree.map(next_column, node, is_leaf=is_source)
            values = next_column(node)
            if not self._lazy:
                values = restrict(values, mask)
            return values if is_masked(values) else Masked(values, mask)

        def is_leaf(node: Any) -> bool:
            return is_masked(node) or is_source(node)

        return jax.tree.map(with_mask, self._entries.rest, is_leaf=is_leaf)

    def _column(self, name: str, packing: Packing) -> Any:
        entries = self._entries
        values = entries.values[name]
        if name in entries.shift:
            target = self._plan.budgets[entries.shift[name]]
            source: Source = PackedIndices(packing, values, target, self._plan.examples)
        elif values.spec.is_array:
            source = PackedValues(packing, values, entries.fills[name])
        else:
            source = gathered(values, self._members(packing))
        return self._delivered(source, name)

    def _members(self, packing: Packing) -> Members:
        """Return the examples of each row. Its empty slots repeat its last example."""
        slots = packing.firsts[:-1, None] + np.arange(packing.length)
        last_pieces = packing.firsts[1:, None] - 1
        return Members(self._plan.examples[np.minimum(slots, last_pieces)])

    def _delivered(self, source: Source, name: str) -> PyTree:
        if self._lazy:
            return source
        x64 = dtypes.x64_enabled()

        def place(array: np.ndarray) -> Any:
            if self._entries.is_on_device and dtypes.is_numeric(array.dtype):
                return jnp.asarray(dtypes.narrow(array, repr(name), x64))
            return array

        with naming(repr(name)):
            if source.spec.is_array:
                return place(read_all(source, len(source), np.asarray))
            return jax.tree.map(place, source.read(Request(np.arange(len(source)), x64=x64)))
