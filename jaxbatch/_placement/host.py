"""The entries of a batch that `"host"` in `sharding=` keeps off the devices.

They are taken out of the batch, the rest is built as any batch is, and they are put back. A dict,
list or tuple loses such an entry in between. Any other node, such as a dataclass, holds `None`.

`"process"` is `"host"` for a whole batch, of which each process gets only its share.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked, is_masked

HOST = "host"
PROCESS = "process"


def is_host(sharding: Any) -> bool:
    return isinstance(sharding, str) and sharding in (HOST, PROCESS)


def is_process(sharding: Any) -> bool:
    return isinstance(sharding, str) and sharding == PROCESS


def check_process_is_alone(sharding: PyTree) -> None:
    if not is_process(sharding) and any(map(is_process, jax.tree.leaves(sharding))):
        raise ValueError(
            f'sharding is {sharding!r:.80}, but "process" stands for the whole batch. Pass '
            'sharding="process" by itself, or give the entries that stay NumPy "host".'
        )


def has_host(prefix: PyTree) -> bool:
    return any(map(is_host, jax.tree.leaves(prefix)))


def is_all_host(prefix: PyTree) -> bool:
    return has_host(prefix) and all(map(is_host, jax.tree.leaves(prefix, lambda x: x is None)))


def take_out(
    prefix: PyTree, tree: PyTree, name: str, visit: Callable[[Any, PyTree], None] | None = None
) -> PyTree:
    """Return `tree` without the entries that `prefix` keeps on the host, or `None` if all are.

    With `visit`, the leaves of `tree` stand for trees that have not been read yet. It is called
    with each leaf that has something on the host, and with the part of the prefix for that leaf.
    """
    if not has_host(prefix):
        return tree
    prefix = _for_data(prefix)
    if is_host(prefix) or (visit and jax.tree_util.all_leaves([tree])):
        if visit:
            jax.tree.map(lambda leaf: visit(leaf, prefix), tree)
        return None if is_all_host(prefix) else tree
    if is_masked(tree):
        data = take_out(prefix, tree.data, name, visit)
        if is_all_host(prefix):
            return take_out(HOST, tree.mask, name, visit)
        return Masked(data, tree.mask)

    wanted = _entries(prefix)
    entries = _entries(tree)
    is_missing = any(has_host(part) and key not in entries for key, part in wanted.items())
    is_unnamed = is_all_host(prefix) and len(entries) > len(wanted)
    if type(prefix) is not type(tree) or is_missing or is_unnamed:
        raise ValueError(
            f"sharding has {_outline(prefix)} where {name} has {_outline(tree)}, so it is not a "
            'prefix. Give each entry "host", a sharding or None. An entry for the host has to be '
            "in the data: it cannot come from transform."
        )
    rest = {key: take_out(wanted.get(key), x, f"{name}{key}", visit) for key, x in entries.items()}
    if is_all_host(prefix):
        return None
    gone = [key for key, part in wanted.items() if is_all_host(part)]
    return _rebuilt(tree, rest, without=gone)


def put_back(prefix: PyTree, whole: PyTree, rest: PyTree, name: str = "the batch") -> PyTree:
    """Return `rest` with the entries of `whole` that `take_out` took out."""
    if is_all_host(prefix):
        return whole
    if not has_host(prefix):
        return rest
    if is_masked(rest):
        return Masked(put_back(prefix, whole, rest.data, name), rest.mask)
    prefix = _for_data(prefix)
    while is_masked(whole):
        whole = whole.data

    wanted = _entries(prefix)
    given = _entries(whole)
    gone = [key for key, part in wanted.items() if is_all_host(part)]
    expected = _rebuilt(prefix, wanted, without=gone)
    if _outline(rest) != _outline(expected):
        raise ValueError(
            f'Without its "host" entries, sharding has {_outline(expected)} where {name} has '
            f"{_outline(rest)}, so it is not a prefix. Give each entry a sharding or None, "
            "those that a transform adds too. It neither gets nor returns the entries for the host."
        )
    left = [key for key in wanted if key not in gone or not _can_shrink(prefix)]
    others = dict(zip(left, _entries(rest).values(), strict=True))
    entries = {
        key: put_back(part, given.get(key), others.get(key), f"{name}{key}")
        for key, part in wanted.items()
    }
    return _rebuilt(prefix, entries, without=[])


def _for_data(prefix: PyTree) -> PyTree:
    """A prefix may spell out a `Masked`, or describe only its data."""
    while is_masked(prefix):
        if is_host(prefix.mask) != is_all_host(prefix.data):
            raise ValueError(
                f"sharding has {prefix}, but a mask is on the host only if all of its data is. "
                "Give the sharding of the data alone, without the Masked."
            )
        prefix = prefix.data
    return prefix


def _entries(node: PyTree) -> dict[Any, PyTree]:
    """Return the children of one node, by their keys. A leaf has none."""
    children = jax.tree.leaves_with_path(node, lambda x: x is not node)
    return {path[0]: child for path, child in children if path}


def _outline(node: PyTree) -> str:
    """Return one node as text, with a `*` for each child."""
    return str(jax.tree.structure(node, lambda x: x is not node)).removeprefix("PyTreeDef")[1:-1]


def _can_shrink(node: PyTree) -> bool:
    return type(node) in (dict, list, tuple)


def _rebuilt(node: PyTree, entries: dict[Any, PyTree], without: list[Any]) -> PyTree:
    if not _can_shrink(node):
        children = [None if key in without else x for key, x in entries.items()]
        return jax.tree.unflatten(jax.tree.structure(node, lambda x: x is not node), children)
    kept = {key: x for key, x in entries.items() if key not in without}
    if type(node) is dict:
        return {key.key: x for key, x in kept.items()}
    return type(node)(kept.values())
