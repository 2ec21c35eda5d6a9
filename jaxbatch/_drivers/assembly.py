"""The second and third stages: from row numbers to a finished batch on its devices.

A leaf is *resident* if it is already on the devices that build the batch. Its rows are gathered in
the same program that masks, transforms and shards them. Any other leaf is *staged*: its rows are
gathered where it is, on the host or on other devices, and sent to that program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _dtypes, _rng
from jaxbatch._arrays import Array, PyTree, is_compiling, is_traced
from jaxbatch._drivers.schedule import Block, Form, Schedule
from jaxbatch._masked import Masked, restrict
from jaxbatch._placement.layout import Layout, along, devices_of, layout_of, replicated, same_place
from jaxbatch._placement.transfer import constrain, own_context, put, send
from jaxbatch._rng import Rng
from jaxbatch._sources.base import Source
from jaxbatch._sources.dataset import Dataset, rebuild, take_rows

Transform: TypeAlias = Callable[[Any, PyTree], PyTree]


class Draw(NamedTuple):
    """What changes from one batch to the next. Whatever the program has no use for is `None`."""

    step: Array | None
    rows: Array | None
    mask: Array | None
    staged: dict[int, PyTree]


class Fixed(NamedTuple):
    """What all batches share. It is always an argument of a program, and never a constant."""

    resident: dict[int, Source]
    rng: Rng | None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The static part of making a batch."""

    structure: Any
    form: Form
    transform: Transform | None
    layout: Layout


@functools.partial(jax.jit, static_argnums=0)
def assemble(recipe: Recipe, fixed: Fixed, draw: Draw) -> PyTree:
    """One batch. Every driver makes its batches with this function."""
    layout, own = recipe.layout, recipe.layout.own(recipe.form.size)

    def spread(tree: PyTree) -> PyTree:
        lead = layout.lead
        return tree if lead is None else jax.tree.map(lambda x: constrain(x, lead), tree)

    rows, mask = spread(jax.tree.map(lambda x: x[own], (draw.rows, draw.mask)))
    leaves = spread(draw.staged)
    for i, source in fixed.resident.items():
        leaves[i] = take_rows(source, rows, recipe.form.length(i))
    batch = rebuild(recipe.structure, [leaves[i] for i in sorted(leaves)], mask)

    if recipe.transform is not None:
        keys = None
        if fixed.rng is not None and fixed.rng.keyed:
            slots = spread(jnp.arange(own.start, own.stop, dtype=np.uint32))
            keys = _rng.jax_keys(fixed.rng.fold(draw.step).fold(slots))
        batch = jax.vmap(recipe.transform)(keys, spread(batch if mask is None else batch.data))
        if not jax.tree.leaves(batch):
            raise TypeError(f"transform must return the example, but returned {batch!r}.")
        if mask is not None:
            batch = Masked(restrict(spread(batch), mask), mask)

    if not layout.shardings:
        return batch
    batch = layout.arrange(batch)
    return jax.tree.map(constrain, batch, reachable(layout, layout.targets(batch)))


def reachable(layout: Layout, targets: PyTree) -> PyTree:
    """One program has one set of devices. Leaves for other devices are moved after it."""
    lead = layout.lead
    assert lead is not None
    return jax.tree.map(lambda s: s if same_place(s, lead) else replicated(lead), targets)


class Assembler:
    """Decides which leaves are resident, stages the others, and launches the programs."""

    def __init__(
        self,
        dataset: Dataset,
        sharding: Any,
        transform: Transform | None = None,
        key: Rng | None = None,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of (key, example), got {transform!r}.")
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
        self._programs: dict[tuple[Form, int, int], Callable[..., list[PyTree]]] = {}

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
        draw = self.stacked_draw(block, self.read(block))
        if is_traced(self.fixed, draw) or is_compiling():
            return _stack(recipe, self.fixed, draw, axes)
        with own_context():
            return self._launch(block.form, [draw], axes)[0]

    def separate(self, block: Block, read: dict[int, PyTree]) -> list[PyTree]:
        """The batches of a block as a list, from one dispatch."""
        count, layout = len(block.steps), self.layout
        leaves, structure = jax.tree.flatten(read)
        staged = [jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(count)]
        masks = [None] * count if block.mask is None else block.mask
        with own_context():
            if self.elsewhere:
                gathered = self._gather_elsewhere(block.form, list(block.rows))
                staged = [
                    part | {j: x[i] for j, x in gathered.items()} for i, part in enumerate(staged)
                ]
            if self.elsewhere or (layout.lead is not None and jax.process_count() > 1):
                staged = jax.tree.map(lambda x: send(x, layout, block.form.size, 0), staged)
            draws = list(map(self._draw, block.steps, block.rows, masks, staged))
            return self._launch(block.form, draws, 0)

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
            assemble.eval_shape(self.recipe(form), self.fixed, draw)

    def _draw(self, step: Array, rows: Array, mask: Array, staged: dict[int, PyTree]) -> Draw:
        fixed = self.fixed
        return Draw(step if fixed.rng else None, rows if fixed.resident else None, mask, staged)

    def _gather_elsewhere(self, form: Form, rows: PyTree) -> dict[int, PyTree]:
        rows = jax.tree.map(lambda x: x[..., self.layout.local(form.size)], rows)
        return {i: gather(x, rows, length=form.length(i)) for i, x in self.elsewhere.items()}

    def _launch(self, form: Form, draws: list[Draw], axes: int) -> list[PyTree]:
        key = form, len(draws), axes
        if key not in self._programs:
            leaves, structure = jax.tree.flatten(self._targets(form, draws[0], axes))
            self._programs[key] = _program(self.recipe(form), len(draws), axes, structure, *leaves)
        return self._programs[key](self.fixed, draws)

    def _targets(self, form: Form, draw: Draw, axes: int) -> PyTree:
        if not self.layout.shardings:
            return None
        return self.layout.targets(
            _stack.eval_shape(self.recipe(form), self.fixed, draw, axes), axes
        )


@functools.partial(jax.jit, static_argnames="length")
def gather(source: Source, rows: PyTree, *, length: int | None) -> PyTree:
    """Rows of a device leaf, on its own devices."""
    return jax.tree.map(lambda x: take_rows(source, x, length), rows)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _stack(recipe: Recipe, fixed: Fixed, draw: Draw, axes: int) -> PyTree:
    function: Callable[[Draw], PyTree] = functools.partial(assemble, recipe, fixed)
    for _ in range(axes):
        function = jax.vmap(function)
    return function(draw)


@functools.lru_cache(maxsize=256)
def _program(
    recipe: Recipe, count: int, axes: int, structure: Any, *shardings: Any
) -> Callable[..., list[PyTree]]:
    """Makes `count` draws into batches, with exactly the shardings that the user gave."""
    layout, targets = recipe.layout, [jax.tree.unflatten(structure, shardings)] * count

    def batches(fixed: Fixed, draws: list[Draw]) -> list[PyTree]:
        return [_stack(recipe, fixed, draw, axes) for draw in draws]

    if layout.lead is None:
        return jax.jit(batches)
    outputs = reachable(layout, targets) if shardings else None
    # With this, NumPy arguments go straight to their devices, far quicker than by device_put.
    inputs = None, [Draw(None, None, None, along(layout.lead, axes))] * count  # type: ignore[arg-type]
    program = jax.jit(batches, in_shardings=inputs, out_shardings=outputs)
    if outputs in (None, targets):
        return program
    return lambda *args: jax.tree.map(put, program(*args), targets)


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
