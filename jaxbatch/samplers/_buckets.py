"""Batches of sequences of similar length, or of examples with the same label."""

import numbers
import warnings
from collections.abc import Mapping, Sequence, Sized
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, is_traced, namespace, short_name, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import count_examples
from jaxbatch._data.labels import numbered
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._partition import best_ceilings
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    name_for,
    once_for_a_dataset,
    round_up,
    slots,
)

_FEW_GROUPS = 32  # up to this many, small groups are taken to be meant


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

    tables = ("_lengths", "_members", "_buckets")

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
            _refuse_options_for_lengths(groups, max_tokens, boundaries, length_multiple_of)
        self._names, self._lengths = _read_lengths(lengths, groups)
        self._has_groups = groups is not None
        greatest = self._lengths.max(axis=0)
        self._longest = tuple(self._lengths.max(axis=1).tolist())
        self.num_examples = len(greatest)
        tile = checks.integer("length_multiple_of", length_multiple_of)
        self.boundaries = _choose_boundaries(boundaries, round_up(greatest.astype(np.int64), tile))

        bucket = np.searchsorted(self.boundaries, greatest, side="right")
        padded = np.array([_greatest_in_each(bucket, own) for own in self._lengths], np.int64)

        # From here on, the examples that one group has in a bucket are a bucket of their own.
        label = 0 if groups is None else _read_groups(groups, len(bucket))
        cell = label * padded.shape[1] + bucket
        self._members = np.argsort(cell, kind="stable").astype(np.int32)
        starts = np.flatnonzero(np.diff(cell[self._members], prepend=-1))
        counts, bucket = np.diff(starts, append=len(cell)), bucket[self._members[starts]]
        padded, most = round_up(padded[:, bucket], tile), _greatest_in_each(bucket, counts)[bucket]
        sizes = _batch_sizes(batch_size, max_tokens, multiple_of, padded.max(0), most, remainder)
        steps = counts // sizes if remainder == "drop" else -(-counts // sizes)
        _report_dropped(counts, sizes, steps)
        self.steps_per_epoch = int(steps.sum())

        last_sizes = counts - (steps - 1) * sizes if remainder == "keep" else sizes
        sizes = np.where(steps > 1, sizes, last_sizes)
        used = np.flatnonzero(steps)
        pairs = [[self._shape(size[b], padded[:, b]) for size in (sizes, last_sizes)] for b in used]
        index = {shape: i for i, shape in enumerate(dict.fromkeys(s for p in pairs for s in p))}
        self.shapes = tuple(index)
        columns = np.stack([np.cumsum(steps) - steps, starts, counts, sizes])[:, used]
        shape_columns = [[index[shape] for shape in shapes] for shapes in zip(*pairs, strict=True)]
        self._buckets = np.concatenate([columns, shape_columns]).astype(np.uint32)

        rows = (steps - 1) * sizes + last_sizes
        tokens = self._lengths.sum(0, dtype=np.int64)[self._members]
        real = np.add.reduceat(tokens, starts) @ np.minimum(rows / counts, 1)
        delivered = rows @ padded.sum(0)
        self.padding_share = float(1 - real / delivered) if delivered else 0.0

    def _shape(self, size: int, lengths: np.ndarray) -> Shape:
        if self._names is None:
            return Shape(int(size), int(lengths[0]))
        if not self._names:
            return Shape(int(size))
        return Shape(int(size), tuple(zip(self._names, lengths.tolist(), strict=True)))

    def select(self, rng: Rng, steps: Array) -> Selection:
        xp = namespace(steps)
        epoch, index = divmod(steps, uint32(self.num_steps()))
        rng = rng.fold(epoch)
        batch = uint32(rng.fold(0).permute(self.num_steps(), index))
        bucket = xp.searchsorted(self._buckets[0], batch, side="right") - 1
        first_batch, start, count, size, shape, last_shape = self._buckets[:, bucket]
        offset = (batch - first_batch) * size
        positions = offset + slots(steps, max(shape.size for shape in self.shapes))
        chosen = rng.fold(bucket + 1).permute(count, positions % count)
        return Selection(
            self._members[start + uint32(chosen)],
            positions < count if self.masked else None,
            xp.where(offset + size > count, last_shape, shape)[:, 0],
        )

    @once_for_a_dataset
    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        for name, leaf in ragged.items():
            if self._names is None:
                row = 0
            elif (own := name_for(name, self._names)) is not None:
                row = self._names.index(own)
            else:
                continue
            shown = f"the ragged leaf {name!r}" if name else "the data"
            fix = "Pass its own .lengths"
            if self._names is None and len(ragged) > 1:
                fix += f", in a dict that names the leaves to bucket by, among {list(ragged)}"
            if leaf.longest > self._longest[row] and is_traced(leaf.offsets, self._lengths):
                raise ValueError(
                    f"A sequence of {shown} has length {leaf.longest}, longer than the "
                    f"{self._longest[row]} given to Buckets. {fix}."
                )
            if is_traced(leaf.offsets, self._lengths):
                continue
            given = jax.device_get(self._lengths)[row]
            if (leaf.lengths > given).any():
                at = (leaf.lengths > given).argmax()
                raise ValueError(
                    f"Sequence {at} of {shown} has length {leaf.lengths[at]}, longer than the "
                    f"{given[at]} given to Buckets. {fix}."
                )

    def fingerprint(self) -> dict[str, Any]:
        return {
            "lengths": self._lengths,
            "boundaries": self._buckets[1],
            "batch_size": self._buckets[3],
            "remainder": self.remainder,
        } | ({"groups": (self._members, self._buckets[1])} if self._has_groups else {})


def _refuse_options_for_lengths(groups: Any, max_tokens: Any, boundaries: Any, tile: Any) -> None:
    if groups is None:
        raise TypeError(
            "lengths is None. Pass each example's length, or groups= to batch by label."
        )
    is_given = {
        "max_tokens": max_tokens is not None,
        "boundaries": np.ndim(boundaries) > 0 and len(boundaries) > 0,
        "length_multiple_of": tile != 1,
    }
    if option := next(filter(is_given.get, is_given), None):
        raise ValueError(
            f"{option} needs lengths, but lengths is None. Pass each example's length, or leave "
            f"out {option} and give a batch_size."
        )


def _read_lengths(lengths: Any, groups: Any) -> tuple[tuple[str, ...] | None, np.ndarray]:
    """The leaves' names, unless one row serves them all, and a row of lengths for each.

    With no lengths, there is a row of ones that belongs to no leaf.
    """
    names: tuple[str, ...] | None
    if lengths is None:
        names, rows = (), [np.ones(len(groups) if isinstance(groups, Sized) else 1, np.int32)]
    elif isinstance(lengths, Mapping):
        leaves = jax.tree.leaves_with_path(dict(lengths), lambda x: not isinstance(x, Mapping))
        names = tuple(short_name(path) for path, _ in leaves)
        rows = [_lengths(f"lengths[{short_name(path)!r}]", x) for path, x in leaves]
    else:
        names, rows = None, [_lengths("lengths", lengths)]
    if len({len(row) for row in rows}) != 1:
        sizes = dict(zip(names or (), map(len, rows), strict=True))
        raise ValueError(f"lengths must have one entry per example for each leaf, got {sizes}.")
    count_examples(len(rows[0]))
    return names, np.array(rows, np.int32)


def _lengths(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Ragged):
        raise TypeError(f"{name} must be integers, got a Ragged. Pass its .lengths.")
    if value is None:
        raise TypeError(f"{name} is None. To pad a leaf to its own longest, leave its name out.")
    if (array := checks.concrete(name, value)).dtype.kind in "SU":
        raise TypeError(f"{name} holds strings. Pass labels as groups=, with lengths=None.")
    return checks.counts(name, array)


def _read_groups(groups: Any, n: int) -> np.ndarray:
    labels, sizes = numbered("groups", groups, n)
    if len(sizes) > max(n // 2, _FEW_GROUPS):
        warnings.warn(
            f"groups has {len(sizes):,} labels for {n:,} examples, and a batch never mixes labels, "
            "so most batches hold one or two. Round measurements, such as aspect ratios, to a few "
            "labels: np.digitize(ratios, [0.8, 1.25]).",
            stacklevel=3,
        )
    return labels.astype(np.int64)


def _greatest_in_each(buckets: np.ndarray, values: np.ndarray) -> np.ndarray:
    greatest = np.zeros(buckets.max() + 1, values.dtype)
    np.maximum.at(greatest, buckets, values)
    return greatest


def _choose_boundaries(boundaries: Any, lengths: np.ndarray) -> tuple[int, ...]:
    if isinstance(boundaries, numbers.Number):
        groups = checks.integer("boundaries", boundaries)
        ceilings = best_ceilings(*np.unique(lengths, return_counts=True), groups)
        return tuple((ceilings[:-1] + 1).tolist())
    given = checks.counts("boundaries", boundaries)
    if (np.diff(given) <= 0).any():
        raise ValueError(
            f"boundaries must be sorted and not repeated, got {given.tolist()}. "
            f"Pass {np.unique(given).tolist()}."
        )
    return tuple(given.tolist())


def _batch_sizes(
    batch_size: int | None,
    max_tokens: int | None,
    multiple_of: int,
    lengths: np.ndarray,
    counts: np.ndarray,
    remainder: str,
) -> np.ndarray:
    multiple = checks.integer("multiple_of", multiple_of)
    if (batch_size is None) == (max_tokens is None):
        raise ValueError(
            f"Give exactly one of batch_size and max_tokens, got batch_size={batch_size} and "
            f"max_tokens={max_tokens}."
        )
    if max_tokens is None:
        return np.full(len(counts), round_up(checks.integer("batch_size", batch_size), multiple))
    budget = checks.integer("max_tokens", max_tokens)
    sizes = budget // np.maximum(lengths, 1) // multiple * multiple
    if not sizes.all():
        raise ValueError(
            f"max_tokens={budget} cannot hold multiple_of={multiple} of the longest sequence, of "
            f"length {lengths.max()}. Raise it to {multiple * max(lengths.max(), 1)}, or truncate."
        )
    needed = counts // multiple * multiple if remainder == "drop" else round_up(counts, multiple)
    return np.minimum(sizes, np.maximum(needed, multiple))


def _report_dropped(counts: np.ndarray, sizes: np.ndarray, steps: np.ndarray) -> None:
    fix = 'Pass remainder="pad", or use fewer buckets or smaller batches.'
    if not steps.any():
        raise ValueError(
            f"No bucket fills a batch: they hold {counts.tolist()} examples, for batches of "
            f"{sizes.tolist()}. {fix}"
        )
    if never := counts[steps == 0].sum():
        warnings.warn(
            f'{never} examples are in buckets smaller than a batch, so remainder="drop" skips '
            f"them in every epoch. {fix}",
            stacklevel=3,
        )
