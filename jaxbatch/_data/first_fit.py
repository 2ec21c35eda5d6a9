"""First fit among a few open rows, for several budgets at once. Saved runs depend on its rows."""

import array
from collections.abc import Sequence

import numpy as np

OPEN_ROWS = 8
_AT_ONCE = 2**16


def first_fit(sizes: Sequence[np.ndarray], room: Sequence[int]) -> np.ndarray:
    """The row of each example, given its size under each budget.

    An example goes to the oldest open row that it fits. If there is none, a new row is opened, and
    the oldest is closed. So an example's size has little say in which others it meets.

    All of a row's budgets are held in one integer, each with a spare bit above it. Subtracting an
    example clears the spare bit of any budget that it exceeds, so one subtraction tests them all.
    """
    shifts = np.cumsum([0, *(x.bit_length() + 1 for x in room)]).tolist()
    spare = sum(1 << (shift - 1) for shift in shifts[1:])
    empty = spare + sum(x << shift for x, shift in zip(room, shifts, strict=False))
    dtype = np.int64 if shifts[-1] < 64 else object
    rows, left, closed = array.array("i"), list[int](), 0
    for start in range(0, len(sizes[0]), _AT_ONCE):
        some = (x[start : start + _AT_ONCE].astype(dtype) for x in sizes)
        needs = np.sum([x << shift for x, shift in zip(some, shifts, strict=False)], axis=0)
        for need in needs.tolist():
            for i, free in enumerate(left):
                if (free - need) & spare == spare:
                    left[i] = free - need
                    break
            else:
                if len(left) == OPEN_ROWS:
                    del left[0]
                    closed += 1
                i = len(left)
                left.append(empty - need)
            rows.append(closed + i)
    return np.frombuffer(rows, np.int32)
