"""Doing what a message about `Mixture` or `Buckets` says gives the right rows."""

import chex
import numpy as np
import pytest

import jaxbatch as jb

SHORT = jb.Ragged.from_list([[1], [2]])
LONG = jb.Ragged.from_list([[3, 3], [4, 4, 4]] * 2)


def batches(data, sampler):
    return list(jb.Loader(None, data, sampler, sharding="host"))


def test_parts_and_weights_by_name():
    parts = {"a": jb.Epochs(2, 2), "b": jb.Epochs(2, 2)}
    weights = {"a": 1, "b": 1}
    with pytest.raises(TypeError, match="must be a list"):
        jb.Mixture(parts, weights)
    with pytest.raises(TypeError, match="must be integer steps"):
        jb.Mixture(list(parts.values()), weights)
    sampler = jb.Mixture(iter(parts.values()), list(weights.values()))
    assert np.array(batches(np.arange(4), sampler)).tolist() == [[0, 1], [2, 3]]


def test_parts_in_another_order_than_the_data():
    data = jb.concat([LONG, SHORT])
    parts = [jb.Buckets(x.lengths, len(x), boundaries=1, remainder="drop") for x in (SHORT, LONG)]
    with pytest.raises(ValueError, match="Sequence 0.*order of the concat"):
        batches(data, jb.Mixture(parts, [1, 1]))
    long, short = batches(data, jb.Mixture(parts[::-1], [1, 1]))
    chex.assert_shape([long.data, short.data], [(4, 3), (2, 1)])


def test_the_lengths_of_one_leaf_among_several():
    data = {"a": jb.concat([SHORT, SHORT]), "b": LONG}
    with pytest.raises(ValueError, match=r"in a dict.*\['a', 'b'\]"):
        batches(data, jb.Buckets(data["a"].lengths, 4))
    with pytest.raises(TypeError, match="leave its name out"):
        jb.Buckets({"a": data["a"].lengths, "b": None}, 4)
    ((batch, _),) = batches(data, jb.Buckets({"a": data["a"].lengths}, 4))
    chex.assert_shape([batch["a"].data, batch["b"].data], [(4, 1), (4, 3)])


def test_labels_in_place_of_lengths():
    labels = np.array(["de", "fr"] * 2)
    with pytest.raises(TypeError, match="strings.*groups="):
        jb.Buckets(labels, 2)
    sampler = jb.Buckets(lengths=None, batch_size=2, groups=labels)
    assert [x.data.tolist() for x in batches(labels, sampler)] == [["de"] * 2, ["fr"] * 2]


def test_measurements_in_place_of_labels():
    ratios = np.linspace(0.5, 2, 60)
    with pytest.warns(UserWarning, match="60 labels.*np.digitize"):
        jb.Buckets(None, 6, groups=ratios)
    groups = np.digitize(ratios, [0.8, 1.25])
    assert all(x.mask.all() for x in batches(groups, jb.Buckets(None, 6, groups=groups)))
