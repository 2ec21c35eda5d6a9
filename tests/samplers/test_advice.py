"""Doing what a message about `Mixture` or `Buckets` says gives the right rows."""

import numpy as np
import pytest

import jaxbatch as jb

SHORT, LONG = jb.Ragged.from_list([[1], [2]]), jb.Ragged.from_list([[3, 3], [4, 4, 4]] * 2)


def batches(data, sampler):
    return list(jb.Loader(None, data, sampler, sharding="host"))


def test_parts_and_weights_by_name():
    parts, weights = {"a": jb.Epochs(2, 2), "b": jb.Epochs(2, 2)}, {"a": 1, "b": 1}
    with pytest.raises(TypeError, match=r"Mixture\(\[sampler, ...\], \[weight, ...\]\)"):
        jb.Mixture(parts, weights)
    with pytest.raises(TypeError, match="a list in the order of the parts"):
        jb.Mixture(list(parts.values()), weights)
    sampler = jb.Mixture(iter(parts.values()), list(weights.values()))
    assert np.array(batches(np.arange(4), sampler)).tolist() == [[0, 1], [2, 3]]


def test_parts_in_another_order_than_the_data():
    data = jb.concat([LONG, SHORT])
    parts = [jb.Buckets(x.lengths, len(x), boundaries=1, remainder="drop") for x in (SHORT, LONG)]
    with pytest.raises(ValueError, match="Sequence 0 of the data.*order of the concat"):
        batches(data, jb.Mixture(parts, [1, 1]))
    assert [x.data.shape for x in batches(data, jb.Mixture(parts[::-1], [1, 1]))] == [
        (4, 3),
        (2, 1),
    ]


def test_the_lengths_of_one_leaf_among_several():
    data = {"a": jb.concat([SHORT, SHORT]), "b": LONG}
    with pytest.raises(ValueError, match=r"in a dict that names the leaves.*\['a', 'b'\]"):
        batches(data, jb.Buckets(data["a"].lengths, 4))
    with pytest.raises(TypeError, match="leave its name out"):
        jb.Buckets({"a": data["a"].lengths, "b": None}, 4)
    ((batch, _),) = batches(data, jb.Buckets({"a": data["a"].lengths}, 4))
    assert (batch["a"].data.shape, batch["b"].data.shape) == ((4, 1), (4, 3))


def test_labels_in_place_of_lengths():
    labels = np.array(["de", "fr"] * 2)
    with pytest.raises(TypeError, match="groups=, with lengths=None"):
        jb.Buckets(labels, 2)
    sampler = jb.Buckets(lengths=None, batch_size=2, groups=labels)
    assert [x.data.tolist() for x in batches(labels, sampler)] == [["de"] * 2, ["fr"] * 2]


def test_measurements_in_place_of_labels():
    ratios = np.linspace(0.5, 2, 60)
    with pytest.warns(UserWarning, match=r"60 labels for 60 examples.*np.digitize"):
        jb.Buckets(None, 6, groups=ratios)
    groups = np.digitize(ratios, [0.8, 1.25])
    assert all(x.mask.all() for x in batches(groups, jb.Buckets(None, 6, groups=groups)))
