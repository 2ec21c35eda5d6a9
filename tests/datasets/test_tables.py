"""Arrow, polars, pandas, Hugging Face and Parquet, against pyarrow's own values."""

import decimal
import io
import pickle

import chex
import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.datasets import from_arrow, load_parquet
from tests.datasets.test_idx import write
from tests.helpers import KEY, assert_same

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

NUMBERS = {
    "id": pa.array([881250949, 2, 3, 4, 5]),
    "half": pa.array(np.float16([0.5, 1, 2, 3, 4])),
    "flag": pa.array([True, False, True, True, False]),
    "pair": pa.array([[1, 2], [3, 4], [5, 6], [7, 8], [9, 0]], pa.list_(pa.uint8(), 2)),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(20).reshape(5, 2, 2)),
    "coded": pa.array([7, 7, 9, 7, 9]).dictionary_encode(),
    "ids": pa.array([[1], [], [2, 3, 4], [5], []], pa.large_list(pa.int16())),
    "points": pa.array([[[1, 2]], [], [], [[3, 4], [5, 6]], []], pa.list_(pa.list_(pa.int8(), 2))),
}
OBJECTS = {
    "text": pa.array(["a", "", "c\0", "é", "e"]),
    "bytes": pa.array([b"\0", b"b", b"", b"d", b"e"]),
    "struct": pa.array([{"a": i, "b": None if i else "x"} for i in range(5)]),
    "price": pa.array([decimal.Decimal("1.10")] * 5),
    "nested": pa.array([[[1], []], [], [[2]], [], []]),
}
NULLS = {
    "age": pa.array([1, None, 3, 4, None]),
    "tags": pa.array([[1], None, [], [2, 3], None]),
    "name": pa.array(["a", None, "c", "d", None]),
}
TABLE = pa.table(NUMBERS | OBJECTS | NULLS)


@pytest.fixture(params=["table", "chunked", "parquet"])
def load(request, tmp_path):
    def run(table, *arguments, **options):
        if request.param == "parquet":
            pq.write_table(table, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet", 2)
            return load_parquet(path, *arguments, **options)
        pieces = [table] if request.param == "table" else [table[:2], table[2:2], table[2:]]
        return from_arrow(pa.concat_tables(pieces), *arguments, **options)

    return run


def values(leaf):
    if isinstance(leaf, jb.Masked):
        return [
            x if real else None for x, real in zip(values(leaf.data), leaf.mask[:], strict=True)
        ]
    return [x.tolist() if isinstance(x, np.ndarray | np.generic) else x for x in leaf]


def test_every_column_has_pyarrows_values(load):
    data = load(TABLE, nulls=list(NULLS))
    expected = TABLE.to_pydict() | {"tensor": np.arange(20).reshape(5, 2, 2).tolist()}
    assert {name: values(leaf) for name, leaf in data.items()} == expected
    assert [name for name, x in data.items() if isinstance(x, jb.Ragged)] == ["ids", "points"]
    batch = jb.Loader(None, {name: data[name] for name in [*NUMBERS, "age", "tags"]}, 5).peek()
    assert (batch["id"][0], batch["tags"].data.mask.sum(), batch["age"].mask.sum()) == (
        881250949,
        3,
        3,
    )
    with pytest.raises(TypeError, match=r"data\['text'\].*Python objects.*Records"):
        jb.Loader(KEY, {"text": data["text"]}, 1)
    records = jb.Records(data, map=lambda _, r: len(r["text"]) + 10 * r["name"].mask)
    assert jb.take(records, [2, 1]).tolist() == [12, 0]


@pytest.mark.parametrize("name", NULLS)
def test_a_null_is_an_error_that_names_the_column_and_the_fix(load, name):
    with pytest.raises(ValueError, match=rf"null.*column '{name}'.*nulls=\['{name}'\]"):
        values(load(TABLE, [name])[name])
    with pytest.raises(ValueError, match="null.*list.*row 2.*'x'"):
        load(pa.table({"x": [[1], [], [2, None]]}), nulls=["x"])


def test_longest_pads_and_refuses_and_the_advice_works(load):
    ids = load(TABLE, ["ids"], longest={"ids": 4})["ids"]
    assert (jb.take(ids, [2]).data.tolist(), ids.lengths.tolist()) == (
        [[2, 3, 4, 0]],
        [1, 0, 3, 1, 0],
    )
    with pytest.raises(ValueError, match=r" 3\b.*row 2.*'ids'.*truncate"):
        jb.take(load(TABLE, ["ids"], longest={"ids": 2}), [2])
    assert load(TABLE, ["ids"])["ids"].truncate(2)[2].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["idd"]}, "no column 'idd'"),
        ({"columns": ["id"], "longest": {"id": 3}}, "longest.*'id'.*lists"),
        ({"columns": ["id"], "nulls": "id"}, "nulls.*list.*'id'"),
    ],
)
def test_wrong_names_are_refused(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(TABLE, **options)


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas", "datasets"])
def test_a_whole_table_is_told_of_from_arrow_which_keeps_each_dtype(library):
    module, columns = (
        pytest.importorskip(library),
        {"id": [881250949, 2], "x": [0.5, np.nan], "s": ["a", "b"]},
    )
    build = getattr(module, "table" if library == "pyarrow" else "DataFrame", None)
    table = (build or module.Dataset.from_dict)(columns)
    if library != "pandas":
        with pytest.raises(TypeError, match="from_arrow"):
            jb.Loader(KEY, table, 1)
    data = from_arrow(table)
    assert list(data.pop("s")) == columns.pop("s")
    assert_same(jb.Loader(None, data, 2).peek(), {name: np.array(x) for name, x in columns.items()})


def test_columns_are_leaves_and_are_not_copied():
    array = np.arange(6.0)
    assert np.shares_memory(from_arrow(pa.table({"x": array}))["x"], array)
    assert jb.take(NUMBERS["ids"], [2]).data.tolist() == [[2, 3, 4]]
    with pytest.raises(ValueError, match="null.*row 1"):
        jb.take(pytest.importorskip("polars").Series([16777217, None]), [0])


def test_hugging_face_datasets_as_they_stand():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        x=datasets.Array2D((1, 2), "int32"), y=datasets.Value("int64"), t=datasets.Value("string")
    )
    columns = {
        "x": np.arange(20).reshape(10, 1, 2),
        "y": [*range(9), None],
        "t": list("abcdefghij"),
    }
    dataset = datasets.Dataset.from_dict(columns, features).shuffle(0)
    dataset = dataset.filter(lambda row: row["y"] is not None).select(range(1, 8))
    assert {name: values(leaf) for name, leaf in from_arrow(dataset).items()} == dataset[:]


def test_a_folder_as_spark_writes_it(tmp_path):
    def part(name, rows):
        pq.write_table(pa.table({"x": pa.array(rows, "int64")}), write(tmp_path, name, b""))

    part("year=2024/city=S%C3%A3o/part-1.snappy.parquet", [3])
    part("year=2024/city=Oslo/part-0.parquet", [])
    part("year=2023/city=Oslo/part-0.parquet", [1, 2])
    part("_temporary/0/part-9.parquet", [99])
    for marker in "_SUCCESS", ".part-0.parquet.crc", "README.md":
        write(tmp_path, marker, b"")
    data = {name: values(leaf) for name, leaf in load_parquet(tmp_path).items()}
    assert data == {"x": [1, 2, 3], "year": [2023, 2023, 2024], "city": ["Oslo", "Oslo", "São"]}
    assert list(load_parquet(tmp_path / "year=2023")) == ["x", "city"]


def test_paths_may_be_an_iterator(tmp_path):
    pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "a.parquet")
    assert values(load_parquet(tmp_path.glob("*.parquet"))["x"]) == [1, 2]


def test_splits_in_one_folder_are_refused(tmp_path):
    for split in "train", "test":
        pq.write_table(TABLE.select(["id"]), write(tmp_path, f"data/{split}-00000.parquet", b""))
    with pytest.raises(ValueError, match="train and test"):
        load_parquet(tmp_path)
    assert len(load_parquet(tmp_path / "**/train-*.parquet")["id"]) == 5


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": [1], "y": [0.5]}, "'y'.*double.*b.parquet.*int64"),
        ({"x": [1]}, "'y'.*missing.*b.parquet"),
        ({"x": [1], "y": [1], "z": [1]}, "'z'.*int64.*b.parquet.*missing"),
    ],
)
def test_schemas_that_differ_are_named_and_the_advice_works(other, message, tmp_path):
    pq.write_table(pa.table({"x": [0], "y": [0]}), tmp_path / "a.parquet")
    pq.write_table(pa.table(other), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=f"{message}.*columns="):
        load_parquet(tmp_path)
    assert values(load_parquet(tmp_path, ["x"])["x"]) == [0, 1]


def test_a_truncated_or_changed_file_is_named(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a.parquet")
    data = load_parquet(path, ["id"])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="a.parquet.*truncated"):
        load_parquet(path)
    with pytest.raises(ValueError, match="a.parquet.*changed"):
        jb.take(data, [0])


def test_longest_is_the_width_of_every_part(load):
    ids = load(TABLE, ["ids"], longest={"ids": 16})["ids"]
    plain = load(TABLE, ["ids"])["ids"]
    moved = jb.shard_data(ids, jax.devices()[0])
    for column in ids, moved, ids.truncate(99), jb.concat([plain, ids]):
        parts = [*jb.split(KEY, column, [0.4, 0.6]), jb.subset(column, [1])]
        for part in *parts, jb.concat(parts):
            chex.assert_shape(jb.take(part, [0]).data, (1, 16))
    assert jb.subset(plain, [0]).longest == 1


def test_the_real_values_of_a_column_with_nulls(load):
    price = load(pa.table({"price": [50.0, 50, None, 50]}), nulls=["price"])["price"]
    with pytest.raises(TypeError, match=r"np.asarray\(data\)\[np.asarray\(mask\)\]"):
        np.asarray(price)
    data, mask = price
    assert np.asarray(data)[np.asarray(mask)].tolist() == [50] * 3


def test_a_hugging_face_transform_is_never_skipped_in_silence():
    def double(batch):
        return batch | {"x": [2 * x for x in batch["x"]]}

    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [1, 2], "y": [3, 4]})
    dataset = dataset.with_transform(double)
    with pytest.raises(ValueError, match=r"Records\(dataset\).*with_format\(None\)"):
        from_arrow(dataset)
    assert jb.take(jb.Records(dataset), [0, 1])["x"].tolist() == [2, 4]
    assert values(from_arrow(dataset.with_format(None))["x"]) == [1, 2]


def test_a_hugging_face_transform_that_leaves_the_first_rows_alone_is_refused_too():
    def clip(batch):
        return {"x": [min(x, 90) for x in batch["x"]]}

    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": range(100)})
    dataset = dataset.with_transform(clip)
    for view in dataset, dataset.select(range(1, 100, 2)):
        with pytest.raises(ValueError, match=r"transform.*Records\(dataset\)"):
            from_arrow(view, ["x"])
    assert jb.take(jb.Records(dataset), [3, 99])["x"].tolist() == [3, 90]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["007", "7"], ["007", "7"]),
        (["01", "12"], [1, 12]),
        (["", "3"], [None, 3]),
        (["", "007", "7"], [None, "007", "7"]),
        (["", "a"], ["", "a"]),
    ],
)
def test_partitions_that_differ_stay_apart(texts, expected, tmp_path):
    for text in texts:
        pq.write_table(pa.table({"x": [0]}), write(tmp_path, f"k={text}/0.parquet", b""))
    assert values(load_parquet(tmp_path, nulls=["k"])["k"]) == expected


def test_shards_as_pandas_writes_them(tmp_path):
    pd = pytest.importorskip("pandas")
    empty = pd.DataFrame({"n": [None] * 3, "s": [None] * 3, "ids": [[]] * 3}, index=[5, 1, 2])
    empty.to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"n": [4], "s": ["a"], "ids": [[7]]}).to_parquet(tmp_path / "1.parquet")
    data = {name: values(x) for name, x in load_parquet(tmp_path, nulls=["n", "s"]).items()}
    assert data == {"n": [None] * 3 + [4], "s": [None] * 3 + ["a"], "ids": [[], [], [], [7]]}
    with pytest.raises(ValueError, match=r"\bnull\b"):
        values(load_parquet(tmp_path, ["n"])["n"])
    index = "__index_level_0__"
    assert values(load_parquet(tmp_path / "0.parquet", [index])[index]) == [5, 1, 2]
    with pytest.raises(ValueError, match=f"'{index}'.*missing.*1.parquet"):
        load_parquet(tmp_path, [index])


def test_an_empty_list_in_a_bare_repeated_field_is_no_null(tmp_path):
    """pyarrow cannot write one. It has the levels of a list, so only the footer is changed."""
    lists = pa.field("x", pa.list_(pa.field("element", pa.int32(), False)), False)
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table([[[1, 2], [], [3]]], pa.schema([lists])), path, store_schema=False)
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # In Thrift: the list of four schema elements becomes the root and `repeated int32 x`.
    first, end = content.index(b"\x35\x00\x18\x01x", start), content.index(b"element\0", start) + 8
    footer = content[start:first].replace(b"\x19\x4c", b"\x19\x2c") + b"\x15\x02\x25\x04\x18\x01x\0"
    footer += content[end:].replace(b"\x38\x01x\x04list\x07element", b"\x18\x01x")
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    stored = pq.read_metadata(path).row_group(0).column(0)
    assert (stored.path_in_schema, stored.statistics.null_count) == ("x", 1)
    assert (
        values(load_parquet(path)["x"]) == pq.read_table(path)["x"].to_pylist() == [[1, 2], [], [3]]
    )


def test_a_state_is_told_that_longest_moves_the_chunks(tmp_path):
    pq.write_table(pa.table({"x": [[1], [], [], [2], [3], [4]]}), tmp_path / "a.parquet", 2)

    def loader(**options):
        data = load_parquet(tmp_path, **options)
        return jb.Loader(KEY, data, jb.Chunks(data, 2))

    with pytest.raises(ValueError, match="same arguments.*longest="):
        loader(longest={"x": 1}).set_state(loader().get_state())
    loader().set_state(loader().get_state())


FLOAT = pa.float32()


@pytest.mark.parametrize(
    ("one", "other", "rows"),
    [
        (pa.list_(FLOAT), pa.list_(FLOAT, 2), [[0.5, 1], [2, 3]]),
        (pa.large_list(pa.float64()), pa.list_(FLOAT, 2), [[0.1, 1, 2], [2, 3]]),
        (pa.list_(FLOAT, 1), pa.list_(FLOAT, 2), [[0.5], [2, 3]]),
        (pa.list_(pa.null()), pa.list_(FLOAT, 2), [[], [2, 3]]),
        (pa.int64(), pa.int8(), [2**40, -1]),
        (pa.int64(), pa.uint64(), [7, 2**63 + 5]),
        (pa.float64(), FLOAT, [0.1, 0.5]),
        (pa.string_view(), pa.dictionary(pa.int32(), pa.string()), ["a", "b"]),
        (pa.list_(pa.string_view()), pa.large_list(pa.large_string()), [["a"], ["b"]]),
        (pa.struct({"a": pa.string_view()}), pa.struct({"a": pa.string()}), [{"a": "x"}] * 2),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_shards_whose_types_can_be_unified_are_one_column(one, other, rows, order, tmp_path):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for path, arrow_type, row in zip(paths, (one, other), rows, strict=True):
        pq.write_table(pa.table({"x": pa.array([row], arrow_type)}), path)
    assert values(load_parquet(paths[::order])["x"]) == rows[::order]


@pytest.mark.parametrize(
    "rows", [["a", b"b"], [[1], [0.5]], [True, 1], [[1], 1], [-1, np.uint64(2**63)]]
)
def test_shards_whose_values_would_change_are_refused(rows, tmp_path):
    for name, row in zip("ab", rows, strict=True):
        pq.write_table(pa.table({"x": [row]}), tmp_path / f"{name}.parquet")
    with pytest.raises(ValueError, match="'x'.*a.parquet.*one schema"):
        values(load_parquet(tmp_path)["x"])


def test_a_page_that_fails_its_checksum_is_named(tmp_path):
    path, plain = tmp_path / "a.parquet", {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"x": range(7000, 7100)}), path, 50, write_page_checksum=True, **plain)
    assert values(load_parquet(path)["x"]) == list(range(7000, 7100))
    path.write_bytes(path.read_bytes().replace(np.int64(7070).tobytes(), np.int64(7071).tobytes()))
    with pytest.raises(ValueError, match="a.parquet.*row group 1.*checksum"):
        values(load_parquet(tmp_path)["x"])


def test_the_json_of_hugging_face_gives_its_values(tmp_path):
    datasets = pytest.importorskip("datasets")
    json, text = datasets.Json(), datasets.Value("string")
    features = datasets.Features(
        one=json, many=datasets.List(json), inner={"a": json, "b": text}, raw=datasets.Json(False)
    )
    columns = {
        "one": [{"a": 1}, [1, "x"], None],
        "many": [[{"a": [1]}, 2], [], [None]],
        "inner": [{"a": {"z": 0.5}, "b": "[1]"}] * 3,
        "raw": [{"a": 1}] * 3,
    }
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    for data, expected in [
        (load_parquet(tmp_path, nulls=["one"]), dataset),
        (from_arrow(dataset, nulls=["one"]), dataset),
        (pickle.loads(pickle.dumps(from_arrow(dataset.select([1, 0])))), dataset.select([1, 0])),
    ]:
        assert {name: values(leaf) for name, leaf in data.items()} == expected[:]
    not_theirs = pa.table({"x": pa.array(["[1]"], pa.json_())})
    assert values(from_arrow(not_theirs)["x"]) == ["[1]"]


def test_a_blank_of_pandas_is_a_null_where_nulls_names_its_column():
    frame = pytest.importorskip("pandas").read_csv(io.StringIO("a,b,c\n1,,x\n,2.5,\n"))
    data = from_arrow(frame, nulls=["a", "c"])
    assert (values(data["a"]), values(data["c"])) == ([1, None], ["x", None])
    assert data["a"].data.tolist() == [1, 0]
    np.testing.assert_array_equal(data["b"], [np.nan, 2.5])


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "Float32", "double[pyarrow]"])
def test_a_column_of_pandas_with_a_gap_is_no_leaf(dtype):
    pd = pytest.importorskip("pandas")
    column = pd.Series([1, pd.NA], dtype=dtype)
    for leaf in column, column.to_frame("x"), pd.Index(column), column.array:
        with pytest.raises(ValueError, match=r"no value in row 1.*fillna\(0\)"):
            jb.take(leaf, [0, 1])
    assert jb.take(column.fillna(0), [0, 1]).tolist() == [1, 0]
    assert np.isnan(jb.take(pd.Series([np.nan]), [0])).all()


def test_text_with_nulls_is_empty_there_and_can_be_precomputed(load, tmp_path):
    columns = {"name": [None, None, "c", None], "raw": [b"a", None, b"", b"d"]}
    columns["words"] = [["a"], None, ["b", "c"], []]
    table = load(pa.table(columns), nulls=list(columns))
    assert [table[name].data[1] for name in columns] == ["", b"", []]
    for batch_size in None, 2:
        stored = jb.precompute(None, table, tmp_path / f"{batch_size}", batch_size=batch_size)
        assert {name: values(stored[name]) for name in columns} == columns
    names = jb.precompute(lambda row: row["name"].filled("?"), table, tmp_path / "filled")
    assert list(names) == ["?", "?", "c", "?"]


def test_a_shard_with_only_nulls_has_empty_text_too(tmp_path):
    pq.write_table(pa.table({"s": [None, None]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"s": ["a"]}), tmp_path / "1.parquet")
    assert list(load_parquet(tmp_path, nulls=["s"])["s"].data) == ["", "", "a"]
