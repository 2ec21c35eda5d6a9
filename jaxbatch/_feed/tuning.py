"""The numbers that differ between machines: threads, depth, and steps to a block.

On a CPU the step runs on the cores that would also read, and a transfer is free. On an accelerator
the cores are idle, and a transfer takes time. `choose` is the only place that knows the difference.

A long block shares the cost of a launch, of choosing rows and of visiting chunks among many steps.
It also takes more memory, and longer to compile and to deliver its first batch.
"""

import math
from typing import NamedTuple

import jax

from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import ROWS_AT_ONCE, Plan
from jaxbatch._reading.source import Source, innermost
from jaxbatch._running.machine import usable_cores
from jaxbatch.samplers._mixture import count_select_calls

_MIB = 2**20
_MOST_ARRAYS = 128  # A program returns at most this many, since each takes time to compile.
_MOST_COPY_THREADS = 8  # More would only wait for memory.
_BYTES_PER_THREAD = 8 * _MIB  # Less is not worth waking a thread for.
_FEW_FILES = 16  # Visiting this many costs little beside the copying of one block.
_LONG_RUN = 1024  # From this many steps on, it pays to compile the sampler.


class Options(NamedTuple):
    """What the user asked for."""

    prefetch: int
    workers: int | None
    processes: bool


class _Device(NamedTuple):
    block_bytes: int
    bytes_copied_per_transfer: int


_CPU = _Device(8 * _MIB, _MIB // 4)  # Larger blocks fall out of its cache before they are used.
_ACCELERATOR = _Device(16 * _MIB, 64 * _MIB)


class Tuning(NamedTuple):
    """How one loop is fed."""

    depth: int
    """How many reads are made ahead. With 0, the caller's thread reads."""
    threads: int
    """How many reads are made at once."""
    copy_threads: int
    """How many threads share the copying of one read."""
    reads_memory_inline: bool
    """Whether the caller's thread reads, for as long as reading only copies memory."""
    sends_ahead: bool
    """Whether a block is handed out only once the transfer of the next has begun."""
    program_takes_numpy: bool
    """Whether a block goes to its program as it is, which is the quickest transfer to a CPU."""
    bytes_copied_per_transfer: int
    """How much the device copies in the time that it takes to start one transfer."""
    steps_per_block: int
    steps_per_late_block: int
    """That of all blocks but the first, if the sampler is compiled."""
    steps_per_read: int
    """One read may serve several blocks."""
    compiles_sampler: bool
    is_for_scan: bool

    def program_length(self, steps: int) -> int:
        """Return the length that a block of `steps` is padded to, so that few programs serve."""
        if self.is_for_scan:
            return steps
        if steps <= self.steps_per_block:
            return self.steps_per_block
        return self.steps_per_late_block


def step_runs_on_cpu(pipeline: Pipeline) -> bool:
    """Tests replace this function, to feed a CPU as an accelerator is fed."""
    devices = pipeline.layout.devices or jax.devices()
    return devices[0].platform == "cpu"


def choose(
    plan: Plan, pipeline: Pipeline, options: Options, steps: int, period: int, is_for_scan: bool
) -> Tuning:
    """Choose the numbers for a loop of `steps`. Blocks divide `period` steps if they can."""
    on_cpu = step_runs_on_cpu(pipeline)
    device = _CPU if on_cpu else _ACCELERATOR

    if is_for_scan:
        length = late_length = _block_length(plan, pipeline, period, device, most=128)
        compiles = False
    else:
        length, late_length = _loader_block_lengths(plan, pipeline, period, device)
        compiles = _should_compile_sampler(plan, pipeline, steps, length, on_cpu)
    steps_per_read = _steps_per_read(plan, pipeline, length)
    if steps_per_read > length:
        compiles = False  # A program would choose the rows of only one block at a time.

    reader = pipeline.reader
    # An accelerator's step needs only the core that launches it.
    free_cores = usable_cores() if on_cpu else max(1, usable_cores() - 1)
    depth = options.prefetch if reader.sources else 0
    threads = copy_threads = 1
    if options.workers is not None:
        threads = options.workers
        depth += threads - 1 if depth else 0
    elif depth and not options.processes:
        if not on_cpu and not any(source.spec.runs_user_code for source in reader.sources.values()):
            threads = min(depth, free_cores, _MOST_COPY_THREADS)
        # A read that is long because of its many files is not split: each thread would visit all.
        copied_steps = steps_per_read if reader.cache else length
        cost = sum(reader.copying_costs.values()) * plan.width * copied_steps
        wanted = min(cost // _BYTES_PER_THREAD, _MOST_COPY_THREADS)
        copy_threads = max(1, min(wanted, free_cores // threads))

    # In a job of several processes, `jit` shards no NumPy array, not even over local devices.
    jit_accepts_numpy = pipeline.layout.lead is None or jax.process_count() == 1
    return Tuning(
        depth=depth,
        threads=threads,
        copy_threads=copy_threads,
        # On a CPU, a thread that only copies memory takes a core from the step, and hides nothing.
        reads_memory_inline=on_cpu and threads == 1 and not options.processes,
        sends_ahead=bool(depth) and not on_cpu and not pipeline.host_leaves.is_everything,
        # `scan` does not tell `jit` the shardings.
        program_takes_numpy=on_cpu and jit_accepts_numpy and not is_for_scan,
        bytes_copied_per_transfer=device.bytes_copied_per_transfer,
        steps_per_block=length,
        steps_per_late_block=late_length if compiles else length,
        steps_per_read=steps_per_read,
        compiles_sampler=compiles,
        is_for_scan=is_for_scan,
    )


def compiled_loop_length(plan: Plan, steps: int, progress: bool) -> int:
    """Return how many steps have their rows chosen together, inside the one program of a `scan`."""
    # In a mixture of batches, each part has only some of a block's steps.
    longest = most_steps_chosen(plan.width) * min(count_select_calls(plan.sampler), 4)
    # A progress bar can move only between blocks.
    longest = max(1, min(longest, steps // 25 if progress else steps))
    return _dividing(steps, longest, longest // 16)


def most_steps_chosen(batch_size: int) -> int:
    return max(1, min(256, ROWS_AT_ONCE // batch_size))


def _loader_block_lengths(
    plan: Plan, pipeline: Pipeline, period: int, device: _Device
) -> tuple[int, int]:
    """Return the steps in a block of a `Loader`, and in the later ones of a long run."""
    dataset = pipeline.dataset
    if _gives_views(pipeline):
        # There is no launch to share, and a batch that is kept keeps its block. But each read of
        # storage has a cost of its own, such as checking a file or opening shards.
        is_stored = any(source.spec.place in ("storage", "remote") for source in dataset.sources)
        room = 8 * _MIB if is_stored else 4 * _MIB
        fitting = room // max(1, pipeline.row_bytes * plan.width)
        length = max(1, min(fitting, most_steps_chosen(plan.width)))
        return length, length

    if pipeline.finisher.transform is None:
        arrays = len(jax.tree.leaves([source.spec.row for source in dataset.sources]))
        most = min(32, _MOST_ARRAYS // max(1, arrays + plan.sampler.masked))
        length = _block_length(plan, pipeline, period, device, most)
        return length, _block_length(plan, pipeline, period, device, 3 * most)

    # The results of a transform are stacked and then parted, which is one more copy. That has to
    # cost less than the launches that it saves. With several shapes, most of it would be padding.
    finished_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in pipeline.finished)
    is_large = finished_bytes > 2 * device.bytes_copied_per_transfer
    if is_large or len(plan.shapes) > 1 or dataset.untyped:
        return 1, 1
    fitting = device.block_bytes // max(1, finished_bytes)
    most = min(32, _MOST_ARRAYS // len(pipeline.finished), fitting)
    # XLA may round differently in blocks of different lengths, so the length must not depend on
    # where a loop begins or ends.
    length = _block_length(plan, pipeline, max(1, plan.sampler.num_steps()), device, most)
    return length, length


def _block_length(plan: Plan, pipeline: Pipeline, period: int, device: _Device, most: int) -> int:
    # The size of a record is not known ahead, and each length is compiled for each shape.
    if pipeline.dataset.untyped or len(plan.shapes) > 2:
        return 1
    batch_bytes = max(1, pipeline.row_bytes * plan.width)
    if pipeline.reader.sources and batch_bytes < _MIB // 2:
        batch_bytes *= 2  # It exists twice: as it was read, and as the program copied it.
    longest = max(1, min(most, period, device.block_bytes // batch_bytes))
    return _dividing(period, longest, longest * 2 // 3)


def _should_compile_sampler(
    plan: Plan, pipeline: Pipeline, steps: int, length: int, on_cpu: bool
) -> bool:
    """Return whether a `Loader` should have a program choose its rows.

    With small rows, choosing them in NumPy is most of the cost. A program is ten times quicker, but
    not if the rows have to come back from an accelerator, nor beside the decoding of chunks.
    """
    if not plan.can_compile() or len(pipeline.layout.devices) > 1:
        return False
    if not pipeline.is_resident and (not on_cpu or pipeline.reader.cache):
        return False
    if _gives_views(pipeline):
        return pipeline.row_bytes <= 4096 and steps * max(plan.width, 256) >= _LONG_RUN * 256
    return length > 16 and steps >= _LONG_RUN


def _steps_per_read(plan: Plan, pipeline: Pipeline, length: int) -> int:
    """Every read visits each file or open chunk, so small rows are read many blocks at a time."""
    if pipeline.dataset.untyped:
        return length
    sources = pipeline.reader.sources.values()
    if pipeline.reader.cache:
        # Each leaf makes its own visits, so a wide table needs as many rows as a narrow one.
        visits = max(len(sources), _FEW_FILES)
    else:
        visits = max(map(_count_files, sources), default=0)
        if visits <= _FEW_FILES:
            return length
    room = min(visits * _MIB // 4, 64 * _MIB)
    rows = min(2**16, room // max(pipeline.row_bytes, 1))
    return max(1, rows // (plan.width * length)) * length


def _count_files(source: Source) -> int:
    return sum(each.spec.place == "storage" for each in innermost(source))


def _gives_views(pipeline: Pipeline) -> bool:
    """Return whether a batch is a view of its block in NumPy, with no program in between."""
    return pipeline.host_leaves.is_everything and not pipeline.dataset.untyped


def _dividing(steps: int, longest: int, too_short: int) -> int:
    """Return a length that divides `steps` if there is one, since what is left over costs more."""
    for length in range(longest, too_short, -1):
        if steps % length == 0:
            return length
    return longest
