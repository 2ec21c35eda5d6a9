"""The loaders that research code for differentially private training uses."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers.functions import take_from
from jaxbatch._feed.plan import Plan
from jaxbatch._files.paths import PathLike
from jaxbatch._running.background import in_background
from jaxbatch.datasets import load_movielens, load_npy

Pair: TypeAlias = tuple[np.ndarray, np.ndarray]
Loaded: TypeAlias = tuple["PairLoader", int] | tuple["PairLoader", int, Pair]


class PairLoader:
    """One epoch of NumPy `(x, y)` for each `for` or `as_numpy_iterator()`."""

    def __init__(self, rows: "_Pairs", plan: Plan) -> None:
        self._rows, self._plan = rows, plan
        self._epoch = 0

    def __len__(self) -> int:
        return self._plan.sampler.num_steps()

    def __iter__(self) -> Iterator[Pair]:
        first, count = self._epoch * len(self), len(self)
        self._epoch += 1
        positions = (block.rows[0] for block in self._plan.blocks(first, first + count, 1))
        return in_background(positions, self._rows.read, 2 if self._rows.on_disk else 0)

    def as_numpy_iterator(self) -> Iterator[Pair]:
        return iter(self)


def imdb_loader(
    batch_size: int,
    split: str,
    data_dir: PathLike = "data/imdb",
    is_eval: bool = False,
    seed: int | None = None,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> Loaded:
    """Load `x_{split}.npy` and `y_{split}.npy` into memory, keeping their dtypes.

    Args:
        batch_size: The size of a batch, or -1 for one batch of everything.
        split: `"train"` or `"test"`.
        data_dir: The folder of the files.
        is_eval: Give every row once, in the order of the file.
        seed: Decides the public rows, and the order of each training epoch.
        drop_remainder: Whether training drops a short last batch.
        public_split: The fraction of rows to set aside as public. They are never in the loader.

    Returns:
        `(loader, num_examples)`, and with a `public_split` also `(public_x, public_y)`. The loader
        has `len()` in batches; each `for` or `as_numpy_iterator()` is an epoch of NumPy `(x, y)`.
    """
    rows = _Pairs(load_npy(data_dir, _checked(split)))
    return _load(rows, batch_size, is_eval, seed, drop_remainder, public_split)


def stackoverflow_tag_loader(
    batch_size: int,
    split: str,
    data_dir: PathLike = "data/stackoverflow_tag",
    is_eval: bool = False,
    seed: int | None = None,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> Loaded:
    """Like `imdb_loader`, but the files stay on disk, and batches are float32 `x` and int64 `y`."""
    rows = _Pairs(load_npy(data_dir, _checked(split), mmap=True), dtypes=(np.float32, np.int64))
    return _load(rows, batch_size, is_eval, seed, drop_remainder, public_split)


def stackoverflow_tag_loader_cached(
    batch_size: int,
    split: str,
    data_dir: PathLike = "data/stackoverflow_tag",
    is_eval: bool = False,
    seed: int | None = None,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> Loaded:
    """`imdb_loader` with another default folder."""
    return imdb_loader(batch_size, split, data_dir, is_eval, seed, drop_remainder, public_split)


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
) -> Loaded:
    """Like `imdb_loader`, over `u.data`: `x` is the user and item ids, and `y` is the ratings.

    The three arguments after the first are unused. Train is the first 80% of
    `np.random.default_rng(seed).permutation(n)` and test is the rest; `seed=None` cuts as 0 does.
    """
    split = _checked(split)
    ratings = load_movielens(Path(data_dir) / "u.data")
    x, y = np.stack([ratings["user"], ratings["item"]], axis=1), ratings["rating"]
    order = np.random.default_rng(0 if seed is None else seed).permutation(len(y))
    train, test = np.split(order, [int(0.8 * len(y))])
    rows = _Pairs((x, y), train if split == "train" else test)
    return _load(rows, batch_size, is_eval, seed, drop_remainder, public_split)


def benchmark(dataset: Iterable[Any], num_epochs: int = 2) -> float:
    """Run through `dataset` `num_epochs` times. Prints the seconds taken, and returns them."""
    began = time.perf_counter()
    for _ in range(checks.integer("num_epochs", num_epochs, low=0)):
        for _ in dataset:
            pass
    seconds = time.perf_counter() - began
    print(f"Execution time: {seconds:.6f} s")
    return seconds


class _Pairs:
    """The rows `numbers` of a pair of arrays."""

    def __init__(self, pair: Pair, numbers: np.ndarray | None = None, dtypes: Any = None) -> None:
        self._dataset, self._dtypes = Dataset(pair, "(x, y)"), dtypes
        self.numbers = np.arange(self._dataset.size) if numbers is None else numbers
        self.on_disk = isinstance(pair[0], np.memmap)

    def read(self, positions: np.ndarray) -> Pair:
        x, y = take_from(self._dataset, self.numbers[positions])
        if self._dtypes is None:
            return x, y
        if y.dtype.kind == "f" and (y % 1 != 0).any():
            raise ValueError(
                f"The labels become int64, but one is {y[y % 1 != 0][0]}. "
                "stackoverflow_tag_loader_cached keeps their dtype."
            )
        return x.astype(self._dtypes[0], copy=False), y.astype(self._dtypes[1], copy=False)


def _checked(split: Any) -> str:
    checks.choice("split", split, ("train", "test"))
    return split


def _load(
    rows: _Pairs, size: int, is_eval: bool, seed: int | None, drop: bool, public_split: float
) -> Loaded:
    if not 0 <= public_split < 1:
        raise ValueError(f"public_split must be at least 0 and below 1, got {public_split}.")
    public = None
    if public_split:
        n = len(rows.numbers)
        chosen = np.random.default_rng(seed).permutation(n)[: int(public_split * n)]
        public = rows.read(chosen)
        rows.numbers = np.delete(rows.numbers, chosen)
    n = len(rows.numbers)
    key = None if is_eval else np.random.SeedSequence(seed).generate_state(2)
    remainder = "drop" if drop and not is_eval else "keep"
    loader = PairLoader(rows, Plan(key, n, n if size == -1 else size, remainder))
    return (loader, n) if public is None else (loader, n, public)
