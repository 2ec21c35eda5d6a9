"""`benchmark` times a loader. It comes with the loaders for private training, but takes any."""

import time
from collections.abc import Iterable

from jaxbatch._core import checks


def benchmark(dataset: Iterable[object], num_epochs: int = 2) -> float:
    """Run through `dataset` `num_epochs` times. Print the seconds taken, and return them."""
    num_epochs = checks.integer("num_epochs", num_epochs, low=0)
    began = time.perf_counter()
    for _epoch in range(num_epochs):
        for _batch in dataset:
            pass
    seconds = time.perf_counter() - began
    print(f"Execution time: {seconds:.6f} s")
    return seconds
