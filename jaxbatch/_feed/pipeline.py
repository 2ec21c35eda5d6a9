"""Which leaves go through which phase.

A leaf on the host is read. One that is *resident*, on the devices that build the batch, is gathered
in the program that finishes it. One on other devices is gathered there, and sent like a host leaf.
One that stays on the host is not finished at all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, is_traced
from jaxbatch._core.rng import TRANSFORM, Rng
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._feed.finish import Finisher, Transform, finish, gather_in_place
from jaxbatch._feed.host_leaves import HostLeaves
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.read import Reader, narrow
from jaxbatch._placement.agreement import with_same_shapes
from jaxbatch._placement.layout import (
    Layout,
    check_axis,
    count_parts,
    devices_of,
    layout_of,
    replicated,
    same_place,
)
from jaxbatch._placement.shard import mesh_of, our_launches, send
from jaxbatch._running.programs import user_function
from jaxbatch._sources.interface import Source


class Pipeline:
    """The `reader` and the `finisher` for a dataset, and the way from one to the other.

    `traced` is the reason, if there is one, that rows will be chosen inside a program. Every leaf
    then has to be resident.
    """

    def __init__(
        self,
        dataset: Dataset,
        sharding: Any,
        transform: Transform | None = None,
        key: Rng | None = None,
        *,
        traced: str | None = None,
    ) -> None:
        if transform is not None:
            checks.function("transform", transform, "key", "example")
        self.staying = staying = HostLeaves(dataset, sharding)
        self.dataset, self._transform = dataset, transform  # the finisher holds it only weakly
        layout = layout_of(staying.sharding)
        self._check_staying(traced)
        if traced:
            dataset.require_on_device(traced)
        on_device = {
            i: source
            for i, source in enumerate(dataset.sources)
            if source.spec.place == "device" and i not in staying.leaves
        }
        self.layout = layout = _with_home(layout, list(on_device.values()))
        self.reader = Reader(dataset, key, staying.leaves)
        self.elsewhere = {
            i: source
            for i, source in on_device.items()
            if not _is_resident(source, dataset.names[i], layout, traced)
        }
        self.finisher = Finisher(
            {i: source for i, source in on_device.items() if i not in self.elsewhere},
            None if key is None or transform is None else key.fold(TRANSFORM),
            staying.structure,
            None if transform is None else user_function(transform, watch=True),
            layout,
        )
        self.is_resident = len(self.finisher.resident) == len(dataset.sources)
        self.row_bytes = sum(source.spec.row_bytes for source in dataset.sources)

    def _check_staying(self, traced: str | None) -> None:
        staying, dataset = self.staying, self.dataset
        dataset.check_numeric(skip=staying.leaves)
        if staying.is_everything and self._transform is not None:
            raise ValueError(
                'transform runs on the devices, but sharding keeps everything on the "host". Give '
                "the entries that it needs a sharding or None, or use Records(..., map=)."
            )
        if staying.leaves and (traced or is_traced([dataset.sources[i] for i in staying.leaves])):
            raise ValueError(
                f'sharding keeps entries on the "host", but {traced or "the data is traced"}, and '
                "a compiled program cannot give NumPy. Make the call outside jit and vmap."
            )

    @functools.cached_property
    def on_cpu(self) -> bool:
        return (self.layout.devices or jax.devices())[0].platform == "cpu"

    def check_sizes(self, plan: Plan) -> None:
        for i, shape in enumerate(plan.shapes):
            if i and getattr(plan.sampler, "remainder", None) == "keep":
                fix = 'It is a short batch of remainder="keep": pass remainder="pad".'
            elif len(plan.shapes) > 1 or plan.sampler.masked:
                fix = (
                    "Buckets, Ramp and Poisson round their sizes with multiple_of=. A sampler "
                    'with remainder="keep" needs remainder="pad".'
                )
            else:
                fix = ""
            self.layout.check_size(shape.size, fix)

    def check_by_tracing(self, plan: Plan) -> None:
        """Trace a batch without reading one, so that a wrong transform or sharding fails now."""
        sharded = {count_parts(s, 1) for s in self.layout.shardings if s} - {1}
        if self.dataset.records:  # of their shapes, only the padded lengths are known
            is_plain = len(self.layout.shardings) == 1 and not self.finisher.transform
            for shape in plan.shapes if sharded and is_plain else ():
                for _, length in itertools.chain(*shape.lengths):
                    check_axis("Axis 1 of a bucket", length, max(sharded))
        elif self.finisher.transform or self.layout.shardings or self.staying.leaves:
            for shape in plan.shapes if sharded else plan.shapes[:1]:
                self._trace(shape, plan.sampler.masked)

    def _trace(self, shape: BatchShape, masked: bool) -> None:
        rows = np.zeros(shape.size, np.int32)
        size, no_steps = len(rows[self.layout.own(shape.size)]), rows[None][:0]
        with our_launches():
            staying, empty = self.take_out(self._read_share(Block(shape, None, no_steps, None)))
            if self.staying.is_everything:
                return
            empty = self._gather_elsewhere(empty)
            leaves = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((size, *x.shape[2:]), x.dtype), empty.leaves
            )
            mask = rows == 0 if masked else None
            block = self.trimmed(Block(shape, np.uint32(0), rows, mask, leaves))
            # JAX caches a trace, and what the transform closes over, as long as the function lives.
            with mesh_of(self.layout.lead):
                rest = jax.eval_shape(functools.partial(finish), self.finisher, block)
        self.staying.put_back(staying, rest)

    def read(self, block: Block) -> Block:
        """Read this process's share of a block on this thread, and check it against the others'."""
        if self.layout.per_device:  # under which one process may peek by itself
            return self._read_share(block)
        return next(self.compared(map(self._read_share, [block]), reads_ahead=False))

    def _read_share(self, block: Block) -> Block:
        return self.reader.read(block, self.layout.local(block.shape.size), dtypes.x64_enabled())

    def take_out(self, block: Block) -> tuple[PyTree, Block]:
        """What stays on the host of a block that was read, and the block without that."""
        return self.staying.take_out(block, self.layout.local(block.shape.size))

    def send(self, block: Block, with_steps: bool = False) -> Block:
        """A block that was read, with its values on the batch's devices."""
        size, axis = block.shape.size, block.rows.ndim - 1
        with our_launches():
            leaves = self._gather_elsewhere(block).leaves
            leaves = jax.tree.map(lambda x: send(x, self.layout, size, axis), leaves)
        return self.trimmed(dataclasses.replace(block, leaves=leaves), with_steps)

    def trimmed(self, block: Block, with_steps: bool = False) -> Block:
        """Without what the finisher has no use for, since each argument costs a transfer."""
        steps = block.steps if self.finisher.rng or with_steps else None
        rows = block.rows if self.finisher.resident else None
        return Block(block.shape, steps, rows, block.mask, block.leaves)

    def compared(self, blocks: Iterator[Block], reads_ahead: bool) -> Iterator[Block]:
        """Each process collates its own share. If their shapes differed, a program would hang."""
        if not (self.dataset.records and self.layout.spans_processes):
            return blocks
        names = [self.dataset.names[i] for i in self.dataset.records]

        def row_types(block: Block) -> list[str]:
            def describe(x: np.ndarray) -> str:
                return f"{x.dtype}{list(x.shape[block.rows.ndim :])}"

            return [str(jax.tree.map(describe, block.leaves[i])) for i in self.dataset.records]

        return with_same_shapes(blocks, names, row_types, self.layout.devices, reads_ahead)

    def narrowed(self, block: Block) -> Block:
        """For a block that was read before x64 was turned off."""
        names, rows = self.dataset.names, block.rows[..., self.layout.local(block.shape.size)]
        sent = {i: x for i, x in block.leaves.items() if i not in self.staying.leaves}
        leaves = {i: narrow(x, names[i], False, rows) for i, x in sent.items()}
        return dataclasses.replace(block, leaves=block.leaves | leaves)

    def _gather_elsewhere(self, block: Block) -> Block:
        if not self.elsewhere:
            return block
        local = Block(block.shape, None, block.rows[..., self.layout.local(block.shape.size)], None)
        leaves: dict[int, PyTree] = {
            i: gather_in_place(source, local, i) for i, source in self.elsewhere.items()
        }
        return dataclasses.replace(block, leaves=block.leaves | leaves)


def _is_resident(source: Source, name: str, layout: Layout, traced: str | None) -> bool:
    array, lead = _main_array(source), layout.lead
    if lead is None or is_traced(source) or same_place(array.sharding, lead):
        return True
    if not array.is_fully_addressable:
        raise ValueError(
            f"{name} is spread over several processes as {array.sharding}, so its batches have "
            "to stay on that mesh. Pass a NamedSharding on it, or keep the data on the host."
        )
    if traced and array.committed:
        raise ValueError(
            f"{name} is on {array.sharding}, not on the batch's devices, and {traced}. Move it "
            "there first, with jaxbatch.shard_data."
        )
    return bool(traced)


def _main_array(source: Source) -> jax.Array:
    return next(x for x in jax.tree.leaves(source) if isinstance(x, jax.Array))


def _with_home(layout: Layout, on_device: list[Source]) -> Layout:
    """Without a sharding, batches are built where the user put the data."""
    if layout.lead is not None or is_traced(on_device):
        return layout
    arrays = map(_main_array, on_device)
    homes = [array.sharding for array in arrays if array.committed]
    if not homes:
        return layout
    home = max(homes, key=lambda sharding: sharding.num_devices)
    return Layout(lead=replicated(home), devices=devices_of(home))
