import json
import re

import numpy as np
import pytest

import jaxbatch as jb
from tests.datasets.test_idx import write
from tests.helpers import KEY
from tests.hosts import run_two
from tests.servers import serving

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

N, GROUP, WINDOWS = 2**17, 2**10, 2**13
FIRST_HALF = jb.Mixture([jb.Chunks(N // 2, 1024, lanes=4, chunk=GROUP)], [1])


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, s3_server):
    path = tmp_path_factory.mktemp("table") / "table.parquet"
    x = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(N * 256, "f4"), 256)
    pq.write_table(pa.table({"row": np.arange(N), "x": x}), path, GROUP, use_dictionary=False)
    folder, tokens = tmp_path_factory.mktemp("listed"), tmp_path_factory.mktemp("tokens")
    for host in range(2):
        (
            write(folder, f"{host}/same/a.jsonl", b"1\n2"),
            write(folder, f"{host}/renamed/{host}.bin", b"ab"),
        )
        (
            write(folder, f"{host}/swapped/{host}.jsonl", b"1\n2"),
            write(folder, f"{host}/swapped/{1 - host}.jsonl", b"3"),
        )
        write(folder, f"{host}/shifted/b/0.png", b""), write(folder, f"{host}/shifted/b/1.png", b"")
    (folder / "1/shifted/a").mkdir()
    for i, shard in enumerate(np.array_split(np.arange(WINDOWS * 1024 + 1, dtype=np.int32), 30)):
        shard.tofile(tokens / f"{i:02}.bin")
    state = jb.Loader(KEY, np.arange(N // 2), FIRST_HALF, start=16).get_state()
    (folder / "state.json").write_text(json.dumps(state))
    bucket = s3_server.upload(tokens)
    s3_server.set()
    with serving(path.parent) as server:
        reports = run_two("tests.real_size.host", server.url, folder, f"s3://{bucket}", devices=1)
    return reports, sum(server.sent) / path.stat().st_size, sum(s3_server.set()) / (WINDOWS * 4096)


def test_two_hosts(hosts):
    """One test, since each process of pytest would start the hosts again."""
    reports, times_read, times_fetched = hosts
    for report in reports:
        assert (report["ahead"], report["rest"]) == ([True] * 3, 5), "next waited for the step"
        for name in "uneven", "uneven, not ahead", "uneven, one ahead":
            delivered, error = report[name]
            assert delivered == 5 and re.search("shapes.*longest=", error)
        assert list(report["listings"]) == ["renamed", "swapped", "shifted"]
        assert all(re.search("disagree.*files", x) for x in report["listings"].values())

    (count, error), (other_count, own_error) = (report["failing"] for report in reports)
    assert count == other_count == 5
    assert re.search("[Pp]rocess 1.*read", error) and re.search("map.*record 47", own_error)

    table = jb.permutation_table(KEY, N, jb.Chunks(N, 1024, lanes=8, chunk=GROUP))
    for name in "arrays", "records":
        assert (np.hstack([report[name] for report in reports]) == table).all()
    before = jb.permutation_table(KEY, N // 2, FIRST_HALF)[:16]
    joined = np.hstack([report["joined"] for report in reports])
    assert (np.sort(np.concatenate([before, joined]), axis=None) == np.arange(N)).all()
    assert 0.99 < times_read / (2 + joined.size / N) < 1.05

    table = jb.permutation_table(KEY, WINDOWS, jb.Chunks(WINDOWS, 64, lanes=8, chunk=64))
    assert (np.hstack([report["tokens"] for report in reports]) == table).all()
    assert 0.99 < times_fetched < 1.1
