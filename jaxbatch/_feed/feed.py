"""Runs the first three phases ahead of use. `Loader` and a `scan` over host data draw on it."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Generator, Iterator

from jaxbatch._core import checks
from jaxbatch._core.buffers import BufferPool
from jaxbatch._feed import tuning as tunings
from jaxbatch._feed.block import Block
from jaxbatch._feed.caching import choose_cache
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.read import Helpers
from jaxbatch._feed.record_types import FirstTypes, describe
from jaxbatch._feed.transfer import Transferred, transfer
from jaxbatch._feed.tuning import Options, Tuning
from jaxbatch._feed.workers import WorkerProcesses
from jaxbatch._placement.agreement import with_same_shapes
from jaxbatch._reading.source import check_not_shrunk, naming
from jaxbatch._running import settings
from jaxbatch._running.background import in_background, one_behind
from jaxbatch._running.threads import ThreadPool
from jaxbatch._running.turns import taking_turns


class Feed:
    """The blocks of a plan over a pipeline. It keeps worker processes and chunks between loops."""

    def __init__(
        self, plan: Plan, pipeline: Pipeline, prefetch: int, workers: int | None, processes: bool
    ) -> None:
        self.plan = plan
        self.pipeline = pipeline
        self.first_types = FirstTypes()
        self._options = _checked_options(prefetch, workers, processes)
        self._grown: set[int] = set()

        reader = pipeline.reader
        if reader.sources:
            reader.cache = choose_cache(plan, pipeline.dataset)
        # An array in memory is quicker to copy from here than to send to every worker.
        stored = [i for i, source in reader.sources.items() if source.spec.place != "memory"]
        self._processes = None
        if processes and stored:
            self._processes = WorkerProcesses(reader, stored, self._options.workers or 1)

    def tune(self, steps: int, period: int, *, is_for_scan: bool = False) -> Tuning:
        return tunings.choose(self.plan, self.pipeline, self._options, steps, period, is_for_scan)

    def blocks(self, start: int, stop: int, tuning: Tuning) -> Generator[Transferred, None, None]:
        """Yield the steps from `start` to `stop`, in blocks whose transfer has begun."""
        while start < stop:
            callers_settings = settings.of_this_thread()
            with contextlib.closing(self._prepared(start, stop, tuning)) as prepared:
                blocks: Iterator[Transferred] = prepared
                if tuning.sends_ahead:
                    blocks = one_behind(blocks)
                for block in compared_between_hosts(self.pipeline, blocks, bool(tuning.depth)):
                    self.pipeline.dataset.check_device_values()
                    start += len(block.on_host)
                    yield block
                    if settings.of_this_thread() != callers_settings:
                        break  # What was prepared ahead has the old ones, so begin again.

    def peek(self, step: int, count: int, tuning: Tuning) -> Transferred:
        """Return a block with one step or none, which this thread reads."""
        self.pipeline.dataset.check_device_values()
        with taking_turns():
            self._check_sizes()
            return read_now(self.pipeline, self.plan.block(step, 1), tuning, count)

    def forget_chunks(self) -> None:
        self.pipeline.reader.forget_chunks()  # `peek` uses this cache even beside processes.
        if self._processes:
            self._processes.forget_chunks()

    def close(self) -> None:
        cache = self.pipeline.reader.cache
        if cache:
            cache.close()
        if self._processes:
            self._processes.close()

    def _prepared(
        self, start: int, stop: int, tuning: Tuning
    ) -> Generator[Transferred, None, None]:
        if self._processes:
            self._processes.start()
        with contextlib.ExitStack() as stack:
            helpers = None
            if tuning.copy_threads > 1:
                pool = ThreadPool(tuning.threads * (tuning.copy_threads - 1))
                stack.callback(pool.close)
                helpers = Helpers(pool, tuning.copy_threads)
            prepare = functools.partial(self._prepare, tuning, BufferPool(), helpers)

            # A file may leave the page cache or enter it, and then the depth changes.
            planned = self._planned(start, stop, tuning)
            for depth, reads in itertools.groupby(planned, lambda _: self._depth_now(tuning)):
                results = in_background(reads, prepare, depth, tuning.threads)
                with contextlib.closing(results):
                    for blocks, error in results:
                        yield from blocks
                        if error is not None:
                            raise error

    def _planned(self, start: int, stop: int, tuning: Tuning) -> Iterator[Block]:
        """Yield the steps that are read together."""
        plan = self.plan
        length = tuning.steps_per_block
        if not tuning.compiles_sampler:
            yield from plan.blocks(start, stop, length, tuning.steps_per_read)
            return
        # The first block needs no more programs than a short run does, so it comes as soon.
        second = min(start + length, stop)
        yield from plan.blocks(start, second, length)
        fetch = not self.pipeline.is_resident
        yield from plan.compiled_blocks(second, stop, tuning.steps_per_late_block, fetch=fetch)

    def _depth_now(self, tuning: Tuning) -> int:
        sources = self.pipeline.reader.sources.values()
        if tuning.reads_memory_inline and all(source.is_in_memory() for source in sources):
            return 0
        return tuning.depth

    def _prepare(
        self, tuning: Tuning, buffers: BufferPool, helpers: Helpers | None, planned: Block
    ) -> tuple[list[Transferred], Exception | None]:
        """Read some steps, and start their transfers. The background threads run this.

        Returns:
            The blocks as far as they got, and the error that stopped them, if any did.
        """
        self._check_sizes()
        try:
            with buffers.in_use():
                slots = self.pipeline.layout.local(planned.shape.size)
                if self._processes:
                    leaves = self._processes.read(planned, slots)
                else:
                    leaves = self.pipeline.reader.read(planned, slots, helpers)
                blocks = _cut(planned.with_leaves(leaves), tuning)
                return [transfer(self.pipeline, block, tuning) for block in blocks], None
        except Exception:
            if len(planned) == 1:
                raise

        # Go through it again step by step, to deliver the batches before the one at fault.
        prepared: list[Transferred] = []
        try:
            for i in range(len(planned)):
                one, _ = self._prepare(tuning, buffers, helpers, planned[i : i + 1])
                prepared += one
        except Exception as error:
            return prepared, error
        return prepared, None

    def _check_sizes(self) -> None:
        size = self.pipeline.dataset.size
        for i, source in self.pipeline.reader.sources.items():
            now = len(source)
            if now == size:
                continue
            name = self.pipeline.dataset.names[i]
            with naming(name):
                check_not_shrunk(source, size)
            if i not in self._grown:
                self._grown.add(i)
                warnings.warn(
                    f"{name} has grown from {size:,} rows to {now:,}, and only the first "
                    f"{size:,} are used. To go through them all, build a new Loader. To draw from "
                    "a buffer that keeps growing, call "
                    "batch_at(key, buffer, Uniform(buffer, batch_size), step) in each step.",
                    stacklevel=1,
                )


def read_now(
    pipeline: Pipeline, block: Block, tuning: Tuning | None = None, count: int | None = None
) -> Transferred:
    """Read and transfer a block on this thread. With a `count`, only so many steps are kept."""

    def only_block() -> Iterator[Transferred]:
        read = pipeline.read(block)
        yield transfer(pipeline, read if count is None else read[:count], tuning)

    if pipeline.layout.is_shared_out:  # One process may then look at its share by itself.
        return next(only_block())
    return next(compared_between_hosts(pipeline, only_block(), reads_ahead=False))


def compared_between_hosts(
    pipeline: Pipeline, blocks: Iterator[Transferred], reads_ahead: bool
) -> Iterator[Transferred]:
    """Each host collates its own share of records, and all have to come to one shape."""
    dataset = pipeline.dataset
    if not (dataset.untyped and pipeline.layout.spans_processes):
        return blocks

    def row_types(block: Transferred) -> list[str]:
        return [describe(fields) for fields in block.record_types.values()]

    names = [dataset.names[i] for i in dataset.untyped]
    return with_same_shapes(blocks, names, row_types, pipeline.layout.devices, reads_ahead)


def _cut(read: Block, tuning: Tuning) -> list[Block]:
    """Cut the steps of one read into blocks."""
    length = tuning.steps_per_late_block
    if len(read) == length or (len(read) < length and not tuning.is_for_scan):
        return [read]
    # A `scan` cannot pad a block. It runs what is left step by step, so two programs serve all.
    whole = len(read) // length * length if tuning.is_for_scan else len(read)
    blocks = [read[first : first + length] for first in range(0, whole, length)]
    return blocks + [read[first : first + 1] for first in range(whole, len(read))]


def _checked_options(prefetch: int, workers: int | None, processes: bool) -> Options:
    count = checks.workers(workers, processes)
    prefetch = checks.integer("prefetch", prefetch, low=0)
    if not prefetch and (count > 1 or processes):
        wish = "processes=True" if processes else f"workers={workers}"
        raise ValueError(f"prefetch=0 starts no thread, so {wish} needs prefetch=1 or more.")
    return Options(prefetch, None if workers is None else count, bool(processes))
