"""The two loaders of StackOverflow's tags, as research code for private training has them.

The dataset is large, so one leaves it on disk, and the other loads it into memory.
`_pair_loader.py` makes the batches.
"""

import numpy as np

from jaxbatch._files.paths import PathLike
from jaxbatch.compat._imdb import imdb_loader
from jaxbatch.compat._pair_loader import LoaderResult, Pair, Pairs, check_split, make_loader
from jaxbatch.datasets import load_npy


def stackoverflow_tag_loader(
    batch_size: int,
    split: str,
    data_dir: PathLike = "data/stackoverflow_tag",
    is_eval: bool = False,
    seed: int | None = None,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> LoaderResult:
    """Leave the files on disk, and give batches of float32 `x` and int64 `y`.

    The arguments and the result are those of `imdb_loader`.
    """
    check_split(split)
    pairs = _CastPairs(load_npy(data_dir, split, mmap=True))
    return make_loader(pairs, batch_size, is_eval, seed, drop_remainder, public_split)


def stackoverflow_tag_loader_cached(
    batch_size: int,
    split: str,
    data_dir: PathLike = "data/stackoverflow_tag",
    is_eval: bool = False,
    seed: int | None = None,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> LoaderResult:
    """Load the files into memory. This is `imdb_loader` with another default folder."""
    return imdb_loader(batch_size, split, data_dir, is_eval, seed, drop_remainder, public_split)


class _CastPairs(Pairs):
    """Casts each batch as it is read, since a cast of the whole file would load it."""

    def read(self, positions: np.ndarray) -> Pair:
        x, y = super().read(positions)
        if y.dtype.kind == "f":
            fractional_labels = y[y % 1 != 0]
            if len(fractional_labels) > 0:
                raise ValueError(
                    f"The labels become int64, but one is {fractional_labels[0]}. "
                    "stackoverflow_tag_loader_cached keeps their dtype."
                )
        return x.astype(np.float32, copy=False), y.astype(np.int64, copy=False)
