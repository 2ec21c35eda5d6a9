"""Several datasets in fixed proportions."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, locate, offsets_of
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import count_examples
from jaxbatch._reading.source import Source
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers import _stages
from jaxbatch.samplers._chunks import Chunks
from jaxbatch.samplers._dealing import Dealing
from jaxbatch.samplers._epochs import Epochs
from jaxbatch.samplers._mixed_batches import MixedBatches
from jaxbatch.samplers._mixed_examples import MixedExamples
from jaxbatch.samplers._protocol import Sampler, Selection, Stream, epoch_count, once_for_a_dataset
from jaxbatch.samplers._stages import Staged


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

    Args:
        sizes: A sampler for each part. With a `batch_size`, each part's number of examples; or its
            `Epochs` or `Chunks`, whose order it follows, whatever that one's size and remainder.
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

    tables = ("_dealing", "_parts")
    _parts: MixedBatches | MixedExamples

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
            counts = checks.counts("sizes", [part.num_examples for part in samplers])
            self.num_examples = count_examples(int(counts.sum()))
            self._parts = parts = MixedBatches.of(samplers)
            self.masked, self.batch_size = parts.masked, None
            self._selects = sum(part._selects for part in samplers)
            turns, epoch = _stages.read_batch_sizes(1), sum(x.num_steps() for x in samplers)
        else:
            counts, laned = _read_sizes(sizes)
            self.num_examples = epoch = count_examples(int(counts.sum()))
            turns = _stages.read_batch_sizes(batch_size)
            self._parts = MixedExamples.of(counts, laned, turns, self.shuffle)
            self.batch_size = _stages.before(turns, _stages.NEVER)
        self._counts, self.shapes = tuple(counts.tolist()), self._parts.shapes
        self._dealing = dealing = Dealing.of(counts, weights, turns)
        self._changes = tuple(sorted({*dealing.firsts, *self._parts.changes(dealing)} - {0}))
        self._epoch = epoch, _stages.lay_out(epoch, turns, "pad")  # it ends with a step
        if len(turns) == 1:
            self.steps_per_epoch = -(-epoch // turns[0][1])

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs."""
        return _stages.first_step_of(epoch_count(epochs), *self._epoch, wraps=False)

    def select(self, rng: Rng, steps: Array) -> Selection:
        return self._parts.select(self._dealing, rng, steps)

    @once_for_a_dataset
    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        self._parts.check(keyed, ragged)

    def fingerprint(self) -> dict[str, Any]:
        return self._of_first(len(self._counts), _stages.NEVER)

    def _of_first(self, count: int, step: int) -> dict[str, Any]:
        """The settings that a mixture of the first `count` parts saves at `step`."""
        return {
            "sizes": np.array(self._counts[:count], np.uint32),
            "weights": self._dealing.settings(step, count),
        } | self._parts.settings(self._dealing, step, count)

    def _staged(self, step: int) -> dict[str, Any]:
        names = {"weights", *self._parts.staged()}
        settings = self._of_first(len(self._counts), step)
        return {name: value for name, value in settings.items() if name in names}

    def _before_joining(self, num_examples: int, step: int) -> Iterator[dict[str, Any]]:
        for count in np.flatnonzero(offsets_of(self._counts)[:-1] == num_examples).tolist():
            if count:
                yield {"kind": type(self).__name__} | self._of_first(count, step)

    def _streams(self, keyed: bool) -> list[Stream]:
        return self._parts.streams(self._dealing, keyed)

    def _check_parts(self, sizes: tuple[int, ...]) -> None:
        ours, theirs = ([size for size in each if size] for each in (self._counts, sizes))
        if ours != theirs and sorted(ours) == sorted(theirs):
            warnings.warn(
                f"The Mixture has sizes {ours}, but the data is a concat of {theirs} rows, so the "
                "weights fall on other datasets. List sizes and weights in the order of the "
                "concat.",
                stacklevel=4,
            )

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        starts = offsets_of(self._counts)
        parts = locate(starts, rows).astype(np.uint32)
        turns = self._parts.turns_of(rng, epoch, parts, rows - starts[parts])
        return self._dealing.steps_of(parts, turns)


def _read_samplers(sizes: Any, shuffle: bool) -> Sequence[Sampler]:
    if shuffle:
        raise ValueError(
            "shuffle=True mixes the slots of a batch among parts, but with no batch_size every "
            "batch is from one part. Leave it out, or pass batch_size= to mix examples."
        )
    if isinstance(sizes, Mapping) or not isinstance(sizes, Iterable):
        raise TypeError(
            f"sizes must be a list with one entry a part, got {type(sizes).__name__}. Pass "
            "Mixture([sampler, ...], [weight, ...]), in the order of the concat."
        )
    for i, part in enumerate(samplers := list(sizes)):
        if not isinstance(part, Sampler):
            raise TypeError(
                f"With no batch_size, a Mixture mixes the batches of samplers, but sizes[{i}] is "
                f"{part!r:.40}. Pass a sampler for each part, such as Epochs(part, 32). Or pass "
                "each part's length and a batch_size, to mix examples."
            )
    return samplers


def _read_sizes(sizes: Any) -> tuple[np.ndarray, dict[int, Chunks]]:
    if not isinstance(sizes, list | tuple):
        return checks.counts("sizes", sizes), {}
    for i, part in enumerate(sizes):
        if isinstance(part, Source | dict):
            fix = "Pass each part's length, and give the driver their concat."
        elif isinstance(part, Sampler) and type(part) not in (Epochs, Chunks):
            fix = "To mix the whole batches of any samplers, leave out the Mixture's batch_size."
        else:
            continue
        raise TypeError(
            f"sizes[{i}] must be a number of examples, an Epochs or a Chunks; got a "
            f"{type(part).__name__}. {fix}"
        )
    counts = checks.counts("sizes", [getattr(part, "num_examples", part) for part in sizes])
    return counts, {i: part for i, part in enumerate(sizes) if isinstance(part, Chunks)}
