import re

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.feed.test_caching import write_parquet
from tests.helpers import KEY
from tests.hosts import run_two
from tests.placement import process
from tests.servers import serving

ROWS = np.arange(9, dtype=np.int32)


def lists(batches):
    return [[x.tolist() for x in jax.tree.leaves(batch)] for batch in batches]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_parquet(folder := tmp_path_factory.mktemp("parquet"), groups=160, rows=300)
    with serving(folder) as server:
        server.stored = sum(path.stat().st_size for path in folder.iterdir())
        yield server


@pytest.fixture(scope="module")
def reports(server, tmp_path_factory):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path_factory.mktemp("names") / "names.parquet"
    pq.write_table(pa.table({"row": ROWS[:8], "name": ROWS[:8].astype(str)}), path, 2)
    return run_two(process.__name__, server.url, path, devices=2)


@pytest.fixture
def alone():
    return jb.Loader(KEY, ROWS, 4, remainder="pad", transform=process.add_key)


@pytest.mark.parametrize(
    "name",
    ["host", "local", "rows", "scan-host", "scan-local", "scan-rows", "interleaved", "batch_at"],
)
def test_global_batches_masks_and_keys_equal_those_of_one_process(reports, alone, name):
    assert reports[0][name] == reports[1][name] == lists(alone)


@pytest.mark.parametrize("name", ["pmap", "pmap-local"])
def test_per_device_gives_each_process_its_slice(reports, alone, name):
    first, second = (report[name] for report in reports)
    joined = [list(map(list.__add__, a, b)) for a, b in zip(first, second, strict=True)]
    assert joined == lists(alone)
    assert second[2][-1] == [False, False]  # its share of the third step is all padding
    assert [report[f"{name}-sum"] for report in reports] == [36, 36]


def test_each_process_reads_only_its_own_rows(reports):
    table = np.asarray(jb.permutation_table(KEY, 8, 4))
    assert [report["reads"] for report in reports] == [table[:, :2].tolist(), table[:, 2:].tolist()]


def test_every_process_gets_the_whole_of_what_stays_and_reads_its_share_of_the_rest(reports):
    table = jb.permutation_table(KEY, 8, 4).tolist()
    for report, own in zip(reports, (slice(2), slice(2, 4)), strict=True):
        seen = report["staying"]
        assert (seen["whole"], seen["reads"]) == (table, [rows[own] for rows in table])
        assert [seen[i] for i in "0123"] == [[[rows, rows[own]] for rows in table]] * 4


def test_buckets_agree_on_shapes_and_rows(reports):
    ragged = process.sequences()
    buckets = jb.Buckets(ragged.lengths, max_tokens=16, boundaries=2, multiple_of=4)
    assert reports[0]["buckets"] == reports[1]["buckets"] == lists(jb.Loader(KEY, ragged, buckets))


def test_shard_is_global_and_create_input_iter_is_per_process(reports):
    for report in reports:
        assert report["shard"] == [list(range(8))]
        assert np.shape(report["input-iter"]) == (2, 2)


@pytest.mark.parametrize("driver", ["loader", "transform", "scan", "batch_at"])
def test_a_mesh_of_one_process_s_own_devices_gets_whole_batches(reports, driver):
    for report in reports:
        assert report["own-mesh"][driver] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_state_continues_on_one_process(reports, alone):
    alone.set_state(reports[1]["state"])
    assert (alone.step, alone.epoch) == (3, 1)


def test_disagreement_is_raised_on_every_process(reports):
    for report in reports:
        # The advice that follows the cause names every setting, so only the first clause counts.
        clauses = [re.search("disagree[^,.]*", error)[0] for error in report["errors"]]
        causes = [re.findall("key|size|sampler|start", clause) for clause in clauses]
        assert causes == [["key"]] * 2 + [["size"]] * 2 + [["sampler"]] * 2
        assert re.search("disagree[^,.]*start", report["start"])


def test_scan_and_the_pure_functions_refuse_hosts_that_disagree(reports):
    for report in reports:
        for name, error in report["disagreements"].items():
            cause = name.partition(":")[0]
            if cause == "none":
                assert error is None, name
            else:
                assert re.search(f"disagree on the (number of )?{cause}", error or ""), name


def test_shares_of_different_shapes_are_an_error_on_every_process(reports):
    for report in reports:
        for error in report["shares"]:
            assert re.search(r"data\['x'\].*shapes.*longest=", error)


def test_records_are_mapped_padded_and_masked_as_on_one_process(reports):
    alone = lists(jb.Loader(KEY, process.drawn_records(), 4))
    assert reports[0]["mapped"] == reports[1]["mapped"] == alone


def test_the_bar_shows_once_when_process_0_lacks_the_first_device(reports):
    assert ["2/2" in report["bar"] for report in reports] == [False, True]


def test_two_processes_read_the_stored_bytes_about_once_between_them(reports, server):
    assert 0.9 < sum(server.sent) / server.stored <= 1.1
    table = jb.permutation_table(
        KEY, 48_000, jb.Chunks(48_000, 244, lanes=8, chunk=300, remainder="pad")
    )
    assert reports[0]["lanes"] == reports[1]["lanes"] == table.data[:: 197 // 4].tolist()


def test_stages_are_the_same_on_two_processes(reports):
    staged = jb.Mixture([5, 4], {0: [1, 0], 2: [1, 1]}, {0: 4, 1: 8}, shuffle=True)
    assert (
        reports[0]["stages"]
        == reports[1]["stages"]
        == lists(jb.Loader(KEY, ROWS, staged).stream(4))
    )


def test_process_gives_each_its_share_in_numpy_and_reads_only_that(reports):
    table, mask = map(np.asarray, jb.permutation_table(KEY, 10, 4, remainder="pad"))
    for report, own in zip(reports, (slice(2), slice(2, 4)), strict=True):
        rows, real = table[:, own].tolist(), mask[:, own].astype(int).tolist()
        steps = [[rows[step]] * 4 + [real[step]] * 2 for step in (0, 1, 2, 2, 0, 1, 2)]
        assert (report["own shares"]["batches"], report["own shares"]["reads"]) == (steps, rows)
        size, key, shapes = report["own errors"]
        assert "among 2 processes" in size and "disagree on the key" in key
        assert "different shapes" in shapes
    assert reports[1]["own shares"]["peek"] == table[0, 2:].tolist()


def test_transfers_that_are_packed_and_sent_ahead_give_the_same_global_batches(reports):
    alone = lists(jb.Loader(KEY, process.table(), 8, remainder="pad"))
    for report in reports:
        assert report["sent"] == report["sent interleaved"] == alone
        assert report["sent records"] == report["mapped"]
        assert report["prefetched"] == [[list(range(8))]] * 2
