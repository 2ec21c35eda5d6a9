"""Which examples share a row when they are packed. That depends only on their lengths.

`pack` asks for a plan, and then reads the values through the plan's `Packing`s. A *piece* is what
takes a place in a row: a whole example, or a part of one that was split or truncated. A *budget* is
the length of the rows for one kind of value, such as the atoms or the bonds of graphs.

- `plan_length` has one budget. It sorts the pieces and uses `_best_fit`, which wastes little room.
- `plan_budgets` has several, so there is no one size to sort by. It uses `_first_fit`.

Saved runs depend on the rows that both give, down to their ties.
"""

import array
import bisect
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import ceil_div, locate, offsets_of, ragged_arange, run_edges
from jaxbatch._core.rng import Rng, whole_order
from jaxbatch._sources.packed import Packing

_MAX_OPEN_ROWS = 8  # `_first_fit` tries this many rows for each example.
_EXAMPLES_AT_ONCE = 2**16  # It holds this many as Python integers at a time.


class PackPlan(NamedTuple):
    """The pieces of each packed row."""

    budgets: dict[Any, Packing]
    """A `Packing` for each budget, by its name. They all have the same pieces in the same rows."""
    examples: np.ndarray
    """The example that each piece is from. It is empty if no leaf needs it."""

    def by_example(self, most: int | None) -> Packing:
        """Return the packing of the leaves that have one value for each example, such as a label.

        Each piece takes one slot there. A row has `most` slots, or as many as the fullest needs.
        """
        firsts = next(iter(self.budgets.values())).firsts
        if most is None:
            most = int(np.diff(firsts).max(initial=1))
        ones = np.broadcast_to(np.int32(1), len(self.examples))
        return Packing(length=most, firsts=firsts, starts=self.examples, sizes=ones)


def plan_length(
    offsets: np.ndarray, length: int, too_long: str, rng: Rng, most: int | None, has_others: bool
) -> PackPlan:
    """Plan rows of one length. The plan's only budget has the name `None`.

    Args:
        offsets: Where each sequence begins among the values, and where the last one ends.
        length: The length of a row.
        too_long: What happens to a longer sequence: `"error"`, `"split"` or `"truncate"`.
        rng: It decides the order among pieces of the same size.
        most: The most pieces in a row, if there is a limit.
        has_others: Whether there are other leaves, which need the plan's `examples`.
    """
    starts, sizes = _pieces(offsets, length, too_long)
    num_pieces = checks.integer("The number of sequences", len(sizes), low=0)
    if most is None:
        most = length  # No piece is empty, so this is no limit.

    order = whole_order(rng, num_pieces)
    order = order[np.argsort(-sizes[order], kind="stable")]
    rows = _best_fit(sizes[order], length, most)
    order, firsts = _sort_by_row(order, rows)

    packing = Packing(length, firsts, starts[order], sizes[order])
    examples = np.empty(0, np.int64)
    if has_others:
        examples = locate(offsets, packing.starts)
    return PackPlan({None: packing}, examples)


def plan_budgets(
    offsets: Mapping[Any, np.ndarray],
    budgets: Mapping[Any, int],
    pointed_at: Container[Any],
    rng: Rng,
    most: int | None,
) -> PackPlan:
    """Plan rows that have several budgets. Each example is one piece.

    Args:
        offsets: For each budget, where each example's values begin, and where the last one's end.
        budgets: The length of a row, for each budget.
        pointed_at: The budgets that other values are indices into. Each keeps its last slot free,
            for the padding of those indices to point at.
        rng: It decides the order in which the examples are placed.
        most: The most examples in a row, if there is a limit.
    """
    sizes = {}
    capacities = []
    for name, length in budgets.items():
        sizes[name] = np.diff(offsets[name])
        reserved = 1 if name in pointed_at else 0
        _require_fit(name, sizes[name], length, reserved)
        capacities.append(length - reserved)

    any_sizes = next(iter(sizes.values()))
    num_examples = checks.integer("The number of examples", len(any_sizes), low=0)
    order = whole_order(rng, num_examples)
    ordered_sizes = [sizes[name][order] for name in budgets]

    # The limit on the examples in a row is one more budget, of which each example takes one slot.
    if most is None:
        most = max(num_examples, 1)
    ordered_sizes.append(np.ones(num_examples, np.int8))
    capacities.append(most)

    rows = _first_fit(ordered_sizes, capacities)
    order, firsts = _sort_by_row(order, rows)
    packings = {
        name: Packing(length, firsts, offsets[name][order], sizes[name][order].astype(np.int32))
        for name, length in budgets.items()
    }
    return PackPlan(packings, examples=order)


def _pieces(offsets: np.ndarray, length: int, too_long: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the size of each piece. An empty sequence has none."""
    starts = offsets[:-1]
    sizes = np.diff(offsets)
    any_too_long = sizes.max(initial=0) > length
    if any_too_long and too_long == "error":
        raise ValueError(
            f"Sequence {sizes.argmax()} has length {sizes.max()}, longer than a row of {length}. "
            'Raise length, or pass too_long="split" or too_long="truncate".'
        )
    if any_too_long and too_long == "split":
        # A piece begins at every multiple of `length`, and at first runs to its sequence's end.
        num_pieces = ceil_div(sizes, length)
        skipped = ragged_arange(num_pieces) * length
        starts = np.repeat(starts, num_pieces) + skipped
        sizes = np.repeat(sizes, num_pieces) - skipped
    elif not sizes.all():
        is_nonempty = sizes > 0
        starts = starts[is_nonempty]
        sizes = sizes[is_nonempty]
    np.minimum(sizes, length, out=sizes)
    return starts, sizes.astype(np.int32)


def _require_fit(name: Any, sizes: np.ndarray, length: int, reserved: int) -> None:
    """Refuse an example that does not fit even in an empty row, less its `reserved` slots."""
    is_too_large = sizes > length - reserved
    if not is_too_large.any():
        return
    example = is_too_large.argmax()
    budget = f"the budget of {length}"
    if reserved:
        budget += ", whose last slot is kept for padding"
    raise ValueError(
        f"Example {example} has {sizes[example]} in {name!r}, too many for {budget}. Raise it to "
        f"{sizes.max() + reserved}, or leave such examples out with subset."
    )


def _sort_by_row(pieces: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pieces sorted by their `rows`, and the offset at which each row's pieces begin."""
    pieces = pieces[np.argsort(rows, kind="stable")]
    firsts = offsets_of(np.bincount(rows))
    return pieces, firsts


def _best_fit(sizes: np.ndarray, length: int, most: int) -> np.ndarray:
    """Return the row of each piece, by best-fit decreasing. The `sizes` are in falling order.

    Each piece goes to the fullest row that has room for it and fewer than `most` pieces. Among
    equally full rows, it goes to the one that became so last. If no row has room, it opens one.

    A loop over millions of pieces would be slow, but it is not needed. A row that has just taken a
    piece is still the best for the next piece of that size, until no more fit. Then it is the turn
    of another row with the same room. So one step fills all the rows that have the same room, with
    as many pieces of one size as they take.
    """
    row_of_piece = np.empty(len(sizes), np.int32)
    pieces_in_row = np.zeros(len(sizes), np.int32)  # There are never more rows than pieces.
    open_rows = _RowsByRoom(length)

    for start, stop in itertools.pairwise(run_edges(sizes).tolist()):
        # The pieces `start:stop` have the same size, and are still to be placed.
        while start < stop:
            size = int(sizes[start])
            num_left = stop - start
            room = open_rows.least_room_for(size)
            per_row = min(room // size, most)
            rows = open_rows.take(room, ceil_div(num_left, per_row))

            # A row takes fewer if it reaches `most`, and the last one if the pieces run out.
            counts = np.minimum(per_row, most - pieces_in_row[rows])
            num_slots = int(counts.sum())
            num_placed = min(num_slots, num_left)
            counts[-1] -= num_slots - num_placed
            row_of_piece[start : start + num_placed] = np.repeat(rows, counts)
            pieces_in_row[rows] += counts
            start += num_placed

            # Of the rows that are still below `most`, all but the last took `per_row` pieces.
            others = rows[:-1]
            room_in_others = room - per_row * size
            if room_in_others:
                open_rows.add(room_in_others, others[pieces_in_row[others] < most])
            room_in_last = room - int(counts[-1]) * size
            if room_in_last and pieces_in_row[rows[-1]] < most:
                open_rows.add(room_in_last, rows[-1:])
    return row_of_piece


class _RowsByRoom:
    """The rows to which `_best_fit` can still add, in a stack for each amount of free room.

    There is an endless supply of empty rows, whose room is the whole `length`.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._num_rows = 0
        self._stacks: dict[int, array.array[int]] = {}
        self._rooms: list[int] = []  # These are the keys of `_stacks`, sorted.

    def least_room_for(self, size: int) -> int:
        """Return the room of the fullest rows in which a piece of `size` fits."""
        index = bisect.bisect_left(self._rooms, size)
        if index == len(self._rooms):
            return self._length
        return self._rooms[index]

    def take(self, room: int, count: int) -> np.ndarray:
        """Remove and return up to `count` rows that have this much room, the last added first."""
        if room == self._length:
            first = self._num_rows
            self._num_rows += count
            return np.arange(first, self._num_rows, dtype=np.int32)
        stack = self._stacks[room]
        rows = np.frombuffer(stack[-count:], np.int32)[::-1]
        del stack[-count:]
        if not stack:
            del self._stacks[room]
            del self._rooms[bisect.bisect_left(self._rooms, room)]
        return rows

    def add(self, room: int, rows: np.ndarray) -> None:
        """Put back int32 `rows`, which now have this much room."""
        if len(rows) == 0:
            return
        if room not in self._stacks:
            self._stacks[room] = array.array("i")
            bisect.insort(self._rooms, room)
        self._stacks[room].frombytes(rows.tobytes())


def _first_fit(sizes: Sequence[np.ndarray], capacities: Sequence[int]) -> np.ndarray:
    """Return the row of each example, given the examples' sizes and a row's capacity by budget.

    An example goes to the oldest open row that it fits. If there is none, it opens a new row, and
    the oldest is closed. Since only a few rows are open, an example's size has little say in which
    others it meets.

    This has to loop over the examples, so it tests all the budgets of a row with one subtraction.
    A row's free room is one integer, with a field of bits for each budget, and above each field a
    guard bit that is set. An example's sizes are laid out likewise, with the guard bits clear.
    Where a size exceeds the room, the subtraction borrows that field's guard bit. For example:

        room         1 101  1 10     5 and 2 are free
        example      0 011  0 11     3 and 3 are needed
        difference   1 010  0 11     The second guard bit is gone, so the example does not fit.
    """
    shifts = []
    guard_bits = 0
    empty_row = 0
    num_bits = 0
    for capacity in capacities:
        shifts.append(num_bits)
        empty_row |= capacity << num_bits
        num_bits += capacity.bit_length()
        guard_bits |= 1 << num_bits
        num_bits += 1
    empty_row |= guard_bits
    dtype = np.int64 if num_bits < 64 else object  # Python's integers have any number of bits.

    row_of_example = array.array("i")
    open_rows: list[int] = []  # The room in each, from the oldest to the newest.
    num_closed = 0
    for start in range(0, len(sizes[0]), _EXAMPLES_AT_ONCE):
        fields = [
            budget_sizes[start : start + _EXAMPLES_AT_ONCE].astype(dtype) << shift
            for budget_sizes, shift in zip(sizes, shifts, strict=True)
        ]
        for example in np.sum(fields, axis=0).tolist():
            for index, room in enumerate(open_rows):
                if (room - example) & guard_bits == guard_bits:
                    open_rows[index] = room - example
                    break
            else:  # It fits in no open row.
                if len(open_rows) == _MAX_OPEN_ROWS:
                    del open_rows[0]
                    num_closed += 1
                index = len(open_rows)
                open_rows.append(empty_row - example)
            row_of_example.append(num_closed + index)
    return np.frombuffer(row_of_example, np.int32)
