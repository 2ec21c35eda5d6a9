"""Blocks of steps, read ahead on the host. `Loader` and `scan` both stream from here."""

import contextlib
from collections.abc import Generator, Iterable

from jaxbatch._arrays import PyTree
from jaxbatch._drivers.assembly import Assembler
from jaxbatch._drivers.background import in_background
from jaxbatch._drivers.schedule import Block, Schedule

# Larger blocks fall out of the cache before they are used. One from the host is there twice.
_BLOCK_BYTES = 8 * 2**20

Read = tuple[Block, dict[int, PyTree]]


def block_length(schedule: Schedule, assembler: Assembler, most: int, steps: int) -> int:
    """How many batches share one dispatch, in a run of `steps`."""
    row_bytes = assembler.row_bytes()
    if row_bytes is None or len(schedule.forms) > 2:  # each length is a program for every form
        return 1
    batch_bytes = max(1, row_bytes * schedule.width) * (2 if assembler.host else 1)
    length = max(1, min(most, steps, _BLOCK_BYTES // batch_bytes))
    # A length that divides the run needs no second program for what is left over.
    return next((n for n in range(length, length * 2 // 3, -1) if steps % n == 0), length)


def read_ahead(
    assembler: Assembler, blocks: Iterable[Block], depth: int, threads: int = 1
) -> Generator[Read, None, None]:
    """Each block, with the rows of the host leaves."""

    def read(block: Block) -> Iterable[Read]:
        try:
            return [(block, assembler.read(block))]
        except Exception:
            if len(block.steps) == 1:
                raise
        # Go through it again step by step, to deliver the batches before the one at fault.
        singles = (block.part(i, i + 1) for i in range(len(block.steps)))
        return ((single, assembler.read(single)) for single in singles)

    with contextlib.closing(in_background(iter(blocks), read, depth, threads)) as results:
        for reads in results:
            yield from reads
