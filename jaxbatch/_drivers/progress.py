"""A progress bar that can be driven from Python or from inside a compiled loop."""

import functools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxbatch._core.arrays import Array
from jaxbatch._core.extras import require
from jaxbatch._feed.plan import epoch_of
from jaxbatch.samplers import Sampler

_INTERVAL = 0.1  # seconds between updates


@functools.cache
def bar_class() -> Any:
    tqdm = require("tqdm.auto", "progress=True", "progress").tqdm
    return type("tqdm", (tqdm,), {"monitor_interval": 0})  # a monitor thread would outlive the bar


class Bar:
    """Shows the epoch, the rate and the time left of the steps from `start` to `stop`."""

    def __init__(
        self,
        sampler: Sampler,
        start: int,
        stop: int | None,
        process: int = 0,
        waiting_share: Callable[[], float] | None = None,
    ) -> None:
        self._sampler = sampler
        self._start = start
        self._waiting_share = waiting_share
        self._step = start
        self._update_due = 0.0
        self._bar = bar_class()(
            desc=self._enter_epoch(start),
            total=None if stop is None else stop - start,
            unit="batch",
            miniters=1,
            disable=jax.process_index() != process,
        )

    def _enter_epoch(self, step: int) -> str:
        epoch = epoch_of(self._sampler, step)
        self._epoch_ends = self._sampler.num_steps(epoch + 1)
        return f"epoch {epoch}"

    def reach(self, step: int) -> None:
        """All steps before `step` are done."""
        if step > self._epoch_ends:
            self._bar.set_description_str(self._enter_epoch(step - 1), refresh=False)
        self._bar.update(step - self._start - self._bar.n)

    def count_batch(self) -> None:
        """One more step is done. An update costs as much as a small batch, so most are skipped."""
        self._step += 1
        if time.monotonic() > self._update_due:
            self._update()
            self._update_due = time.monotonic() + _INTERVAL

    def close(self) -> None:
        self._update()
        self._bar.close()

    def _update(self) -> None:
        if self._waiting_share is not None:
            self._bar.set_postfix_str(f"waiting {self._waiting_share():.0%}", refresh=False)
            self.reach(self._step)


def can_report() -> bool:
    """Return whether a compiled loop can call back. If not, it says why."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        warnings.warn(
            "progress=True shows no bar, since a compiled loop reports through JAX's CPU backend, "
            "which is turned off. Add it, as in JAX_PLATFORMS=cuda,cpu.",
            stacklevel=3,
        )
        return False
    return True


def reporter_for(sampler: Sampler, steps: int, lead: Any) -> "Reporter":
    """Return the same reporter for equal loops, so that their traces are equal too."""
    # Only the process with the program's first device is sure to be called back, so it has the bar.
    process = 0
    if lead is not None and not lead.is_fully_addressable:
        process = lead.mesh.devices.flat[0].process_index
    return _cached_reporter(jax.tree.structure(sampler), steps, process)


@functools.lru_cache(maxsize=64)
def _cached_reporter(structure: Any, steps: int, process: int) -> "Reporter":
    without_tables = structure.unflatten([None] * structure.num_leaves)
    return Reporter(without_tables, steps, process)


class Reporter:
    """Drives a `Bar` from a compiled loop of `steps` steps."""

    def __init__(self, sampler: Sampler, steps: int, process: int) -> None:
        self._process = process
        self._sampler = sampler
        self._steps = steps
        self._began = 0.0
        self._bar: Bar | None = None
        self._lock = threading.Lock()  # under pmap, every device reports

    def begin(self, start: Array) -> Array:
        """Open the bar, and return the number of steps after which a report is due."""
        return self._call_back(start, np.uint32(0))

    def report(self, start: Array, done: Array, due: Array) -> Array:
        """Tell the bar of the steps that are `done`, if a report is due. Return when one next is.

        Calling back takes a millisecond, which is as long as many small steps. So the bar says how
        many it expects before its next update. Passing that on also keeps the reports in order.
        """
        # This runs once at most. It is not a `cond`, since that cannot call back under `vmap`.
        return jax.lax.while_loop(lambda x: x <= done, lambda _: self._call_back(start, done), due)

    def _call_back(self, start: Array, done: Any) -> Array:
        result = jax.ShapeDtypeStruct((), np.uint32)
        return io_callback(self._receive, result, _one_for_all(start), done)

    def _receive(self, start_array: Array, done_array: Array) -> np.uint32:
        start = int(start_array)
        done = int(done_array)
        with self._lock:
            if not done:
                if self._bar:
                    self._bar.close()
                self._bar = Bar(self._sampler, start, start + self._steps, self._process)
                self._began = time.monotonic()
            if self._bar:
                self._bar.reach(start + done)
                if done == self._steps:
                    self._bar.close()
                    self._bar = None
        rate = done / max(time.monotonic() - self._began, 1e-6)
        return np.uint32(max(done + 1, min(done + int(rate * _INTERVAL), self._steps)))


@jax.custom_batching.custom_vmap
def _one_for_all(x: Array) -> Array:
    """Return `x`, or under `vmap` its first value. A loop cannot call back for part of a batch."""
    return x


@_one_for_all.def_vmap
def _first_for_all(_: int, is_batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _one_for_all(x[0] if is_batched[0] else x), False
