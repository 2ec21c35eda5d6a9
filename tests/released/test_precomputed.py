"""Folders of format version 1, which have no fingerprints, in each state that they can be in."""

import shutil
from pathlib import Path

import jax
import pytest

import jaxbatch as jb
from tests.precompute.reference import expected, files_of, rows_of
from tests.released.precomputed import ROWS, records

WANTED = jax.tree.map(lambda x: getattr(x, "tolist", lambda: x)(), expected(records, ROWS))


def copied(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "missing"),
    [("precomputed-1", []), ("precomputed-1-joining", []), ("precomputed-1-unfinished", ROWS[8:])],
)
def test_what_was_saved_is_used_after_a_spot_check(name, missing, tmp_path):
    folder, calls = copied(name, tmp_path), []
    result = jb.precompute(lambda row: calls.append(row) or records(row), ROWS, folder)
    assert rows_of(result) == rows_of(jb.datasets.load_precomputed(folder)) == WANTED
    assert set(missing) <= set(calls) and 3 <= len(calls) - len(missing) <= 5
    assert not (folder / "unfinished").exists()


@pytest.mark.parametrize("name", ["precomputed-1", "precomputed-1-unfinished"])
def test_another_function_is_refused(name, tmp_path):
    folder = copied(name, tmp_path)
    before = files_of(folder)
    with pytest.raises(ValueError, match=r"\bstale\b"):
        jb.precompute(lambda row: records(row + 3), ROWS, folder)
    assert files_of(folder) == before


def test_the_pieces_that_are_added_to_old_ones_have_fingerprints(tmp_path):
    def changed_in_row_10(row):
        return records(row + 3 * (row == 10) + 0 // (row - 11))

    folder = copied("precomputed-1-unfinished", tmp_path)
    with pytest.raises(ZeroDivisionError):
        jb.precompute(changed_in_row_10, ROWS, folder)
    with pytest.raises(ValueError, match="stale.*row 10.*What has changed"):
        jb.precompute(records, ROWS, folder)
