"""The mistakes that newcomers make get a message with the fix."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY

X = np.ones((8, 3), np.float32)
TOKENS = jb.Ragged.from_list([[1], [2, 3]])
MISTAKES = {
    "key.*before.*data": lambda: jb.Loader({"x": X}, KEY, 4),
    r"pytree.*\(x, y\)": lambda: jb.Loader(KEY, X, X),
    "prefetch_to_device": lambda: jb.Loader(KEY, iter([X]), 4),
    "NamedSharding.*PerDevice": lambda: jb.Loader(KEY, X, 8, sharding=jax.devices()),
    "batch, mask = padded": lambda: jb.batch_at(KEY, {"x": X}, 4, 0, remainder="pad")["x"],
    r"\.lengths": lambda: jb.Buckets(TOKENS, 2),
    r"jaxbatch\.take": lambda: np.asarray(jb.Records([1, 2])),
    r"\(key, example\).*\(x\)": lambda: jb.batch_at(KEY, X, 4, 0, transform=lambda x: x),
    r"\(carry, batch\).*\(x\)": lambda: jb.scan(lambda x: x, 0, KEY, X, 4),
    r"one array.*\(carry, None\)": lambda: jb.scan(lambda carry, x: carry, 0, KEY, X, 4),
    "workers=4, processes=True": lambda: jb.Loader(KEY, X, 4, processes=4),
    "length.*concat": lambda: jb.Mixture([TOKENS, {"x": X}], [1, 1], 4),
    "Mixture.*concat": lambda: jb.Loader(KEY, [X, X], jb.Mixture([8, 8], [1, 1], 4)),
    r"stratify.*column": lambda: jb.split(KEY, {"x": X}, [4, 4], stratify="x"),
    "dtype.*integer": lambda: jb.datasets.load_tokens("tokens.bin", np.float32),
}


@pytest.mark.parametrize("fix", MISTAKES)
def test_the_message_gives_the_fix(fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        MISTAKES[fix]()


def first_batch(data, size=2):
    return jb.Loader(None, data, size, remainder="drop").peek()


@pytest.mark.parametrize("mode", [None, "r"])
def test_bfloat16_from_a_npy_file(mode, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.5, -2], jnp.bfloat16))
    array = np.load(tmp_path / "x.npy", mode)
    with pytest.raises(TypeError, match=r"array.view\(jnp.bfloat16\)"):
        first_batch(array)
    assert first_batch(array.view(jnp.bfloat16)).tolist() == [1.5, -2]


@pytest.mark.filterwarnings("ignore")
def test_the_sparse_matrix_of_anndata(tmp_path):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    dense = np.float32([[0, 5, 0], [7, 0, 9]])
    for kind in "csr", "csc":
        anndata.AnnData(sparse.csr_matrix(dense).asformat(kind)).write_h5ad(
            tmp_path / f"{kind}.h5ad"
        )
    matrix, by_column = (anndata.read_h5ad(tmp_path / f"{x}.h5ad", "r").X for x in ("csr", "csc"))
    for use in first_batch, jb.Records:
        with pytest.raises(TypeError, match="group = matrix.group"):
            use(matrix)
    with pytest.raises(TypeError, match="sparse.*Ragged") as caught:
        first_batch(matrix.group)
    advice = re.search(r"\{.*\}", str(caught.value))[0]
    batch = first_batch(eval(advice, {"jaxbatch": jb, "group": matrix.group}))
    assert batch["data"].data.tolist() == [[5, 0], [7, 9]]
    assert batch["indices"].data.tolist() == [[1, 0], [0, 2]]
    for stored, load in (by_column, "to_memory"), (by_column.group, "read_elem"):
        with pytest.raises(TypeError, match=f"sparse.*columns.*{load}"):
            first_batch(stored)
    for loaded in by_column.to_memory(), anndata.io.read_elem(by_column.group):
        assert first_batch(loaded).tolist() == dense.tolist()


def test_windows_or_a_ragged_of_several_columns():
    data = {"x": np.arange(16), "y": -np.arange(16)}
    for build in lambda: jb.Ragged(data, [0, 16]), lambda: jb.Ragged.from_list(data):
        with pytest.raises(TypeError, match="Windows.*each entry"):
            build()
    with pytest.raises(TypeError, match="Windows.*each entry") as caught:
        jb.Windows(data, 8)
    windows = eval(
        re.search(r"\{.*\}", str(caught.value))[0], {"Windows": jb.Windows, "data": data}
    )
    assert first_batch(windows)["y"].tolist() == data["y"].reshape(2, 8).tolist()

    with pytest.raises(TypeError, match="Masked.*data.*mask"):
        jb.Windows(padded := jb.Masked(data["x"], data["x"] > 0), 8)
    assert first_batch(jb.Masked(*(jb.Windows(x, 8) for x in padded))).mask.sum() == 15


def test_tree_map_over_ragged_leaves():
    data = {"x": TOKENS}
    with pytest.raises(TypeError, match="tree.map.*Ragged.*is_leaf="):
        jax.tree.map(lambda leaf: jb.Windows(leaf, 2), data)
    windows = jax.tree.map(
        lambda x: jb.Windows(x, 2), data, is_leaf=lambda x: isinstance(x, jb.Ragged)
    )
    assert first_batch(windows, 1)["x"].tolist() == [[2, 3]]


def test_a_traced_number_of_examples():
    def table(n):
        return jb.permutation_table(KEY, n, 4)

    for use in table, lambda n: jb.Epochs(n, 4).shapes, lambda n: jb.Chunks(n, 4, chunk=2).shapes:
        with pytest.raises(TypeError, match="number of examples.*traced"):
            jax.jit(use)(8)
    for rows in (
        jax.jit(table, static_argnames="n")(8),
        jax.jit(lambda x: table(len(x)))(X),
        table(jnp.int32(8)),
    ):
        assert (rows == table(8)).all()


def test_a_pandas_column_of_categories():
    column = pytest.importorskip("pandas").Series(["dog", "cat"], dtype="category")
    for data in column, column.to_frame("pet"), column.array, column.astype(str):
        with pytest.raises(TypeError, match=r'column.astype\("category"\).cat.codes'):
            first_batch(data)
    assert first_batch(column.astype("category").cat.codes).tolist() == [1, 0]
