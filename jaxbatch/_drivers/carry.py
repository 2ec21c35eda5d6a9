"""Carries and `args` as plain pytrees of arrays, whatever models and settings they hold."""

import dataclasses
import sys
from collections.abc import Collection
from typing import Any, TypeAlias

import jax

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.extras import is_instance
from jaxbatch._running.fingerprint import fingerprint


class SettingsChanged(Exception):
    """The step gave new values to settings, which therefore have to be arrays."""


class _Setting:
    """A leaf that stays as it is. Programs are cached by it, whether or not it has a hash."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # The user may change an object between calls, or what a function closes over.
        self._fingerprint = fingerprint("setting", value, lasting=False)

    def holds(self, value: Any) -> bool:
        if self.value is value:
            return True
        kind = type(self.value)
        if kind is not type(value) or kind.__hash__ is None:
            return False
        return bool(self.value == value)

    def __eq__(self, other: Any) -> bool:
        return self.holds(other.value) and self._fingerprint.parts == other._fingerprint.parts

    def __hash__(self) -> int:
        return hash(type(self.value))


_Settings: TypeAlias = tuple[tuple[int, _Setting], ...]


@dataclasses.dataclass(frozen=True)
class _Outline:
    structure: Any
    settings: _Settings
    objects: tuple[int, ...]
    """Like the settings, NNX objects are known by their positions among the leaves."""
    graph: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Frozen:
    arrays: list[Any]
    state: Any
    outline: _Outline = dataclasses.field(metadata={"static": True})


def _is_nnx(node: Any) -> bool:
    """Return whether it has to be split. `hijax` variables are leaves that JAX can carry."""
    if not is_instance(node, "flax.nnx", "Pytree", "Variable"):
        return False
    return not any(is_instance(leaf, "flax.nnx", "Variable") for leaf in jax.tree.leaves(node))


def freeze(tree: PyTree, replaced: Collection[int] = ()) -> PyTree:
    """Return `tree` with only arrays as leaves. Numbers at the positions `replaced` are arrays."""
    leaves, structure = jax.tree.flatten(tree, _is_nnx)
    in_module = []
    for node in jax.tree.leaves(tree, lambda x: _is_nnx(x) or is_instance(x, "equinox", "Module")):
        in_module += [is_instance(node, "equinox", "Module")] * len(jax.tree.leaves(node, _is_nnx))
    settings = []
    for i, leaf in enumerate(leaves):
        is_module_number = in_module[i] and _is_number(leaf) and i not in replaced
        if is_module_number or not (_is_nnx(leaf) or _can_be_array(leaf)):
            settings.append((i, _Setting(leaf)))
    return _freeze(tree, leaves, structure, tuple(settings))


def refreeze(tree: PyTree, before: PyTree) -> PyTree:
    """Freeze the carry that a step returned when it was given `thaw(before)`."""
    leaves, structure = jax.tree.flatten(tree, _is_nnx)
    if not isinstance(before, _Frozen):
        return _freeze(tree, leaves, structure, ())
    if structure != before.outline.structure:
        raise TypeError(
            f"f must return a carry of the structure that it got, {before.outline.structure}; but "
            f"it returned {structure}."
        )
    changed = [(i, was.value) for i, was in before.outline.settings if not was.holds(leaves[i])]
    for i, was in changed:
        if not _is_number(was):
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(tree, _is_nnx)[i][0])
            raise TypeError(
                f"f changed carry{path} from {was!r:.60} to {leaves[i]!r:.60}, but only arrays and "
                "numbers can change between steps. Return it as it was."
            )
    if changed:
        raise SettingsChanged(*(i for i, _ in changed))
    return _freeze(tree, leaves, structure, before.outline.settings)


def numeric_settings(frozen: PyTree) -> list[int]:
    if not isinstance(frozen, _Frozen):
        return []
    return [i for i, setting in frozen.outline.settings if _is_number(setting.value)]


def thaw(frozen: PyTree) -> PyTree:
    if not isinstance(frozen, _Frozen):
        return frozen
    outline = frozen.outline
    others = {i: setting.value for i, setting in outline.settings}
    if outline.objects:
        objects = sys.modules["flax.nnx"].merge(outline.graph, frozen.state, copy=True)
        others |= zip(outline.objects, objects, strict=True)
    arrays = iter(frozen.arrays)
    leaves = []
    for i in range(outline.structure.num_leaves):
        leaves.append(others[i] if i in others else next(arrays))
    return outline.structure.unflatten(leaves)


def keep_weak_types(new: PyTree, old: PyTree) -> PyTree:
    """Scalars that began as Python numbers stay weakly typed, or the next call compiles again."""

    def restore(after: jax.Array, before: jax.Array) -> jax.Array:
        was = jax.typeof(before)
        is_scalar = isinstance(was, jax.core.ShapedArray) and not was.shape
        if is_scalar and was.weak_type and was.dtype == after.dtype:
            return jax.lax.full_like(before, after)
        return after

    return jax.tree.map(restore, new, old)


def _freeze(tree: PyTree, leaves: list[Any], structure: Any, settings: _Settings) -> PyTree:
    objects = tuple(i for i, leaf in enumerate(leaves) if _is_nnx(leaf))
    if not (objects or settings):
        return tree
    graph = state = None
    if objects:  # split in one go, so that weights stay tied within and between them
        graph, state = sys.modules["flax.nnx"].split([leaves[i] for i in objects])
    others = {*objects, *dict(settings)}
    outline = _Outline(structure, settings, objects, graph)
    return _Frozen([leaf for i, leaf in enumerate(leaves) if i not in others], state, outline)


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, complex)


def _can_be_array(leaf: Any) -> bool:
    try:
        jax.typeof(leaf)
    except TypeError:
        return False
    return True
