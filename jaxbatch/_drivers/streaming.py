"""A `scan` over data on the host: compiled blocks of steps run while the next ones are read."""

import collections
import contextlib
import functools

import jax
import numpy as np

from jaxbatch._core.arrays import Array, PyTree
from jaxbatch._drivers.loops import Unrolled, require_same_results, transferred_block
from jaxbatch._drivers.progress import Bar
from jaxbatch._drivers.runner import Runner
from jaxbatch._feed.block import BatchShape
from jaxbatch._feed.feed import Feed
from jaxbatch._feed.launch import program_input
from jaxbatch._feed.record_types import ONE_TYPE
from jaxbatch._feed.transfer import Transferred


def stream(
    runner: Runner, feed: Feed, first: int, count: int, unroll: int, progress: bool
) -> PyTree:
    """Run `count` steps from `first` on, and return every `y`."""
    if len(feed.plan.shapes) > 1:
        feed.pipeline.check_by_tracing(feed.plan)
    tuning = feed.tune(count, count, is_for_scan=True)
    blocks = _BlockRunner(runner, feed, unroll)
    if not count:
        no_ys, _ = blocks.launch(feed.peek(0, 0, tuning))
        return no_ys

    ys = None
    done = 0
    running: collections.deque[tuple[Array, int]] = collections.deque()
    with contextlib.ExitStack() as stack:
        bar = None
        if progress:
            bar = Bar(feed.plan.sampler, first, first + count)
            stack.callback(bar.close)

        def wait_for_all_but(left: int) -> None:
            while len(running) > left:
                has_ended, step = running.popleft()
                jax.block_until_ready(has_ended)
                if bar:
                    bar.reach(step)

        transferred = feed.blocks(first, first + count, tuning)
        for block in stack.enter_context(contextlib.closing(transferred)):
            # One block runs, and this one is queued behind it. With no limit, launching would run
            # ahead of the device, and queue up the whole dataset.
            wait_for_all_but(1)
            block_ys, has_ended = blocks.launch_and_check(block)
            if not done:
                ys = _allocate(block_ys, count)
            ys = _write(ys, block_ys, np.int32(done))
            done += len(block.on_host)
            running.append((has_ended, first + done))
        if bar:
            wait_for_all_but(0)
    return ys


class _BlockRunner:
    """Launches blocks, and sees that `y` keeps one shape although the batches may not."""

    def __init__(self, runner: Runner, feed: Feed, unroll: int) -> None:
        self._runner = runner
        self._feed = feed
        self._unroll = unroll
        self._y_types: dict[BatchShape, PyTree] = {}

    def launch(self, block: Transferred) -> list[PyTree]:
        """Return the block's `y`s, and a scalar that is ready when the block has run."""
        loop = Unrolled(len(block.on_host), self._unroll)
        return self._runner.run(transferred_block, loop, program_input(self._feed.pipeline, block))

    def launch_and_check(self, block: Transferred) -> list[PyTree]:
        first_types = self._feed.first_types
        change = next(first_types.changes(block.on_host, block.record_types), None)
        try:
            results = self.launch(block)
            if change or block.on_host.shape not in self._y_types:
                y = jax.eval_shape(lambda ys: jax.tree.map(lambda x: x[0], ys), results[0])
                self._y_types.setdefault(block.on_host.shape, y)
                require_same_results([*self._y_types.values(), y])
        except (TypeError, ValueError) as error:
            if not change:
                raise
            message = f"{change.description}, which changes what f returns. {ONE_TYPE}"
            raise ValueError(message) from error
        first_types.warn_of_new_dtypes(block.on_host, block.record_types)
        return results


@functools.partial(jax.jit, static_argnums=1)
def _allocate(ys: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda y: jax.lax.broadcast(y[0], (count,)), ys)


@functools.partial(jax.jit, donate_argnums=0)
def _write(ys: PyTree, new: PyTree, at: Array) -> PyTree:
    return jax.tree.map(lambda y, x: jax.lax.dynamic_update_slice_in_dim(y, x, at, 0), ys, new)
