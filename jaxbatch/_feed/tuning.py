"""How many steps go into one block, for every driver.

A long block shares the cost of a dispatch, of choosing rows and of visiting chunks among many
steps. It also takes more memory, and longer to compile and to deliver its first batch.
"""

import jax

from jaxbatch._feed.launch import LARGE_ARRAY_BYTES
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import ROWS_AT_ONCE, Plan

_BLOCK_BYTES = 8 * 2**20  # larger blocks fall out of the CPU's cache before they are used
_HOST_BLOCK_BYTES = 2**22  # there is no dispatch to share, and a batch that is kept keeps its block
_MOST_ARRAYS = 128  # that one program returns, since each takes milliseconds to compile
_FEWEST_REPORTS = 25  # to a progress bar, which can move only between blocks
_MOST_TIMES_LONGER = 4  # for a mixture of batches, where each part has only some of a block's steps
_LONG_RUN = 2**10  # steps


def for_loader(plan: Plan, pipeline: Pipeline, steps: int, *, is_long: bool = False) -> int:
    """How many batches are made together, in a run of `steps`."""
    if pipeline.staying.is_everything and not pipeline.dataset.records:
        # Each read of storage has a cost of its own, such as checking a file or opening shards.
        is_stored = any(source.spec.place == "storage" for source in pipeline.dataset.sources)
        room = _BLOCK_BYTES if is_stored else _HOST_BLOCK_BYTES
        by_bytes = room // max(1, pipeline.row_bytes * plan.width)
        return max(1, min(by_bytes, most_in_compiled_loop(plan.width)))
    # A transform would be compiled for every batch of a block. XLA may also round it differently
    # in blocks of different lengths, and a batch must not depend on the block that it is in.
    if pipeline.finisher.transform:
        return 1
    arrays = len(jax.tree.leaves([source.spec.row for source in pipeline.dataset.sources]))
    most = min(32, _MOST_ARRAYS // (arrays + plan.sampler.masked or 1))
    return for_stream(plan, pipeline, steps, 3 * most if is_long else most)


def repays_compiling(plan: Plan, pipeline: Pipeline, steps: int, length: int) -> bool:
    """Whether a `Loader` should compile the choice of rows, and longer blocks, for a run.

    With small rows, choosing them in NumPy is most of the cost. A program is ten times quicker, but
    not if the rows have to come back from an accelerator, nor beside the decoding of chunks.
    """
    is_near = pipeline.is_resident or (pipeline.on_cpu and not pipeline.reader.caching)
    if not (is_near and len(pipeline.layout.devices) <= 1 and plan.can_compile()):
        return False
    if pipeline.staying.is_everything and not pipeline.dataset.records:
        return pipeline.row_bytes <= 2**12 and steps * max(plan.width, 256) >= _LONG_RUN * 256
    return length > 16 and steps >= _LONG_RUN


def for_stream(plan: Plan, pipeline: Pipeline, steps: int, most: int = 128) -> int:
    """How many steps are read and dispatched together, in a run of `steps`."""
    if pipeline.dataset.records or len(plan.shapes) > 2:  # each length is compiled for each shape
        return 1
    batch_bytes = max(1, pipeline.row_bytes * plan.width)
    if pipeline.reader.sources and batch_bytes < 2 * LARGE_ARRAY_BYTES:
        batch_bytes *= 2  # it exists twice: as it was read, and as the program copied it
    longest = max(1, min(most, steps, _BLOCK_BYTES // batch_bytes))
    return _dividing(steps, longest, longest * 2 // 3)


def for_compiled_loop(plan: Plan, steps: int, progress: bool) -> int:
    """How many steps have their rows chosen together, inside the program."""
    longest = most_in_compiled_loop(plan.width) * min(plan.sampler._selects, _MOST_TIMES_LONGER)
    longest = max(1, min(longest, steps // _FEWEST_REPORTS if progress else steps))
    return _dividing(steps, longest, longest // 16)


def most_in_compiled_loop(batch_size: int) -> int:
    return max(1, min(256, ROWS_AT_ONCE // batch_size))


def rows_in_one_read(pipeline: Pipeline) -> int:
    """Every read visits each open chunk, so blocks of small rows are read several at a time."""
    if pipeline.dataset.records or not pipeline.reader.caching:
        return 0
    # Each leaf makes its own visits, so a wide table needs as many rows to a read as a narrow one.
    room = min(max(_BLOCK_BYTES // 2, 2**18 * len(pipeline.reader.sources)), 8 * _BLOCK_BYTES)
    return min(2**16, room // max(pipeline.row_bytes, 1))


def _dividing(steps: int, longest: int, too_short: int) -> int:
    """A length that divides `steps` if there is one, since what is left over is compiled again."""
    return next((n for n in range(longest, too_short, -1) if steps % n == 0), longest)
