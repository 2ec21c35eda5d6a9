"""User code that fills one buffer, and returns that for every record."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, stack

Pair = collections.namedtuple("Pair", ["x", "y"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Example:
    x: object


def tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


RECORDS = {
    "array": lambda x: x,
    "view": lambda x: x[1:],
    "tensor": tensor,
    "dict": lambda x: {"a": {"b": x}},
    "tuple": lambda x: (x, x[:2]),
    "list": lambda x: [x, x],
    "named tuple": lambda x: Pair(x, x),
    "dataclass": Example,
    "OrderedDict": lambda x: collections.OrderedDict(x=x),
    "UserDict": lambda x: collections.UserDict(x=x),
}


class Refilling:
    """Record `i` is all `i`, in the same memory as every other."""

    def __init__(self, width=4, kind="array"):
        self.buffer = np.zeros(width, np.int32)
        self.record = RECORDS[kind](self.buffer)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.record

    def map(self, _, index):
        return self[index]


class Batched(Refilling):
    def __getitems__(self, indices):
        self.rows = getattr(self, "rows", np.zeros((12, 4), np.int32))
        self.rows[: len(indices)] = np.array(indices)[:, None]
        return list(self.rows[: len(indices)])


def assert_rows(batch, rows):
    for leaf in jax.tree.leaves(batch):
        if leaf.dtype != bool:
            assert [np.unique(row).tolist() for row in np.asarray(leaf)] == [[i] for i in rows]


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("width", [4, 4096])
def test_each_row_is_as_it_was_returned(kind, width):
    source = Refilling(width, kind)
    for data in jb.Records(source), jb.Records(range(12), map=source.map):
        assert_rows(jb.take(data, [3, 9, 1]), [3, 9, 1])


def test_a_list_or_a_dict_may_be_filled_again():
    def fill(_, i):
        numbers[:], record["label"] = [i] * 3, i
        return record

    numbers = []
    record = {"numbers": numbers}
    assert_rows(jb.take(jb.Records(range(12), map=fill), [3, 9, 1]), [3, 9, 1])


def halves(source):
    return [jb.Records(source), jb.Records(source)]


WAYS = {
    "a map after it": lambda x: jb.Records(x, map=lambda _, record: record + 0),
    "a map that passes it on": lambda x: jb.Records(x, map=lambda _, record: record),
    "a collate": lambda x: jb.Records(x, np.stack),
    "longest": lambda x: jb.Records(x, longest=len(x.buffer)),
    "masked": lambda x: jb.Records(x, errors="mask"),
    "a column": lambda x: jb.Records({"x": x, "y": np.arange(12)}),
    "a mapped column": lambda x: jb.Records({"x": x}, map=lambda _, record: record["x"]),
    "nested": lambda x: jb.Records(jb.Records(x)),
    "two parts": lambda x: jb.subset(jb.concat(halves(x)), np.arange(12) + np.arange(12) % 2 * 12),
    "two parts in batches": lambda _: WAYS["two parts"](Batched()),
    "around": lambda x: jb.around({"x": jb.Records(x)}, {"x": [0, 0]}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("width", [4, 4096])
def test_it_is_so_wherever_the_user_code_stands(way, width):
    batches = list(jb.Loader(KEY, WAYS[way](Refilling(width)), 6))
    for batch, rows in zip(batches, jb.permutation_table(KEY, 12, 6).tolist(), strict=True):
        assert_rows(batch, rows)


def test_it_is_so_in_processes_in_precompute_and_in_the_other_loaders(tmp_path):
    source = Refilling(4096)
    with jb.Loader(None, jb.Records(source), 12, processes=True) as loader:
        assert_rows(stack(loader)[0], range(12))
    assert_rows(next(iter(jb.compat.NumpyLoader(source, 12))), range(12))
    assert_rows(next(jb.compat.InfiniteDataLoader(source, 12, collate_fn=np.stack)), range(12))
    assert_rows(jb.precompute(None, jb.Records(source), tmp_path / "a")[:], range(12))
    assert_rows(jb.precompute(source.__getitem__, range(12), tmp_path / "b")[:], range(12))


def test_a_file_that_a_record_maps_is_not_read_for_a_collate_that_crops_it(tmp_path):
    def collate(records):
        assert all(record is whole for record in records)
        return np.stack([record[:2] for record in records])

    np.save(tmp_path / "x.npy", np.arange(10**5))
    whole = np.load(tmp_path / "x.npy", mmap_mode="r")
    data = jb.Records(range(4), collate, map=lambda *_: whole)
    assert jb.take(data, [0, 1]).tolist() == [[0, 1], [0, 1]]
