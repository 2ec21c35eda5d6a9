"""`movielens_loader` reads the MovieLens ratings, as research code for private training does.

The ratings come in one file, so this module cuts them into train and test. `_pair_loader.py` makes
the batches.
"""

from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._files.paths import PathLike
from jaxbatch.compat._pair_loader import LoaderResult, Pairs, check_split, make_loader
from jaxbatch.datasets import load_movielens

_TRAIN_FRACTION = 0.8


def movielens_loader(
    batch_size: int,
    matfac_dim_1: Any = None,
    matfac_dim_2: Any = None,
    density: Any = None,
    seed: int | None = None,
    split: str | None = None,
    data_dir: PathLike = "data/movielens_100k",
    is_eval: bool = False,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> LoaderResult:
    """Load `u.data`, where `x` is the user and item ids, and `y` is the ratings.

    The three arguments after the first are unused. The others and the result are those of
    `imdb_loader`. Train is the first 80% of `np.random.default_rng(seed).permutation(n)`, and test
    is the rest. With `seed=None` that cut uses seed 0.
    """
    check_split(split)
    ratings = load_movielens(Path(data_dir) / "u.data")
    x = np.stack([ratings["user"], ratings["item"]], axis=1)
    y = ratings["rating"]
    pairs = Pairs((x, y), _rows_of_split(split, len(y), seed))
    return make_loader(pairs, batch_size, is_eval, seed, drop_remainder, public_split)


def _rows_of_split(split: str | None, num_ratings: int, seed: int | None) -> np.ndarray:
    """Return the row numbers of `split`, in the order in which evaluation gives them."""
    if seed is None:
        # Each split is loaded by a call of its own. Two random cuts would let them overlap.
        seed = 0
    order = np.random.default_rng(seed).permutation(num_ratings)
    num_train = int(_TRAIN_FRACTION * num_ratings)
    if split == "train":
        return order[:num_train]
    return order[num_train:]
