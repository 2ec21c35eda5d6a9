"""`Buckets` makes batches of sequences of similar length, or of examples with the same label.

The boundaries cut the lengths into ranges. A bucket is the examples of one range, or with `groups`,
those of one range that have one label. The constructor sorts the rows by bucket, and numbers the
batches of all buckets in a row. For the lengths 1, 7, 2, 8, 2, a boundary at 5 and batches of 2:

    bucket    rows     padded length    batches
    0         0 2 4    2                0 and 1
    1         1 3      8                2

A step then needs two permutations, which are new in each epoch. The first takes the step to a batch
number, and so to a bucket. The second shuffles that bucket's rows, and the batch is a slice of
them. Batch 1 above is the second slice of bucket 0, so it has one row and one empty slot.
"""

import numbers
import warnings
from collections.abc import Mapping, Sequence, Sized
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import (
    Array,
    ceil_div,
    is_traced,
    namespace,
    round_up,
    run_edges,
    short_name,
    uint32,
)
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import count_examples
from jaxbatch._data.labels import numbered
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._padding import best_padded_sizes
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    name_for,
    once_for_a_dataset,
    slot_numbers,
)


class Buckets(Sampler):
    """Puts examples in buckets by length, and pads each bucket only to its own longest member.

    Every epoch shuffles the examples within each bucket, and the batches across buckets.

    Args:
        lengths: One length per example. For several `Ragged` leaves, a dict of lengths named
            like the leaves; an example's bucket is then decided by the greatest. A leaf that the
            dict leaves out is padded to its own longest. With `groups`, it may be `None`.
        batch_size: The size of every bucket's batches. Give this or `max_tokens`.
        max_tokens: Gives each bucket the largest batch whose rows × length is within this
            budget, but no larger than the bucket needs. Each leaf is counted by itself.
        boundaries: The number of buckets, which are then chosen to minimise padding. Or rising
            lengths: a bucket includes its lower boundary and excludes its upper, and there is
            one more at each end.
        remainder: What becomes of each bucket's last batch: `"pad"`, `"drop"` or `"keep"`.
        multiple_of: Rounds batch sizes up, or down under `max_tokens`, to divide among devices.
        length_multiple_of: Rounds padded lengths up, for a sharded axis or a kernel's tiles.
        groups: A label of any type for each example, such as its language. A batch never mixes
            labels. All groups share the boundaries, the padded lengths and the batch sizes, and
            each has a last batch of its own in every bucket.

    Attributes:
        boundaries: The boundaries, as given or as chosen.
        shapes: The distinct `Shape`s of the batches. Each costs one trace of your step.
        padding_share: The share of the tokens delivered that is padding, empty slots included.
            It counts the leaves in `lengths`. Under `"drop"` it is the average over epochs.

    Examples:
        >>> sampler = jb.Buckets([1, 2, 2, 2, 7, 8], 2, boundaries=2)
        >>> sampler.shapes
        (Shape(size=2, length=2), Shape(size=2, length=8))
        >>> round(sampler.padding_share, 3)
        0.083
        >>> sampler = jb.Buckets(None, 2, groups=["de", "fr", "de", "fr"], remainder="drop")
        >>> jb.permutation_table(None, 4, sampler).tolist()
        [[0, 2], [1, 3]]
    """

    tables = (
        "_lengths",  # (leaves, examples): the lengths as they were given
        "_sorted_rows",  # (examples,): the row numbers, sorted by bucket
        "_bucket_table",  # (6, buckets): see `_make_table`
    )

    def __init__(
        self,
        lengths: Array | Sequence[int] | Mapping[str, Array] | None,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        boundaries: int | Sequence[int] = 8,
        remainder: Literal["pad", "drop", "keep"] = "pad",
        multiple_of: int = 1,
        length_multiple_of: int = 1,
        groups: Any = None,
    ) -> None:
        checks.choice("remainder", remainder, ("pad", "drop", "keep"))
        self.remainder = remainder
        self.masked = remainder == "pad"
        if lengths is None:
            _check_options_without_lengths(groups, max_tokens, boundaries, length_multiple_of)
        self._leaf_names, self._lengths = _read_lengths(lengths, groups)
        self._longest = tuple(self._lengths.max(axis=1).tolist())
        self._has_groups = groups is not None
        self.num_examples = self._lengths.shape[1]

        # Find each example's range of lengths.
        length_multiple = checks.integer("length_multiple_of", length_multiple_of)
        example_lengths = self._lengths.max(axis=0)
        self.boundaries = _choose_boundaries(boundaries, example_lengths, length_multiple)
        example_ranges = np.searchsorted(self.boundaries, example_lengths, side="right")

        # Sort the examples into buckets. From here on, arrays have an entry for each bucket.
        sort_keys = example_ranges
        if groups is not None:
            labels = _read_groups(groups, self.num_examples)
            sort_keys = labels * (len(self.boundaries) + 1) + example_ranges
        self._sorted_rows, starts, counts = _sort_into_buckets(sort_keys)
        ranges = example_ranges[self._sorted_rows[starts]]

        # The buckets of one range share their padded lengths and their batch size.
        longest = [_max_by_range(example_ranges, row)[ranges] for row in self._lengths]
        padded_lengths = round_up(np.array(longest, np.int64), length_multiple)
        largest_counts = _max_by_range(ranges, counts)[ranges]
        sizes = _choose_batch_sizes(
            batch_size, max_tokens, multiple_of, padded_lengths, largest_counts, remainder
        )

        # Cut each bucket into batches.
        if remainder == "drop":
            num_batches = counts // sizes
            _report_dropped_buckets(counts, sizes, num_batches)
        else:
            num_batches = ceil_div(counts, sizes)
        last_sizes = sizes
        if remainder == "keep":
            last_sizes = counts - (num_batches - 1) * sizes
            sizes = np.where(num_batches > 1, sizes, last_sizes)
        self.steps_per_epoch = int(num_batches.sum())

        self.shapes, self._bucket_table = self._make_table(
            starts, counts, num_batches, sizes, last_sizes, padded_lengths
        )
        num_slots = (num_batches - 1) * sizes + last_sizes
        self.padding_share = self._measure_padding(starts, counts, num_slots, padded_lengths)

    def select(self, rng: Rng, steps: Array) -> Selection:
        xp = namespace(steps)
        steps_per_epoch = self.num_steps()
        epoch, step_in_epoch = divmod(steps, uint32(steps_per_epoch))
        epoch_rng = rng.fold(epoch)

        # The first permutation chooses the batch, and so the bucket.
        batch = uint32(epoch_rng.fold(0).permute(steps_per_epoch, step_in_epoch))
        first_batches = self._bucket_table[0]
        bucket = xp.searchsorted(first_batches, batch, side="right") - 1
        first_batch, start, count, size, shape, last_shape = self._bucket_table[:, bucket]

        # The second shuffles the bucket. Slots beyond its end wrap round, to hold valid rows.
        offset = (batch - first_batch) * size
        width = max(shape.size for shape in self.shapes)
        positions = offset + slot_numbers(steps, width)
        members = epoch_rng.fold(bucket + 1).permute(count, positions % count)
        rows = self._sorted_rows[start + uint32(members)]

        mask = None
        if self.masked:
            mask = positions < count
        is_short = offset + size > count
        return Selection(rows, mask, xp.where(is_short, last_shape, shape)[:, 0])

    @once_for_a_dataset
    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        for name, leaf in ragged.items():
            number = self._leaf_number(name)
            if number is None:
                continue

            if is_traced(leaf.offsets, self._lengths):
                # Only the longest length of each side is known.
                longest = self._longest[number]
                if leaf.longest > longest:
                    raise self._too_long("A sequence", name, leaf.longest, longest, ragged)
                continue

            given = jax.device_get(self._lengths)[number]
            is_too_long = leaf.lengths > given
            if is_too_long.any():
                row = is_too_long.argmax()
                raise self._too_long(f"Sequence {row}", name, leaf.lengths[row], given[row], ragged)

    def fingerprint(self) -> dict[str, Any]:
        _, starts, _, sizes, _, _ = self._bucket_table
        settings = {
            "lengths": self._lengths,
            "boundaries": starts,
            "batch_size": sizes,
            "remainder": self.remainder,
        }
        if self._has_groups:
            settings["groups"] = (self._sorted_rows, starts)
        return settings

    def _make_table(
        self,
        starts: np.ndarray,
        counts: np.ndarray,
        num_batches: np.ndarray,
        sizes: np.ndarray,
        last_sizes: np.ndarray,
        padded_lengths: np.ndarray,
    ) -> tuple[tuple[Shape, ...], np.ndarray]:
        """Return the distinct shapes, and a table with a column for each bucket that has a batch.

        A column holds the number of the bucket's first batch, where it starts in `_sorted_rows`,
        its count of rows, its batch size, and the shape numbers of a full batch and of its last
        batch. They are in one table so that `select` gathers them all at once.
        """
        used = np.flatnonzero(num_batches)
        number_of: dict[Shape, int] = {}
        full_shapes = []
        last_shapes = []
        for bucket in used:
            full = self._shape(sizes[bucket], padded_lengths[:, bucket])
            last = self._shape(last_sizes[bucket], padded_lengths[:, bucket])
            full_shapes.append(number_of.setdefault(full, len(number_of)))
            last_shapes.append(number_of.setdefault(last, len(number_of)))

        first_batches = np.cumsum(num_batches) - num_batches
        layout = np.stack([first_batches, starts, counts, sizes])[:, used]
        table = np.concatenate([layout, [full_shapes, last_shapes]])
        return tuple(number_of), table.astype(np.uint32)

    def _shape(self, size: int, padded_lengths: np.ndarray) -> Shape:
        """Return the shape of a batch, given the length that each leaf is padded to."""
        if self._leaf_names is None:
            return Shape(int(size), int(padded_lengths[0]))
        if not self._leaf_names:
            return Shape(int(size))
        named_lengths = zip(self._leaf_names, padded_lengths.tolist(), strict=True)
        return Shape(int(size), tuple(named_lengths))

    def _measure_padding(
        self,
        starts: np.ndarray,
        counts: np.ndarray,
        num_slots: np.ndarray,
        padded_lengths: np.ndarray,
    ) -> float:
        """Return the share of padding in an epoch, in which each bucket has `num_slots` slots."""
        delivered_tokens = num_slots @ padded_lengths.sum(axis=0)
        if delivered_tokens == 0:
            return 0.0
        example_tokens = self._lengths.sum(axis=0, dtype=np.int64)
        bucket_tokens = np.add.reduceat(example_tokens[self._sorted_rows], starts)
        # Under "drop", an epoch delivers only this share of a bucket's examples.
        kept_shares = np.minimum(num_slots / counts, 1)
        real_tokens = bucket_tokens @ kept_shares
        return float(1 - real_tokens / delivered_tokens)

    def _leaf_number(self, leaf_name: str) -> int | None:
        """Return the row of `_lengths` that is for this leaf, or `None` if there is none."""
        if self._leaf_names is None:
            return 0
        name = name_for(leaf_name, self._leaf_names)
        if name is None:
            return None
        return self._leaf_names.index(name)

    def _too_long(
        self, sequence: str, leaf_name: str, length: Any, given: Any, ragged: Mapping[str, Ragged]
    ) -> ValueError:
        """Return the error for a sequence that is longer than the length given for it."""
        leaf = "the data"
        if leaf_name:
            leaf = f"the ragged leaf {leaf_name!r}"
        fix = "Pass its own .lengths"
        if self._leaf_names is None and len(ragged) > 1:
            fix += f", in a dict that names the leaves to bucket by, among {list(ragged)}"
        return ValueError(
            f"{sequence} of {leaf} has length {length}, longer than the {given} given to Buckets. "
            f"{fix}."
        )


def _check_options_without_lengths(
    groups: Any, max_tokens: Any, boundaries: Any, length_multiple_of: Any
) -> None:
    """Refuse `lengths=None` without groups, or beside an option that needs lengths."""
    if groups is None:
        raise TypeError(
            "lengths is None. Pass each example's length, or groups= to batch by label."
        )
    if max_tokens is not None:
        option = "max_tokens"
    elif np.ndim(boundaries) > 0 and len(boundaries) > 0:
        option = "boundaries"
    elif length_multiple_of != 1:
        option = "length_multiple_of"
    else:
        return
    raise ValueError(
        f"{option} needs lengths, but lengths is None. Pass each example's length, or leave "
        f"out {option} and give a batch_size."
    )


def _read_lengths(lengths: Any, groups: Any) -> tuple[tuple[str, ...] | None, np.ndarray]:
    """Return the names of the leaves, and a table with a row of lengths for each.

    One array of lengths serves every leaf, and then the names are `None`. With `lengths=None` there
    are no names, and the table is a row of ones that belongs to no leaf.
    """
    names: tuple[str, ...] | None
    if lengths is None:
        names = ()
        num_examples = 1  # If `groups` has no length, `_read_groups` refuses it.
        if isinstance(groups, Sized):
            num_examples = len(groups)
        rows = [np.ones(num_examples, np.int32)]
    elif isinstance(lengths, Mapping):
        leaves = jax.tree.leaves_with_path(dict(lengths), lambda x: not isinstance(x, Mapping))
        names = tuple(short_name(path) for path, _ in leaves)
        rows = [_read_vector(f"lengths[{short_name(path)!r}]", leaf) for path, leaf in leaves]
        row_sizes = [len(row) for row in rows]
        if len(set(row_sizes)) != 1:
            sizes = dict(zip(names, row_sizes, strict=True))
            raise ValueError(f"lengths must have one entry per example for each leaf, got {sizes}.")
    else:
        names = None
        rows = [_read_vector("lengths", lengths)]
    count_examples(len(rows[0]))  # This refuses an empty dataset.
    return names, np.array(rows, np.int32)


def _read_vector(name: str, lengths: Any) -> np.ndarray:
    """Return the lengths of one leaf as a checked vector."""
    if isinstance(lengths, Ragged):
        raise TypeError(f"{name} must be integers, got a Ragged. Pass its .lengths.")
    if lengths is None:
        raise TypeError(f"{name} is None. To pad a leaf to its own longest, leave its name out.")
    array = checks.concrete(name, lengths)
    if array.dtype.kind in "SU":
        raise TypeError(f"{name} holds strings. Pass labels as groups=, with lengths=None.")
    return checks.counts(name, array)


def _read_groups(groups: Any, num_examples: int) -> np.ndarray:
    """Return each example's label as a number, and warn if nearly all the labels differ."""
    labels, group_sizes = numbered("groups", groups, num_examples)
    num_groups = len(group_sizes)
    # A few small groups are probably meant. Many are probably measurements that were not rounded.
    if num_groups > 32 and num_groups > num_examples // 2:
        warnings.warn(
            f"groups has {num_groups:,} labels for {num_examples:,} examples, and a batch never "
            "mixes labels, so most batches hold one or two. Round measurements, such as aspect "
            "ratios, to a few labels: np.digitize(ratios, [0.8, 1.25]).",
            stacklevel=3,
        )
    return labels.astype(np.int64)


def _choose_boundaries(boundaries: Any, lengths: np.ndarray, multiple: int) -> tuple[int, ...]:
    """Return the given boundaries, or for a number of buckets, those that pad the least."""
    if isinstance(boundaries, numbers.Number):
        num_buckets = checks.integer("boundaries", boundaries)
        rounded_lengths = round_up(lengths.astype(np.int64), multiple)
        distinct_lengths, counts = np.unique(rounded_lengths, return_counts=True)
        padded_lengths = best_padded_sizes(distinct_lengths, counts, num_buckets)
        # A bucket excludes its upper boundary, and the last bucket has none.
        return tuple((padded_lengths[:-1] + 1).tolist())

    given = checks.counts("boundaries", boundaries)
    if (np.diff(given) <= 0).any():
        raise ValueError(
            f"boundaries must be sorted and not repeated, got {given.tolist()}. "
            f"Pass {np.unique(given).tolist()}."
        )
    return tuple(given.tolist())


def _sort_into_buckets(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows sorted by key, and the start and the count of each run of equal keys."""
    sorted_rows = np.argsort(keys, kind="stable").astype(np.int32)
    edges = run_edges(keys[sorted_rows])
    return sorted_rows, edges[:-1], np.diff(edges)


def _max_by_range(ranges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the greatest value in each range of lengths, given the range of each value."""
    greatest = np.zeros(ranges.max() + 1, values.dtype)
    np.maximum.at(greatest, ranges, values)
    return greatest


def _choose_batch_sizes(
    batch_size: int | None,
    max_tokens: int | None,
    multiple_of: int,
    padded_lengths: np.ndarray,
    counts: np.ndarray,
    remainder: str,
) -> np.ndarray:
    """Return each bucket's batch size. Under `max_tokens`, it is no larger than `counts` needs."""
    multiple = checks.integer("multiple_of", multiple_of)
    if (batch_size is None) == (max_tokens is None):
        raise ValueError(
            f"Give exactly one of batch_size and max_tokens, got batch_size={batch_size} and "
            f"max_tokens={max_tokens}."
        )
    if max_tokens is None:
        size = round_up(checks.integer("batch_size", batch_size), multiple)
        return np.full(len(counts), size)

    budget = checks.integer("max_tokens", max_tokens)
    lengths = padded_lengths.max(axis=0)
    rows_in_budget = budget // np.maximum(lengths, 1)
    sizes = rows_in_budget // multiple * multiple
    if not sizes.all():
        raise ValueError(
            f"max_tokens={budget} cannot hold multiple_of={multiple} of the longest sequence, of "
            f"length {lengths.max()}. Raise it to {multiple * max(lengths.max(), 1)}, or truncate."
        )

    needed = round_up(counts, multiple)
    if remainder == "drop":
        # Round down, or the bucket could not fill even one batch.
        needed = counts // multiple * multiple
    return np.minimum(sizes, np.maximum(needed, multiple))


def _report_dropped_buckets(counts: np.ndarray, sizes: np.ndarray, num_batches: np.ndarray) -> None:
    """Warn of buckets that never fill a batch, and raise if that is true of all."""
    fix = 'Pass remainder="pad", or use fewer buckets or smaller batches.'
    if not num_batches.any():
        raise ValueError(
            f"No bucket fills a batch: they hold {counts.tolist()} examples, for batches of "
            f"{sizes.tolist()}. {fix}"
        )
    num_skipped = counts[num_batches == 0].sum()
    if num_skipped:
        warnings.warn(
            f'{num_skipped} examples are in buckets smaller than a batch, so remainder="drop" '
            f"skips them in every epoch. {fix}",
            stacklevel=3,
        )
