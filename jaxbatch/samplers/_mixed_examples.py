"""The parts of a `Mixture` with a batch size. A part's turn is its next example."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxbatch._core.arrays import Array, namespace, offsets_of, uint32
from jaxbatch._core.rng import Rng, unpermute
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers import _stages
from jaxbatch.samplers._chunks import Chunks
from jaxbatch.samplers._dealing import Dealing, rarest
from jaxbatch.samplers._lanes import Lanes
from jaxbatch.samplers._protocol import Selection, Shape, Stream, slots

_STATIC = {"static": True}
_SLOTS = 2**32 - 1  # folded into the key to shuffle a batch; it is no part's number


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MixedExamples:
    """Every part goes through shuffled epochs, or through the order of its `Chunks`."""

    starts: Array
    sizes: Array
    order: Lanes | None
    """That of the parts which follow `Chunks`. In its tables, any other part is a single chunk."""
    is_laned: Array
    laned: tuple[tuple[int, Stream], ...] = dataclasses.field(metadata=_STATIC)
    batch_sizes: tuple[tuple[int, int], ...] = dataclasses.field(metadata=_STATIC)
    shuffle: bool = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(
        cls,
        sizes: np.ndarray,
        laned: Mapping[int, Chunks],
        batch_sizes: tuple[tuple[int, int], ...],
        shuffle: bool,
    ) -> Self:
        orders = {i: part._order.part(0) for i, part in laned.items()}
        tables = [orders.get(i, (1, sizes[i : i + 1])) for i in range(len(sizes))]
        return cls(
            offsets_of(sizes).astype(np.int32),
            sizes.astype(np.uint32),
            Lanes.of(tables) if laned else None,
            np.isin(np.arange(len(sizes)), list(laned)),
            tuple((i, part._stream) for i, part in laned.items()),
            batch_sizes,
            shuffle,
        )

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(dict.fromkeys(Shape(size) for _, size in self.batch_sizes))

    def select(self, dealing: Dealing, rng: Rng, steps: Array) -> Selection:
        stage, start, size = dealing.place(steps)
        slot = slots(steps, max(shape.size for shape in self.shapes))
        if self.shuffle:
            slot = uint32(rng.fold(_SLOTS).fold(steps).permute(size, slot % size))
        part, count = dealing.turns(stage, start.plus(slot))
        epochs, positions = count.divmod(self.sizes[part])
        rows = self.starts[part] + rng.fold(part).fold(epochs).permute(self.sizes[part], positions)
        if self.order and rng.keyed:
            xp, here = namespace(steps), self.is_laned[part]
            rngs = rng.fold(xp.arange(len(self.sizes), dtype=np.uint32))
            rows = xp.where(here, self.order.rows(rngs, part, epochs, positions, here), rows)
        return Selection(rows, None, _stages.shape_numbers(self.shapes, size))

    def turns_of(self, rng: Rng, epoch: int, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The turn at which each part gives a row of its own, in its pass number `epoch`."""
        sizes = self.sizes[parts]
        positions = unpermute(rng.fold(parts).fold(epoch), sizes, rows).astype(np.uint64)
        for number, _ in self.laned:
            if self.order and rng.keyed and (here := parts == number).any():
                order = Lanes.of([self.order.part(number)])
                positions[here] = order.positions(rng.fold(number), epoch, rows[here])
        return positions + sizes.astype(np.uint64) * np.uint64(epoch)

    def streams(self, dealing: Dealing, keyed: bool) -> list[Stream]:
        streams, laned = [], dict(self.laned)
        for i, share in rarest(dealing.shares()).items():
            own = laned.get(i, Stream(0, int(self.sizes[i])))
            if not keyed:
                own = own._replace(lanes=1)
            elif self.order and i in laned:
                own = own._replace(chunks=self.order.part(i)[1])
            streams.append(own._replace(start=int(self.starts[i]), share=share))
        return streams

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        """Any data will do, since the parts give only their orders."""

    def changes(self, dealing: Dealing) -> list[int]:
        return [step for step, _ in self.batch_sizes]

    def settings(self, dealing: Dealing, step: int, count: int) -> dict[str, Any]:
        """Those of a mixture of the first `count` parts, at `step`."""
        settings = {"batch_size": _stages.before(self.batch_sizes, step)}
        if orders := self.order and [(i, *self.order.part(i)) for i, _ in self.laned if i < count]:
            settings["orders"] = orders
        return settings | ({"shuffle": 1} if self.shuffle else {})

    def staged(self) -> set[str]:
        """The names of the settings that can have stages."""
        return {"batch_size"}
