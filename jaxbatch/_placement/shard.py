"""Moving arrays to their shardings, inside a program and outside one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, PyTree, is_compiling, is_traced
from jaxbatch._placement.layout import Layout, along, layout_of, replicated

_IS_OLDER = jax.__version_info__ < (0, 10)


def shard(batch: PyTree, sharding: Any) -> PyTree:
    """Place a batch on devices. It also works under `jit`.

    Args:
        batch: The whole batch. With several processes each passes the same one, and transfers
            only its own devices' part.
        sharding: `None` for the default device, a device, a `Sharding`, a pytree prefix of those,
            or `PerDevice()`. Axes of a `PartitionSpec` that a leaf does not have are left out.

    Examples:
        >>> mesh = jax.make_mesh((2,), ("data",))
        >>> batch = jb.shard({"x": np.ones((8, 3))}, jax.NamedSharding(mesh, jax.P("data")))
        >>> batch["x"].addressable_shards[0].data.shape
        (4, 3)
    """
    return place(detach(batch, dtypes.x64_enabled()), layout_of(sharding))


def unshard(batch: PyTree) -> PyTree:
    """Undo `PerDevice`, by merging the first two axes of every leaf.

    Examples:
        >>> jb.unshard(np.ones((2, 4, 3))).shape
        (8, 3)
    """

    def merge(path: Any, leaf: Array) -> Array:
        if np.ndim(leaf) < 2:
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but unshard needs "
                "(devices, batch / devices, ...). Only PerDevice batches have to be unsharded."
            )
        return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])

    return jax.tree.map_with_path(merge, batch)


def detach(batch: PyTree, x64: bool) -> PyTree:
    """Copy host leaves, since a device may share their memory and the user may fill it again."""

    def copy(path: Any, leaf: Any) -> Array:
        if isinstance(leaf, jax.Array):
            return leaf
        name = f"batch{jax.tree_util.keystr(path)}"
        array = dtypes.to_numpy(leaf, name, x64)
        narrowed = dtypes.narrow(array, name, x64)
        if narrowed is array:
            return array.copy()
        return narrowed

    return jax.tree.map_with_path(copy, batch)


def place(batch: PyTree, layout: Layout) -> PyTree:
    """Do what `shard` does, for a batch that nobody else will write to."""
    if layout.lead is None:
        return jax.device_put(batch)
    if layout.per_device:
        for path, leaf in jax.tree.leaves_with_path(batch):
            name = f"batch{jax.tree_util.keystr(path)}"
            if not leaf.ndim:
                raise ValueError(
                    f"{name} is a scalar, which PerDevice cannot divide. Leave it out."
                )
            layout.check_size(len(leaf), f"The leaf is {name}.")
        batch = layout.arrange(jax.tree.map(lambda x: x[layout.own(len(x))], batch))
    elif jax.tree.leaves(batch) and len(layout.shardings) == 1:
        layout.check_size(next((len(x) for x in jax.tree.leaves(batch) if x.ndim), 0))
    return jax.tree.map(put, batch, layout.targets(batch))


def put(array: Array, sharding: Sharding) -> Array:
    """Place a whole array, of which each process transfers only its own devices' part."""
    if is_traced(array):
        return constrain(array, sharding)
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    # device_put would make the processes compare their copies.
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def send_rows(local: Array, layout: Layout, size: int, axis: int) -> Array:
    """Build an array of `size` slots along `axis` from those that this process has read."""
    if layout.lead is None:
        return jax.device_put(local)
    sharding = along(layout.lead, axis)
    if sharding.is_fully_addressable:
        return put(local, sharding)
    slots: Any = layout.local(size)

    def piece(index: Any) -> Array:
        start, stop, _ = index[axis].indices(size)
        first = int(np.searchsorted(slots, start))
        return local[(slice(None),) * axis + (slice(first, first + stop - start),)]

    shape = (*local.shape[:axis], size, *local.shape[axis + 1 :])
    return jax.make_array_from_callback(shape, sharding, piece)


def send_to_all(tree: PyTree, layout: Layout) -> PyTree:
    """Give each device that builds the batch a whole copy of some small arrays."""
    if layout.lead is None:
        return jax.device_put(tree)
    everywhere = replicated(layout.lead)
    return jax.tree.map(lambda array: put(array, everywhere), tree)


def reshape_rows(array: Array, shape: tuple[int, ...], rows: Sharding | None) -> Array:
    """Reshape a traced array whose first axis is sharded as `rows`, both before and after."""
    if not isinstance(rows, NamedSharding) or not rows.mesh.explicit_axes:
        return array.reshape(shape)
    return jax.lax.reshape(array, shape, out_sharding=_only(rows, rows.mesh.explicit_axes))


def constrain(array: Array, sharding: Sharding) -> Array:
    """Shard a traced array. Explicit axes are set by `reshard`, and Auto axes by a constraint."""
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(array, sharding)
    mesh = sharding.mesh
    if mesh.explicit_axes:
        if jax.typeof(array).sharding.mesh.empty:
            array = jax.device_put(array, replicated(sharding))
        array = jax.sharding.reshard(array, _only(sharding, mesh.explicit_axes))
    if mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, _only(sharding, mesh.auto_axes))
    return array


def map_rows(function: Callable[..., Any], rows: Sharding | None, *arguments: Any) -> Any:
    """Map the user's function over arguments that are sharded as `rows`.

    On Explicit axes, JAX cannot map much ordinary code, such as appending a constant, and on Auto
    axes it can. But code that uses arrays of the Explicit mesh works only on that. So a function
    that cannot be traced as the axes are is traced again with Auto ones.
    """
    mapped = jax.vmap(function)
    if not isinstance(rows, NamedSharding) or not rows.mesh.explicit_axes:
        return mapped(*arguments)
    axes = rows.mesh.explicit_axes
    try:
        return mapped(*arguments)
    except Exception:
        on_auto = jax.sharding.auto_axes(mapped, axes=axes, out_sharding=_only(rows, axes).spec)
        with jax.sharding.use_abstract_mesh(rows.mesh.abstract_mesh):
            return on_auto(*arguments)


def _only(sharding: NamedSharding, axes: Any) -> NamedSharding:
    """Return `sharding` with only these axes of its mesh."""
    kept = []
    for entry in sharding.spec:
        names = tuple(name for name in jax.tree.leaves(entry) if name in axes)
        kept.append(names or None)
    return sharding.update(spec=PartitionSpec(*kept))


@contextlib.contextmanager
def our_launches() -> Iterator[None]:
    """Lift the user's transfer guard and mesh: our transfers are meant, and our devices given."""
    mesh = jax.sharding.get_abstract_mesh()
    with jax.transfer_guard("allow"):
        if mesh.empty or mesh.manual_axes or is_compiling():
            yield
            return
        with jax.set_mesh(_no_mesh()):
            yield


@contextlib.contextmanager
def mesh_of(sharding: Sharding | None) -> Iterator[None]:
    """Set the mesh for a program with the user's code, which older JAX needs on Explicit axes."""
    mesh = getattr(sharding, "mesh", None)
    if not (_IS_OLDER and mesh and mesh.explicit_axes) or is_compiling():
        yield
        return
    try:
        with jax.set_mesh(mesh):
            yield
    except ValueError as error:
        if mesh.auto_axes and "not found in mesh" in str(error):
            error.add_note(
                "A random transform on a mesh with both Explicit and Auto axes needs JAX 0.10 or "
                "newer. Upgrade, or give all the axes one type."
            )
        raise


def _no_mesh() -> Any:
    return jax.sharding.Mesh(np.empty((), object), ()) if _IS_OLDER else None
