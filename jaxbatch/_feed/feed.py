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
from jaxbatch._feed.caching import plan_caching
from jaxbatch._pipeline.block import Block
from jaxbatch._pipeline.launch import LARGE_ARRAY_BYTES
from jaxbatch._pipeline.pipeline import Pipeline
from jaxbatch._pipeline.plan import Plan
from jaxbatch._running.processes import Pool
from jaxbatch._running.threads import in_background
from jaxbatch._sources.interface.source import shrunk

_BLOCK_BYTES = 8 * 2**20  # larger blocks fall out of the cache before they are used
_ROWS_IN_A_RUN = 2**16


class Feed:
    def __init__(
        self, plan: Plan, pipeline: Pipeline, prefetch: int, workers: int | None, processes: bool
    ) -> None:
        self._plan, self._pipeline = plan, pipeline
        if processes not in (False, True):
            raise TypeError(
                f"processes must be True or False. Pass workers={processes!r}, processes=True."
            )
        self.prefetch = checks.integer("prefetch", prefetch, low=0)
        self._workers = 1 if workers is None else checks.integer("workers", workers, 0, 1024) or 1
        if not self.prefetch and (self._workers > 1 or processes):
            wish = "processes=True" if processes else f"workers={workers}"
            raise ValueError(f"prefetch=0 starts no thread, so {wish} needs prefetch=1 or more.")
        self._sources = sources = pipeline.reader.sources
        pipeline.reader.caching = plan_caching(plan, pipeline.dataset) if sources else None
        self._pool = Pool(pipeline.reader, self._workers) if processes and sources else None
        in_memory = all(source.spec.place == "memory" for source in sources.values())
        # On a CPU, a thread that only copies memory takes a core from the step, and hides nothing.
        is_futile = in_memory and pipeline.on_cpu and self._workers == 1 and not processes
        self.depth = self.prefetch if sources and not is_futile else 0
        self._sizes = dict.fromkeys(sources, pipeline.dataset.size)
        self._first_types: dict[Any, dict[str, tuple[np.dtype, tuple[int, ...]]]] = {}
        self._warned: set[str] = set()

    def block_length(self, most: int, steps: int) -> int:
        """How many batches share one dispatch, in a run of `steps`."""
        pipeline, plan = self._pipeline, self._plan
        if (
            pipeline.dataset.records or len(plan.shapes) > 2
        ):  # each length is a program for every shape
            return 1
        batch_bytes = max(1, pipeline.row_bytes * plan.width)
        if self._sources and batch_bytes < 2 * LARGE_ARRAY_BYTES:
            batch_bytes *= 2  # as it was read, and as a program copies it
        length = max(1, min(most, steps, _BLOCK_BYTES // batch_bytes))
        # A length that divides the run needs no second program for what is left over.
        return next((n for n in range(length, length * 2 // 3, -1) if steps % n == 0), length)

    def read(self, blocks: Iterable[Block]) -> Generator[Block, None, None]:
        """Each block, with this process's rows of the host leaves."""
        pipeline, x64 = self._pipeline, dtypes.x64_enabled()
        read = functools.partial(self._pool.read if self._pool else pipeline.reader.read, x64=x64)
        work = functools.partial(_read_or_retry, read, self._check_sizes)
        # The slots are found here, since that asks JAX.
        slots = {shape.size: pipeline.layout.local(shape.size) for shape in self._plan.shapes}
        items = ((run, slots[run[0].shape.size]) for run in self._runs(blocks))
        with contextlib.closing(in_background(items, work, self.depth, self._workers)) as results:
            for result in results:
                for block in result:
                    if x64 and not dtypes.x64_enabled():
                        block = pipeline.narrowed(block)
                    pipeline.dataset.check_device_values()
                    pipeline.check_shares(block)
                    yield block

    def peek(self, step: int) -> Block:
        self._check_sizes()
        self._pipeline.dataset.check_device_values()
        return self._pipeline.read(self._plan.block(step, 1))

    def changes(self, block: Block) -> Iterator[tuple[str, str, bool]]:
        """The fields of records that differ from the first batch's, how, and whether in dtype."""
        names = self._pipeline.dataset.names
        types = {
            names[i] + jax.tree_util.keystr(path): (x.dtype, x.shape[2:])
            for i in self._pipeline.dataset.records
            for path, x in jax.tree.leaves_with_path(block.leaves[i])
        }
        kind = block.shape, dtypes.x64_enabled()
        for name, (dtype, shape) in self._first_types.setdefault(kind, types).items():
            if (now := types.get(name, (dtype, shape))) != (dtype, shape):
                was = f"{dtype}{list(shape)} in the first batch"
                yield (
                    name,
                    f"{name} was {was}, and is {now[0]}{list(now[1])} at step {block.steps[0]}",
                    now[0] != dtype,
                )

    def warn_of_new_dtypes(self, block: Block) -> None:
        for name, change, is_dtype in self.changes(block) if self._pipeline.dataset.records else ():
            if is_dtype and name not in self._warned:
                self._warned.add(name)
                warnings.warn(f"{change}, so your step is compiled again. {ONE_TYPE}", stacklevel=1)

    def forget_chunks(self) -> None:
        reader = self._pipeline.reader
        if reader.caching:
            reader.caching = reader.caching._replace(cache=reader.caching.cache.emptied())

    def close(self) -> None:
        self.forget_chunks()
        if self._pool:
            self._pool.close()

    def _runs(self, blocks: Iterable[Block]) -> Iterator[list[Block]]:
        """Blocks to read as one. A read visits every open chunk, so small rows want long runs."""
        pipeline, rows, most = self._pipeline, 0, 0
        limit = min(_ROWS_IN_A_RUN, _BLOCK_BYTES // 2 // max(pipeline.row_bytes, 1))
        if pipeline.dataset.records or not pipeline.reader.caching:
            limit = 0
        run: list[Block] = []
        try:
            for block in blocks:
                if run and block.shape != run[0].shape:
                    yield run
                    run, rows = [], 0
                run.append(block)
                if (rows := rows + block.rows.size) + block.rows.size > most:
                    yield run
                    run, rows, most = [], 0, min(2 * rows, limit)  # short at first, to start soon
        except Exception:  # from the sampler, whose earlier steps still count
            yield from [run] if run else []
            raise
        yield from [run] if run else []

    def _check_sizes(self) -> None:
        size, names = self._pipeline.dataset.size, self._pipeline.dataset.names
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
    run, slots = item
    check()
    try:
        if len(run) == 1:
            return [read(run[0], slots)]
        together = read(jax.tree.map(lambda *xs: np.concatenate(xs), *run), slots)
        edges = offsets_of(list(map(len, run))).tolist()
        return [together[start:stop] for start, stop in itertools.pairwise(edges)]
    except Exception:
        if len(run) == len(run[0]) == 1:
            raise
    # Go through it again step by step, to deliver the batches before the one at fault.
    return (read(block[i : i + 1], slots) for block in run for i in range(len(block)))
