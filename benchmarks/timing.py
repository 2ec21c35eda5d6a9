"""The method: one warm-up, then rounds in which every contender runs in turn, and the median."""

import gc
import itertools
import random
import re
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

import jax


def compare(contenders, rounds):
    """`contenders` maps names to functions that run one round and return its cost."""
    costs = {name: [] for name in contenders}
    shuffler = random.Random(0)  # so that nobody always follows the same rival
    for _ in range(1 + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            gc.collect()
            costs[name].append(contenders[name]())
        gc.freeze()  # or the collector would walk all of TensorFlow and PyTorch in timed rounds
    return {name: statistics.median(values[1:]) for name, values in costs.items()}


def timed(function):
    """A contender: the seconds until the result of `function()` is ready."""

    def run():
        began = time.perf_counter()
        jax.block_until_ready(function())
        return time.perf_counter() - began

    return run


_first = jax.jit(lambda batch: batch[0, 0])


def consume(batch):
    """The least of steps. It takes NumPy and JAX arrays alike, as a real one does."""
    return _first(batch).block_until_ready()


def per_batch(epoch, steps, limit, consume=jax.block_until_ready):
    """A contender: the seconds per batch over one epoch, or over `limit` seconds of it.

    `epoch()` gives the batches of an epoch. A round that is cut short is continued by the next, so
    a slow peer does not pay again for starting.
    """
    batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())

    def run():
        began = time.perf_counter()
        for count, batch in enumerate(batches, 1):
            consume(batch)
            elapsed = time.perf_counter() - began
            if count == steps or elapsed > limit:
                return elapsed / count

    return run


def keep_freed_memory():
    """Have glibc use freed memory again, which makes a peer that allocates each batch quickest.

    It does so for every block that is smaller than the largest it has freed, up to 32 MiB.
    """
    bytearray(30 * 2**20)


def peak_added(function):
    """The MB that `function()` adds to the peak resident set, mapped pages included. Linux only."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def peak_allocated(function):
    """The most bytes that Python and NumPy hold at once for `function()`."""
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def available(builders, *arguments):
    """Build each peer that is installed and starts, and say which are not."""
    built = {}
    for name, build in builders.items():
        try:
            built[name] = build(*arguments)
        except Exception as error:
            print(f"{name} is left out: {error!r:.150}", file=sys.stderr)
    return built
