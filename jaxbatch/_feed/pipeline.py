"""Which leaves go through which phase.

| A leaf that is                           | Is                                        |
| on the host                              | read, transferred and finished            |
| to stay on the host                      | only read                                 |
| *resident*: on the batch's devices       | gathered in the program that finishes it  |
| *elsewhere*: on other devices            | gathered there, transferred and finished  |
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import is_traced
from jaxbatch._core.rng import TRANSFORM, Rng
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._feed.finish import Finisher, Transform, finish, gather_in_place
from jaxbatch._feed.host_leaves import HostLeaves
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.read import Reader
from jaxbatch._feed.user_function import current
from jaxbatch._placement.host import is_process
from jaxbatch._placement.layout import (
    Layout,
    check_axis,
    count_parts,
    devices_of,
    layout_of,
    process_layout,
    replicated,
    same_place,
)
from jaxbatch._placement.shard import mesh_of, our_launches
from jaxbatch._reading.source import Source


class Pipeline:
    """Sorts a dataset's leaves, and holds the `reader` and the `finisher` for them.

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
        self.dataset = dataset
        self._transform = transform  # The finisher holds it only weakly.
        self._lease = None if transform is None else current(transform)
        self.host_leaves = HostLeaves(dataset, sharding)
        on_host = self.host_leaves.leaves
        if is_process(sharding):
            layout = process_layout()
        else:
            layout = layout_of(self.host_leaves.device_sharding)
        self._check_host_leaves(traced)
        if traced:
            dataset.require_on_device(traced)

        on_device = {}
        for i, source in enumerate(dataset.sources):
            if source.spec.place == "device" and i not in on_host:
                on_device[i] = source
        self.layout = _with_home(layout, list(on_device.values()))
        resident = {}
        self.elsewhere = {}
        for i, source in on_device.items():
            if _is_resident(source, dataset.names[i], self.layout, traced):
                resident[i] = source
            else:
                self.elsewhere[i] = source
        self.is_resident = len(resident) == len(dataset.sources)

        # Beside entries for devices, an entry for the host has the whole batch in every process.
        unshared = () if self.host_leaves.is_everything else on_host
        self.reader = Reader(dataset, key, on_host, unshared)
        self.finisher = Finisher(
            resident,
            None if key is None or transform is None else key.fold(TRANSFORM),
            self.host_leaves.device_structure,
            None if self._lease is None else self._lease.function,
            self.layout,
        )
        self.row_bytes = sum(source.spec.row_bytes for source in dataset.sources)
        self.finished: list[jax.ShapeDtypeStruct] = []
        """The arrays of a finished batch, once `check_by_tracing` has found them."""

    def read(self, block: Block) -> Block:
        """Return a block with this process's rows of the host leaves, read on this thread."""
        return block.with_leaves(self.reader.read(block, self.layout.local(block.shape.size)))

    def gather_elsewhere(self, block: Block) -> dict[int, Any]:
        """Return this process's rows of the leaves that are elsewhere. They are still there."""
        rows = block.rows[..., self.layout.local(block.shape.size)]
        local = Block(block.shape, None, rows, None)
        return {i: gather_in_place(source, local, i) for i, source in self.elsewhere.items()}

    def check_sizes(self, plan: Plan) -> None:
        """Raise if a batch does not divide among the devices."""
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
        """Trace a batch without reading one, so that a wrong transform or sharding fails now.

        That also fixes the values that the transform closes over.
        """
        shardings = self.layout.shardings
        second_axis_parts = max((count_parts(each, 1) for each in shardings if each), default=1)
        if self.dataset.untyped:
            # Of the shapes of records, only the padded lengths are known before they are read.
            if len(shardings) == 1 and not self.finisher.transform:
                _check_bucket_lengths(plan.shapes, second_axis_parts)
            return
        if not (self.finisher.transform or shardings or self.host_leaves.leaves):
            return
        # Buckets differ in their second axis, which matters to a transform, or if it is sharded.
        length_matters = self.finisher.transform is not None or second_axis_parts > 1
        traced_lengths: set[Any] = set()
        for shape in plan.shapes:
            if not traced_lengths or (length_matters and shape.lengths not in traced_lengths):
                traced_lengths.add(shape.lengths)
                self._trace(shape, plan.sampler.masked)

    def _trace(self, shape: BatchShape, masked: bool) -> None:
        """Read a block of no steps, which gives the leaves' types, and trace one step of those."""
        own = self.layout.own(shape.size)
        rows = np.zeros(shape.size, np.int32)
        no_steps = self.read(Block(shape, None, rows[None][:0], None))
        staying, going = self.host_leaves.divide(no_steps, self.layout.local(shape.size))
        stacked = self.host_leaves.stacked(staying, own)
        if self.host_leaves.is_everything:
            return

        def one_step(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(rows[own]), *x.shape[2:]), x.dtype)

        with our_launches():
            leaves = jax.tree.map(one_step, going.leaves | self.gather_elsewhere(going))
            mask = rows == 0 if masked else None
            block = self.trimmed(Block(shape, np.uint32(0), rows, mask, leaves))
            # JAX caches a trace, and what the transform closes over, as long as the function lives.
            with mesh_of(self.layout.lead):
                finished = jax.eval_shape(functools.partial(finish), self.finisher, block)
        self.host_leaves.put_back(stacked, finished)
        self.finished = jax.tree.leaves(finished)

    def trimmed(self, block: Block, with_steps: bool = False) -> Block:
        """Return a block without what the finisher does not use, since each array is a transfer."""
        steps = block.steps if self.finisher.rng or with_steps else None
        rows = block.rows if self.finisher.resident else None
        return Block(block.shape, steps, rows, block.mask, block.leaves, block.packed)

    def _check_host_leaves(self, traced: str | None) -> None:
        on_host = self.host_leaves.leaves
        self.dataset.check_numeric(skip=on_host)
        if self.host_leaves.is_everything and self._transform is not None:
            raise ValueError(
                'transform runs on the devices, but sharding keeps everything on the "host". Give '
                "the entries that it needs a sharding or None, or use Records(..., map=)."
            )
        if on_host and (traced or is_traced([self.dataset.sources[i] for i in on_host])):
            raise ValueError(
                f'sharding keeps entries on the "host", but {traced or "the data is traced"}, and '
                "a compiled program cannot give NumPy. Make the call outside jit and vmap."
            )


def _check_bucket_lengths(shapes: tuple[BatchShape, ...], parts: int) -> None:
    for shape in shapes:
        for fields in shape.lengths:
            for _, length in fields:
                check_axis("Axis 1 of a bucket", length, parts)


def _is_resident(source: Source, name: str, layout: Layout, traced: str | None) -> bool:
    array = _main_array(source)
    if layout.lead is None or is_traced(source) or same_place(array.sharding, layout.lead):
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
