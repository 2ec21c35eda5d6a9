import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, run_python
from tests.placement import process

ROWS = np.arange(9, dtype=np.int32)


def lists(batches):
    return [[x.tolist() for x in jax.tree.leaves(batch)] for batch in batches]


@pytest.fixture(scope="module")
def reports():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run(index):
        result = run_python(process.__file__, port, index, JAX_NUM_CPU_DEVICES="2")
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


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


def test_buckets_agree_on_shapes_and_rows(reports):
    ragged = process.sequences()
    buckets = jb.Buckets(ragged.lengths, max_tokens=16, boundaries=2, multiple_of=4)
    assert reports[0]["buckets"] == reports[1]["buckets"] == lists(jb.Loader(KEY, ragged, buckets))


def test_shard_is_global_and_create_input_iter_is_per_process(reports):
    for report in reports:
        assert report["shard"] == [list(range(8))]
        assert np.shape(report["input-iter"]) == (2, 2)


def test_a_state_continues_on_one_process(reports, alone):
    alone.set_state(reports[1]["state"])
    assert (alone.step, alone.epoch) == (3, 1)


def test_disagreement_is_raised_on_every_process(reports):
    for report in reports:
        causes = [error.split("disagree on the ")[1].split(",")[0] for error in report["errors"]]
        assert causes == ["key"] * 2 + ["size of the data"] * 2 + ["sampler"] * 2
