"""What a `sharding=` argument means for a batch."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxbatch._core.arrays import Array, PyTree, round_up
from jaxbatch._core.masked import Masked, is_masked
from jaxbatch._placement.host import is_host


@dataclasses.dataclass(frozen=True, init=False)
class PerDevice:
    """The layout of `pmap`: leaves of shape `(devices, batch / devices, ...)`, a row per device.

    With several processes, the batch is divided among them, and each gets the rows of its own
    devices.

    Args:
        devices: The devices, in the order that `pmap` uses; all of them by default.

    Examples:
        >>> jb.shard(np.arange(8), jb.PerDevice(jax.devices()[:2])).shape
        (2, 4)
    """

    devices: tuple[Any, ...] | None

    def __init__(self, devices: Iterable[Any] | None = None) -> None:
        object.__setattr__(self, "devices", None if devices is None else _checked_devices(devices))


class PerLocalDevice(PerDevice):
    """`PerDevice` for a batch that belongs to this process alone."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """A checked `sharding=` argument. It is hashable, so that it can be static in a program."""

    structure: Any = jax.tree.structure(None)  # noqa: RUF009
    shardings: tuple[Sharding | None, ...] = ()
    lead: Sharding | None = None
    """The devices that build the batch, and how they divide its slots."""
    per_device: bool = False
    share: tuple[int, int] = (0, 1)
    """Under `PerDevice` or `"process"`: which of how many equal shares this process gets."""
    devices: tuple[Any, ...] = ()
    """Every device that gets some of the batch, in any process."""

    @functools.cached_property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def is_shared_out(self) -> bool:
        """Whether each process gets its own share as a batch, and not a part of a global array."""
        return self.share[1] > 1

    @functools.cached_property
    def parts(self) -> int:
        """Into how many parts the devices that build the batch divide its slots."""
        return 1 if self.lead is None else count_parts(self.lead, 0)

    @functools.cached_property
    def local_parts(self) -> int:
        """How many of those parts are on this process's devices."""
        if self.lead is None or self.lead.is_fully_addressable:
            return self.parts
        return len(_local_slots(self.lead, self.parts))

    def check_size(self, size: int, fix: str = "") -> None:
        """Raise if a batch of `size` does not divide among the devices or the processes."""
        _, shares = self.share
        for sharding in filter(None, self.shardings):
            _check_divides(size, count_parts(sharding, 0) * shares, "devices", fix)
        _check_divides(size, shares, "processes", fix)

    def own(self, size: int) -> slice:
        """Return the slots that this process's batch is made of."""
        index, count = self.share
        return slice(index * size // count, (index + 1) * size // count)

    def local(self, size: int) -> slice | np.ndarray:
        """Return the slots that this process's devices hold, which are all that it has to read."""
        if self.lead is None or self.lead.is_fully_addressable:
            return self.own(size)
        return _local_slots(self.lead, size)

    def arrange(self, batch: PyTree) -> PyTree:
        """Give a process's own slots the shape that the user asked for."""
        if not self.per_device:
            return batch
        assert self.lead is not None
        count = self.lead.num_devices
        return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)

    def targets(self, batch: PyTree, axis: int = 0) -> PyTree:
        """Return the sharding of each leaf of an arranged batch, whose slots lie along `axis`."""
        prefix = jax.tree.unflatten(self.structure, [s or self.lead for s in self.shardings])
        try:
            full = jax.tree.broadcast(_with_masks(prefix, batch, self.lead), batch)
        except ValueError as error:
            raise ValueError(
                f"sharding has the structure {self.structure}, which is not a prefix of the "
                f"batch's, {jax.tree.structure(batch)}. Give a sharding per entry, or one for "
                "all. To divide a batch among devices, that is a NamedSharding or PerDevice."
            ) from error
        return jax.tree.map_with_path(functools.partial(_fit, axis=axis), batch, full)

    def reachable(self, targets: PyTree) -> PyTree:
        """One program has one set of devices. Leaves for other devices are moved after it."""
        lead = self.lead
        assert lead is not None
        return jax.tree.map(lambda s: s if same_place(s, lead) else replicated(lead), targets)


# Older JAX has only the class.
_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


def layout_of(sharding: Any) -> Layout:
    if sharding is None:
        return Layout()
    if isinstance(sharding, PerDevice):
        return _per_device_layout(sharding)
    leaves, structure = jax.tree.flatten(sharding, lambda x: x is None)
    shardings = tuple(map(_as_sharding, leaves))
    given = [s for s in shardings if s is not None]
    if not given:
        return Layout()
    lead = max(given, key=lambda s: (s.num_devices, count_parts(s, 0)))
    if isinstance(lead, NamedSharding):
        lead = NamedSharding(lead.mesh, PartitionSpec(*lead.spec[:1]))
    return Layout(structure, shardings, lead, devices=devices_of(lead))


def process_layout() -> Layout:
    """Return the layout of `sharding="process"`, under which no device gets anything."""
    if jax.process_count() == 1:
        return Layout()
    return Layout(share=(jax.process_index(), jax.process_count()), devices=tuple(jax.devices()))


def _checked_devices(devices: Any) -> tuple[Any, ...]:
    listed = tuple(devices) if isinstance(devices, Iterable) else (None,)
    if not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(
            f"devices must be a list of devices, like jax.devices()[:2]; got {devices!r}."
        )
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"devices must list at least one device, each once; got {listed}.")
    return listed


def _check_divides(size: int, parts: int, among: str, fix: str) -> None:
    if size % parts == 0:
        return
    lower = size // parts * parts
    nearest = f"{lower} or {lower + parts}" if lower else f"{parts}"
    raise ValueError(
        f"A batch of {size} does not divide among {parts} {among}. "
        f"A size of {nearest} does. {fix}".strip()
    )


def _as_sharding(leaf: Any) -> Sharding | None:
    if isinstance(leaf, jax.Device):
        return _on_one_device(leaf)
    if leaf is None or isinstance(leaf, Sharding):
        return leaf
    if is_host(leaf):
        raise TypeError(
            f'Only Loader, batch_at, epoch_batches and take can keep an entry on the "{leaf}". '
            "Here everything goes to a device, so leave that entry out, or use a Loader."
        )
    fix = ""
    if isinstance(leaf, Mesh | PartitionSpec):
        fix = ' Pass NamedSharding(mesh, PartitionSpec("your_batch_axis")).'
    elif leaf is PerDevice or isinstance(leaf, PerDevice):
        fix = " Pass PerDevice() itself, for the whole batch."
    raise TypeError(
        'sharding must be a device, a Sharding, "host", a pytree of those, "process" or '
        f"PerDevice(); got {leaf!r}.{fix}"
    )


@functools.lru_cache(maxsize=16)
def _per_device_layout(wanted: PerDevice) -> Layout:
    me = jax.process_index()
    alone = isinstance(wanted, PerLocalDevice)
    devices = wanted.devices or tuple(jax.local_devices() if alone else jax.devices())
    local = [device for device in devices if device.process_index == me]
    processes = sorted({device.process_index for device in devices})
    if not local or len(local) * len(processes) != len(devices):
        raise ValueError(f"PerDevice needs as many devices from each process, got {devices}.")
    if processes == [me] and jax.process_count() > 1 and not alone:
        # Each process has named its own devices. They still must not all get the same rows.
        processes = list(range(jax.process_count()))
        devices = tuple(jax.devices())
    lead = NamedSharding(Mesh(np.array(local), ("devices",)), PartitionSpec("devices"))
    share = (processes.index(me), len(processes))
    return Layout(jax.tree.structure(0), (lead,), lead, True, share, devices)


def devices_of(sharding: Sharding) -> tuple[Any, ...]:
    return tuple(sorted(sharding.device_set, key=lambda device: device.id))


def same_place(a: Sharding, b: Sharding) -> bool:
    """Return whether arrays with these shardings can meet in one program without being moved."""
    if isinstance(a, NamedSharding) and isinstance(b, NamedSharding):
        return a.mesh == b.mesh
    return a.device_set == b.device_set


def replicated(sharding: Sharding) -> Sharding:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def along(sharding: Sharding, axis: int) -> Sharding:
    """Return `sharding` for an array with `axis` more axes in front."""
    if not axis or not isinstance(sharding, NamedSharding):
        return sharding
    return sharding.update(spec=PartitionSpec(*[None] * axis, *sharding.spec))


def count_parts(sharding: Sharding, axis: int) -> int:
    """Return into how many parts `sharding` cuts an axis."""
    if not isinstance(sharding, NamedSharding):
        return 1
    names = jax.tree.leaves(tuple(sharding.spec)[axis : axis + 1])
    return math.prod(sharding.mesh.shape.get(name, 1) for name in names)


def _with_masks(prefix: PyTree, batch: PyTree, lead: Sharding | None) -> PyTree:
    """A prefix may describe only the data of a `Masked`. The mask then goes where `lead` says."""
    if isinstance(prefix, Sharding):
        return prefix
    if is_masked(batch) and not is_masked(prefix):
        return Masked._make([_with_masks(prefix, batch.data, lead), lead])
    entry = functools.partial(_with_masks, lead=lead)
    return jax.tree.map(entry, prefix, batch, is_leaf=lambda x: x is not prefix)


def _fit(path: Any, leaf: Array, sharding: Sharding, axis: int) -> Sharding:
    """Leave out the axes that a leaf does not have, as a label beside an image does not."""
    sharding = along(sharding, axis)
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > leaf.ndim:
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: leaf.ndim]))
    for i, size in enumerate(leaf.shape):
        check_axis(f"Axis {i} of batch{jax.tree_util.keystr(path)}", size, count_parts(sharding, i))
    return sharding


def check_axis(name: str, size: int, parts: int) -> None:
    if size % parts:
        raise ValueError(
            f"{name} has size {size}, which does not divide among {parts} devices. Pad it to "
            f"{round_up(size, parts)}, as Buckets(length_multiple_of={parts}) does for "
            "sequences, or give this leaf its own sharding."
        )


@functools.lru_cache(maxsize=64)
def _local_slots(sharding: Sharding, size: int) -> np.ndarray:
    held = np.zeros(size, bool)
    for index in sharding.addressable_devices_indices_map((size,)).values():
        held[index] = True
    return np.flatnonzero(held)
