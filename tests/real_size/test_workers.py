import os

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY
from tests.servers import serving

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
psutil = pytest.importorskip("psutil")

ROWS, WIDTH = 2304, 1024  # a file is one row group of 18 MiB


def shards(folder, count):
    values = np.repeat(np.arange(ROWS, dtype=np.float64), WIDTH)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, WIDTH)})
    pq.write_table(table, folder / "0.parquet", use_dictionary=False, compression="none")
    for i in range(1, count):
        os.link(folder / "0.parquet", folder / f"{i}.parquet")
    return count * (folder / "0.parquet").stat().st_size


def test_a_worker_that_holds_a_gigabyte_lasts_the_epoch(tmp_path):
    shards(tmp_path, 64)
    data = jb.datasets.load_parquet(tmp_path) | {"row": np.arange(64 * ROWS)}
    data["pid"] = jb.Records(range(64 * ROWS), lambda rows: np.full(len(rows), os.getpid()))
    rows, pids, held = [], set(), 0
    with jb.Loader(KEY, data, jb.Chunks(data, 2048), processes=True) as loader:
        for batch in map(jax.device_get, loader):
            assert (batch["x"][:, -1] == batch["row"] % ROWS).all()
            rows.append(batch["row"])
            pids.add(pid := int(batch["pid"][0]))
            held = max(held, psutil.Process(pid).memory_info().rss)
    assert (np.sort(np.concatenate(rows)) == np.arange(64 * ROWS)).all()
    assert (len(pids), held > 2**30) == (1, True)


@pytest.mark.parametrize("as_records", [False, True], ids=["arrays", "records"])
def test_three_workers_read_500_mb_about_once_between_them(as_records, tmp_path):
    def summary(_, record):
        return {"x": record["x"][-1:], "row": record["row"]}

    stored, n = shards(tmp_path, 28), 28 * ROWS
    with serving(tmp_path) as server:
        data = jb.datasets.load_parquet(server.url) | {"row": np.arange(n)}
        data = jb.Records(data, map=summary) if as_records else data
        sampler = jb.Chunks(data, 512, lanes=7)
        with jb.Loader(KEY, data, sampler, workers=3, processes=True) as loader:
            batches = [(np.array(x["x"][:, -1]), np.array(x["row"])) for x in loader]
    values, rows = map(np.stack, zip(*batches, strict=True))
    assert (rows == jb.permutation_table(KEY, n, sampler)).all()
    assert (values == rows % ROWS).all()
    assert stored > 500e6 and 0.99 < sum(server.sent) / stored < 1.1
