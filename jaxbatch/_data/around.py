"""Time steps, each with others at some offsets from it."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree, counting_within
from jaxbatch._core.masked import is_masked
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._data.labels import labels_of
from jaxbatch._reading.fetched import RecordSource
from jaxbatch._reading.index import Listed, consecutive, index_on_device
from jaxbatch._reading.source import Source
from jaxbatch._sources.gathered import Role
from jaxbatch._sources.gathered_records import gathered
from jaxbatch._sources.stencil import Offsets
from jaxbatch._sources.view import view_rows

_FEW_ALONE = 32  # up to this many, series of one step are taken to be meant


def around(
    data: Mapping[Any, PyTree],
    offsets: Mapping[Any, int | Iterable[int]],
    *,
    groups: Any = None,
    edges: Literal["drop", "repeat"] = "drop",
) -> dict[Any, PyTree]:
    """A dataset with a row for each anchor step `t`, which also holds steps before and after it.

    Nothing is copied. It is a pytree, so `jit` accepts it once `shard_data` has moved it.

    Args:
        data: A dict of time steps, laid end to end. To see one array in two ways, name it twice.
        offsets: For some of its entries, an integer, which gives the entry at `t + offset`; or a
            sequence of them, which adds an axis after the first. The other entries come at `t`.
        groups: A label for each step. A run of equal labels is a series, which no offset leaves.
            For flags that mark each episode's last step, pass `np.cumsum(done) - done`.
        edges: With `"drop"`, the anchors are the steps whose offsets all fit. With `"repeat"`,
            every step is one, and an offset that does not fit gives its series' nearest step. Each
            leaf with offsets is then a `Masked` that says which fit.

    Examples:
        >>> steps = {"x": np.arange(5), "next": np.arange(5)}
        >>> pairs = jb.around(steps, {"next": 1}, groups=[0, 0, 0, 1, 1])
        >>> pairs["x"][:], pairs["next"][:]
        (array([0, 1, 3]), array([1, 2, 4]))
        >>> jb.around(steps, {"x": [-1, 0, 1]}, edges="repeat")["x"][4]
        Masked(data=array([3, 4, 4]), mask=array([ True,  True, False]))
    """
    if not isinstance(data, Mapping):
        raise TypeError(f'data must be a dict, got a {type(data).__name__}. Pass {{"x": data}}.')
    checks.choice("edges", edges, ("drop", "repeat"))
    dataset, wanted = Dataset(dict(data), numeric=False), _checked(offsets, data)
    total, repeats = count_examples(dataset.size), edges == "repeat"
    every = [0, *(offset for each, _ in wanted.values() for offset in each)]
    back, ahead, starts = -min(every), max(every), _series(groups, total)
    if back or ahead:
        _warn_of_gaps(dataset, starts)
    anchors, bounds, size = None, None, total
    if not repeats:
        anchors, size = _anchors(starts, back, ahead)
    elif len(starts) > 2:
        bounds = np.repeat(np.c_[starts[:-1], starts[1:] - 1].astype(np.int32), np.diff(starts), 0)
    shared = Offsets(anchors, bounds, (), (), back, size, total, repeats, bool(back or ahead))
    shared_on_device = functools.cache(lambda: index_on_device(shared))

    def leaf(path: Any, name: str, source: Source, role: Role) -> Any:
        stencil = shared_on_device() if source.spec.place == "device" else shared
        if (key := path[0].key) in wanted:
            _refuse_ragged(source, name)
            each, shape = wanted[key]
            return gathered(source, dataclasses.replace(stencil, offsets=each, shape=shape), role)
        if size == total:
            return source.as_leaf()
        index = consecutive(back, size) if stencil.anchors is None else Listed(stencil.anchors)
        return view_rows(source, index, size)

    roles = _roles(jax.tree.unflatten(dataset.structure, ["alone"] * len(dataset.sources)))
    leaves = list(map(leaf, dataset.paths, dataset.names, dataset.sources, jax.tree.leaves(roles)))
    result = jax.tree.unflatten(dataset.structure, leaves)
    return {key: result[key] for key in data}


def _checked(offsets: Any, data: Mapping[Any, Any]) -> dict[Any, tuple[tuple[int, ...], Any]]:
    """For each name, its offsets, and the shape that they add to a row."""
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"offsets must be a dict by the names of data, such as {{{next(iter(data))!r}: "
            f"[-1, 0]}}; got {offsets!r:.60}."
        )
    if unknown := [key for key in offsets if key not in data]:
        raise ValueError(
            f"offsets names {unknown}, but the entries of data are {list(data)}. An offset applies "
            "to a whole entry. To see one array in two ways, put it in data under two names."
        )
    checked = {}
    for key, given in offsets.items():
        is_one = not isinstance(given, Iterable) or getattr(given, "shape", None) == ()
        each = [given] if is_one else list(given)
        if isinstance(given, set | Mapping | str | slice) or not each:
            raise ValueError(
                f"offsets[{key!r}] must be an integer or a list of some, such as range(4); got "
                f"{given!r}."
            )
        name = f"offsets[{key!r}]" if is_one else f"Each of offsets[{key!r}]"
        numbers = tuple(checks.integer(name, x, -checks.LIMIT) for x in each)
        checked[key] = numbers, () if is_one else (len(numbers),)
    return checked


def _series(groups: Any, total: int) -> np.ndarray:
    """The step at which each series begins, and the end."""
    if groups is None:
        return np.array([0, total])
    labels = labels_of("groups", groups, total)
    starts = np.r_[0, np.flatnonzero(labels[1:] != labels[:-1]) + 1, total]
    alone, count = labels[starts[:-1][np.diff(starts) == 1]], len(starts) - 1
    if len(alone) > max(count // 3, _FEW_ALONE) and len(set(alone.tolist())) < len(alone):
        warnings.warn(
            f"groups makes {count:,} series, of which {len(alone):,} are single steps whose labels "
            "recur, so it does not seem to label whole episodes. For flags, pass "
            "np.cumsum(done) - done, or np.cumsum(is_first). If split shuffled the steps, give it "
            "sort=True. If episodes are interleaved, first take "
            'subset(data, np.argsort(episode, kind="stable")).',
            stacklevel=3,
        )
    return starts


def _anchors(starts: np.ndarray, back: int, ahead: int) -> tuple[np.ndarray | None, int]:
    """The steps whose offsets all fit, if they are of several series; and their number."""
    counts = np.maximum(np.diff(starts) - back - ahead, 0)
    if not counts.any():
        raise ValueError(
            f"Offsets from {-back} to {ahead} need {back + ahead + 1:,} steps, but the longest "
            f"series has {np.diff(starts).max():,}, so there is no anchor. Give all the steps of "
            'an episode one label in groups, use smaller offsets, or pass edges="repeat".'
        )
    if len(counts) == 1 or not back + ahead:
        return None, int(counts.sum())
    anchors = np.repeat(starts[:-1] + back, counts) + counting_within(counts)
    return anchors.astype(np.int32), len(anchors)


def _roles(tree: PyTree) -> PyTree:
    """`tree`, with each leaf inside a `Masked` saying which part of it it is."""

    def visit(node: PyTree) -> PyTree:
        if not is_masked(node):
            return node
        return node._make([_roles(jax.tree.map(lambda _: "data", node.data)), "mask"])

    return jax.tree.map(visit, tree, is_leaf=is_masked)


def _refuse_ragged(source: Source, name: str) -> None:
    if source.spec.padded and not isinstance(source, RecordSource):
        raise TypeError(
            f"{name} is a Ragged, which cannot have offsets. If its sequences are the episodes, "
            "pass its .values, with groups=np.repeat(np.arange(len(ragged)), ragged.lengths). If "
            "each step has a sequence, leave it out of offsets, or pad it with ragged[:]."
        )


def _warn_of_gaps(dataset: Dataset, starts: np.ndarray) -> None:
    for name, source in zip(dataset.names, dataset.sources, strict=True):
        if source.spec.place != "device" and len(gaps := np.setdiff1d(source.gaps(), starts)):
            warnings.warn(
                f"{name} is a view that skips rows before its row {gaps[0]}, so some offsets reach "
                "across that gap. Choose the rows in order, and pass groups= with another label "
                "for each unbroken stretch.",
                stacklevel=3,
            )
            return
