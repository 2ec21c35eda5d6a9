"""The third phase: sending a block that was read to its devices.

A transfer is no program, so any thread may start one, and hosts need not agree on their order.
`jax.device_put` returns at once, and the copy goes on beside the steps that are running.
"""

import dataclasses
from typing import NamedTuple

import jax

from jaxbatch._core.arrays import PyTree
from jaxbatch._feed.block import Block
from jaxbatch._feed.finish import join
from jaxbatch._feed.packing import Packed, pack
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.record_types import RecordTypes, types_of
from jaxbatch._feed.tuning import Tuning
from jaxbatch._placement.layout import Layout
from jaxbatch._placement.shard import our_launches, place, send_rows, send_to_all


class Transferred(NamedTuple):
    """A block that is on its way to the devices."""

    on_host: Block
    """Its steps, rows and mask, and the leaves that stay on the host."""
    record_types: RecordTypes
    for_program: Block | None = None
    """What the program that finishes the batches gets."""
    length: int | None = None
    """The number of steps that it has, of which the last may be padding."""
    batches: list[PyTree] | None = None
    """In place of those two: the batches, if they were finished on the host."""


def transfer(pipeline: Pipeline, block: Block, tuning: Tuning | None = None) -> Transferred:
    """Start the transfer of a block. Without `tuning`, it is to become one stacked pytree."""
    layout = pipeline.layout
    record_types = types_of(pipeline.dataset, block)
    on_host, going = pipeline.host_leaves.divide(block, layout.local(block.shape.size))
    if pipeline.host_leaves.is_everything:
        return Transferred(on_host, record_types)

    if tuning and not tuning.is_for_scan and _needs_no_program(pipeline, going, tuning):
        steps = (going[i] for i in range(len(going)))
        batches = [join(pipeline.finisher.structure, step.leaves, step.mask) for step in steps]
        with our_launches():
            if layout.lead is None:
                batches = jax.device_put(batches)
            else:
                batches = [place(batch, layout) for batch in batches]
        return Transferred(on_host, record_types, batches=batches)

    length = None
    if tuning:
        length = tuning.program_length(len(block.rows))
        going = going.padded_to(length)
    going = pipeline.trimmed(going, with_steps=bool(tuning and tuning.is_for_scan))
    if tuning and tuning.program_takes_numpy:
        return Transferred(on_host, record_types, going, length)

    axis = block.rows.ndim - 1
    indices = going.with_leaves({})
    with our_launches():
        packed = pack(going.leaves, axis, layout.local_parts)
        packed = _send_packed(packed, layout, block.shape.size, axis)
        if tuning and tuning.sends_ahead:  # Otherwise these few numbers go with the launch.
            indices = send_to_all(indices, layout)
    return Transferred(on_host, record_types, dataclasses.replace(indices, packed=packed), length)


def _needs_no_program(pipeline: Pipeline, block: Block, tuning: Tuning) -> bool:
    """Return whether it is quicker to transfer each array of each batch by itself.

    A program that has nothing to gather or transform only copies a block into its batches.
    That pays if it saves enough transfers.
    """
    finisher = pipeline.finisher
    if finisher.transform or finisher.resident or pipeline.elsewhere:
        return False
    if pipeline.layout.spans_processes:  # This process has only its own rows.
        return False
    arrays = jax.tree.leaves((block.leaves, block.mask))
    saved = len(arrays) * len(block)
    if not tuning.program_takes_numpy:
        # A program still needs a transfer for each dtype, and a launch, which costs as much.
        saved -= len({array.dtype for array in arrays}) + 1
    saved *= max(1, len(pipeline.layout.devices))
    return saved * tuning.bytes_copied_per_transfer <= sum(array.nbytes for array in arrays)


def _send_packed(packed: Packed, layout: Layout, size: int, axis: int) -> Packed:
    packs = [send_rows(array, layout, layout.parts, axis) for array in packed.packs]
    alone = [send_rows(array, layout, size, axis) for array in packed.alone]
    return Packed(packs, alone, packed.places, packed.structure)
