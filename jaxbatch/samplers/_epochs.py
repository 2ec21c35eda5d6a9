"""Every example once per epoch, in a new order each time."""

import numpy as np

from jaxbatch._core.arrays import Array, PyTree
from jaxbatch._core.rng import Rng, unpermute
from jaxbatch._data.dataset import count_examples
from jaxbatch.samplers._passes import Passes, Remainder
from jaxbatch.samplers._protocol import Stream
from jaxbatch.samplers._stages import Staged


class Epochs(Passes):
    """Batches of one size, without replacement. An integer in place of a sampler means this.

    Args:
        data: The dataset, or its number of examples.
        batch_size: The size over all devices and hosts. Or stages, as a dict from the first step to
            the size, such as `{0: 256, 2000: 1024}`; each goes on from where the data stood.
        remainder: What becomes of a last batch that the examples do not fill: `"drop"` it,
            `"pad"` and mask it, `"keep"` it short, or `"wrap"` into the next epoch's order.
            Unset, it is dropped with a key, and is an error with `key=None`.

    Examples:
        >>> jb.Epochs(10, 4, remainder="pad").num_steps(epochs=2)
        6
        >>> jb.permutation_table(None, 10, jb.Epochs(10, 4, remainder="wrap")).tolist()
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]
    """

    def __init__(
        self, data: PyTree | int, batch_size: Staged[int], *, remainder: Remainder | None = None
    ) -> None:
        self._cut(count_examples(data), batch_size, remainder)

    def _rows(self, rng: Rng, epochs: Array, positions: Array) -> Array:
        return rng.fold(epochs).permute(self.num_examples, positions)

    def _positions(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        return unpermute(rng.fold(epoch), self.num_examples, rows)

    def _streams(self, keyed: bool) -> list[Stream]:
        return [Stream(0, self.num_examples, None if keyed else 1)]
