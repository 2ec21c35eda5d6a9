"""The second and third stages: from row numbers to a finished batch on its devices.

A leaf is *resident* if it is already on the devices that build the batch. Its rows are gathered in
the same program that masks, transforms and shards them. Any other leaf is *staged*: its rows are
gathered where it is, on the host or on other devices, and sent to that program.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbatch import _checks, _dtypes, _rng
from jaxbatch._arrays import Array, PyTree, is_compiling, is_traced
from jaxbatch._drivers import programs
from jaxbatch._drivers.programs import Draw, Fixed, Recipe, Transform, gather
from jaxbatch._drivers.schedule import Block, Form, Schedule
from jaxbatch._placement.layout import Layout, devices_of, layout_of, replicated, same_place
from jaxbatch._placement.transfer import own_context, send
from jaxbatch._rng import Rng
from jaxbatch._sources.base import Source
from jaxbatch._sources.dataset import Dataset, rebuild, take_rows

_LARGE_BATCH_BYTES = 2**21


class Assembler:
    """Decides which leaves are resident, stages the others, and launches the programs."""

    def __init__(
        self,
        dataset: Dataset,
        sharding: Any,
        transform: Transform | None = None,
        key: Rng | None = None,
    ) -> None:
        if transform is not None:
            _checks.function("transform", transform, "key", "example")
        self.dataset, self.transform = dataset, transform
        self.layout = _with_home(layout_of(sharding), dataset)
        self.host: dict[int, Source] = {}
        self.elsewhere: dict[int, Source] = {}
        resident = {}
        for i, source in enumerate(dataset.sources):
            if not source.on_device:
                self.host[i] = source
            elif self._is_resident(source, dataset.names[i]):
                resident[i] = source
            else:
                self.elsewhere[i] = source
        self.fixed = Fixed(resident, key.fold(_rng.TRANSFORM) if key and transform else None)
        self._x64 = _dtypes.x64_enabled()
        self._is_local = self.layout.lead is None or jax.process_count() == 1
        self._programs: dict[tuple[Form, int, int | None], Callable[..., PyTree]] = {}

    def _is_resident(self, source: Source, name: str) -> bool:
        array, lead = _main_array(source), self.layout.lead
        if lead is None or is_traced(source) or same_place(array.sharding, lead):
            return True
        if not array.is_fully_addressable:
            raise ValueError(
                f"{name} is spread over several processes as {array.sharding}, so its batches have "
                "to stay on that mesh. Pass a NamedSharding on it, or keep the data on the host."
            )
        return False

    def make_resident(self, reason: str) -> None:
        """For programs that choose their own rows, and so cannot have any leaf staged."""
        self.dataset.require_on_device(reason)
        for i, source in self.elsewhere.items():
            if (array := _main_array(source)).committed:
                raise ValueError(
                    f"{self.dataset.names[i]} is on {array.sharding}, not on the batch's devices, "
                    f"and {reason}. Move it there first, with jaxbatch.shard_data."
                )
        self.fixed.resident.update(self.elsewhere)
        self.elsewhere = {}

    def is_all_on_one_device(self) -> bool:
        return not (self.host or self.elsewhere) and len(self.layout.devices) <= 1

    def check_sizes(self, schedule: Schedule) -> None:
        for i, form in enumerate(schedule.forms):
            if i and getattr(schedule.sampler, "remainder", None) == "keep":
                fix = 'It is a short batch of remainder="keep": pass remainder="pad".'
            elif len(schedule.forms) > 1 or schedule.sampler.masked:
                fix = "Buckets, Ramp and Poisson round their sizes with multiple_of=."
            else:
                fix = ""
            self.layout.check_size(form.size, fix)

    def recipe(self, form: Form) -> Recipe:
        return Recipe(self.dataset.structure, form, self.transform, self.layout)

    def row_bytes(self) -> int | None:
        sizes = [source.row_bytes() for source in self.dataset.sources]
        return None if None in sizes else sum(filter(None, sizes))

    def read(self, block: Block) -> dict[int, PyTree]:
        """This process's rows of the host leaves. It calls no JAX, so any thread can run it."""
        if not self.host:
            return {}
        rows = block.rows[..., self.layout.local(block.form.size)]
        return {
            i: self._narrow(take_rows(source, rows, block.form.length(i)), self.dataset.names[i])
            for i, source in self.host.items()
        }

    def _narrow(self, taken: PyTree, name: str) -> PyTree:
        if isinstance(taken, np.ndarray):
            return _dtypes.narrow(taken, name, self._x64)
        return jax.tree.map_with_path(
            lambda path, x: _dtypes.narrow(x, name + jax.tree_util.keystr(path), self._x64), taken
        )

    def stacked_draw(self, block: Block, read: dict[int, PyTree]) -> Draw:
        """The draws of a block, with the block's leading axes in front of every array."""
        size, axis = block.form.size, block.rows.ndim - 1
        with own_context():
            staged = read | self._gather_elsewhere(block.form, block.rows)
            staged = jax.tree.map(lambda x: send(x, self.layout, size, axis), staged)
        return self._draw(block.steps, block.rows, block.mask, staged)

    def stacked(self, block: Block) -> PyTree:
        """The batches of a block as one pytree. A block with a vector of rows is one batch."""
        recipe, axes = self.recipe(block.form), block.rows.ndim - 1
        draws = self.stacked_draw(block, self.read(block))
        if is_traced(self.fixed, draws) or is_compiling():
            return programs.stack(recipe, self.fixed, draws, axes)
        with own_context():
            return self._launch(block.form, draws, axes, None)

    def separate(self, block: Block, read: dict[int, PyTree], length: int) -> list[PyTree]:
        """The batches of a block as a list, from the one program for blocks of `length` steps."""
        count = len(block.steps)
        if length == 1 and self._is_better_sent_whole(read):
            leaves, mask = jax.tree.map(lambda x: x[0], (list(read.values()), block.mask))
            with own_context():
                return [jax.device_put(rebuild(self.dataset.structure, leaves, mask))]
        if count < length:
            filled = np.minimum(np.arange(length), count - 1)
            arrays = jax.tree.map(lambda x: x[filled] if len(x) < length else x, (block[1:], read))
            block, read = Block(block.form, *arrays[0]), arrays[1]
        if self.elsewhere or not self._is_local:
            draws = self.stacked_draw(block, read)
        else:
            draws = self._draw(block.steps, block.rows, block.mask, read)
        with own_context():
            return self._launch(block.form, draws, 1, length)[:count]

    def _is_better_sent_whole(self, read: dict[int, PyTree]) -> bool:
        """Whether a program would only copy the batch, at more cost than it saves in dispatch."""
        if self.transform or self.layout.lead or len(read) < len(self.dataset.sources):
            return False
        return sum(x.nbytes for x in jax.tree.leaves(read)) >= _LARGE_BATCH_BYTES

    def rehearse(self, form: Form, masked: bool) -> None:
        """Trace a batch without reading one, so that a wrong transform or sharding fails now."""
        if self.row_bytes() is None or not (self.transform or self.layout.shardings):
            return
        rows, no_rows = np.zeros(form.size, np.int32), np.zeros((0, form.size), np.int32)
        size = len(rows[self.layout.own(form.size)])
        with own_context():
            staged = self.read(Block(form, None, no_rows, None))
            for i, source in self.elsewhere.items():
                staged[i] = gather.eval_shape(source, no_rows, length=form.length(i))
            staged = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((size, *x.shape[2:]), x.dtype), staged
            )
            draw = self._draw(np.uint32(0), rows, rows == 0 if masked else None, staged)
            programs.assemble.eval_shape(self.recipe(form), self.fixed, draw)

    def _draw(self, step: Array, rows: Array, mask: Array, staged: dict[int, PyTree]) -> Draw:
        fixed = self.fixed
        return Draw(step if fixed.rng else None, rows if fixed.resident else None, mask, staged)

    def _gather_elsewhere(self, form: Form, rows: Array) -> dict[int, PyTree]:
        local = self.layout.local(form.size)
        return {
            i: gather(source, rows[..., local], length=form.length(i))
            for i, source in self.elsewhere.items()
        }

    def _launch(self, form: Form, draws: Draw, axes: int, count: int | None) -> PyTree:
        key = form, axes, count
        if key not in self._programs:
            recipe, targets = self.recipe(form), None
            if self.layout.shardings:
                shapes = programs.stack.eval_shape(recipe, self.fixed, draws, axes)
                if count:
                    shapes = jax.eval_shape(lambda x: jax.tree.map(lambda x: x[0], x), shapes)
                targets = self.layout.targets(shapes, 0 if count else axes)
            self._programs[key] = programs.program(recipe, axes, count, targets)
        return self._programs[key](self.fixed, draws)


def _main_array(source: Source) -> jax.Array:
    return next(x for x in jax.tree.leaves(source) if isinstance(x, jax.Array))


def _with_home(layout: Layout, dataset: Dataset) -> Layout:
    """Without a sharding, batches are built where the user put the data."""
    if layout.lead is not None or dataset.is_traced():
        return layout
    arrays = [_main_array(source) for source in dataset.sources if source.on_device]
    homes = [array.sharding for array in arrays if array.committed]
    if not homes:
        return layout
    home = max(homes, key=lambda sharding: sharding.num_devices)
    return Layout(lead=replicated(home), devices=devices_of(home))
