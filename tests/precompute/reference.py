"""What a result holds, as plain Python."""

import json
from collections.abc import Sized

import jax
import numpy as np

import jaxbatch as jb


def is_column(node):
    return isinstance(node, Sized) and not isinstance(node, dict | list | tuple)


def rows_of(result):
    """Each record, with lists in place of arrays."""

    def column(leaf):
        rows = [leaf[i] for i in range(len(leaf))] if isinstance(leaf, jb.Ragged) else leaf[:]
        return [row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows]

    leaves, structure = jax.tree.flatten(result, is_column)
    return [structure.unflatten(row) for row in zip(*map(column, leaves), strict=True)]


def files_of(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def results_in(folder):
    """The files of a finished folder, apart from the fingerprints of what made them."""
    files = files_of(folder)
    files["manifest.json"] = json.loads(files["manifest.json"])
    del files["manifest.json"]["fingerprints"]
    return {name: content for name, content in files.items() if "fingerprints" not in name}


def varied(row):
    """Drops rows, repeats others, and has a field of every kind."""
    row = int(row)
    for i in range(row % 3):
        yield {
            "row": row,
            "ids": list(range(row % 5)),
            "price": row if row < 40 else row + 0.5,
            "more": (f"é{row}" * i, [bytes([row % 256])] * (row % 4), [row, i]),
        }


def expected(f, rows):
    return [record for row in rows for record in f(row)]
