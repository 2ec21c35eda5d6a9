"""`imdb_loader` reads the IMDB reviews, as research code for private training does.

Its docstring describes the arguments that the StackOverflow and MovieLens loaders share with it.
`_pair_loader.py` makes the batches for all of them.
"""

from jaxbatch._files.paths import PathLike
from jaxbatch.compat._pair_loader import LoaderResult, Pairs, check_split, make_loader
from jaxbatch.datasets import load_npy


def imdb_loader(
    batch_size: int,
    split: str,
    data_dir: PathLike = "data/imdb",
    is_eval: bool = False,
    seed: int | None = None,
    drop_remainder: bool = True,
    public_split: float = 0.0,
) -> LoaderResult:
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
    check_split(split)
    pairs = Pairs(load_npy(data_dir, split))
    return make_loader(pairs, batch_size, is_eval, seed, drop_remainder, public_split)
