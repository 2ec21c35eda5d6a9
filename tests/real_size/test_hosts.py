import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY
from tests.hosts import run_two
from tests.servers import serving

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

N, GROUP = 2**17, 2**10


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.parquet"
    x = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(N * 256, "f4"), 256)
    pq.write_table(pa.table({"row": np.arange(N), "x": x}), path, GROUP, use_dictionary=False)
    with serving(path.parent) as server:
        reports = run_two("tests.real_size.host", server.url, devices=1)
    return reports, sum(server.sent) / path.stat().st_size


def test_two_hosts(hosts):
    """One test, since each process of pytest would start the hosts again."""
    reports, times_read = hosts
    for report in reports:
        assert (report["ahead"], report["rest"]) == ([True] * 3, 5), "next waited for the step"
        for name in "uneven", "uneven, not ahead", "uneven, one ahead":
            delivered, error = report[name]
            assert delivered == 5 and "different shapes" in error

    (count, error), (other_count, own_error) = (report["failing"] for report in reports)
    assert count == other_count == 5
    assert "Process 1 could not read" in error and "map failed on record 47" in own_error

    table = jb.permutation_table(KEY, N, jb.Chunks(N, 1024, lanes=8, chunk=GROUP))
    for name in "arrays", "records":
        assert (np.hstack([report[name] for report in reports]) == table).all()
    assert 0.99 < times_read / 2 < 1.1
