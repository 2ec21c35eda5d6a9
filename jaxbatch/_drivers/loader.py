"""The stateful wrapper. Its only state is a position."""

import bisect
import contextlib
import copy
import itertools
import json
import weakref
from collections.abc import Awaitable, Generator, Iterator
from typing import Any, Self

import jax

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.extras import require
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers import state as saved
from jaxbatch._drivers.progress import Bar, bar_class
from jaxbatch._drivers.stats import LoopStats
from jaxbatch._feed import tuning
from jaxbatch._feed.block import Block
from jaxbatch._feed.feed import Feed
from jaxbatch._feed.finish import Transform
from jaxbatch._feed.launch import Launcher
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan, epoch_of
from jaxbatch._placement.agreement import FILES, check_agreement
from jaxbatch._running.closures import warning_of_stale_models
from jaxbatch._running.threads import one_ahead
from jaxbatch.samplers import Sampler
from jaxbatch.samplers._passes import Remainder
from jaxbatch.samplers._stages import NEVER

_STATE_FILE = "loader.json"


class Loader:
    """Batches for a Python loop, prepared ahead of use.

    `for batch in loader` is one epoch, in a new order each time. A `for` that begins mid-epoch
    skips to the next one, unless the position was just set by `start=`, `seek` or `set_state`.

    Args:
        key: A JAX key, or `None` for the rows in order.
        data: The dataset.
        sampler: A sampler, or a batch size.
        remainder: With a batch size: `"drop"`, `"pad"`, `"keep"` or `"wrap"`.
        sharding: Where batches go, as for `shard`. With `"host"`, for the whole batch or for some
            of its entries, they are NumPy arrays, which may hold strings, bytes and dates too.
        transform: `transform(key, example) -> example`, mapped over each batch on the device.
        start: The step to begin at.
        prefetch: How many blocks to read ahead. A block is one batch, or a few MiB of small
            ones. With 0 there is no thread, and nothing is read before it is needed.
        workers: How many threads read; one by default. It does not change the order. With more
            than one, your dataset and its functions are entered from several threads at once.
        progress: Whether to show a bar, with the share of the time spent waiting. It needs
            the `progress` extra.
        processes: Run the workers in processes, for reading that Python itself is busy with. Each
            gets a pickled copy of the data once. It needs the `processes` extra.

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
    ) -> None:
        dataset = Dataset(data, numeric=False)  # the pipeline checks what goes to a device
        self._plan = plan = Plan(key, dataset, sampler, remainder)
        if plan.is_traced() or dataset.is_traced():
            raise TypeError("A Loader has state, so it cannot be traced. Use scan or batch_at.")
        self._pipeline = pipeline = Pipeline(dataset, sharding, transform, plan.key)
        self._step = checks.integer("start", start, low=0)
        self._feed = Feed(plan, pipeline, prefetch, workers, processes)
        self._launcher = Launcher(pipeline)
        self._progress = progress and bar_class()

        if pipeline.layout.spans_processes:
            shared = {
                "key": (identity := saved.identity(plan, NEVER))["key"],
                "size of the data": dataset.size,
                FILES: saved.digest(dataset.listings()),
                "sampler": saved.digest([*identity["sampler"].values(), plan.shapes]),
                "start": self._step,
            }
            check_agreement(shared, pipeline.layout.devices)
        pipeline.check_sizes(plan)
        with warning_of_stale_models(transform=pipeline.finisher.transform):
            pipeline.check_by_tracing(plan)
        dataset.check_values(skip=pipeline.staying.leaves)

        pipeline.reader.stopwatch.reset()  # the checks above are no part of a loop
        self._stats = LoopStats()
        self._empty_epochs = 0  # before the next batch, and still to be iterated over
        self._just_set = True
        self._reading: weakref.ref[Generator[PyTree, None, None]] | None = None
        self._restores = 0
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
        num_steps, epoch = self._plan.sampler.num_steps, self.epoch
        return num_steps(epoch + 1) - num_steps(epoch)

    def __iter__(self) -> Iterator[PyTree]:
        sampler = self._plan.sampler
        if not self._just_set and self._step != sampler.num_steps(self.epoch):
            self._move_to(self.epoch + 1)
        if not self._just_set:
            self._feed.forget_chunks()  # so that each epoch sees the data as it is
        while True:
            epoch, restores = self.epoch, self._restores
            stop = sampler.num_steps(epoch + 1)
            skipped = epoch_of(sampler, stop) - (epoch + 1)
            if stop == self._step:
                self._empty_epochs = skipped
                return
            expected = yield from self._hand_out(stop, skipped)
            if self._restores != restores:
                continue
            if expected == stop:
                return
            if expected != self._step:
                raise RuntimeError(
                    f"Another loop moved this Loader from step {expected} to {self._step} in the "
                    "middle of this one. Use peek() to look at a batch, or a second Loader."
                )

    def stream(self, steps: int | None = None) -> Iterator[PyTree]:
        """Batches from the current step on, across epochs: `steps` of them, or for ever."""
        return self._stream(None if steps is None else checks.integer("steps", steps, low=0))

    def _stream(self, left: int | None) -> Iterator[PyTree]:
        while left is None or left:
            start = self._step
            reached = yield from self._hand_out(None if left is None else start + left, 0)
            left = None if left is None else left - (reached - start)

    def peek(self) -> PyTree:
        """The next batch, without moving on. It is for initialising a model."""
        return self._launcher.separate(self._feed.peek(self._step), 1)[0]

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
        stats, reader = self._stats, self._pipeline.reader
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

        A state that is damaged, newer than this release, or saved with another key, size of data
        or sampler is refused, and the loader stays as it was. Stages from the saved step on may
        differ, and a `Mixture` may have gained parts that had weight 0 before it.
        """
        self._jump(*saved.position(state, self._plan))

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
        self._stop_reading()
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._plan.sampler!r}, step={self._step})"

    def _identity(self, step: int) -> dict[str, Any]:
        stage = bisect.bisect_left(self._plan.sampler._changes, step)
        if stage not in self._identities:  # digests of large tables take time
            self._identities[stage] = saved.identity(self._plan, step)
        return self._identities[stage]

    def _stop_reading(self) -> None:
        reading, self._reading = self._reading and self._reading(), None
        if reading:
            reading.close()

    def _jump(self, step: int, empty_epochs: int) -> None:
        self._stop_reading()
        self._step, self._empty_epochs = step, empty_epochs
        self._just_set = True
        self._restores += 1

    def _move_to(self, epoch: int) -> None:
        self._step = self._plan.sampler.num_steps(epoch)
        self._empty_epochs = epoch_of(self._plan.sampler, self._step) - epoch

    def _hand_out(self, stop: int | None, empty_epochs: int) -> Generator[PyTree, None, int]:
        """Yield batches until `stop`, or until another loop takes over. Gives the step reached."""
        self._stop_reading()
        step = self._step
        with contextlib.closing(self._batches(step, stop)) as batches:
            self._reading = mine = weakref.ref(batches)
            for batch in batches:
                self._step = step = step + 1
                self._empty_epochs = empty_epochs if step == stop else 0
                self._just_set = False
                try:
                    yield batch
                except GeneratorExit:  # the loop was left with `break`
                    if self._reading is mine:
                        self._stats.count_until_now()
                    raise
                if self._reading is not mine:
                    break
        return step

    def _batches(self, start: int, stop: int | None) -> Generator[PyTree, None, None]:
        with contextlib.closing(self._blocks(start, stop)) as blocks:
            batches = self._stats.hand_out(blocks)
            if self._progress:
                bar = Bar(self._plan.sampler, start, stop)
                batches = bar.count(batches, self._stats.waiting_share)
            yield from batches

    def _blocks(self, start: int, stop: int | None) -> Generator[list[PyTree], None, None]:
        """The batches from `start` to `stop`, as a list for each block."""
        plan, pipeline, feed = self._plan, self._pipeline, self._feed
        per_run = (plan.sampler.steps_per_epoch if stop else None) or 2**62
        stop = stop or 2**62
        short = long = tuning.for_loader(plan, pipeline, per_run)
        blocks = plan.blocks(start, stop, short)
        if is_compiled := tuning.repays_compiling(plan, pipeline, stop - start, short):
            # The first block needs no more programs than a short run does, so it comes as soon.
            second = min(start + short, stop)
            long = tuning.for_loader(plan, pipeline, per_run, is_long=True)
            blocks = itertools.chain(
                plan.blocks(start, second, short),
                plan.compiled_blocks(second, stop, long, fetch=not pipeline.is_resident),
            )

        def launch(block: Block) -> list[PyTree]:
            feed.warn_of_new_dtypes(block)
            return self._launcher.separate(block, short if len(block.rows) <= short else long)

        # On a CPU there is no transfer to hide, and batches made early fall out of the cache.
        is_early = feed.prefetch and not pipeline.on_cpu and not pipeline.staying.is_everything
        with contextlib.closing(feed.read(blocks, is_compiled=is_compiled)) as reads:
            launched = (launch(block) for block in reads)
            yield from one_ahead(launched) if is_early else launched
