"""The parts of a `Mixture` with no batch size. A part's turn is its next batch."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, namespace, offsets_of, pick, uint32, varying_like
from jaxbatch._core.rng import Rng
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._dealing import Dealing, rarest
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    Stream,
    length_in,
    select,
    select_on_host,
    settings_at,
)

_STATIC = {"static": True}
OF_PARTS = "parts_"
"""In a saved state, it begins the name of every setting that belongs to the parts."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MixedBatches:
    """Every part is a sampler, which is asked for its own steps under a key of its own."""

    samplers: tuple[Sampler, ...]
    starts: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    shapes: tuple[Shape, ...] = dataclasses.field(metadata=_STATIC)
    shape_numbers: tuple[tuple[int, ...], ...] = dataclasses.field(metadata=_STATIC)
    """For each part, where its own shapes are in `shapes`."""
    width: int = dataclasses.field(metadata=_STATIC)
    masked: bool = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, samplers: Sequence[Sampler]) -> Self:
        shapes = tuple(dict.fromkeys(shape for part in samplers for shape in part.shapes))
        number_of = {shape: number for number, shape in enumerate(shapes)}
        return cls(
            tuple(samplers),
            tuple(offsets_of([part.num_examples for part in samplers]).tolist()),
            shapes,
            tuple(tuple(number_of[shape] for shape in part.shapes) for part in samplers),
            max(shape.size for shape in shapes),
            any(part.masked for part in samplers),
        )

    def select(self, dealing: Dealing, rng: Rng, steps: Array) -> Selection:
        """Sort the steps by part, let each part choose the rows of its own, and sort them back."""
        xp = namespace(steps)
        stage, count, _ = dealing.place(steps[:, 0])
        parts, own_steps = dealing.turns(stage, count)
        order = xp.argsort(parts, stable=True)
        in_order = self._in_numpy if xp is np else self._in_jax
        chosen = in_order(rng, pick(parts, order), pick(own_steps.low, order))
        return jax.tree.map(functools.partial(pick, rows=xp.argsort(order)), chosen)

    def _in_numpy(self, rng: Rng, parts: Any, steps: Any) -> Selection:
        numbers, firsts = np.unique(parts, return_index=True)
        pieces = [
            self._widened(i, select_on_host(self.samplers[i], rng.fold(i), own))
            for i, own in zip(numbers.tolist(), np.split(steps, firsts[1:]), strict=True)
        ]
        return jax.tree.map(lambda *xs: np.concatenate(xs), *pieces)

    def _in_jax(self, rng: Rng, parts: Array, steps: Array) -> Selection:
        """How many steps a part has is not static, so it takes them in tiles of a fixed length.

        Its last tile runs on into the steps of later parts, which then overwrite that. So the work
        is at most about twice that of one sampler, however many parts there are.
        """
        count = len(steps)
        tile = min(count, count // len(self.samplers) + 2)
        steps = jnp.pad(steps, (0, tile))

        def one_tile(number: int, state: tuple[Array, Selection]) -> tuple[Array, Selection]:
            at, chosen = state
            own = jax.lax.dynamic_slice_in_dim(steps, at, tile)
            piece = self._widened(number, select(self.samplers[number], rng.fold(number), own))
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=at, axis=0)
            return at + tile, jax.tree.map(write, chosen, piece)

        # Under `shard_map`, the state of a loop has to vary over the axes that its inputs do.
        inputs = map(jnp.ravel, jax.tree.leaves((rng, steps, self.samplers)))
        zero = varying_like(np.zeros((), np.int32), *(x[:0].sum() for x in inputs))
        numbers = jnp.zeros(count + tile, np.int32) + zero
        rows = jnp.zeros((count + tile, self.width), np.int32) + zero
        chosen, first = Selection(rows, rows > 0 if self.masked else None, numbers), zero
        for number in range(len(self.samplers)):
            stop = zero + (parts <= number).sum(dtype=np.int32)
            _, chosen = jax.lax.while_loop(
                lambda state, stop=stop: state[0] < stop,  # type: ignore[misc]
                functools.partial(one_tile, number),
                (first, chosen),
            )
            first = stop
        return chosen

    def _widened(self, number: int, selection: Selection) -> Selection:
        """A part's selection, in the rows, the width and the shapes of the mixture."""
        rows, mask, shape = selection
        xp, spare = namespace(rows), ((0, 0), (0, self.width - rows.shape[1]))
        if self.masked:
            mask = xp.pad(rows >= 0 if mask is None else mask, spare)
        shape = rows[:, 0] * 0 if shape is None else shape
        shape = pick(np.array(self.shape_numbers[number], np.int32), shape)
        return Selection(xp.pad(rows, spare) + self.starts[number], mask, shape)

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        """Run every part's check on its own rows."""
        bounds = {name: self._bounds(name, leaf.longest) for name, leaf in ragged.items()}
        for number, (part, start) in enumerate(zip(self.samplers, self.starts, strict=False)):
            own = {
                name: leaf._stretch(start, part.num_examples, bounds[name][number])
                for name, leaf in ragged.items()
            }
            try:
                part.check(keyed, own)
            except ValueError as error:
                raise ValueError(
                    f"{error} That is in part {number} of the Mixture, whose rows begin at row "
                    f"{start} of the concat. The parts have to be in the order of the concat."
                ) from error

    def _bounds(self, leaf: str, longest: int) -> list[int]:
        """How long each part's sequences may be, for when their lengths are traced.

        The longest of all is taken to be in a part that has room for it. If none has, every part
        is told of it, and refuses.
        """

        def room(shape: Shape) -> int:
            return longest if (length := length_in(shape, leaf)) is None else min(length, longest)

        rooms = [max(map(room, part.shapes)) for part in self.samplers]
        return rooms if longest in rooms else [longest] * len(rooms)

    def turns_of(self, rng: Rng, epoch: int, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The turn at which each part gives a row of its own, or else one that never comes."""
        turns = np.zeros(len(rows), np.int64)
        for number in np.unique(parts).tolist():
            here = parts == number
            turns[here] = self.samplers[number]._steps_of(rng.fold(number), epoch, rows[here])
        return np.where(turns < 0, checks.LIMIT + 1, turns).astype(np.uint64)

    def streams(self, dealing: Dealing, keyed: bool) -> list[Stream]:
        """Those of the parts. The cache counts time in rows, so their shares are of the rows."""
        sizes = [[shape.size for shape in part.shapes] for part in self.samplers]
        of_steps = dealing.shares()
        of_rows = of_steps * list(map(min, sizes)) / (of_steps @ list(map(max, sizes)))[:, None]
        streams = []
        for i, share in rarest(of_rows).items():
            # The dealing is off by at most `depth` turns, either way.
            burst = max(sizes[i]) * (2 * dealing.depth + 1)
            for own in self.samplers[i]._streams(keyed):
                moved = own._replace(start=self.starts[i] + own.start, share=own.share * share)
                streams.append(moved._replace(burst=max(own.burst, burst)))
        return streams

    def changes(self, dealing: Dealing) -> list[int]:
        """The steps of the mixture at which later stages of the parts begin."""
        pairs = [(i, step) for i, part in enumerate(self.samplers) for step in part._changes]
        steps = dealing.steps_of(*uint32(np.array(pairs).T)).tolist() if pairs else []
        return [step for step in steps if step >= 0]

    def settings(self, dealing: Dealing, step: int, count: int) -> dict[str, Any]:
        """Those of the first `count` parts, at `step`. Settings of one name are listed together."""
        merged, own_steps = collections.defaultdict(list), dealing.turns_of_all(step)
        for number, part in enumerate(self.samplers[:count]):
            for name, value in settings_at(part, own_steps[number]).items():
                merged[OF_PARTS + name].append((number, value))
        return dict(merged)

    def staged(self) -> set[str]:
        """The names of the settings that can have stages."""
        return {OF_PARTS + name for part in self.samplers for name in part._staged(0)}
