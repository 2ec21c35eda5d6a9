"""Several datasets in fixed proportions."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, locate, offsets_of
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.interface import Source
from jaxbatch.samplers import _stages
from jaxbatch.samplers._chunks import Chunks
from jaxbatch.samplers._dealing import Dealing
from jaxbatch.samplers._epochs import Epochs
from jaxbatch.samplers._mixed_examples import MixedExamples
from jaxbatch.samplers._protocol import Sampler, Selection, Stream, epoch_count
from jaxbatch.samplers._stages import Staged


class Mixture(Sampler):
    """Interleaves datasets that `concat` laid end to end, in proportion to `weights`.

    After every step, each part's count is within `ceil(log2(parts))` examples of its share. Each
    part goes through its own shuffled epochs, without replacement. An epoch of the mixture ends
    with the first step that brings it to `sum(sizes)` examples.

    `weights` and `batch_size` may have stages, as a dict from the first step to the value. Each
    part then goes on from where it stood, and counts follow the weights from their stage on.

    Args:
        sizes: The number of examples in each part; or the part's `Epochs` or `Chunks`, whose order
            it then follows, whatever that one's batch size and remainder.
        weights: Each part's share of the examples drawn. They need not sum to 1.
        batch_size: The size over all devices and hosts.
        shuffle: Shuffle each batch's slots. Otherwise the parts come in a regular pattern, and a
            microbatch or a device may get only one of them.

    Examples:
        >>> sampler = jb.Mixture([100, 2], [3, 1], 8)
        >>> jb.indices_at(None, 102, sampler, step=0).tolist()
        [0, 1, 100, 2, 3, 4, 101, 5]
    """

    tables = ("_dealing", "_parts")

    def __init__(
        self,
        sizes: Sequence[int | Epochs | Chunks],
        weights: Staged[Sequence[float]],
        batch_size: Staged[int],
        *,
        shuffle: bool = False,
    ) -> None:
        counts, laned = _read_sizes(sizes)
        self.num_examples = n = count_examples(int(counts.sum()))
        self._counts, self.shuffle = tuple(counts.tolist()), bool(shuffle)
        turns = _stages.read_batch_sizes(batch_size)
        self.batch_size = _stages.before(turns, _stages.NEVER)
        self._parts = MixedExamples.of(counts, laned, turns, self.shuffle)
        self._dealing = Dealing.of(counts, weights, turns)
        self.shapes = self._parts.shapes
        self._changes = tuple(sorted({*self._dealing.firsts, *dict(turns)} - {0}))
        self._epoch = n, _stages.lay_out(n, turns, "pad")  # it ends with a step
        if len(turns) == 1:
            self.steps_per_epoch = self.num_steps()

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs."""
        return _stages.first_step_of(epoch_count(epochs), *self._epoch, wraps=False)

    def select(self, rng: Rng, steps: Array) -> Selection:
        return self._parts.select(self._dealing, rng, steps)

    def fingerprint(self) -> dict[str, Any]:
        sizes = {"sizes": np.array(self._counts, np.uint32)}
        return sizes | self._staged(_stages.NEVER) | self._parts.settings()

    def _staged(self, step: int) -> dict[str, Any]:
        return {"weights": self._dealing.settings(step)} | self._parts.staged(step)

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


def _read_sizes(sizes: Any) -> tuple[np.ndarray, dict[int, Chunks]]:
    if not isinstance(sizes, list | tuple):
        return checks.counts("sizes", sizes), {}
    for i, part in enumerate(sizes):
        is_data = isinstance(part, Source | dict)
        if is_data or (isinstance(part, Sampler) and type(part) not in (Epochs, Chunks)):
            raise TypeError(
                f"sizes[{i}] must be a number of examples, an Epochs or a Chunks; got a "
                f"{type(part).__name__}. Pass each part's length, and give the driver their concat."
            )
    counts = checks.counts("sizes", [getattr(part, "num_examples", part) for part in sizes])
    return counts, {i: part for i, part in enumerate(sizes) if isinstance(part, Chunks)}
