"""A folder or a wildcard gives every file of the reader's kind once, or is refused."""

import ast
import gzip
import json
import re

import pytest

from jaxbatch import datasets
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, as_jsonl, as_parquet, as_tar, every_reader, rows

pa = pytest.importorskip("pyarrow")
load_ids = READERS["jsonl"][2]


@pytest.fixture
def written(reader, tmp_path):
    """A function that writes files, whose one row is their number, and gives the reader.

    In a name, `#` stands for the reader's extension.
    """
    suffix, content, load = READERS[reader]

    def write_all(*names):
        for i, name in enumerate(names):
            write(tmp_path, name.replace("#", suffix), content([i]))
        return lambda *paths: rows(load([f"{tmp_path}/{x}".replace("#", suffix) for x in paths]))

    return write_all


@every_reader
@pytest.mark.parametrize(
    "names",
    [
        ["a-00000-of-00002#", "a-00001-of-00002#"],
        ["a-00001-of-00002#", "a-00002-of-00002#"],
        ["a#", "b#-00000-of-00002", "b#-00001-of-00002"],
        ["a-0-of-2-0123456789abcdef#", "a-1-of-2-fedcba9876543210#", "b-0-of-1#"],
        ["de/a-0-of-1#", "en/a-0-of-2#", "en/a-1-of-2#", "fr/a-0-of-2#", "fr/a-1-of-2#"],
        ["x/a-0-of-2#", "y/a-1-of-2#"],
        ["__b#", "__c/d#", "_a#", "a#"],
        ["A#", "a#", "license#", "word_index#"],
        ["eval_train_0#", "eval_train_1#"],
        ["contest#", "device#", "train#"],
        ["test#", "val#"],
    ],
)
def test_whole_sets_load_and_what_accompanies_them_is_left_out(names, written, tmp_path):
    load = written(*names)
    notes = ["README.md", "LICENSE", "SHA256SUMS", "md5sum", "Makefile", "_SUCCESS", "_started_1"]
    notes += ["dataset_info.json", "a#.md5", "a#.bak", "a#.idx", ".a#", "_temporary/0/a#"]
    for name in notes:
        write(tmp_path, name.replace("#", names[0][-4:]), b"{}")
    assert load("") == load("*") == list(range(len(names)))


@every_reader
@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["a-00000-of-00004#", "a-00001-of-00004#", "a-00003-of-00004#"], "a-00002-of-00004"),
        (["a#-00000-of-00002"], "-00001-of-00002"),
        (["a_2_of_3#", "a_3_of_3#"], "a_1_of_3"),
        (["a1of3#", "a3of3#"], "a2of3"),
        (["a-1-of-3#", "a-2-of-3#"], "a-0-of-3"),
        (["de/a-0-of-2#", "de/a-1-of-2#", "en/a-0-of-2#"], "en/a-1-of-2"),
    ],
)
def test_a_missing_shard_is_named_and_the_advice_works(names, missing, written):
    load = written(*names)
    for pattern in "", "*", "**/a*":
        with pytest.raises(FileNotFoundError, match=f"lacks.*{missing}.*list"):
            load(pattern)
    assert load(*names) == list(range(len(names)))


@every_reader
def test_a_wildcard_may_ask_for_a_part_of_a_set(written):
    load = written(*(f"a-0000{i}-of-00004#" for i in (0, 1, 2)))
    assert load("a-0000[01]-*") == load("a-{00000..00001}-of-00004#") == [0, 1]
    assert load("*-00001-*") == [1]
    assert load("a-0000[124]-*") == [1, 2]
    with pytest.raises(FileNotFoundError, match="a-00003-of-00004"):
        load("a-0000[1-3]-*")


@every_reader
def test_two_sets_of_shards_are_refused_and_the_advice_works(written):
    load = written("a-0-of-2#", "a-1-of-2#", "a-0-of-3#", "a-1-of-3#", "a-2-of-3#")
    for pattern in "", "a-*":
        with pytest.raises(ValueError, match="two sets.*a-0-of-2.*a-0-of-3") as caught:
            load(pattern)
    assert load(re.search('"folder/(.*)"', str(caught.value))[1]) == [2, 3, 4]


@pytest.mark.parametrize(
    ("reader", "names"),
    [
        ("jsonl", ["a.jsonl", "a.jsonl.gz"]),
        ("jsonl", ["a.jsonl.zst", "a.ndjson"]),
        ("tfrecord", ["a.tfrecord-0-of-1", "a.tfrecord-0-of-1.gz"]),
        ("tokens", ["a.bin", "a.npy"]),
        ("parquet", ["a-0-of-1-0123456789abcdef.parquet", "a-0-of-1-fedcba9876543210.parquet"]),
    ],
)
def test_two_forms_of_a_file_are_refused_and_the_advice_works(names, written):
    load = written(*names)
    for pattern in "", "a*":
        with pytest.raises(ValueError, match=f"twice.*{names[0]}.*{names[1]}.*glob.*list"):
            load(pattern)
    assert load(f"*{names[1][1:]}") == [1]
    assert load(*names) == [0, 1]


@every_reader
@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        *(("a_train_0#", f"b_{x}_0#") for x in ("val", "valid", "dev", "eval", "holdout")),
        ("training/0#", "testing/0#"),
        ("TrainSet#", "TestSet#"),
        ("llm_eval_train#", "llm_eval_test#"),
        ("train/train-0#", "test/train-0#"),
    ],
)
def test_two_splits_are_refused_and_the_advice_works(train, held_out, written):
    load = written(train, held_out)
    names = f"{train[:-1]}.*{held_out[:-1]}"
    for pattern in "", "*":
        with pytest.raises(ValueError, match=f"both train and .*{names}.*glob.*list"):
            load(pattern)
    assert load(train[:-1] + "*", held_out[:-1] + "*") == load(f"{{{train},{held_out}}}") == [0, 1]


@every_reader
@pytest.mark.parametrize("stray", ["part-00001", "000000_0", "xab", "b#.1", "sub/part-0.c000"])
def test_a_file_that_may_be_data_is_refused_and_the_advice_works(stray, written, tmp_path):
    load = written("a#", stray)
    with pytest.raises(ValueError, match=f"{stray.replace('#', '.*')}.*left out.*list") as caught:
        load("")
    (glob,) = ast.literal_eval(re.search(r"\[.*\]", str(caught.value))[0])
    assert load(glob.removeprefix(f"{tmp_path}/")) == [0]
    assert load("*#", stray) == [0, 1]


@every_reader
@pytest.mark.parametrize("name", ["b#.part", "b#.crdownload", "a#.aria2", "part-1.tmp"])
def test_an_unfinished_file_is_refused(name, written):
    load = written("a#", name)
    for pattern in "", "*":
        with pytest.raises(ValueError, match=f"being written.*{name.replace('#', '.*')}.*list"):
            load(pattern)
    assert load("a#") == [0]


@pytest.mark.parametrize("name", ["000000_0", "b.parquet.gzip"])
def test_files_with_other_names_are_read_if_they_are_alone_or_a_wildcard_has_them(name, tmp_path):
    load = READERS["parquet"][2]
    write(tmp_path, name, as_parquet([1]))
    assert rows(load(tmp_path)) == [1]
    write(tmp_path, "z.parquet", as_parquet([2]))
    assert rows(load(tmp_path / "*")) == [1, 2]


def test_a_compressed_tar_beside_plain_ones_is_refused_until_it_is_unpacked(tmp_path):
    write(tmp_path, "a.tar", as_tar([0])), write(tmp_path, "b.tar.gz", gzip.compress(as_tar([1])))
    with pytest.raises(ValueError, match="b.tar.gz.*left out"):
        datasets.load_tar(tmp_path)
    with pytest.raises(ValueError, match="gunzip"):
        datasets.load_tar(tmp_path / "*")
    write(tmp_path, "b.tar", as_tar([1]))
    assert rows(READERS["tar"][2](tmp_path)) == rows(READERS["tar"][2](tmp_path / "*")) == [0, 1]


@pytest.mark.parametrize("indent", [None, 2])
def test_beside_jsonl_a_json_of_lines_is_data_and_one_of_a_value_is_not(indent, tmp_path):
    write(tmp_path, "a.jsonl", as_jsonl([0])), write(tmp_path, "b.json", as_jsonl([1, 2]))
    write(tmp_path, "metadata.json", b'{"x": 3}\n{"x": 4}')
    for name, value in ("c.json", {"rows": [1]}), ("d.json", [[9, ""], [8, ""]]), ("e.json", "v1"):
        write(tmp_path, name, json.dumps(value, indent=indent).encode() + b"\n\n")
    for paths in tmp_path, tmp_path / "*":
        assert list(datasets.load_jsonl(paths)) == [[0, ""], [1, ""], [2, ""], {"x": 3}, {"x": 4}]


@pytest.mark.parametrize("content", [b'{\n"x": 1\n}\n{\n"x": 2\n}', b'{"x": 1}\r{"x": 2}'])
def test_a_json_of_several_values_that_are_not_lines_is_no_metadata(content, tmp_path):
    write(tmp_path, "a.jsonl", as_jsonl([0])), write(tmp_path, "b.json", content)
    with pytest.raises(ValueError, match="b.json.*left out"):
        datasets.load_jsonl(tmp_path)


def test_an_array_beside_a_compressed_one_is_data(tmp_path):
    write(tmp_path, "a.json", b"[1, 2]"), write(tmp_path, "b.json.gz", gzip.compress(b"[3]"))
    assert list(datasets.load_jsonl(tmp_path)) == [1, 2, 3]


def test_a_json_shard_of_one_record_is_not_taken_for_metadata(tmp_path):
    write(tmp_path, "part-0.json", b'{"x": 0}\n{"x": 1}\n')
    write(tmp_path, "dataset_info.json", b'{"rows": 3}')
    assert len(datasets.load_jsonl(tmp_path)) == 2
    write(tmp_path, "labels.json", b'["cat", "dog"]')
    with pytest.raises(ValueError, match="labels.json.*glob"):
        datasets.load_jsonl(tmp_path)
    (tmp_path / "labels.json").unlink()
    write(tmp_path, "part-1.json", b'{"x": 2}\n')
    with pytest.raises(ValueError, match="part-1.json.*glob"):
        datasets.load_jsonl(tmp_path)
    assert [record["x"] for record in datasets.load_jsonl(tmp_path / "*.json")] == [0, 1, 2]


@pytest.mark.parametrize("partitions", [None, ["day", "hour"]])
def test_a_delta_table_is_refused_and_the_advice_works(partitions, monkeypatch, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for ids in [1, 2], [3]:
        table = pa.table({"id": ids, "day": [1] * len(ids), "hour": [2] * len(ids)})
        deltalake.write_deltalake(tmp_path, table, mode="overwrite", partition_by=partitions)
    inner = tmp_path / "day=1/hour=2" if partitions else tmp_path
    monkeypatch.chdir(inner)
    for paths in tmp_path, tmp_path / "**/*.parquet", inner, inner / "*.parquet", ".":
        with pytest.raises(ValueError, match=r"Delta table.*read_delta.*file_uris") as caught:
            datasets.load_parquet(paths)
    folder = re.search(r"read_delta\('(.*)'\)", str(caught.value))[1]
    assert rows(datasets.from_arrow(pytest.importorskip("polars").read_delta(folder))["id"]) == [3]
    assert rows(datasets.load_parquet(deltalake.DeltaTable(folder).file_uris())["id"]) == [3]


def test_an_iceberg_table_is_refused_and_the_advice_works(tmp_path):
    pytest.importorskip("pyiceberg")
    from pyiceberg.catalog.memory import InMemoryCatalog
    from pyiceberg.table import StaticTable

    catalog = InMemoryCatalog("test", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.sales", pa.schema({"id": pa.int64(), "day": pa.int64()}))
    with table.update_spec() as update:
        update.add_identity("day")
    table.append(pa.table({"id": [1, 2], "day": [1, 1]}))
    table.overwrite(pa.table({"id": [3], "day": [1]}))
    catalog.close()
    for paths in "", "shop/sales", "shop/sales/data", "shop/sales/data/day=1/*.parquet":
        with pytest.raises(ValueError, match="sales is an Iceberg table.*pyiceberg") as caught:
            datasets.load_parquet(tmp_path / paths)
    metadata = re.search(r"from_metadata\('(.*)'\)", str(caught.value))[1]
    assert rows(
        datasets.from_arrow(StaticTable.from_metadata(metadata).scan().to_arrow())["id"]
    ) == [3]


def test_a_folder_that_is_laid_out_as_a_hudi_table_is_refused(tmp_path):
    write(tmp_path, ".hoodie/hoodie.properties", b"")
    write(tmp_path, "2024/05/.hoodie_partition_metadata", b"")
    write(tmp_path, "2024/05/f1_0-1-1_20240501.parquet", as_parquet([1]))
    for paths in "", "2024", "2024/05/*":
        with pytest.raises(ValueError, match="Hudi table.*hudi.*from_arrow"):
            datasets.load_parquet(tmp_path / paths)


def test_plain_parquet_beside_a_table_or_a_folder_of_metadata_is_read(tmp_path):
    write(tmp_path, "data/a.parquet", as_parquet([1]))
    write(tmp_path, "metadata/labels.json", b"{}"), write(tmp_path, "other/_delta_log/0.json", b"")
    for paths in "", "data", "*/a.parquet":
        assert rows(datasets.load_parquet(tmp_path / paths)["id"]) == [1]
