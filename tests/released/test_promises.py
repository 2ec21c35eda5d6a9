"""Today's rows, states and signatures against those that were recorded from releases."""

import json

import jax
import pytest

import jaxbatch as jb
from tests.precompute.reference import expected, files_of, rows_of
from tests.released import on_disk, precomputed, record

RECORDED = json.loads(record.FILE.read_text())
SAMPLERS, ORDERS = record.samplers(), record.orders()


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_its_rows_and_writes_its_state(name):
    sampler, expected = SAMPLERS[name](), RECORDED["samplers"][name]
    assert record.rows_of(sampler) == expected
    if name in RECORDED["samplers without a key"]:
        assert record.rows_of(sampler, None) == RECORDED["samplers without a key"][name]


@pytest.mark.parametrize(
    "name",
    [
        "Epochs(2147483647, 4096, remainder=wrap)",
        "Poisson(1024, 200, max_size=256)",
        "Poisson(1025, 200, max_size=256)",
        "Weighted(1000000 counts, 256)",
        "Mixture of 17",
        "Mixture of 2 with lanes",
        "Chunks, uneven",
    ],
)
def test_a_traced_step_gives_the_same_rows(name):
    sampler = SAMPLERS[name]()
    at = jax.jit(lambda s, step: jb.indices_at(record.KEY, s.num_examples, s, step))
    rows = [at(sampler, step) for step in record.steps_of(sampler)]
    assert record.digest(rows) == RECORDED["samplers"][name]["rows"]


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_is_unchanged(name):
    assert record.digest(ORDERS[name]()) == RECORDED["orders"][name]


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize("name", on_disk.ORDERS)
def test_an_order_that_follows_storage_is_unchanged(name, tmp_path):
    assert record.digest(on_disk.ORDERS[name](tmp_path)) == RECORDED["on disk"][name]


def test_a_precomputed_folder_of_version_1_opens_and_passes_its_check():
    folder = record.FILE.with_name("precomputed-1")
    before, wanted = files_of(folder), expected(precomputed.records, precomputed.ROWS)
    loaded = jb.datasets.load_precomputed(folder)
    assert (loaded["ids"].values.dtype, loaded["pair"][1].dtype) == ("uint16", "bfloat16")
    for result in loaded, jb.precompute(precomputed.records, precomputed.ROWS, folder):
        assert rows_of(result) == jax.tree.map(lambda x: getattr(x, "tolist", lambda: x)(), wanted)
    assert files_of(folder) == before


@pytest.mark.parametrize("path", RECORDED["signatures"])
def test_a_signature_has_gained_only_options(path):
    before, now = RECORDED["signatures"][path] or [], record.signature(path) or []
    # A required parameter may gain a default.
    now = [name if (name := parameter.split("=")[0]) in before else parameter for parameter in now]
    positional = [parameter for parameter in before if not parameter.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(before) <= set(now)
    assert all("=" in parameter for parameter in set(now) - set(before))
