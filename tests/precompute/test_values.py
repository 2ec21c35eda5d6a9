"""What `f` may give, and how it is stored."""

import collections
import datetime
import json
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from jaxbatch._precompute import joining, results
from tests.helpers import KEY, assert_same
from tests.precompute.reference import expected, files_of, rows_of, varied


@pytest.fixture
def store(tmp_path_factory):
    """Stores some records, of which the 32 pieces hold one or a few each."""

    def store(records, batch_size=None, **options):
        def f(rows):
            return [records[i] for i in rows] if batch_size else records[rows]

        folder, rows = tmp_path_factory.mktemp("result"), np.arange(len(records))
        jb.precompute(f, rows, folder, batch_size=batch_size, **options)
        return jb.precompute(f, rows, folder, batch_size=batch_size, **options)

    return store


@pytest.mark.parametrize("is_cut_up", [False, True])
def test_records_are_kept_dropped_and_multiplied_in_order(is_cut_up, tmp_path, monkeypatch):
    if is_cut_up:
        monkeypatch.setattr(results, "BLOCK_BYTES", 2000)
        monkeypatch.setattr(joining, "PART_BYTES", 3000)
    result, wanted = jb.precompute(varied, range(300), tmp_path), expected(varied, range(300))
    assert (len(list(tmp_path.glob("part-*"))) > 3) == is_cut_up
    assert rows_of(result) == rows_of(jb.precompute(varied, range(300), tmp_path)) == wanted
    chex.assert_type(result["price"], np.float64)
    chex.assert_shape(result["more"][2], (300, 2))

    order = np.asarray(jb.permutation_table(KEY, 300, 50))
    for rows, batch in zip(order, jb.Loader(KEY, result, 50, sharding="host"), strict=True):
        assert batch["more"][0].tolist() == [wanted[i]["more"][0] for i in rows]
        assert batch["more"][1].tolist() == [wanted[i]["more"][1] for i in rows]
        assert batch["ids"].mask.sum(1).tolist() == [len(wanted[i]["ids"]) for i in rows]
    texts = jb.Records({"text": result["more"][0]}, map=lambda _, x: len(x["text"]))
    assert jb.take(texts, range(300)).tolist() == [len(x["more"][0]) for x in wanted]
    assert rows_of(pickle.loads(pickle.dumps(result))) == wanted


numbers = st.integers(-(2**53), 2**53) | st.floats(allow_nan=False)
columns = st.sampled_from(
    [
        st.integers(-(2**63), 2**63 - 1),
        numbers,
        st.booleans(),
        st.lists(numbers, max_size=3),
        st.lists(st.integers(0, 9), max_size=3),
        st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=2), max_size=2),
        st.text(st.characters(), max_size=3),
        st.binary(max_size=3),
        st.lists(st.text(max_size=2), max_size=2),
        st.lists(st.binary(max_size=2), max_size=2),
    ]
).flatmap(lambda values: st.lists(values, min_size=1, max_size=6))


@settings(max_examples=100)
@given(columns, st.sampled_from([None, 1, 4]))
def test_any_column_comes_back(store, values, batch_size):
    assert rows_of(store(values, batch_size)) == values


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    "dtype",
    [bool, np.uint8, ">i2", np.uint64, np.float16, np.complex64, jnp.bfloat16, jnp.float8_e5m2],
)
def test_a_dtype_is_kept_and_numpy_alone_can_read_it(dtype, batch_size, tmp_path):
    x = (np.arange(12).reshape(6, 2) % 5).astype(dtype)
    result = jb.precompute(lambda x: x, x, tmp_path, batch_size=batch_size)
    assert result.dtype == np.dtype(dtype).newbyteorder("=")
    assert_same(jb.precompute(lambda x: x, x, tmp_path, batch_size=batch_size)[:], x)
    (field,) = json.loads((tmp_path / "manifest.json").read_text())["fields"]
    stored = np.load(tmp_path / "part-00000/0.values.npy")
    assert stored.dtype.kind in "biufc"
    assert_same(stored.view(field["dtype"]), x)


@pytest.mark.parametrize("batch_size", [None, 2, 9])
@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([1, 2, 3], "int64[]"),
        ([1, 2, 0.5], "float64[]"),
        ([True, False], "bool[]"),
        ([[True], [False]], "bool[1]"),
        ([np.float32(1), np.float32(2)], "float32[]"),
        ([np.int8(1), np.uint8(2), np.float16(3)], "float16[]"),
        ([[1, 2], [3, 4]], "int64[2]"),
        ([[1], [3, 4.5]], "ragged float64[]"),
        ([[], [], np.ones((2, 4), np.float32), np.array([])], "ragged float32[4]"),
        ([np.zeros(0, np.float32), np.ones(2, np.uint8)], "ragged uint8[]"),
        ([[], []], "int64[0]"),
        ([np.zeros((0, 3), np.int16)] * 2, "int16[0, 3]"),
        ([jax.device_put(np.ones(2, np.int32))] * 2, "int32[2]"),
        ([[np.uint16(1)], [np.uint16(2)]], "uint16[1]"),
    ],
    ids=str,
)
def test_the_type_of_a_field(values, wanted, batch_size, store):
    result = store(values, batch_size)
    array = result.values if isinstance(result, jb.Ragged) else result
    got = "ragged " * isinstance(result, jb.Ragged) + f"{array.dtype}{list(array.shape[1:])}"
    assert (got, rows_of(result)) == (wanted, [np.asarray(x).tolist() for x in values])


def test_structures(store):
    point = collections.namedtuple("Point", "x y")
    record = collections.UserDict(
        p=point(1, [2]), m=jb.Masked([1.5, 0], [True, False]), d={3: "a", 1: ()}, t=((1,),)
    )
    result = store([record] * 2)
    assert rows_of(result) == [record] * 2
    assert (type(result["m"]), result["p"].y.shape) == (jb.Masked, (2, 1))
    assert len(jb.concat([result, store([record])])["p"].x) == 3


def test_ragged_names_fields(store):
    records = [{"a": {"b": [1, 2]}, "c": [3, 4], "n": 5}] * 2
    result = store(records, ragged=["a/b"])
    assert (result["a"]["b"].lengths.tolist(), result["c"].shape) == ([2, 2], (2, 2))
    assert isinstance(store(records, ragged="c")["c"], jb.Ragged)
    with pytest.raises(ValueError, match=r"ragged.*\['b'\].*\['a/b', 'c', 'n'\]"):
        store(records, ragged=["b"])
    with pytest.raises(ValueError, match="ragged.*'n'.*row 0.*int64"):
        store(records, ragged=["n"])


def test_what_f_changes_later_is_not_stored(tmp_path):
    def f(row):
        record = {"array": buffer, "list": []}
        for i in range(3):
            buffer[:] = row + i
            record["list"].append(i)
            yield record

    buffer = np.zeros(1, int)
    assert rows_of(jb.precompute(f, range(99), tmp_path)) == [
        {"array": [row + i], "list": list(range(i + 1))} for row in range(99) for i in range(3)
    ]


@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (1, None, "None.*Masked"),
        (1, {1}, r"\bset\b"),
        (1, datetime.date(2020, 1, 1), r" date\b"),
        (1, np.datetime64("2020"), "datetime64"),
        (1, 2**64, "int64.*uint64"),
        ([1], [1, 2**64], "int64.*uint64"),
        ([1], [1, None], "only numbers"),
        ([1], [{"a": 1}], "yield"),
        ([1], [[1], [2, 3]], "differ.*shape"),
        (["a"], ["a", 1], r"str.* 1\b"),
        ([1], np.ma.masked_all(2), "masked array"),
        ([0.5], [0.5, 2**53 + 1], "9007199254740993.*round"),
        (0.5, 2**53 + 1, "integer.*round"),
        (1, "1", r"\bstr\b.*int64"),
        ("a", b"a", r"bytes.*rows? \d+.*\bstr\b"),
        (1, [1], r"int64\[n\]"),
        (1, [], "empty list"),
        ([[1]], [[1, 2]], r"int64\[n, 2\].*first axis"),
        (jnp.bfloat16.dtype.type(1), np.float16(1), "one dtype"),
    ],
    ids=str,
)
def test_a_bad_value_names_its_field_and_row(usual, odd, message, batch_size, tmp_path):
    def f(rows):
        values = [odd if row == 72 else usual for row in np.ravel(rows)]
        return {"x": {"y": values if batch_size else values[0]}}

    with pytest.raises((TypeError, ValueError), match=f"row 72.*'x/y'.*{message}"):
        jb.precompute(f, np.arange(99), tmp_path, batch_size=batch_size)
    odd = usual  # as a user would correct it
    assert len(jb.precompute(f, np.arange(99), tmp_path, batch_size=batch_size)["x"]["y"]) == 99


def test_a_float_that_comes_long_after_a_large_integer(store):
    with pytest.raises(ValueError, match="row 3.*integer.*round"):
        store([1, 2, 3, 2**60 + 1, *range(200), 0.5])
    assert store([2**60, *range(200), 0.5])[0] == 2**60


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda i: {"a": 1} | ({"b": 2} if i == 7 else {}), "row 7.*{'a': ..., 'b': ...}"),
        (lambda i: {}, "row 0.*no field"),
        (lambda i: {1.5: 1}, r"key 1\.5"),
        (lambda i: iter([None]), "row 0.*None.*Masked"),
        (lambda rng, i: i, r"\(record\).*\(rng, i\)"),
    ],
)
def test_bad_records(f, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.precompute(f, range(9), tmp_path)


def test_dropping_every_row_leaves_the_folder_free(tmp_path):
    with pytest.raises(ValueError, match=r"dropped.* 50\b"):
        jb.precompute(lambda row: None, range(50), tmp_path)
    assert files_of(tmp_path) == {}
    assert rows_of(jb.precompute(lambda row: row, range(50), tmp_path)) == list(range(50))


def test_batches_come_as_on_the_host_and_may_change_length(tmp_path):
    def f(batch):
        seen.append(batch)
        keep = batch["n"] % 10 > 3
        return {"n": double(batch["n"])[keep], "text": batch["record"]["text"][keep].tolist()}

    seen, double = [], jax.jit(lambda x: 2 * x)
    data = {
        "n": np.arange(103),
        "ids": jb.Ragged.from_list([range(i % 7) for i in range(103)]),
        "record": jb.Records([{"text": str(i)} for i in range(103)]),
    }
    result = jb.precompute(f, data, tmp_path, batch_size=4)
    batches = list(jb.Loader(None, data, 4, remainder="keep", sharding="host"))
    assert_same(seen, batches)
    assert jax.tree.map(np.result_type, seen) == jax.tree.map(np.result_type, batches)
    assert rows_of(result) == [{"n": 2 * i, "text": str(i)} for i in range(103) if i % 10 > 3]


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: {"a": x, "b": x[1:]}, r"rows 0 to 3.*'a'.* 4\b.*'b'.* 3\b"),
        (lambda x: {"a": x.sum()}, "rows 0 to 3.*'a'.*columns"),
        (lambda x: "text", "batch_size.*columns"),
    ],
)
def test_bad_batches(f, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.precompute(f, np.arange(9), tmp_path, batch_size=4)


def test_a_result_serves_every_sampler_and_view(tmp_path):
    def f(row):
        return {"ids": np.full(row % 9 + 1, row, np.uint16), "row": row}

    result = jb.precompute(f, range(200), tmp_path)
    plain = {"ids": jb.Ragged.from_list(f(i)["ids"] for i in range(200)), "row": np.arange(200)}
    for use in [
        lambda x: list(jb.Loader(KEY, x, jb.Buckets(x["ids"].lengths, 8, boundaries=2))),
        lambda x: jb.pack(x["ids"], 16, key=KEY),
        lambda x: jb.take(jb.split(KEY, x, [0.9, 0.1])[1], range(20)),
        lambda x: jb.take(jb.subset(x, x["ids"].lengths < 4), range(9)),
        lambda x: jb.Windows(x["ids"], 8, cross=True)[:5],
        lambda x: jb.take(jb.shard_data(x, jax.devices()[0]), range(9)),
    ]:
        assert_same(use(result), use(plain))


def test_the_advice_on_a_bare_sequence_works_in_the_same_folder(tmp_path):
    with pytest.raises(TypeError, match=r"list\(values\)"):
        jb.precompute(lambda n: range(n), [2, 2], tmp_path)
    with pytest.raises(ValueError, match=r'ragged=\[""\]'):
        jb.precompute(lambda n: list(range(n)), [2, 2], tmp_path, ragged=["ids"])
    result = jb.precompute(lambda n: list(range(n)), [2, 2], tmp_path, ragged=[""])
    assert (result.lengths.tolist(), result[1].tolist()) == ([2, 2], [0, 1])
