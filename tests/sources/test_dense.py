import collections
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap

X = np.arange(48, dtype=np.float32).reshape(12, 4)


def loaded(data):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *jb.Loader(None, data, 2))


@pytest.mark.parametrize(
    "array",
    [X.astype(">f4"), X.astype(">i8"), X[::-2, 1::2], X.T, X > 9, X.astype(jnp.bfloat16), X[:, :0]],
    ids=["big-endian", "big-endian-64", "strided", "fortran", "bool", "bfloat16", "no-columns"],
)
def test_unusual_arrays_give_the_right_values(array):
    loaded(np.zeros(array.shape, array.dtype.newbyteorder("=")))  # a program that could be misused
    assert_same(loaded(array), array)
    assert_same(jb.shard(array, None), array)


def test_a_strided_array_is_not_copied_whole():
    view = np.ones((2000, 2000), np.float32)[:, ::2]
    tracemalloc.start()
    jb.take(view, [1, 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < view.nbytes / 20


def test_pandas_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, index=range(12, 0, -1))
    assert_same(loaded((frame, frame[1])), (X, X[:, 1]))
    assert_same(loaded(pandas.DataFrame({"a": X[:, 0], "b": True})), np.c_[X[:, 0], np.ones(12)])
    with jax.enable_x64(False), pytest.raises(ValueError, match="column 'id'.*dict"):
        jb.Loader(KEY, pandas.DataFrame({"id": [2**24 + 1], "x": [0.5]}), 1)


def test_pytorch_tensors_keep_their_values():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X, requires_grad=True)
    result = loaded((tensor, tensor.bfloat16()))
    assert_same(result, (X, X))
    chex.assert_type(result[1], jnp.bfloat16)


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_sliceable_arrays_take_unsorted_and_repeated_rows(library, tmp_path):
    module = pytest.importorskip(library)
    if library == "h5py":
        array = module.File(tmp_path / "x.h5", "w").create_dataset("x", data=X.astype(">f4"))
    else:
        array = module.create_array(tmp_path / "x.zarr", data=X, chunks=(5, 4))
    sampler = jb.Weighted(np.ones(12), 16)
    assert_same(list(jb.Loader(KEY, array, sampler)), list(jb.Loader(KEY, X, sampler)))
    assert_same(jb.take(jb.Windows(array, 2), [3, 0]), X.reshape(6, 2, 4)[[3, 0]])


def test_containers_keep_their_types():
    Pair = collections.namedtuple("Pair", "x y")
    data = {"pair": Pair(X, [X[:, 0], None])}
    assert_same(loaded(data), data)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"a": X, "b": X[1:]}, ValueError, r"data\['b'\].* 11\b.*data\['a'\].* 12\b"),
        ({"a": X, "b": 3}, ValueError, r"data\['b'\].*scalar"),
        ([1, 2, 3], ValueError, "np.asarray"),
        (jnp.float32(1), ValueError, "scalar"),
        ({"a": np.array(["x", "y"])}, TypeError, r"data\['a'\].*strings"),
        ("train.npy", TypeError, "string.*'train.npy'"),
        (np.array([None, 1]), TypeError, "Python objects"),
        (np.array([1, 2], "M8[s]"), TypeError, "dates"),
        (np.zeros(2, "i4,f4"), TypeError, "structured"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "masked array"),
        (range(4), TypeError, "Records"),
        ({}, ValueError, "empty"),
        (X[:0], ValueError, "empty"),
    ],
)
def test_bad_data_is_refused_at_the_call(data, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(KEY, data, 1)


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32 + 5), 1e39, 1e39j])
def test_a_value_that_would_change_on_the_device_is_refused(value, tmp_path):
    array = np.array([0] * 5 + [value], np.asarray(value).dtype)
    with jax.enable_x64(False):
        for call in (
            lambda: jb.Loader(KEY, {"id": array}, 1),
            lambda: jb.Loader(KEY, {"id": jb.Ragged(array, [0, 6])}, 1),
            lambda: jb.scan(lambda c, b: (c, b), 0, KEY, {"id": array}, 1),
            lambda: jb.shard({"id": array}, None),
            lambda: jb.shard_data({"id": array}, jax.devices()[0]),
        ):
            with pytest.raises(ValueError, match=r"\['id'\].*x64"):
                call()
        on_disk = jb.Loader(None, memmap(tmp_path, array), 1)
        with pytest.raises(ValueError, match=r"row 5\b.*x64"):
            list(on_disk)
        assert on_disk.step == 5
    with jax.enable_x64(True):
        assert_same(loaded(array), array)


def test_infinities_that_were_there_already_pass():
    assert_same(
        loaded(np.array([np.inf, np.nan, -np.inf, 1])), np.array([np.inf, np.nan, -np.inf, 1])
    )


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f4", jnp.bfloat16])
@pytest.mark.parametrize("row", [(), (3,)])
@pytest.mark.parametrize("longest", [40, 700, 9000])
def test_many_sequences_of_any_lengths_are_copied_exactly(dtype, row, longest):
    rng = np.random.default_rng(longest)
    lengths = np.concatenate([rng.integers(longest, size=300), [longest] * 20, [0, 1] * 20])
    offsets = np.cumsum([0, *lengths])
    values = rng.integers(1, 200, (offsets[-1], *row)).astype(dtype)
    rows = rng.permutation(len(lengths))
    expected = np.zeros((len(rows), longest, *row), values.dtype.newbyteorder("="))
    for into, i in zip(expected, rows, strict=True):
        into[: lengths[i]] = values[offsets[i] : offsets[i + 1]]
    np.testing.assert_array_equal(jb.take(jb.Ragged(values, offsets), rows).data, expected)


@pytest.mark.parametrize("row", [(), (3,)])
@pytest.mark.parametrize("length", [32, 129, 340, 1024, 1025])
@pytest.mark.parametrize("count", [63, 64, 1100])
def test_windows_are_slices_however_they_are_copied(row, length, count, tmp_path):
    rng = np.random.default_rng(length)
    tokens = rng.integers(2**31, size=(5000, *row), dtype=np.int32)
    last = len(tokens) - length
    starts = np.r_[0, last, rng.integers(last, size=count - 2)]
    expected = np.stack([tokens[start : start + length] for start in starts])
    for stored in tokens, memmap(tmp_path, tokens):
        assert_same(jb.take(jb.Windows(stored, length, stride=1), starts), expected)


def test_stop_iteration_from_an_array_cannot_end_a_loop_in_silence():
    class Exhausted:
        shape = (4,)
        dtype = np.dtype(np.int32)

        def __getitem__(self, index):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map(lambda row: jb.take(Exhausted(), [row]), range(4)))  # noqa: C417
