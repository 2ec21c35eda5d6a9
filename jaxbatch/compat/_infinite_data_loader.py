"""`InfiniteDataLoader` is a `NumpyLoader` that never ends.

It also takes the arguments of PyTorch's `DataLoader` that `NumpyLoader` leaves out.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree
from jaxbatch.compat._numpy_loader import NumpyLoader

_END = object()


class InfiniteDataLoader(NumpyLoader):
    """A `NumpyLoader` that is its own iterator, and starts a new epoch when one ends.

    It takes all the arguments of PyTorch's `DataLoader`. Tensors from `collate_fn` become NumPy.
    The seed of a `generator` sets the shuffle. Its options for processes and pins have no effect;
    `processes=True` is as for `NumpyLoader`.

    Examples:
        >>> loader = jb.compat.InfiniteDataLoader([0, 1, 2], batch_size=2)
        >>> [next(loader).tolist() for _ in range(3)]
        [[0, 1], [2], [0, 1]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], PyTree] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        processes: bool = False,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            processes=processes,
        )
        self.collate_fn = collate_fn
        if generator is not None:
            self._shuffle_rng = _as_numpy_generator(generator)
        if prefetch_factor is not None:
            self._prefetch_factor = checks.integer("prefetch_factor", prefetch_factor)

        if len(dataset) == 0:
            raise self._empty_epoch_error()
        # A sampler may have no length, so an empty one is found only by `__next__`.
        has_sampler = sampler is not None or batch_sampler is not None
        if not has_sampler and len(self) == 0:
            raise self._empty_epoch_error()
        self._current_epoch: Iterator[PyTree] = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        batch = next(self._current_epoch, _END)
        if batch is not _END:
            return batch

        self._current_epoch = super().__iter__()
        batch = next(self._current_epoch, _END)
        if batch is _END:
            raise self._empty_epoch_error()
        return batch

    def _empty_epoch_error(self) -> ValueError:
        return ValueError(
            f"An epoch is empty: the dataset has {len(self.dataset)} examples, with "
            f"batch_size={self.batch_size} and drop_last={self.drop_last}. It needs one batch."
        )


def _as_numpy_generator(generator: Any) -> np.random.Generator:
    """Return a NumPy generator for a `torch.Generator`, or for anything that NumPy takes."""
    if hasattr(generator, "initial_seed"):
        return np.random.default_rng(generator.initial_seed())
    return np.random.default_rng(generator)
