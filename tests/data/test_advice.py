"""Doing what a message about `around`, `pack` or `split` says gives the right rows."""

import operator
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, memmap

EPISODE = np.repeat(np.arange(60), 4)
STEPS = {"t": np.arange(240), "episode": EPISODE}
PAIRS = [[t, t + 1] for t in range(240) if t % 4 < 3]
NODES = jb.Ragged.from_list([[1, 2], [3, 4, 5]])


def pairs(steps, groups):
    return jb.around(steps, {"t": [0, 1]}, groups=groups)["t"][:].tolist()


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_flags_in_place_of_episodes(dtype):
    done, is_first = ((STEPS["t"] % 4 == at).astype(dtype) for at in (3, 0))
    for flags in done, is_first:
        with pytest.raises(ValueError, match=r"np.cumsum\(done\) - done.*np.cumsum\(is_first"):
            pairs(STEPS, flags)
    assert pairs(STEPS, np.cumsum(done) - done) == pairs(STEPS, np.cumsum(is_first)) == PAIRS


def test_steps_that_split_has_shuffled():
    part, _ = jb.split(KEY, STEPS, [160, 80], groups=EPISODE)
    with pytest.raises(ValueError, match="sort=True"):
        jb.around(part, {"t": 1}, groups=part["episode"], edges="repeat")
    with pytest.raises(TypeError, match="sort.*True or False"):
        jb.split(KEY, STEPS, [160, 80], groups=EPISODE, sort="t")
    part, _ = jb.split(KEY, STEPS, [160, 80], groups=EPISODE, sort=True)
    with pytest.raises(ValueError, match="groups.*after.*split"):
        pairs(part, EPISODE)
    assert pairs(part, part["episode"]) == [x for x in PAIRS if x[0] in part["t"]]


def test_interleaved_episodes():
    steps = jb.subset(STEPS, STEPS["t"].reshape(60, 4).T.ravel())
    with pytest.raises(ValueError, match='kind="stable"'):
        jb.around(steps, {"t": 1}, groups=steps["episode"], edges="repeat")
    steps = jb.subset(steps, np.argsort(steps["episode"], kind="stable"))
    assert pairs(steps, steps["episode"]) == PAIRS


@pytest.mark.parametrize("episodes", [[8] * 5, [500, 500], [900, 100]])
def test_a_few_shuffled_episodes(episodes):
    episode = np.repeat(np.arange(len(episodes)), episodes)
    part, _ = jb.split(KEY, {"t": np.arange(len(episode)), "episode": episode}, [0.8, 0.2])
    with pytest.raises(ValueError, match="shuffled.*sort=True"):
        pairs(part, part["episode"])


def test_many_single_steps_whose_labels_recur():
    groups = STEPS["t"] % 4 == 3
    with pytest.raises(ValueError, match=r"np.cumsum\(np.r_\[0, groups\[1:\] != groups\[:-1\]\]\)"):
        pairs(STEPS, groups)
    numbered = np.cumsum(np.r_[0, groups[1:] != groups[:-1]])
    assert pairs(STEPS, numbered) == [x for x in PAIRS if x[0] % 4 < 2]


def test_labels_may_recur_and_episodes_may_be_single_steps():
    assert pairs(STEPS, EPISODE % 2) == PAIRS
    assert pairs(STEPS, np.maximum(STEPS["t"], 1)) == [[0, 1]]


def test_lengths_or_several_columns_in_place_of_labels():
    lengths, columns = [4] * 60, np.c_[EPISODE // 2, EPISODE % 2]
    with pytest.raises(ValueError, match=r"np.repeat\(np.arange\(len\(lengths\)\), lengths\)"):
        pairs(STEPS, lengths)
    assert pairs(STEPS, np.repeat(np.arange(len(lengths)), lengths)) == PAIRS
    with pytest.raises(ValueError, match="axis=0, return_inverse=True"):
        pairs(STEPS, columns)
    assert pairs(STEPS, np.unique(columns, axis=0, return_inverse=True)[1].ravel()) == PAIRS


def test_a_lazy_result_is_indexed_by_rows_alone():
    lazy = jb.around(STEPS, {"t": [0, 1]})["t"]
    for index in np.s_[:, 0], np.s_[3, 1], np.s_[[3, 4], [0, 1]], np.s_[..., 0], (), True:
        with pytest.raises(TypeError, match=r"x\[3\]\[1\]"):
            lazy[index]
    assert lazy[:100][:, 0].tolist() == list(range(100))
    assert (lazy[3][1], lazy[[3, 1]].tolist()) == (4, [[3, 4], [1, 2]])
    assert lazy[np.nonzero([0, 1, 1])].tolist() == [[1, 2], [2, 3]]


def test_a_lazy_column_is_read_before_it_is_compared(tmp_path):
    labels = jb.precompute(lambda i: i % 3, range(6), tmp_path)
    values = [0, 1, 2] * 2
    for other in 1, 1.0, 1j, True, "a", b"a", np.int8(1), values, jnp.int32(1), jb.concat([labels]):
        for compare in operator.eq, operator.ne:
            with pytest.raises(TypeError, match=r"x\[:\] == value"):
                compare(labels, other)
    with pytest.raises(TypeError, match="lazy"):
        operator.ne(labels, labels)  # It is a way to look for NaN.
    assert (labels == np.array(values)).tolist() == [True] * 6
    assert labels in [None, labels] and labels in weakref.WeakSet([labels])
    assert jb.subset(np.arange(6), labels[:] == 1).tolist() == [1, 4]


@pytest.mark.parametrize("length", [4, {"ids": 4}])
def test_packing_results_that_happen_to_have_one_length(length, tmp_path):
    records = [{"ids": [1, 2]}, {"ids": [3, 4]}]
    with pytest.raises(TypeError, match="precompute.*ragged="):
        jb.pack(jb.precompute(None, records, tmp_path / "dense"), length)
    ids = jb.pack(jb.precompute(None, records, tmp_path / "ragged", ragged=["ids"]), length)["ids"]
    assert (ids if length == 4 else ids["tokens"]).tolist() == [[1, 2, 3, 4]]


def test_device_put_of_a_lazy_result_leads_to_shard_data(tmp_path):
    file = memmap(tmp_path, STEPS["t"])
    for lazy, rows in [
        (jb.subset(file, [5, 2]), [5, 2]),
        (jb.around({"t": file}, {"t": [0, 1]}, groups=EPISODE)["t"], PAIRS),
        (jb.pack(NODES, {"tokens": 6}, lazy=True)["tokens"]["tokens"], [[1, 2, 3, 4, 5, 0]]),
    ]:
        with pytest.raises(Exception, match=r"jaxbatch.shard_data\(data, device\)"):
            jax.device_put(lazy)
        assert jb.shard_data(lazy, jax.devices()[0])[:].tolist() == rows


def test_graphs_as_a_list_with_float_indices_and_a_shift_of_another_form():
    graphs = [{"nodes": [1, 2], "to": [1.0]}, {"nodes": [3, 4, 5], "to": [2.0]}]
    budgets = {"nodes": 6, "to": 3}
    with pytest.raises(TypeError, match="from_list.*each field"):
        jb.pack(graphs, budgets)
    data = {name: jb.Ragged.from_list([graph[name] for graph in graphs]) for name in budgets}
    for shift in "to", ["to"], True, {"nodes": ["to"]}:
        with pytest.raises(TypeError, match="shift.*flat dict"):
            jb.pack(data, budgets, shift=shift)
    with pytest.raises(ValueError, match=r"Ragged\(x.values.astype\(np.int32\), x.offsets\)"):
        jb.pack(data, budgets, shift={"to": "nodes"})
    data["to"] = jb.Ragged(data["to"].values.astype(np.int32), data["to"].offsets)
    assert jb.pack(data, budgets, shift={"to": "nodes"})["to"]["tokens"].tolist() == [[1, 4, 5]]
