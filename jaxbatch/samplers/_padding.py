"""Choosing the few padded sizes that waste the least.

Every shape of a batch costs one compilation of the user's step. So `Buckets` pads its lengths, and
`Ramp` its batch sizes, to only a few values, which `best_padded_sizes` chooses.
"""

import numpy as np


def best_padded_sizes(sizes: np.ndarray, counts: np.ndarray, max_groups: int) -> np.ndarray:
    """Return at most `max_groups` of the `sizes`, so that padding up to them costs the least.

    The task is to cut the sorted sizes into groups of neighbours. Each group is padded to its
    largest member, so it costs that size times its count. Take the sizes 2, 3 and 8, which occur
    1, 5 and 1 times, in two groups:

        2 | 3 8    costs 2 * 1 + 8 * 6 = 50
        2 3 | 8    costs 3 * 6 + 8 * 1 = 26, so the result is [3, 8].

    Dynamic programming finds the best cuts. It begins with the cost of every prefix of the sizes as
    one group, and then allows one more group at a time. For m sizes, that takes
    O(max_groups * m log m).

    Args:
        sizes: The distinct sizes, in rising order.
        counts: How often each size occurs.
        max_groups: The most sizes to return.
    """
    if len(sizes) <= max_groups:
        return sizes

    # Entry j of each of these arrays describes the prefix `sizes[:j]`.
    total_counts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    largest = np.concatenate([[0], sizes]).astype(np.int64)
    costs = largest * total_counts

    cuts_by_round = []
    for _ in range(max_groups - 1):
        costs, cuts = _add_group(costs, largest, total_counts)
        cuts_by_round.append(cuts)

    # Walk back from the last group. Each group ends where the one after it begins.
    end = len(sizes)
    ends = [end]
    for cuts in reversed(cuts_by_round):
        end = cuts[end]
        if end > 0:
            ends.append(end)
    return np.unique(largest[ends])


def _add_group(
    costs: np.ndarray, largest: np.ndarray, total_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the least cost of each prefix with one more group, and where that group begins.

    If the last group of the prefix `sizes[:end]` begins at `cut`, the prefix costs

        costs[cut] + largest[end] * (total_counts[end] - total_counts[cut]).

    To try every cut for every end would take quadratic time. But the best cut never moves left as
    the end moves right, which allows divide and conquer. A task is a range of ends, with the range
    of cuts that they can have. Solve its middle end by trying all those cuts. The best one then
    bounds the cuts of the ends on either side, which make two smaller tasks.

    Each round of the loop does all the tasks of one level of that recursion together, so that there
    are only log m rounds of NumPy calls.
    """
    new_costs = np.zeros_like(costs)
    cuts = np.zeros_like(costs)
    num_sizes = len(costs) - 1

    # A column is a task: its first and last end, and its first and last cut.
    tasks = np.array([[1], [num_sizes], [0], [num_sizes - 1]])
    while tasks.size:
        first_end, last_end, first_cut, last_cut = tasks
        middle = (first_end + last_end) // 2

        # Lay the candidate cuts of all tasks end to end, and note the task of each.
        num_candidates = np.minimum(last_cut, middle - 1) - first_cut + 1
        task_starts = np.cumsum(num_candidates) - num_candidates
        task = np.repeat(np.arange(len(middle)), num_candidates)
        candidates = np.arange(len(task)) + (first_cut - task_starts)[task]

        group_counts = total_counts[middle][task] - total_counts[candidates]
        candidate_costs = costs[candidates] + largest[middle][task] * group_counts
        least_costs = np.minimum.reduceat(candidate_costs, task_starts)
        # Among cuts of equal cost, the leftmost wins.
        is_best = candidate_costs == least_costs[task]
        best_cut = np.minimum.reduceat(np.where(is_best, candidates, num_sizes), task_starts)
        new_costs[middle] = least_costs
        cuts[middle] = best_cut

        left_tasks = [first_end, middle - 1, first_cut, best_cut]
        right_tasks = [middle + 1, last_end, best_cut, last_cut]
        tasks = np.concatenate([left_tasks, right_tasks], axis=1)
        has_ends = tasks[0] <= tasks[1]
        tasks = tasks[:, has_ends]
    return new_costs, cuts
