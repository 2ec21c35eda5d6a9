"""Time steps, each with the steps at some offsets from it.

This file checks the arguments and finds the anchors. `_sources/gathered.py` reads the rows.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree, ragged_arange, run_edges
from jaxbatch._core.masked import is_masked
from jaxbatch._data.dataset import Dataset
from jaxbatch._data.labels import labels_of
from jaxbatch._data.subset import select_rows
from jaxbatch._reading.source import Source
from jaxbatch._sources.gaps import gaps_in, is_shuffled
from jaxbatch._sources.gathered import Role, gathered
from jaxbatch._sources.index import Listed, consecutive, tables_on_device
from jaxbatch._sources.neighbours import Offsets
from jaxbatch._sources.recognise import as_leaf

_FEW_SINGLE_STEPS = 8  # Up to this many, series of one step are taken to be meant.


def around(
    data: Mapping[Any, PyTree],
    offsets: Mapping[Any, int | Iterable[int]],
    *,
    groups: Any = None,
    edges: Literal["drop", "repeat"] = "drop",
) -> dict[Any, PyTree]:
    """Return a dataset with a row for each anchor step `t`, which also holds steps around it.

    Nothing is copied. It is a pytree, so `jit` accepts it once `shard_data` has moved it.

    Args:
        data: A dict of time steps, laid end to end. To see one array in two ways, name it twice.
        offsets: For some of its entries, an integer, which gives the entry at `t + offset`; or a
            sequence of them, which adds an axis after the first. The other entries come at `t`.
        groups: A label for each step. A run of equal labels is a series, which no offset leaves.
            For flags that mark each episode's last step, pass `np.cumsum(done) - done`. Without it,
            all the steps are one series, and a view that has gaps is refused.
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
    dataset = Dataset(dict(data), numeric=False)
    wanted = _checked_offsets(offsets, data)
    series = _series_edges(groups, dataset.count())
    used = [np.ravel(wanted.get(entry, 0)) for entry in data]
    every_offset = np.concatenate(used)
    reach = (int(every_offset.min()), int(every_offset.max()))
    if any(reach):
        _refuse_gaps(dataset, has_groups=groups is not None)

    # All the leaves share one table of anchors, and those on a device share one copy of it.
    on_host = _find_anchors(series, reach, repeats=edges == "repeat")
    on_device = functools.cache(lambda: tables_on_device(on_host))
    roles = _roles(jax.tree.unflatten(dataset.structure, ["alone"] * len(dataset.sources)))
    leaves = []
    for i, role in enumerate(jax.tree.leaves(roles)):
        source = dataset.sources[i]
        anchors = on_device() if source.spec.place == "device" else on_host
        entry = dataset.paths[i][0].key
        if entry in wanted:
            leaves.append(_at_offsets(source, dataset.names[i], anchors, wanted[entry], role))
        else:
            leaves.append(_at_anchors(source, anchors))
    result = jax.tree.unflatten(dataset.structure, leaves)
    return {entry: result[entry] for entry in data}


def _at_offsets(
    source: Source, name: str, anchors: Offsets, offsets: np.ndarray, role: Role
) -> Source:
    if source.spec.padded and source.spec.is_typed:
        raise TypeError(
            f"{name} is a Ragged, which cannot have offsets. If its sequences are the episodes, "
            "pass its .values, with groups=np.repeat(np.arange(len(ragged)), ragged.lengths). If "
            "each step has a sequence, leave it out of offsets, or pad it with ragged[:]."
        )
    own = dataclasses.replace(anchors, offsets=tuple(offsets.ravel().tolist()), shape=offsets.shape)
    return gathered(source, own, role)


def _at_anchors(source: Source, anchors: Offsets) -> Any:
    if anchors.size == anchors.total:
        return as_leaf(source)
    if anchors.anchors is None:
        index: Any = consecutive(anchors.back, anchors.size)
    else:
        index = Listed(anchors.anchors)
    return select_rows(source, index, anchors.size, may_copy=False)


def _checked_offsets(offsets: Any, data: Mapping[Any, Any]) -> dict[Any, np.ndarray]:
    """Return the offsets of each entry, as a scalar or a vector."""
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"offsets must be a dict by the names of data, such as {{{next(iter(data))!r}: "
            f"[-1, 0]}}; got {offsets!r:.60}."
        )
    unknown = [entry for entry in offsets if entry not in data]
    if unknown:
        raise ValueError(
            f"offsets names {unknown}, but the entries of data are {list(data)}. An offset applies "
            "to a whole entry. To see one array in two ways, put it in data under two names."
        )

    checked = {}
    for entry, given in offsets.items():
        name = f"offsets[{entry!r}]"
        is_single = not isinstance(given, Iterable) or getattr(given, "shape", None) == ()
        listed = [given] if is_single else list(given)
        if isinstance(given, set | Mapping | str | slice) or not listed:
            raise ValueError(
                f"{name} must be an integer or a list of some, such as range(4); got {given!r}."
            )
        if is_single:
            checked[entry] = np.array(checks.integer(name, given, low=-checks.LIMIT))
        else:
            numbers = [checks.integer(f"Each of {name}", x, low=-checks.LIMIT) for x in listed]
            checked[entry] = np.array(numbers)
    return checked


def _series_edges(groups: Any, total: int) -> np.ndarray:
    """Return the step at which each series begins, and then the end."""
    if groups is None:
        return np.array([0, total])
    labels = labels_of("groups", groups, total)
    edges = run_edges(labels)

    count = len(edges) - 1
    single_steps = edges[:-1][np.diff(edges) == 1]
    singles = len(single_steps)
    are_many = singles > max(count // 3, _FEW_SINGLE_STEPS)
    if are_many and len(set(labels[single_steps].tolist())) < singles:
        raise ValueError(
            f"groups makes {count:,} series, of which {singles:,} are single steps whose labels "
            "recur, so it does not label whole episodes. For flags, pass np.cumsum(done) - done, "
            "or np.cumsum(is_first). If split shuffled the steps, give it groups= and sort=True. "
            "If episodes are interleaved, first take "
            'subset(data, np.argsort(episode, kind="stable")). If each run is a series, pass '
            "np.cumsum(np.r_[0, groups[1:] != groups[:-1]])."
        )
    return edges


def _find_anchors(series: np.ndarray, reach: tuple[int, int], repeats: bool) -> Offsets:
    """Return the rows that all the leaves have. Each leaf then adds its own offsets."""
    lengths = np.diff(series)
    total = int(series[-1])
    back = max(-reach[0], 0)
    ahead = max(reach[1], 0)
    every_step = Offsets(
        anchors=None,
        bounds=None,
        offsets=(),
        shape=(),
        back=back,
        size=total,
        total=total,
        repeats=repeats,
        reach=reach,
    )
    if repeats and len(lengths) == 1:
        return every_step
    if repeats:
        first_and_last = np.stack([series[:-1], series[1:] - 1], axis=1).astype(np.int32)
        return dataclasses.replace(every_step, bounds=np.repeat(first_and_last, lengths, axis=0))

    # The anchors are the steps whose offsets all stay in their series.
    counts = np.maximum(lengths - back - ahead, 0)
    if not counts.any():
        raise ValueError(
            f"Offsets from {-back} to {ahead} need {back + ahead + 1:,} steps, but the longest "
            f"series has {lengths.max():,}, so there is no anchor. Give all the steps of an "
            'episode one label in groups, use smaller offsets, or pass edges="repeat".'
        )
    size = int(counts.sum())
    if len(lengths) == 1 or size == total:
        return dataclasses.replace(every_step, size=size)
    anchors = np.repeat(series[:-1] + back, counts) + ragged_arange(counts)
    return dataclasses.replace(every_step, size=size, anchors=anchors.astype(np.int32))


def _roles(tree: PyTree) -> PyTree:
    """Return `tree`, with each leaf inside a `Masked` saying which part of that it is."""

    def visit(node: PyTree) -> PyTree:
        if not is_masked(node):
            return node
        data = jax.tree.map(lambda _: "data", node.data)
        return node._make([_roles(data), "mask"])

    return jax.tree.map(visit, tree, is_leaf=is_masked)


def _refuse_gaps(dataset: Dataset, has_groups: bool) -> None:
    for name, source in zip(dataset.names, dataset.sources, strict=True):
        if is_shuffled(source):
            raise ValueError(
                f"{name} is a view that split has shuffled, so it has gaps everywhere. Split one "
                "series with key=None, or by whole episodes with groups= and sort=True."
            )
        if has_groups:
            continue  # The user has said which steps follow one another.
        gaps = gaps_in(source)
        if len(gaps):
            raise ValueError(
                f"{name} is a view that skips rows before its row {gaps[0]}, so some offsets would "
                "reach across that gap. Choose the rows in order, and pass groups= with another "
                "label for each unbroken stretch. If the gaps do not count, as between weekdays, "
                f"give all the steps one label: groups=np.zeros({dataset.size})."
            )
