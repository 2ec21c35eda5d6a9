"""The stateful wrapper. Its only state is a position."""

import bisect
import contextlib
import copy
import json
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, Self

import jax

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.extras import require
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers import state as saved
from jaxbatch._drivers.hosts import check_same_run
from jaxbatch._drivers.progress import Bar, bar_class
from jaxbatch._feed.feed import Feed
from jaxbatch._feed.finish import Transform
from jaxbatch._feed.launch import Launcher
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan, epoch_of
from jaxbatch._feed.transfer import Transferred
from jaxbatch._running.timing import LoopStats
from jaxbatch._running.turns import taking_turns
from jaxbatch.samplers import Sampler
from jaxbatch.samplers._epochs import Remainder

_ENDLESS = 2**62
_STATE_FILE = "loader.json"


class Loader:
    """Batches for a Python loop, prepared ahead of use.

    `for batch in loader` is one epoch, in a new order each time. A `for` that begins mid-epoch
    skips to the next one, unless the position was just set by `start=`, `seek` or `set_state`, or
    the loader itself has raised an error.

    An entry that stays on the `"host"` is neither given to a `transform` nor returned by it, and
    the rest of `sharding` describes the transform's result. A node that cannot lose an entry, such
    as a named tuple, has `None` there. The batch's mask is NumPy only if every entry is.
    `"process"` stands for the whole batch, and never for some of its entries.

    Reading and transfers use the x64 setting and the default device of the thread that runs the
    loop. The free cores are those that the process's affinity and its container's quota allow. On
    Linux, worker processes write batches into shared memory, which takes no room in `/dev/shm` and
    is freed even after `kill -9`. Elsewhere they pickle them, which is slower.

    With several hosts, the shapes of their `Records` are compared two batches ahead. That holds up
    only the first batch, or every batch under `prefetch=0`. Only one host shows a bar.

    Args:
        key: A JAX key, or `None` for the rows in order.
        data: The dataset.
        sampler: A sampler, or a batch size.
        remainder: With a batch size: `"drop"`, `"pad"`, `"keep"` or `"wrap"`.
        sharding: Where batches go, as for `shard`. With `"host"`, for the whole batch or for some
            of its entries, they are NumPy arrays, which may hold strings, bytes and dates too.
            With `"process"`, each of several hosts gets its own share of the batch in that way.
        transform: `transform(key, example) -> example`, mapped over each batch on the device.
        start: The step to begin at.
        prefetch: How many blocks to read ahead. A block is one batch, or a few MiB of small
            ones. With 0 there is no thread, and nothing is read before it is needed.
        workers: How many threads read. By default, the library's own reading uses the cores that
            are free, and your code is entered by one thread at a time. With more than one, your
            dataset and its functions are entered from several at once, and each further worker
            reads one more block ahead. It does not change the order.
        progress: Whether to show a bar, with the share of the time spent waiting. It needs
            the `progress` extra.
        processes: Run the workers in processes, for reading that Python itself is busy with. Each
            gets a pickled copy of the data, and another when a loop begins after the data has
            changed. It needs the `processes` extra.
        postprocess: `postprocess(batch)` gives what the loader hands out in place of each whole
            batch. It is called in your own thread, on the batch as it would otherwise come, masks
            included. Use it to give batches the form that an existing training program expects.

    Examples:
        >>> loader = jb.Loader(None, np.arange(6), 3)
        >>> [batch.tolist() for batch in loader]
        [[0, 1, 2], [3, 4, 5]]
        >>> loader.step, loader.epoch
        (2, 1)
    """

    def __init__(
        self,
        key: jax.Array | None,
        data: PyTree,
        sampler: Sampler | int,
        *,
        remainder: Remainder | None = None,
        sharding: Any = None,
        transform: Transform | None = None,
        start: int = 0,
        prefetch: int = 2,
        workers: int | None = None,
        progress: bool = False,
        processes: bool = False,
        postprocess: Callable[[PyTree], Any] | None = None,
    ) -> None:
        if postprocess is not None:
            checks.function("postprocess", postprocess, "batch")
        self._postprocess = postprocess
        self._step = checks.integer("start", start, low=0)
        self._shows_progress = progress
        if progress:
            bar_class()  # It raises if the extra is missing.
        with taking_turns():  # The checks enter the user's datasets, to ask for their lengths.
            dataset = Dataset(data, numeric=False)  # The pipeline checks what goes to a device.
            self._plan = Plan(key, dataset, sampler, remainder)
            if self._plan.is_traced or dataset.is_traced():
                raise TypeError("A Loader has state, so it cannot be traced. Use scan or batch_at.")
            pipeline = Pipeline(dataset, sharding, transform, self._plan.key)
            self._feed = Feed(self._plan, pipeline, prefetch, workers, processes)
            check_same_run(self._plan, pipeline, self._step)
            pipeline.check_sizes(self._plan)
            pipeline.check_by_tracing(self._plan)
            dataset.check_values(skip=pipeline.host_leaves.leaves)

        self._launcher = Launcher(pipeline)
        pipeline.reader.stopwatch.reset()  # The checks above are no part of a loop.
        self._stats = LoopStats()
        # These epochs have no step. They come before the next batch, and each still takes a `for`.
        self._empty_epochs = 0
        self._finishes_epoch = True  # The next `for` goes on from here, even in mid-epoch.
        self._jumps = 0
        self._open_loop: weakref.ref[Generator[PyTree, None, None]] | None = None
        self._identities: dict[int, dict[str, Any]] = {}

    @property
    def step(self) -> int:
        """The step of the next batch, counted from the start of training."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch that comes next, or that is under way."""
        return epoch_of(self._plan.sampler, self._step) - self._empty_epochs

    def __len__(self) -> int:
        """The number of steps in the whole of `epoch`."""
        sampler = self._plan.sampler
        return sampler.num_steps(self.epoch + 1) - sampler.num_steps(self.epoch)

    def __iter__(self) -> Iterator[PyTree]:
        sampler = self._plan.sampler
        if not self._finishes_epoch:
            self._feed.forget_chunks()  # Each epoch is to see the data as it is.
            if self._step != sampler.num_steps(self.epoch):
                self._skip_to(self.epoch + 1)
        while True:
            jumps = self._jumps
            stop = sampler.num_steps(self.epoch + 1)
            empty_epochs_after = epoch_of(sampler, stop) - (self.epoch + 1)
            if stop == self._step:
                self._empty_epochs = empty_epochs_after
                return
            reached = yield from self._hand_out(stop, empty_epochs_after)
            if self._jumps != jumps:
                continue  # The position was set during the loop, which goes on from there.
            if reached == stop:
                return
            if reached != self._step:
                raise RuntimeError(
                    f"Another loop moved this Loader from step {reached} to {self._step} in the "
                    "middle of this one. Use peek() to look at a batch, or a second Loader."
                )

    def stream(self, steps: int | None = None) -> Iterator[PyTree]:
        """Batches from the current step on, across epochs: `steps` of them, or for ever."""
        if steps is not None:
            steps = checks.integer("steps", steps, low=0)
        return self._stream(steps)

    def _stream(self, left: int | None) -> Iterator[PyTree]:
        while left is None:
            yield from self._hand_out(None, 0)
        while left:
            start = self._step
            reached = yield from self._hand_out(start + left, 0)
            left -= reached - start

    def peek(self) -> PyTree:
        """The next batch, without moving on. It is for initialising a model."""
        block = self._feed.peek(self._step, 1, self._feed.tune(steps=1, period=1))
        return self._postprocessed(self._launcher.batches(block)[0])

    def seek(self, step: int) -> None:
        """Go to `step`, forwards or back, as `start=` does. Open loops go on from there."""
        self._jump(checks.integer("step", step, low=0), 0)

    def stats(self) -> dict[str, Any]:
        """Where the time has gone since the loader was built.

        Returns:
            `"batches"` that were handed out; the `"seconds"` spent in loops over the loader; the
            `"waiting_seconds"` of those that were spent inside it, and their `"waiting_share"`;
            and `"reading_seconds"`, a dict with the time that all the workers together spent on
            each leaf. Its keys are paths like `"a/b"`, or `"data"` if the data is a single leaf.

        Examples:
            >>> loader = jb.Loader(None, {"image": {"pixels": np.ones((6, 4))}}, 3)
            >>> for batch in loader:
            ...     pass
            >>> loader.stats()["batches"], list(loader.stats()["reading_seconds"])
            (2, ['image/pixels'])
        """
        stats = self._stats
        reader = self._feed.pipeline.reader
        return {
            "batches": stats.batches,
            "seconds": stats.seconds,
            "waiting_seconds": stats.waiting_seconds,
            "waiting_share": stats.waiting_share(),
            "reading_seconds": {x: reader.stopwatch.seconds[x] for x in reader.short_names},
        }

    def get_state(self) -> dict[str, Any]:
        """The position, as a small JSON-able dict. It has a digest of the key, never the key."""
        position = {"step": self._step, "empty_epochs": self._empty_epochs}
        return {"version": saved.VERSION} | position | copy.deepcopy(self._identity(self._step))

    def set_state(self, state: dict[str, Any]) -> None:
        """Go to a saved position. Loops that are open continue from there.

        A state that is damaged, newer than this release, or saved with another key, size of data,
        sampler or files is refused, and the loader stays as it was. Stages from the saved step on
        may differ, and a `Mixture` may have gained parts that had weight 0 before it.
        """
        self._jump(*saved.position(state, self._plan, self._feed.pipeline.dataset))

    async def save(self, directory: Any) -> Awaitable[None]:
        """Lets `orbax.checkpoint.v1` save the loader beside a model, on its primary host."""
        text = json.dumps(self.get_state())
        # Orbax exports no way to read the options in force.
        context = require("orbax.checkpoint.experimental.v1._src.context.context", "save", "orbax")
        primary = context.get_context().multiprocessing_options.primary_host

        async def write() -> None:
            path = await directory.await_creation()
            if primary in (None, jax.process_index()):
                (path / _STATE_FILE).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Lets `orbax.checkpoint.v1` restore the loader in place."""

        async def read() -> None:
            self.set_state(json.loads((directory / _STATE_FILE).read_text()))

        return read()

    def close(self) -> None:
        """Stop background work, and any processes. Asking for another batch starts them again."""
        self._close_open_loop()
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._plan.sampler!r}, step={self._step})"

    def _identity(self, step: int) -> dict[str, Any]:
        stage = bisect.bisect_left(self._plan.sampler._stage_starts, step)
        if stage not in self._identities:  # The digests of large tables take time.
            self._identities[stage] = saved.identity(self._plan, self._feed.pipeline.dataset, step)
        return self._identities[stage]

    def _close_open_loop(self) -> None:
        if self._open_loop is None:
            return
        batches = self._open_loop()
        self._open_loop = None
        if batches is not None:
            batches.close()

    def _jump(self, step: int, empty_epochs: int) -> None:
        self._close_open_loop()
        self._step = step
        self._empty_epochs = empty_epochs
        self._finishes_epoch = True
        self._jumps += 1

    def _skip_to(self, epoch: int) -> None:
        self._step = self._plan.sampler.num_steps(epoch)
        self._empty_epochs = epoch_of(self._plan.sampler, self._step) - epoch

    def _hand_out(self, stop: int | None, empty_epochs_after: int) -> Generator[PyTree, None, int]:
        """Yield batches until `stop`, or until another loop takes over. Return the step reached."""
        self._close_open_loop()
        step = self._step
        with contextlib.closing(self._batches(step, stop)) as batches:
            # It is weak, so that dropping the user's iterator stops the background work.
            this_loop = weakref.ref(batches)
            self._open_loop = this_loop
            for batch in batches:
                step += 1
                self._step = step
                self._empty_epochs = empty_epochs_after if step == stop else 0
                self._finishes_epoch = False
                try:
                    yield batch
                except GeneratorExit:  # The loop was left with `break`.
                    if self._open_loop is this_loop:
                        self._stats.count_until_now()
                    raise
                if self._open_loop is not this_loop:
                    break
        return step

    def _batches(self, start: int, stop: int | None) -> Generator[PyTree, None, None]:
        """Yield the batches from `start` to `stop`, and count their time and progress."""
        stats = self._stats
        stats.begin_loop()
        with contextlib.ExitStack() as stack:
            bar = None
            if self._shows_progress:
                bar = Bar(self._plan.sampler, start, stop, waiting_share=stats.waiting_share)
                stack.callback(bar.close)
            period = self._plan.sampler.steps_per_epoch or _ENDLESS
            if stop is None:
                stop = period = _ENDLESS
            blocks = self._feed.blocks(start, stop, self._feed.tune(stop - start, period))
            stack.callback(blocks.close)

            while True:
                batches = self._next_batches(blocks)
                if not batches:
                    return
                for batch in batches:
                    batch = self._postprocessed(batch)
                    stats.count_batch()
                    if bar:
                        bar.count_batch()
                    yield batch
                del batches, batch  # The next block can then have their memory.

    def _postprocessed(self, batch: PyTree) -> PyTree:
        if self._postprocess is None:
            return batch
        try:
            return self._postprocess(batch)
        except Exception:
            self._finishes_epoch = True  # As after any error of the loader's own.
            raise

    def _next_batches(self, blocks: Generator[Transferred, None, None]) -> list[PyTree]:
        """Return the batches of the next block. This is all the work, and all the waiting."""
        try:
            with self._stats.waiting():
                block = next(blocks, None)
                if block is None:
                    return []
                self._feed.first_types.warn_of_new_dtypes(block.on_host, block.record_types)
                return self._launcher.batches(block)
        except Exception:
            blocks.close()
            # The user did not ask to leave this epoch, so another `for` must not skip its rest.
            self._finishes_epoch = True
            self._feed.forget_chunks()
            raise
