"""Integers that need uint64, beside ones that NumPy and Arrow would take for int64."""

import json

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.datasets import from_arrow, load_jsonl

LARGE = 2**63 + 5


def assert_exact(leaf, expected):
    array = np.asarray(leaf)
    assert (array.dtype, array.tolist()) == (np.uint64, expected)


@pytest.mark.parametrize(
    "rows", [[LARGE, 7], [7, 2**63], [[7, LARGE], [1, 2]], [[[7], [2**64 - 1]], [[1], [2]]]]
)
def test_they_are_exact_in_every_reader(rows, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"x": row}) + "\n" for row in rows))
    data = load_jsonl(tmp_path / "a.jsonl")
    assert_exact(jb.Loader(None, data, 2, sharding="host").peek()["x"], rows)
    with pytest.raises(ValueError, match="uint64.*jax_enable_x64"):
        jb.Loader(None, data, 2).peek()
    for _ in range(2):
        assert_exact(jb.precompute(None, data, tmp_path / "records")["x"], rows)
        assert_exact(jb.precompute(lambda _: rows, [0], tmp_path / "batch", batch_size=1), rows)


def test_they_are_exact_in_sequences_and_in_pandas():
    rows = [[LARGE, 7], [3]]
    records = jb.Records([{"x": row} for row in rows], longest={"x": 2})
    assert_exact(jb.take(records, [0, 1], sharding="host")["x"].data, [[LARGE, 7], [3, 0]])

    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": [LARGE, 7], "ids": rows, "gap": [None, LARGE]}, dtype=object)
    data = from_arrow(frame, nulls=["gap"])
    assert_exact(data["x"], [LARGE, 7])
    assert_exact(data["ids"].values, [LARGE, 7, 3])
    assert_exact(data["gap"].data, [0, LARGE])
    for other in -1, 2**64, 0.5:
        with pytest.raises(ValueError, match="'x'.*integer"):
            from_arrow(pd.DataFrame({"x": [LARGE, other]}, dtype=object))


def test_precompute_meets_one_only_in_a_later_piece(tmp_path):
    def f(row):
        return LARGE if row == 19_999 else row

    for each in f, lambda row: f(row):  # The second is checked against all the stored rows.
        assert_exact(jb.precompute(each, range(20_000), tmp_path / "a"), [*range(19_999), LARGE])
    with pytest.raises(ValueError, match="row 19999.*rounded"):
        jb.precompute(lambda row: f(row) - 1, range(20_000), tmp_path / "b")
    with pytest.raises(ValueError, match="would change"):
        jb.take(jb.Records([LARGE, -1]), [0, 1], sharding="host")
