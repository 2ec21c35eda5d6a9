"""`Mixture` interleaves several datasets, its parts, in fixed proportions.

A run is a sequence of draws. `_apportionment.py` says which part gets each draw, and how many draws
that part had before. This file turns that into rows, in one of two ways:

- `_MixedExamples` is for a mixture with a batch size. A draw is one example, so draw 25 of a part
  with 10 examples is position 5 of that part's epoch 2.
- `_MixedBatches` is for a mixture without one. A draw is one batch, so draw 25 of a part is step 25
  of that part's own sampler.

The two classes have the methods `select`, `draws_of`, `streams` and `settings` in common. After
`Mixture` come the few functions that the drivers need only for mixtures, and then those classes.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, locate, namespace, offsets_of, pick, uint32, varying_like
from jaxbatch._core.rng import Rng, unpermute
from jaxbatch._data.dataset import count_examples
from jaxbatch._reading.source import Source
from jaxbatch._sources.mistakes import Joined, concats_in
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._apportionment import Apportionment
from jaxbatch.samplers._chunks import Chunks, LaneOrder
from jaxbatch.samplers._epochs import Epochs
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    Stream,
    length_in,
    once_for_a_dataset,
    read_epochs,
    select,
    select_on_host,
    settings_at,
    slot_numbers,
)
from jaxbatch.samplers._stages import (
    NEVER,
    BatchSchedule,
    Staged,
    StagePairs,
    read_batch_sizes,
    saved_setting,
    shape_numbers,
)

PARTS_PREFIX = "parts_"
"""In a saved state, this begins the name of every setting that belongs to the parts' samplers."""


class Mixture(Sampler):
    """Interleaves datasets that `concat` laid end to end, in proportion to `weights`.

    **With a `batch_size`** it mixes examples. Each part goes through its own shuffled epochs,
    without replacement. An epoch of the mixture ends with the first step that brings it to
    `sum(sizes)` examples.

    **Without one** it mixes whole batches. The parts are any samplers, and each step is the next
    batch of one of them, in its own shape. A part's batches depend only on the key and on its place
    in the list. The mixture is masked if any part is, and its epoch is the sum of the parts' first.

    After every step, each part's count of examples, or of batches, is within `ceil(log2(parts))` of
    its share. `weights` and `batch_size` may have stages, as a dict from the first step to the
    value. Each part then goes on from where it stood, and counts follow the weights from their
    stage on. The stages of a part count its own steps.

    A dataset may join a running mixture: `set_state` accepts the state of one with fewer parts, if
    the new parts come last and have weight 0 before the saved step.

    In a mixture of whole batches, a part that is not `Buckets` pads to the longest sequence of the
    whole `concat`, and `scan` over data on a device compiles the sampler of every part. In a
    mixture of examples, every host may read all the chunks. A `concat` of arrays in memory is one
    copy, so `sizes` cannot be checked against it.

    Args:
        sizes: A sampler for each part. With a `batch_size`, each part's number of examples; or its
            `Epochs` or `Chunks`, whose order it follows, whatever that one's size and remainder.
            If a lazy `concat` has as many datasets, their sizes have to be these.
        weights: Each part's share of the examples, or of the steps. They need not sum to 1.
        batch_size: The size over all devices and hosts.
        shuffle: With a `batch_size`, shuffle each batch's slots. Otherwise the parts come in a
            regular pattern, and a microbatch or a device may get only one of them.

    Examples:
        >>> sampler = jb.Mixture([100, 2], [3, 1], 8)
        >>> jb.indices_at(None, 102, sampler, step=0).tolist()
        [0, 1, 100, 2, 3, 4, 101, 5]
        >>> sampler = jb.Mixture([jb.Epochs(100, 4), jb.Epochs(2, 2)], [1, 1])
        >>> [jb.indices_at(None, 102, sampler, step).tolist() for step in range(3)]
        [[0, 1, 2, 3], [100, 101], [4, 5, 6, 7]]
    """

    tables = ("_apportionment", "_parts")
    _parts: "_MixedExamples | _MixedBatches"

    def __init__(
        self,
        sizes: Sequence[int | Sampler],
        weights: Staged[Sequence[float]],
        batch_size: Staged[int] | None = None,
        *,
        shuffle: bool = False,
    ) -> None:
        self.shuffle = bool(shuffle)
        if batch_size is None:
            samplers = _read_samplers(sizes, self.shuffle)
            part_sizes = checks.counts("sizes", [sampler.num_examples for sampler in samplers])
            self.num_examples = count_examples(int(part_sizes.sum()))
            self._parts = _MixedBatches.of(samplers)
            self._num_select_calls = sum(count_select_calls(sampler) for sampler in samplers)
            self.masked = self._parts.masked
            self.batch_size = None
            draws_per_step = read_batch_sizes(1)
            draws_per_epoch = sum(sampler.num_steps() for sampler in samplers)
        else:
            part_sizes, chunked_parts = _read_sizes(sizes)
            self.num_examples = count_examples(int(part_sizes.sum()))
            draws_per_step = read_batch_sizes(batch_size)
            draws_per_epoch = self.num_examples
            self._parts = _MixedExamples.of(part_sizes, chunked_parts, draws_per_step, self.shuffle)
            self._num_select_calls = 1
            self.batch_size = saved_setting(draws_per_step, NEVER)

        self.shapes = self._parts.shapes
        self._part_sizes = tuple(part_sizes.tolist())
        self._apportionment = Apportionment.of(part_sizes, weights, draws_per_step)

        # The mixture's epochs only count steps. Each ends with a whole step, as under "pad".
        self._epoch_schedule = BatchSchedule.of(draws_per_epoch, draws_per_step, "pad")
        if len(draws_per_step) == 1:
            self.steps_per_epoch = self._epoch_schedule.stages[0].steps_per_epoch

        stage_starts = {*self._apportionment.first_steps, *self._epoch_schedule.first_steps}
        if isinstance(self._parts, _MixedBatches):
            stage_starts.update(self._parts.stage_starts(self._apportionment))
        self._stage_starts = tuple(sorted(stage_starts - {0}))

    def num_steps(self, epochs: int = 1) -> int:
        """Return the number of steps in the first `epochs` epochs."""
        return self._epoch_schedule.first_step_of(read_epochs(epochs))

    def select(self, rng: Rng, steps: Array) -> Selection:
        return self._parts.select(self._apportionment, rng, steps)

    @once_for_a_dataset
    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        # The parts of a mixture of examples give only their orders, which suit any data.
        if isinstance(self._parts, _MixedBatches):
            self._parts.check(keyed, ragged)

    def fingerprint(self) -> dict[str, Any]:
        return self._settings(NEVER, len(self._part_sizes))

    def _staged_settings(self, step: int) -> dict[str, Any]:
        if isinstance(self._parts, _MixedBatches):
            names = {"weights", *self._parts.staged_names()}
        else:
            names = {"weights", "batch_size"}
        settings = self._settings(step, len(self._part_sizes))
        return {name: value for name, value in settings.items() if name in names}

    def _streams(self, keyed: bool) -> list[Stream]:
        return self._parts.streams(self._apportionment, keyed)

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        starts = offsets_of(self._part_sizes)
        parts = locate(starts, rows).astype(np.uint32)
        draws = self._parts.draws_of(rng, epoch, parts, rows - starts[parts])
        return self._apportionment.steps_of(parts, draws)

    def _settings(self, step: int, num_parts: int) -> dict[str, Any]:
        """Return the settings that a mixture of only the first `num_parts` saves at `step`."""
        settings = {
            "sizes": np.array(self._part_sizes[:num_parts], np.uint32),
            "weights": self._apportionment.saved_weights(step, num_parts),
        }
        return settings | self._parts.settings(self._apportionment, step, num_parts)


def count_select_calls(sampler: Sampler) -> int:
    """Return how many samplers choose the rows, each in a call of its own.

    That is 1, except for a mixture of batches. The feed asks such a mixture for more steps at once.
    """
    if isinstance(sampler, Mixture):
        return sampler._num_select_calls
    return 1


def settings_before_joining(sampler: Sampler, num_examples: int, step: int) -> list[dict[str, Any]]:
    """Return the `settings_at` of each smaller mixture whose state this sampler can restore.

    Such a mixture has the first few parts of this one, with `num_examples` in all. Empty parts can
    make that true of several.
    """
    if not isinstance(sampler, Mixture):
        return []
    starts = offsets_of(sampler._part_sizes)
    candidates = []
    for num_parts in range(1, len(sampler._part_sizes)):
        if starts[num_parts] == num_examples:
            settings = sampler._settings(step, num_parts)
            candidates.append({"kind": type(sampler).__name__} | settings)
    return candidates


def steps_of_parts(mixture: Mixture, step: int) -> list[int]:
    """Return the step of its own that each part of a mixture of batches has come to at `step`."""
    return mixture._apportionment.draws_before(step)


def check_parts(mixture: Mixture, leaves: Sequence[Source]) -> None:
    """Refuse a mixture that has as many parts as a lazy `concat`, but of other sizes.

    Leaves may have been joined in different ways. It is enough to agree with one of them.
    """
    concats = [joined for leaf in leaves for joined in concats_in(leaf)]
    own_sizes = _without_zeros(mixture._part_sizes)
    for joined in concats:
        if _without_zeros(joined.sizes) == own_sizes:
            _check_inner_mixtures(mixture, joined)
            return

    for sizes in mixture._part_sizes, _innermost_sizes(mixture):
        in_mixture = _without_zeros(sizes)
        for joined in concats:
            in_concat = _without_zeros(joined.sizes)
            if len(in_concat) in (len(sizes), len(in_mixture)) and in_concat != in_mixture:
                raise ValueError(
                    f"The Mixture has sizes {list(sizes)}, but the data is a concat of {in_concat} "
                    "rows, so the weights would fall on other datasets. List the sizes and weights "
                    "of those datasets, in the order of the concat. If other parts are meant, cut "
                    f"the data into them: concat(split(None, data, {list(sizes)}))."
                )


def _check_inner_mixtures(mixture: Mixture, joined: Joined) -> None:
    if isinstance(mixture._parts, _MixedBatches):
        parts = [part for part in joined.parts if len(part)]
        for sampler, part in zip(mixture._parts.samplers, parts, strict=False):
            if isinstance(sampler, Mixture):
                check_parts(sampler, [part])


def _innermost_sizes(sampler: Sampler) -> tuple[int, ...]:
    """Return the sizes of a mixture's parts, with those of a mixture inside it in its place."""
    if not isinstance(sampler, Mixture):
        return (sampler.num_examples,)
    if isinstance(sampler._parts, _MixedExamples):
        return sampler._part_sizes
    return sum(map(_innermost_sizes, sampler._parts.samplers), ())


def _without_zeros(sizes: Sequence[int]) -> list[int]:
    return [size for size in sizes if size > 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _MixedExamples:
    """The parts of a mixture of examples. Each follows a full shuffle, or its own `Chunks`.

    Attributes:
        starts: Each part's first row in the concat.
        sizes: Each part's number of examples.
        is_chunked: Whether each part was given as a `Chunks`.
        lane_order: The order of those parts, or `None` if there is none. It has every other part
            as a single chunk, so that its rows are those of the concat.
        chunked_parts: The numbers of those parts.
        memory_checked_parts: Those of them whose `Chunks` has checked the memory that it needs.
        shapes: A shape for each distinct batch size.
        shuffle: Whether the slots of each batch are shuffled.
    """

    starts: Array
    sizes: Array
    is_chunked: Array
    lane_order: LaneOrder | None
    chunked_parts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    memory_checked_parts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shapes: tuple[Shape, ...] = dataclasses.field(metadata={"static": True})
    shuffle: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        sizes: np.ndarray,
        chunked: Mapping[int, Chunks],
        batch_sizes: StagePairs[int],
        shuffle: bool,
    ) -> Self:
        lane_order = None
        if chunked:
            layouts = [(1, np.array([size])) for size in sizes]
            for part, sampler in chunked.items():
                layouts[part] = sampler._order.layout(0)
            lane_order = LaneOrder.of(layouts)
        return cls(
            starts=offsets_of(sizes).astype(np.int32),
            sizes=sizes.astype(np.uint32),
            is_chunked=np.isin(np.arange(len(sizes)), list(chunked)),
            lane_order=lane_order,
            chunked_parts=tuple(chunked),
            memory_checked_parts=tuple(i for i in chunked if chunked[i]._is_memory_checked),
            shapes=tuple(dict.fromkeys(Shape(size) for _, size in batch_sizes)),
            shuffle=shuffle,
        )

    def select(self, apportionment: Apportionment, rng: Rng, steps: Array) -> Selection:
        stages, first_draws, batch_sizes = apportionment.locate_steps(steps)
        width = max(shape.size for shape in self.shapes)
        slots = slot_numbers(steps, width)
        if self.shuffle:
            # Each part folds its own number into the key, so this takes one that no part has.
            shuffle_rng = rng.fold(2**32 - 1).fold(steps)
            slots = uint32(shuffle_rng.permute(batch_sizes, slots % batch_sizes))

        parts, part_draws = apportionment.assign(stages, first_draws.plus(slots))
        sizes = self.sizes[parts]
        epochs, positions = part_draws.divmod(sizes)
        rows_in_part = rng.fold(parts).fold(epochs).permute(sizes, positions)
        rows = self.starts[parts] + rows_in_part

        if self.lane_order is not None and rng.keyed:
            xp = namespace(steps)
            is_chunked = self.is_chunked[parts]
            part_rngs = rng.fold(xp.arange(len(self.sizes), dtype=np.uint32))
            lane_rows = self.lane_order.rows(part_rngs, parts, epochs, positions, is_chunked)
            rows = xp.where(is_chunked, lane_rows, rows)
        return Selection(rows, None, shape_numbers(self.shapes, batch_sizes))

    def draws_of(self, rng: Rng, epoch: int, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the draw of its own at which each part gives one of its `rows`, in its `epoch`."""
        sizes = self.sizes[parts]
        positions = unpermute(rng.fold(parts).fold(epoch), sizes, rows).astype(np.uint64)
        if self.lane_order is not None and rng.keyed:
            for part in np.intersect1d(parts, self.chunked_parts).tolist():
                is_in_part = parts == part
                order = LaneOrder.of([self.lane_order.layout(part)])
                positions[is_in_part] = order.positions(rng.fold(part), epoch, rows[is_in_part])
        return positions + np.asarray(sizes, np.uint64) * np.uint64(epoch)

    def streams(self, apportionment: Apportionment, keyed: bool) -> list[Stream]:
        """Return a stream for each part that ever has weight."""
        streams = []
        for part, share in _least_shares(apportionment.shares()).items():
            if self.lane_order is not None and self.is_chunked[part]:
                stream = self.lane_order.stream(part, keyed)
                stream = stream._replace(is_memory_checked=part in self.memory_checked_parts)
            else:
                stream = Stream.of_epochs(int(self.sizes[part]), keyed)
            streams.append(stream._replace(start=int(self.starts[part]), share=share))
        return streams

    def settings(self, apportionment: Apportionment, step: int, num_parts: int) -> dict[str, Any]:
        """Return what a state saves at `step` about the batches and the first `num_parts` parts."""
        settings = {"batch_size": apportionment.schedule.saved_batch_size(step)}
        parts = [part for part in self.chunked_parts if part < num_parts]
        if self.lane_order is not None and parts:
            settings["orders"] = [(part, *self.lane_order.layout(part)) for part in parts]
        if self.shuffle:
            settings["shuffle"] = 1
        return settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _MixedBatches:
    """The parts of a mixture of batches. Each is a sampler, with steps and a key of its own.

    Attributes:
        samplers: The sampler of each part.
        starts: Each part's first row in the concat.
        shapes: The distinct shapes of all the parts.
        shape_numbers: For each part, where its own shapes are in `shapes`.
        width: The largest size among the shapes.
        masked: Whether any part is masked.
    """

    samplers: tuple[Sampler, ...]
    starts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shapes: tuple[Shape, ...] = dataclasses.field(metadata={"static": True})
    shape_numbers: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})
    masked: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, samplers: Sequence[Sampler]) -> Self:
        number_of: dict[Shape, int] = {}
        numbers_by_part = []
        for sampler in samplers:
            for shape in sampler.shapes:
                number_of.setdefault(shape, len(number_of))
            numbers_by_part.append(tuple(number_of[shape] for shape in sampler.shapes))
        starts = offsets_of([sampler.num_examples for sampler in samplers])
        return cls(
            samplers=tuple(samplers),
            starts=tuple(starts.tolist()),
            shapes=tuple(number_of),
            shape_numbers=tuple(numbers_by_part),
            width=max(shape.size for shape in number_of),
            masked=any(sampler.masked for sampler in samplers),
        )

    def select(self, apportionment: Apportionment, rng: Rng, steps: Array) -> Selection:
        """Sort the steps by part, let each part choose the rows of its own, and sort them back."""
        xp = namespace(steps)
        stages, draws, _ = apportionment.locate_steps(steps[:, 0])
        parts, part_steps = apportionment.assign(stages, draws)

        order = xp.argsort(parts, stable=True)
        sorted_parts = pick(parts, order)
        sorted_steps = pick(part_steps.low, order)
        if xp is np:
            selection = self._select_in_numpy(rng, sorted_parts, sorted_steps)
        else:
            selection = self._select_in_jax(rng, sorted_parts, sorted_steps)

        inverse_order = xp.argsort(order)
        return jax.tree.map(lambda array: pick(array, inverse_order), selection)

    def _select_in_numpy(self, rng: Rng, parts: Any, steps: Any) -> Selection:
        """Return the selection of `steps`, each a step of its part, where `parts` is sorted."""
        distinct_parts, first_indices = np.unique(parts, return_index=True)
        steps_by_part = np.split(steps, first_indices[1:])
        selections = []
        for part, part_steps in zip(distinct_parts.tolist(), steps_by_part, strict=True):
            selection = select_on_host(self.samplers[part], rng.fold(part), part_steps)
            selections.append(self._from_part(part, selection))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *selections)

    def _select_in_jax(self, rng: Rng, parts: Array, steps: Array) -> Selection:
        """Return what `_select_in_numpy` does, with only static shapes.

        The number of steps that a part has is not static. To ask every part for every step would
        multiply the work by the number of parts. So each part loops over its own steps in tiles of
        a fixed length, a little more than an even share. With 8 steps and tiles of 4:

            sorted parts     0 0 0 0 0 1 2 2
            part 0 writes    a a a a b b b b
            part 1 writes              c c c c
            part 2 writes                d d d d
            result           a a a a b c d d

        A part's last tile runs on into the steps of later parts, which then overwrite it, or into
        spare room at the end. Each part wastes less than one tile, so the whole takes about twice
        the work of one sampler at most, however many parts there are.
        """
        num_steps = len(steps)
        tile_length = min(num_steps, num_steps // len(self.samplers) + 2)
        steps = jnp.pad(steps, (0, tile_length))

        def has_steps_left(stop: Array, state: tuple[Array, Selection]) -> Array:
            index, _ = state
            return index < stop

        def write_tile(part: int, state: tuple[Array, Selection]) -> tuple[Array, Selection]:
            index, result = state
            tile_steps = jax.lax.dynamic_slice_in_dim(steps, index, tile_length)
            tile = select(self.samplers[part], rng.fold(part), tile_steps)
            tile = self._from_part(part, tile)
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=index, axis=0)
            return index + tile_length, jax.tree.map(put, result, tile)

        # Under `shard_map`, the state of a loop has to vary over the axes that its inputs do. The
        # sum of none of an input's elements is a zero that varies as the input does.
        inputs = jax.tree.leaves((rng, steps, self.samplers))
        input_zeros = [jnp.ravel(array)[:0].sum() for array in inputs]
        zero = varying_like(np.zeros((), np.int32), *input_zeros)

        rows = jnp.zeros((len(steps), self.width), np.int32) + zero
        mask = None
        if self.masked:
            mask = rows > 0
        shape = jnp.zeros(len(steps), np.int32) + zero
        result = Selection(rows, mask, shape)

        start = zero
        for part in range(len(self.samplers)):
            stop = zero + (parts <= part).sum(dtype=np.int32)
            condition = functools.partial(has_steps_left, stop)
            body = functools.partial(write_tile, part)
            _, result = jax.lax.while_loop(condition, body, (start, result))
            start = stop
        return result

    def _from_part(self, part: int, selection: Selection) -> Selection:
        """Return a part's selection with the rows, the width and the shapes of the mixture."""
        rows, mask, shape = selection
        xp = namespace(rows)
        padding = ((0, 0), (0, self.width - rows.shape[1]))
        if self.masked:
            if mask is None:
                mask = rows >= 0  # Every slot of an unmasked part is real.
            mask = xp.pad(mask, padding)
        if shape is None:
            shape = rows[:, 0] * 0  # The part has only one shape.
        shape = pick(np.array(self.shape_numbers[part], np.int32), shape)
        rows = xp.pad(rows, padding) + self.starts[part]
        return Selection(rows, mask, shape)

    def draws_of(self, rng: Rng, epoch: int, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the step of its own at which each part gives one of its `rows`, in its `epoch`."""
        steps = np.zeros(len(rows), np.int64)
        for part in np.unique(parts).tolist():
            is_in_part = parts == part
            sampler = self.samplers[part]
            steps[is_in_part] = sampler._steps_of(rng.fold(part), epoch, rows[is_in_part])
        # A row that never comes gets a step that the part never reaches.
        return np.where(steps < 0, checks.LIMIT + 1, steps).astype(np.uint64)

    def streams(self, apportionment: Apportionment, keyed: bool) -> list[Stream]:
        """Return the streams of the parts that ever have weight."""
        min_sizes = [min(shape.size for shape in part.shapes) for part in self.samplers]
        max_sizes = [max(shape.size for shape in part.shapes) for part in self.samplers]
        # The weights are shares of the steps, but the cache needs shares of the rows. A part has
        # the least when its own batches are at their smallest, and all are at their largest.
        step_shares = apportionment.shares()
        max_rows_per_step = step_shares @ max_sizes
        row_shares = step_shares * min_sizes / max_rows_per_step[:, None]
        # A part can go from `depth` batches behind its share to as many ahead of it.
        batches_at_once = 2 * apportionment.depth + 1

        streams = []
        for part, share in _least_shares(row_shares).items():
            for stream in self.samplers[part]._streams(keyed):
                in_mixture = stream._replace(
                    start=self.starts[part] + stream.start,
                    share=stream.share * share,
                    rows_at_once=max(stream.rows_at_once, batches_at_once * max_sizes[part]),
                )
                streams.append(in_mixture)
        return streams

    def settings(self, apportionment: Apportionment, step: int, num_parts: int) -> dict[str, Any]:
        """Return what a state saves at `step` about the first `num_parts` parts.

        Settings of one name are listed together, as in `"parts_batch_size": [(0, 32), (1, 8)]`.
        """
        part_steps = apportionment.draws_before(step)
        settings = collections.defaultdict(list)
        for part, sampler in enumerate(self.samplers[:num_parts]):
            for name, value in settings_at(sampler, part_steps[part]).items():
                settings[PARTS_PREFIX + name].append((part, value))
        return dict(settings)

    def staged_names(self) -> set[str]:
        """Return the names of the `settings` that can have stages."""
        names = set()
        for sampler in self.samplers:
            for name in sampler._staged_settings(0):
                names.add(PARTS_PREFIX + name)
        return names

    def stage_starts(self, apportionment: Apportionment) -> list[int]:
        """Return the steps of the mixture at which a setting of a part changes."""
        parts = []
        part_steps = []
        for part, sampler in enumerate(self.samplers):
            for step in sampler._stage_starts:
                parts.append(part)
                part_steps.append(step)
        if not parts:
            return []
        steps = apportionment.steps_of(np.array(parts, np.uint32), np.array(part_steps, np.uint32))
        return steps[steps >= 0].tolist()

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        """Run every part's check on its own rows."""
        longest = {name: self._longest_by_part(name, leaf.longest) for name, leaf in ragged.items()}
        for part, sampler in enumerate(self.samplers):
            start = self.starts[part]
            part_leaves = {}
            for name, leaf in ragged.items():
                part_leaves[name] = leaf._stretch(start, sampler.num_examples, longest[name][part])
            try:
                sampler.check(keyed, part_leaves)
            except ValueError as error:
                raise ValueError(
                    f"{error} That is in part {part} of the Mixture, whose rows begin at row "
                    f"{start} of the concat. The parts have to be in the order of the concat."
                ) from error

    def _longest_by_part(self, leaf_name: str, longest: int) -> list[int]:
        """Return the longest length to assume in each part of a leaf, if its lengths are traced.

        Only the `longest` of the whole leaf is then known. It is taken to be in a part whose shapes
        have room for it. If no part has room, every part is told that it holds it, and refuses.
        """
        assumed = []
        for sampler in self.samplers:
            room = 0
            for shape in sampler.shapes:
                length = length_in(shape, leaf_name)
                if length is None:
                    length = longest
                room = max(room, length)
            assumed.append(min(room, longest))
        if longest not in assumed:
            return [longest] * len(self.samplers)
        return assumed


def _least_shares(shares: np.ndarray) -> dict[int, float]:
    """Return each part's least share above 0, from a table of stages by parts, if it has any."""
    least = {}
    for part, part_shares in enumerate(shares.T):
        if part_shares.any():
            least[part] = part_shares[part_shares > 0].min()
    return least


def _read_samplers(sizes: Any, shuffle: bool) -> list[Sampler]:
    """Return the parts of a mixture of batches, from the argument `sizes`."""
    if shuffle:
        raise ValueError(
            "shuffle=True mixes the slots of a batch among parts, but with no batch_size every "
            "batch is from one part. Leave it out, or pass batch_size= to mix examples."
        )
    if isinstance(sizes, Mapping) or not isinstance(sizes, Iterable):
        raise TypeError(
            f"sizes must be a list with one entry for each part, got {type(sizes).__name__}. Pass "
            "Mixture([sampler, ...], [weight, ...]), in the order of the concat."
        )
    samplers = list(sizes)
    for part, entry in enumerate(samplers):
        if not isinstance(entry, Sampler):
            raise TypeError(
                f"With no batch_size, a Mixture mixes the batches of samplers, but sizes[{part}] "
                f"is {entry!r:.40}. Pass a sampler for each part, such as Epochs(part, 32). Or "
                "pass each part's length and a batch_size, to mix examples."
            )
    return samplers


def _read_sizes(sizes: Any) -> tuple[np.ndarray, dict[int, Chunks]]:
    """Return the size of each part of a mixture of examples, and the `Chunks` among the parts."""
    if not isinstance(sizes, list | tuple):
        return checks.counts("sizes", sizes), {}

    counts = []
    chunked = {}
    for part, entry in enumerate(sizes):
        problem = (
            f"sizes[{part}] must be a number of examples, an Epochs or a Chunks; got a "
            f"{type(entry).__name__}."
        )
        if isinstance(entry, Source | dict):
            raise TypeError(f"{problem} Pass each part's length, and give the driver their concat.")
        # A subclass is refused too, since its own `select` would never be called.
        if isinstance(entry, Sampler) and type(entry) not in (Epochs, Chunks):
            raise TypeError(
                f"{problem} To mix the whole batches of any samplers, leave out the Mixture's "
                "batch_size."
            )
        counts.append(getattr(entry, "num_examples", entry))
        if isinstance(entry, Chunks):
            chunked[part] = entry
    return checks.counts("sizes", counts), chunked
