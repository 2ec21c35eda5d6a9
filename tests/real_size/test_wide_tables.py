import collections
import sys
import threading

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

GROUPS, ROWS = 64, 500


def write(path, columns, lists=False):
    rows = np.arange(GROUPS * ROWS, dtype=np.int32)
    arrays = {f"c{i}": rows + i for i in range(columns)}
    if lists:
        offsets = np.arange(len(rows) + 1, dtype=np.int32)
        arrays = {name: pa.ListArray.from_arrays(offsets, x) for name, x in arrays.items()}
    pq.write_table(pa.table(arrays), path, ROWS)
    return path


@pytest.fixture
def reads(monkeypatch):
    """How often each row group is read."""
    counts, read = collections.Counter(), pq.ParquetFile.read_row_group

    def counting(file, number, *arguments, **options):
        with lock:
            counts[number] += 1
        return read(file, number, *arguments, **options)

    lock = threading.Lock()
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counting)
    return counts


@pytest.mark.parametrize("order", ["lanes", "shuffle", "records", "workers"])
def test_each_epoch_reads_each_row_group_once_for_250_columns(order, reads, tmp_path):
    data = jb.datasets.load_parquet(write(tmp_path / "t.parquet", 250))
    sampler = jb.Epochs(data, 250) if order == "shuffle" else jb.Chunks(data, 250)
    data = jb.Records(data) if order == "records" else data
    loader = jb.Loader(KEY, data, sampler, workers=3 if order == "workers" else 1)
    for epoch in range(2):
        batch = next(iter(loader))
        rows = jb.indices_at(KEY, GROUPS * ROWS, sampler, epoch * len(loader))
        assert all((batch[f"c{i}"] == rows + i).all() for i in (0, 1, 249))
        assert set(reads.values()) == {1} and len(reads) > 55
        reads.clear()


def test_take_and_counting_lists_read_each_row_group_once(reads, tmp_path):
    data = jb.datasets.load_parquet(write(tmp_path / "t.parquet", 250, lists=True))
    assert reads == dict.fromkeys(range(GROUPS), 1)
    rows = np.arange(0, GROUPS * ROWS, 100)
    assert (jb.take(data, rows)["c249"].data[:, 0] == rows + 249).all()
    assert reads == dict.fromkeys(range(GROUPS), 2)


def test_an_epoch_makes_calls_in_proportion_to_the_columns(tmp_path):
    def calls(columns):
        data = jb.datasets.load_parquet(write(tmp_path / f"{columns}.parquet", columns))
        loader, events = jb.Loader(KEY, data, jb.Chunks(data, 1000)), collections.Counter()
        list(loader)  # so that compiling is not counted

        def count(*_):
            events[threading.get_ident()] += 1

        threading.setprofile(count), sys.setprofile(count)
        try:
            list(loader)
        finally:
            threading.setprofile(None), sys.setprofile(None)
        return events.total()

    assert calls(250) < 2.6 * calls(100)


def test_records_of_many_columns_count_all_their_bytes():
    zarr = pytest.importorskip("zarr")
    column = zarr.create_array({}, shape=(10**7,), chunks=(10**4,), dtype="f8")
    with pytest.warns(UserWarning, match="18.6 GiB.*cache"):
        jb.Loader(KEY, jb.Records({f"c{i}": column for i in range(250)}), 8)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_row_group_of_more_than_two_gibibytes(is_nested, tmp_path):
    """As image datasets have them: a column of bytes, or of structs with bytes."""
    images = pa.array([bytes([i]) * 2**22 for i in range(52)])
    column = pa.StructArray.from_arrays([images], ["bytes"]) if is_nested else images
    table = pa.table({"image": pa.chunked_array([column] * 10)})
    options = {"use_dictionary": False, "write_statistics": False, "compression": "zstd"}
    pq.write_table(table, tmp_path / "a.parquet", 520, write_batch_size=4, **options)
    assert pq.read_metadata(tmp_path / "a.parquet").row_group(0).total_byte_size > 2**31
    taken = jb.datasets.load_parquet(tmp_path)["image"][[519, 3]].tolist()
    assert taken == [column[51].as_py(), column[3].as_py()]
