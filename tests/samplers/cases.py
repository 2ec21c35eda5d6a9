"""One or more of every sampler, over the same 37 examples."""

import numpy as np

import jaxbatch as jb
from jaxbatch.samplers import Sampler, Selection, Shape

N = 37
LENGTHS = np.arange(N) * 7 % 11


class Backwards(Sampler):
    """A user's sampler: the keyed order of a table of rows, from its end."""

    tables = ("rows",)

    def __init__(self, n, size):
        self.num_examples = n
        self.steps_per_epoch = n // size
        self.shapes = (Shape(size),)
        self.rows = np.arange(n, dtype=np.int32)[::-1]

    def select(self, rng, steps):
        xp = steps.__array_namespace__()
        size = self.shapes[0].size
        epoch, index = divmod(steps, self.steps_per_epoch)
        positions = index * size + xp.arange(size, dtype=np.uint32)[None]
        return Selection(self.rows[rng.fold(epoch).permute(self.num_examples, positions)])


def ragged(lengths):
    return jb.Ragged.from_list([np.ones(n, np.int32) for n in lengths])


FIRST_PART = jb.Buckets(LENGTHS[:20], 8, boundaries=2)
SAMPLERS = {
    "drop": jb.Epochs(N, 8, remainder="drop"),
    "pad": jb.Epochs(N, 8, remainder="pad"),
    "keep": jb.Epochs(N, 8, remainder="keep"),
    "wrap": jb.Epochs(N, 8, remainder="wrap"),
    "buckets-pad": jb.Buckets(LENGTHS, 8, boundaries=2),
    "buckets-drop": jb.Buckets(LENGTHS, 4, boundaries=[5], remainder="drop"),
    "buckets-keep": jb.Buckets(LENGTHS, 8, boundaries=[5], remainder="keep"),
    "buckets-tokens": jb.Buckets(LENGTHS, max_tokens=48, boundaries=2, multiple_of=4),
    "ramp": jb.Ramp(N, 3, 14, epochs=2, shapes=2, multiple_of=4),
    "poisson-dense": jb.Poisson(N, 8, multiple_of=8),
    "poisson-sparse": jb.Poisson(N, 5, max_size=8),
    "weighted": jb.Weighted(LENGTHS + 1, 8),
    "uniform": jb.Uniform(N, 8),
    "mixture": jb.Mixture([20, 3, 14], [0.5, 0.2, 0.3], 8),
    "chunks-drop": jb.Chunks(N, 8, lanes=3, chunk=5, remainder="drop"),
    "chunks-pad": jb.Chunks(N, 8, lanes=4, chunk=[9, 0, 1, 20, 7], remainder="pad"),
    "chunks-keep": jb.Chunks(N, 8, lanes=64, chunk=2, remainder="keep"),
    "chunks-wrap": jb.Chunks(N, {0: 8, 6: 4}, lanes=2, chunk=6, remainder="wrap"),
    "stages": jb.Epochs(N, {0: 4, 3: 8, 7: 12}, remainder="pad"),
    "mixture-stages": jb.Mixture(
        [jb.Chunks(20, 1, lanes=2, chunk=3), 3, jb.Epochs(14, 2)],
        {0: [1, 0, 1], 4: [1, 2, 1]},
        {0: 4, 6: 8},
        shuffle=True,
    ),
    "custom": Backwards(N, 8),
    "buckets-groups": jb.Buckets(LENGTHS, 4, boundaries=2, groups=np.arange(N) % 3),
    "batches": jb.Mixture(
        [
            FIRST_PART,
            jb.Chunks(9, 4, lanes=2, chunk=2),
            Backwards(8, 4),
        ],
        [3, 1, 1],
    ),
    "batches-nested": jb.Mixture(
        [
            jb.Mixture([jb.Epochs(10, {0: 4, 2: 8}), jb.Poisson(7, 3, max_size=8)], [2, 1]),
            jb.Mixture([12, 8], [1, 1], 4),
        ],
        {0: [1, 1], 5: [2, 1]},
    ),
}


def buckets_of(sampler):
    """Return the `Buckets` that covers the first rows of a case, or `None`."""
    if sampler is SAMPLERS["batches"]:
        return FIRST_PART
    if isinstance(sampler, jb.Buckets):
        return sampler
    return None
