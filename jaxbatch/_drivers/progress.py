"""A progress bar that can be driven from Python or from inside a compiled loop."""

import functools
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import io_callback

from jaxbatch._arrays import Array, PyTree
from jaxbatch._drivers.schedule import epoch_of
from jaxbatch.samplers import Sampler

_INTERVAL = 0.2  # seconds between reports from a compiled loop
_LIGHT_CARRY = 2**17  # values
_STEPS_BETWEEN_CHECKS = 128

State: TypeAlias = tuple[PyTree, Array]


@functools.cache
def bar_class() -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError(
            'progress=True needs tqdm. Install it with: pip install "jaxbatch[progress]"'
        ) from error
    return type("tqdm", (tqdm,), {"monitor_interval": 0})  # a monitor thread would outlive the bar


class Bar:
    """Shows the epoch, the rate and the time left of the steps from `start` to `stop`."""

    def __init__(self, sampler: Sampler, start: int, stop: int | None) -> None:
        self._sampler, self._start = sampler, start
        self._bar = bar_class()(
            desc=self._enter_epoch(start),
            total=None if stop is None else stop - start,
            unit="batch",
            miniters=1,
            disable=jax.process_index() > 0,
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

    def count(self, batches: Iterable[PyTree]) -> Generator[PyTree, None, None]:
        """Pass the batches on. An update costs as much as a small batch, so most are skipped."""
        now, due, step = time.monotonic, 0.0, self._start
        try:
            for batch in batches:
                step += 1
                if now() > due:
                    self.reach(step)
                    due = now() + _INTERVAL / 4
                yield batch
        finally:
            self.reach(step)
            self.close()

    def close(self) -> None:
        self._bar.close()


def scan_with_bar(
    body: Callable[[State, None], tuple[State, PyTree]],
    state: State,
    sampler: Sampler,
    start: Array,
    steps: int,
) -> tuple[State, PyTree]:
    """`lax.scan(body, state, length=steps)`, for a state of `(carry, steps done)`."""
    reporter = _Reporter(sampler, steps)
    # XLA makes one kernel of a light loop, unless it holds a callback. So a light loop is nested in
    # the one that reports. A heavy one is not, since what is left over compiles its step again.
    is_light = sum(x.size for x in jax.tree.leaves(state)) < _LIGHT_CARRY
    length = max(1, min(_STEPS_BETWEEN_CHECKS, steps // 100)) if is_light else 1

    def chunk(length: int, both: tuple[State, Array], _: None) -> tuple[PyTree, PyTree]:
        state, ys = jax.lax.scan(body, both[0], length=length)
        return (state, reporter.report_if_due(start, state[1], both[1])), ys

    chunks, left = divmod(steps, length)
    both = state, reporter.report(start, state[1])
    both, ys = jax.lax.scan(functools.partial(chunk, length), both, length=chunks)
    ys = jax.tree.map(lambda y: y.reshape(steps - left, *y.shape[2:]), ys)
    if left:
        both, last = chunk(left, both, None)
        ys = jax.tree.map(lambda *parts: jax.lax.concatenate(parts, 0), ys, last)
    return both[0], ys


class _Reporter:
    """Drives a `Bar` from a compiled loop of `steps` steps.

    A callback costs as much as dozens of small steps. So each one answers with the step at which
    the next is due, judged by the pace so far.
    """

    def __init__(self, sampler: Sampler, steps: int) -> None:
        self._sampler = jax.tree.map(lambda _: None, sampler)  # its tables are tracers
        self._steps = steps
        self._bar: Bar | None = None
        self._began = 0.0
        self._lock = threading.Lock()  # under pmap, every device reports

    def report(self, start: Array, done: Array) -> Array:
        return io_callback(self._receive, jax.ShapeDtypeStruct((), np.uint32), start, done)

    def report_if_due(self, start: Array, done: Array, due: Array) -> Array:
        # This loop runs once or not at all. Unlike `cond`, it may hold a callback under vmap.
        return jax.lax.while_loop(lambda due: due <= done, lambda _: self.report(start, done), due)

    def _receive(self, start_array: Array, done_array: Array) -> np.uint32:
        start, done = int(start_array), int(done_array)
        with self._lock:
            if not done:
                if self._bar:
                    self._bar.close()
                self._bar = Bar(self._sampler, start, start + self._steps)
                self._began = time.monotonic()
            if self._bar:
                self._bar.reach(start + done)
                if done == self._steps:
                    self._bar.close()
                    self._bar = None
            in_interval = done * _INTERVAL / max(time.monotonic() - self._began, 1e-9)
        return np.uint32(max(done + 1, min(done + int(in_interval), self._steps)))
