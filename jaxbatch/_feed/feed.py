"""Blocks of steps, read ahead on the host. `Loader` and `scan` both stream from here."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import offsets_of
from jaxbatch._feed import tuning
from jaxbatch._feed.block import Block
from jaxbatch._feed.caching import plan_caching
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.workers import WorkerProcesses
from jaxbatch._running.threads import in_background
from jaxbatch._sources.interface import shrunk


class Feed:
    def __init__(
        self, plan: Plan, pipeline: Pipeline, prefetch: int, workers: int | None, processes: bool
    ) -> None:
        self.plan, self.pipeline = plan, pipeline
        self._workers = checks.workers(workers, processes)
        self.prefetch = checks.integer("prefetch", prefetch, low=0)
        if not self.prefetch and (self._workers > 1 or processes):
            wish = "processes=True" if processes else f"workers={workers}"
            raise ValueError(f"prefetch=0 starts no thread, so {wish} needs prefetch=1 or more.")
        self._sources = sources = pipeline.reader.sources
        pipeline.reader.caching = plan_caching(plan, pipeline.dataset) if sources else None
        self._processes = None
        if processes and sources:
            self._processes = WorkerProcesses(pipeline.reader, self._workers)
        self._may_read_inline = pipeline.on_cpu and self._workers == 1 and not processes
        self._sizes = dict.fromkeys(sources, pipeline.dataset.size)
        self._first_types: dict[Any, dict[str, tuple[np.dtype, tuple[int, ...]]]] = {}
        self._warned: set[str] = set()

    def read(
        self, blocks: Iterable[Block], *, is_compiled: bool = False
    ) -> Generator[Block, None, None]:
        """Each block, with this process's rows of the host leaves.

        If making the blocks launches a program, which is `is_compiled`, this thread makes them.
        """
        pipeline, x64 = self.pipeline, dtypes.x64_enabled()
        read = functools.partial((self._processes or pipeline.reader).read, x64=x64)
        work = functools.partial(_read_or_retry, read, self._check_sizes)
        # Finding this process's slots calls JAX, which a reading thread must not do.
        slots = {shape.size: pipeline.layout.local(shape.size) for shape in self.plan.shapes}
        items = ((group, slots[group[0].shape.size]) for group in self._grouped(blocks))

        def checked(block: Block) -> Block:
            pipeline.dataset.check_device_values()
            return pipeline.narrowed(block) if x64 and not dtypes.x64_enabled() else block

        def read_all() -> Generator[Iterable[Block], None, None]:
            for depth, some in itertools.groupby(items, lambda _: self._depth()):
                yield from in_background(some, work, depth, self._workers, items_here=is_compiled)

        with contextlib.closing(read_all()) as results:
            ready = (checked(block) for result in results for block in result)
            yield from pipeline.compared(ready, reads_ahead=bool(self.prefetch))

    def peek(self, step: int) -> Block:
        self._check_sizes()
        self.pipeline.dataset.check_device_values()
        return self.pipeline.read(self.plan.block(step, 1))

    def changes(self, block: Block) -> Iterator[tuple[str, str, bool]]:
        """The fields of records that differ from the first batch's, how, and whether in dtype."""
        names = self.pipeline.dataset.names
        types = {
            names[i] + jax.tree_util.keystr(path): (x.dtype, x.shape[2:])
            for i in self.pipeline.dataset.records
            for path, x in jax.tree.leaves_with_path(block.leaves[i])
        }
        kind = block.shape, dtypes.x64_enabled()
        for name, (dtype, shape) in self._first_types.setdefault(kind, types).items():
            if (now := types.get(name, (dtype, shape))) != (dtype, shape):
                was = f"{dtype}{list(shape)} in the first batch"
                change = f"{name} was {was}, and is {now[0]}{list(now[1])} at step {block.steps[0]}"
                yield name, change, now[0] != dtype

    def warn_of_new_dtypes(self, block: Block) -> None:
        for name, change, is_dtype in self.changes(block) if self.pipeline.dataset.records else ():
            if is_dtype and name not in self._warned:
                self._warned.add(name)
                warnings.warn(f"{change}, so your step is compiled again. {ONE_TYPE}", stacklevel=1)

    def forget_chunks(self) -> None:
        self.pipeline.reader.forget_chunks()  # which `peek` uses, even beside processes
        if self._processes:
            self._processes.forget_chunks()

    def close(self) -> None:
        if caching := self.pipeline.reader.caching:
            caching.cache.close()
        if self._processes:
            self._processes.close()

    def _depth(self) -> int:
        """How many reads to make ahead from now on; 0 to read on the caller's thread.

        On a CPU, a thread that only copies memory takes a core from the step, and hides nothing.
        """
        sources = self._sources.values()
        is_no_gain = self._may_read_inline and all(source.is_in_memory() for source in sources)
        return self.prefetch if sources and not is_no_gain else 0

    def _grouped(self, blocks: Iterable[Block]) -> Iterator[list[Block]]:
        """Lists of blocks to read together. They are short at first, for a quick first batch."""
        limit, rows, most = tuning.rows_in_one_read(self.pipeline), 0, 0
        group: list[Block] = []
        try:
            for block in blocks:
                if group and block.shape != group[0].shape:
                    yield group
                    group, rows = [], 0
                group.append(block)
                if (rows := rows + block.rows.size) + block.rows.size > most:
                    yield group
                    group, rows, most = [], 0, min(2 * rows, limit)
        except Exception:  # the sampler raised, and the steps before that are still delivered
            yield from [group] if group else []
            raise
        yield from [group] if group else []

    def _check_sizes(self) -> None:
        size, names = self.pipeline.dataset.size, self.pipeline.dataset.names
        for i, source in self._sources.items():
            if (now := len(source)) < size:
                raise ValueError(f"{names[i]} {shrunk(size, now)}")
            if now > size and self._sizes[i] == size:
                self._sizes[i] = now
                warnings.warn(
                    f"{names[i]} has grown from {size:,} rows to {now:,}, and only the first "
                    f"{size:,} are used. Build a new Loader to use them all.",
                    stacklevel=1,
                )


ONE_TYPE = "Give the field one dtype and shape in Records(..., map=), as with np.float32(value)."


def _read_or_retry(
    read: Callable[..., Block], check: Callable[[], None], item: tuple[list[Block], Any]
) -> Iterable[Block]:
    group, slots = item
    check()
    try:
        if len(group) == 1:
            return [read(group[0], slots)]
        together = read(jax.tree.map(lambda *xs: np.concatenate(xs), *group), slots)
        edges = offsets_of(list(map(len, group))).tolist()
        return [together[start:stop] for start, stop in itertools.pairwise(edges)]
    except Exception:
        if len(group) == len(group[0]) == 1:
            raise
    # Go through it again step by step, to deliver the batches before the one at fault.
    return (read(block[i : i + 1], slots) for block in group for i in range(len(block)))
