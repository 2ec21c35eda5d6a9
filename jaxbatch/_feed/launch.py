"""Launching the last phase as a program of its own, for batches that leave it as arrays.

Only the caller's thread launches. A program may communicate, and so all hosts have to launch ours
and the user's in the same order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, is_compiling, is_traced
from jaxbatch._feed.block import Block
from jaxbatch._feed.finish import Finisher, finish
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.transfer import Transferred
from jaxbatch._feed.user_function import jit_for
from jaxbatch._placement.layout import along
from jaxbatch._placement.shard import mesh_of, our_launches, put, send_rows, send_to_all


class Launcher:
    """Turns transferred blocks into batches, with exactly the shardings that the user gave."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._programs: dict[tuple[Any, ...], Callable[[Block], PyTree]] = {}

    def batches(self, block: Transferred) -> list[PyTree]:
        """Return the batch of each step of a block."""
        batches = block.batches or []
        if block.for_program is not None:
            padded = self._launch(program_input(self._pipeline, block), 1, block.length)
            batches = padded[: len(block.on_host)]
        host_leaves = self._pipeline.host_leaves
        if not host_leaves.leaves:
            return batches
        return host_leaves.batches(self._stacked_on_host(block), batches)

    def stacked(self, block: Transferred) -> PyTree:
        """Return the batches of a block as one pytree. A vector of rows gives one batch."""
        host_leaves = self._pipeline.host_leaves
        if host_leaves.is_everything:
            return self._stacked_on_host(block)
        finisher = self._pipeline.finisher
        arguments = program_input(self._pipeline, block)
        axes = block.on_host.rows.ndim - 1
        if is_traced(finisher, arguments) or is_compiling():
            stacked = finish(finisher, arguments, axes)
        else:
            stacked = self._launch(arguments, axes, None)
        if not host_leaves.leaves:
            return stacked
        return host_leaves.put_back(self._stacked_on_host(block), stacked)

    def _stacked_on_host(self, block: Transferred) -> PyTree:
        own = self._pipeline.layout.own(block.on_host.shape.size)
        return self._pipeline.host_leaves.stacked(block.on_host, own)

    def _launch(self, block: Block, axes: int, length: int | None) -> PyTree:
        key = (block.shape, axes, length)
        with our_launches(), mesh_of(self._pipeline.layout.lead):
            if key not in self._programs:
                self._programs[key] = _program(self._pipeline.finisher, block, axes, length)
            return self._programs[key](block)


def program_input(pipeline: Pipeline, block: Transferred) -> Block:
    """Return what `finish` gets. Leaves that are elsewhere join it now, as they need a program."""
    assert block.for_program is not None
    if not pipeline.elsewhere:
        return block.for_program
    rows = block.on_host
    if block.length is not None:
        rows = rows.with_leaves({}).padded_to(block.length)

    def send(array: Array) -> Array:
        return send_rows(array, pipeline.layout, rows.shape.size, rows.rows.ndim - 1)

    with our_launches():
        gathered = jax.tree.map(send, pipeline.gather_elsewhere(rows))
    return block.for_program.with_leaves(block.for_program.leaves | gathered)


def _program(
    finisher: Finisher, block: Block, axes: int, length: int | None
) -> Callable[[Block], PyTree]:
    """Return the program for blocks like `block`. With a `length`, it gives a list of batches."""
    layout = finisher.layout
    options: dict[str, Any] = {"static_argnums": (3,)}
    positions = None
    if length is not None:
        # They are arguments and not constants, so that all the batches share one compiled kernel.
        positions = send_to_all([np.asarray(i, np.uint32) for i in range(length)], layout)
    if layout.lead is not None:
        rows: Any = along(layout.lead, axes)
        options["in_shardings"] = (None, Block(block.shape, None, None, None, rows, rows), None)

    targets = reachable = None
    if layout.shardings:
        stacked = jax.eval_shape(functools.partial(finish, axes=axes), finisher, block)
        if length is None:
            targets = layout.targets(stacked, axes)
        else:
            first = jax.eval_shape(lambda batches: jax.tree.map(lambda x: x[0], batches), stacked)
            targets = [layout.targets(first)] * length
        reachable = layout.reachable(targets)
        options["out_shardings"] = reachable

    run = jit_for([finisher.transform], _batches, home=layout.lead, **options)
    if reachable == targets:
        return lambda block: run(finisher, block, positions, axes)
    return lambda block: jax.tree.map(put, run(finisher, block, positions, axes), targets)


def _batches(finisher: Finisher, block: Block, positions: list[Array] | None, axes: int) -> PyTree:
    if positions is None:
        return finish(finisher, block, axes)
    if finisher.transform is None or len(positions) == 1:
        return [finish(finisher, _pick(block, position)) for position in positions]

    def finish_step(_: None, step: Block) -> tuple[None, PyTree]:
        return None, finish(finisher, step)

    # In a loop the transform is compiled once. So it also rounds alike wherever in a block a step
    # lies, which a run that is resumed at another step relies on.
    _, stacked = jax.lax.scan(finish_step, None, block, len(positions))
    return [_pick(stacked, position) for position in positions]


@jax.jit
def _pick(tree: PyTree, position: Array) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, position, 0, False), tree)
