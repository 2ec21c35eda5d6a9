"""The finishing phase as a program of its own, for batches that leave it as arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, is_compiling, is_traced
from jaxbatch._feed.block import Block
from jaxbatch._feed.finish import Finisher, finish, join
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._placement.layout import along, replicated
from jaxbatch._placement.shard import mesh_of, our_launches, put
from jaxbatch._running.programs import jit_for

LARGE_ARRAY_BYTES = 2**18
"""From this size on, `device_put` is quicker than a program that copies the array."""


class Launcher:
    """Turns blocks that were read into batches, with exactly the shardings that the user gave."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._programs: dict[tuple[Any, ...], Callable[[Block], PyTree]] = {}
        self._is_local = pipeline.layout.lead is None or jax.process_count() == 1

    def stacked(self, block: Block) -> PyTree:
        """The batches of a block as one pytree. A block with a vector of rows is one batch."""
        if not (staying := self._pipeline.staying).leaves:
            return self._stacked(block)
        kept, block = self._pipeline.take_out(block)
        return kept if staying.is_everything else staying.put_back(kept, self._stacked(block))

    def separate(self, block: Block, length: int) -> list[PyTree]:
        """The batches of a block as a list, from the one program for blocks of `length` steps."""
        if not (staying := self._pipeline.staying).leaves:
            return self._separate(block, length)
        kept, block = self._pipeline.take_out(block)
        rests = [] if staying.is_everything else self._separate(block, length)
        return staying.separate(kept, rests)

    def _stacked(self, block: Block) -> PyTree:
        finisher, axes = self._pipeline.finisher, block.rows.ndim - 1
        block = self._pipeline.send(block)
        if is_traced(finisher, block) or is_compiling():
            return finish(finisher, block, axes)
        return self._launch(block, axes, None)

    def _separate(self, block: Block, length: int) -> list[PyTree]:
        pipeline, count = self._pipeline, len(block)
        if self._is_better_sent_whole(block):
            steps, structure = (block[i] for i in range(count)), pipeline.finisher.structure
            with our_launches():
                return jax.device_put([join(structure, step.leaves, step.mask) for step in steps])
        if count < length:
            filled = np.minimum(np.arange(length), count - 1)
            block = jax.tree.map(lambda x: x[filled] if len(x) < length else x, block)
        # NumPy arguments of a program go straight to their devices, far quicker than by device_put.
        is_direct = self._is_local and not pipeline.elsewhere
        block = pipeline.trimmed(block) if is_direct else pipeline.send(block)
        return self._launch(block, 1, length)[:count]

    def _is_better_sent_whole(self, block: Block) -> bool:
        """Whether a program would only copy the batches, at more cost than it saves."""
        pipeline = self._pipeline
        if pipeline.finisher.transform or pipeline.layout.lead:
            return False
        if pipeline.finisher.resident or pipeline.elsewhere:
            return False
        sizes = [x.nbytes for x in jax.tree.leaves((block.leaves, block.mask))]
        return sum(sizes) >= LARGE_ARRAY_BYTES * len(sizes) * len(block)

    def _launch(self, block: Block, axes: int, count: int | None) -> PyTree:
        with our_launches(), mesh_of(self._pipeline.layout.lead):
            if (key := (block.shape, axes, count)) not in self._programs:
                self._programs[key] = _program(self._pipeline.finisher, block, axes, count)
            return self._programs[key](block)


def _program(finisher: Finisher, block: Block, axes: int, count: int | None) -> Any:
    """With a `count`, the block's first axis has that length, and becomes a list of batches."""
    layout, lead = finisher.layout, finisher.layout.lead
    # The positions are arguments and not constants, so that all batches share one compiled kernel.
    positions = None if count is None else list(np.arange(count, dtype=np.uint32))
    options: dict[str, Any] = {"static_argnums": 3}
    targets = outputs = None
    if lead is None:
        positions = jax.device_put(positions)
    else:
        positions = jax.tree.map(lambda x: put(np.asarray(x), replicated(lead)), positions)
        inputs = Block(block.shape, None, None, None, along(lead, axes))  # type: ignore[arg-type]
        options["in_shardings"] = None, inputs, None
    if layout.shardings:
        shapes = jax.eval_shape(functools.partial(finish, axes=axes), finisher, block)
        if count:
            first = jax.eval_shape(lambda batches: jax.tree.map(lambda x: x[0], batches), shapes)
            targets = [layout.targets(first)] * count
        else:
            targets = layout.targets(shapes, axes)
        outputs = options["out_shardings"] = layout.reachable(targets)
    run = jit_for([finisher.transform], _batches, **options)
    if outputs == targets:
        return lambda block: run(finisher, block, positions, axes)
    return lambda block: jax.tree.map(put, run(finisher, block, positions, axes), targets)


def _batches(finisher: Finisher, block: Block, positions: list[Array] | None, axes: int) -> PyTree:
    if positions is None:
        return finish(finisher, block, axes)
    return [finish(finisher, _pick(block, position)) for position in positions]


@jax.jit
def _pick(block: Block, position: Array) -> Block:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, position, 0, False), block)
