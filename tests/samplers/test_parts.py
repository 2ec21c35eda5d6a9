"""A `Mixture` has to agree with a lazy `concat` of as many datasets."""

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, memmap

WRAPS = {
    "array": lambda x: x,
    "ragged": lambda x: jb.Ragged(x, np.arange(len(x) + 1)),
    "records": jb.Records,
    "windows on a device": lambda x: jax.device_put(jb.Windows(np.array(x), 1)),
}


@pytest.fixture
def numbered(tmp_path):
    """Make datasets on disk, whose values say which dataset they are in."""
    return lambda *sizes: [memmap(tmp_path, np.full(n, i), f"{i}-{n}") for i, n in enumerate(sizes)]


def share_of_second(data, sizes):
    batch = jb.batch_at(KEY, data, jb.Mixture(sizes, [1, 1], 10), 0)
    return float(jax.tree.leaves(batch)[0].mean())


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("sizes", [[10, 40], [25, 25]])
def test_other_sizes_are_refused_and_the_advice_works(wrap, sizes, numbered):
    data = jb.concat(map(WRAPS[wrap], numbered(40, 10)))
    with pytest.raises(ValueError, match=r"concat of \[40, 10\].*concat\(split\(None, data"):
        share_of_second(data, sizes)
    assert share_of_second(data, [40, 10]) == 0.5
    assert share_of_second(jb.concat(jb.split(None, data, sizes)), sizes) < 0.5


def test_every_driver_refuses_them_behind_records_too(numbered):
    data = jb.concat(numbered(40, 10))
    sampler = jb.Mixture([10, 40], [1, 1], 10)
    for leaf in data, jb.Records({"x": data}, map=lambda _, record: record), jb.concat([data]):
        for driver in jb.Loader, jb.epoch_batches, jb.permutation_table:
            with pytest.raises(ValueError, match="concat of"):
                driver(KEY, leaf, sampler)


def test_a_mixture_inside_another_is_checked(numbered):
    a, b, c = numbered(40, 10, 30)

    def nested(sizes):
        return jb.Mixture([jb.Mixture(sizes, [1, 1], 2), jb.Epochs(30, 2)], [1, 1])

    for data in jb.concat([a, b, c]), jb.concat([jb.concat([a, b]), c]):
        with pytest.raises(ValueError, match="concat of"):
            jb.Loader(KEY, data, nested([10, 40]))
        assert sorted(jb.batch_at(KEY, data, nested([40, 10]), 0)) == [0, 1]


def test_parts_that_are_not_datasets_of_a_concat_are_accepted(numbered, tmp_path):
    for name, n in ("a", 30), ("b", 20):
        np.full(n, n, np.int32).tofile(tmp_path / f"{name}.bin")
    shards = jb.datasets.load_tokens(tmp_path / "*.bin", np.int32)
    assert share_of_second(shards, [40, 10]) < 30
    a, b = numbered(40, 10)
    assert share_of_second(jb.concat([a[:5], a[5:], b]), [40, 10]) == 0.5
    assert share_of_second(jb.concat([a, a[:0], b]), [40, 10]) == 0.5
    assert share_of_second((jb.concat([a, b]), jb.concat([a[:25], a[:25]])), [40, 10]) == 0.5
