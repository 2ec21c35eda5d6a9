"""The few sizes to pad to that waste the least. `Buckets` and `Ramp` both choose theirs here."""

import numpy as np


def best_ceilings(values: np.ndarray, counts: np.ndarray, groups: int) -> np.ndarray:
    """At most `groups` of the sorted, distinct `values`, to round all the others up to.

    They minimise the sum of the rounded values, where `values[i]` occurs `counts[i]` times. The
    time is O(groups * m log m) for m values.
    """
    if len(values) <= groups:
        return values
    before = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    ceiling = np.concatenate([[0], values]).astype(np.int64)
    cost = ceiling * before  # of the first j values, as one group
    cuts = []
    for _ in range(groups - 1):
        cost, cut = _add_group(cost, ceiling, before)
        cuts.append(cut)
    ends = [len(values)]
    for cut in reversed(cuts):
        ends.append(cut[ends[-1]])
    return np.unique(ceiling[[end for end in ends if end]])


def _add_group(
    cost: np.ndarray, ceiling: np.ndarray, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The least cost of each prefix with one more group, and where that group begins.

    The best beginning never moves left as the prefix grows. So solve the middle prefix, and let
    it bound the search on either side. All the ranges of one depth are searched at once.
    """
    new_cost, cut = np.zeros_like(cost), np.zeros_like(cost)
    last = len(cost) - 1
    first_end, last_end, first_cut, last_cut = np.array([[1], [last], [0], [last - 1]])
    while len(first_end):
        end = (first_end + last_end) // 2
        choices = np.minimum(last_cut, end - 1) - first_cut + 1
        starts = np.cumsum(choices) - choices
        owner = np.repeat(np.arange(len(end)), choices)
        tried = np.arange(len(owner)) + (first_cut - starts)[owner]
        total = cost[tried] + ceiling[end][owner] * (before[end][owner] - before[tried])
        new_cost[end] = least = np.minimum.reduceat(total, starts)
        cut[end] = best = np.minimum.reduceat(np.where(total == least[owner], tried, last), starts)
        halves = np.concatenate(
            [[first_end, end - 1, first_cut, best], [end + 1, last_end, best, last_cut]], axis=1
        )
        first_end, last_end, first_cut, last_cut = halves[:, halves[0] <= halves[1]]
    return new_cost, cut
