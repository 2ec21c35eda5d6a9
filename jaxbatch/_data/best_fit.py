"""Best-fit decreasing, for all the pieces of one size at once. Saved runs depend on its ties."""

import array
import bisect
import itertools

import numpy as np


def best_fit(sizes: np.ndarray, length: int, most: int) -> np.ndarray:
    """The row of each piece, given falling `sizes`, with at most `most` pieces to a row.

    A piece goes to the fullest row with room for it, and among equals to the one that got there
    last. That row is then still the fullest, so it takes pieces of this size until none fits.
    """
    rows, filled = np.empty(len(sizes), np.int32), np.zeros(len(sizes), np.int32)
    rooms: list[int] = []  # the distinct amounts of room that rows have, sorted
    rows_with: dict[int, array.array[int]] = {}
    opened = 0

    def put_back(room: int, some: np.ndarray) -> None:
        if room and len(some := some[filled[some] < most]):
            if room not in rows_with:
                rows_with[room] = array.array("i")
                bisect.insort(rooms, room)
            rows_with[room].frombytes(some.tobytes())

    edges = [0, *(np.flatnonzero(sizes[1:] != sizes[:-1]) + 1).tolist(), len(sizes)]
    for done, end in itertools.pairwise(edges):
        while done < end:
            size, left = int(sizes[done]), end - done
            at = bisect.bisect_left(rooms, size)
            room = rooms[at] if at < len(rooms) else length
            fitting = min(room // size, most)
            count = -(-left // fitting)
            if at < len(rooms):
                chosen = np.frombuffer(rows_with[room][-count:], np.int32)[::-1]
                del rows_with[room][-count:]
                if not rows_with[room]:
                    del rows_with[room], rooms[at]
            else:
                chosen, opened = np.arange(opened, opened + count, dtype=np.int32), opened + count
            taken = np.minimum(fitting, most - filled[chosen])
            taken[-1] -= max(int(taken.sum()) - left, 0)
            rows[done : (done := done + int(taken.sum()))] = np.repeat(chosen, taken)
            filled[chosen] += taken
            put_back(room - fitting * size, chosen[:-1])
            put_back(room - int(taken[-1]) * size, chosen[-1:])
    return rows
