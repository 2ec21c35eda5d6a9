import asyncio
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, mesh, named
from tests.reference import real_rows
from tests.samplers.cases import LENGTHS, SAMPLERS, N

ROWS = np.arange(N, dtype=np.int32)
# States and rows that users may have stored. Add to this file, and never change what is in it.
STORED = json.loads((Path(__file__).parent / "stored_states.json").read_text())


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_stored_state_opens_and_gives_the_same_rows(name):
    loader = jb.Loader(KEY, ROWS, SAMPLERS[name])
    loader.set_state(STORED[name]["state"])
    assert loader.get_state() == STORED[name]["state"] | {"version": 2}
    assert [real_rows(batch) for batch in loader.stream(3)] == STORED[name]["rows"]


def test_a_split_keeps_its_rows():
    assert jb.split(KEY, ROWS, [5, N - 5])[0].tolist() == STORED["split"]


def test_the_state_does_not_hold_the_key():
    state = jb.Loader(np.array([123456789, 987654321], np.uint32), ROWS, 4).get_state()
    assert not {123456789, 987654321} & set(jax.tree.leaves(state))


def test_devices_prefetch_place_and_spelling_are_free_to_differ():
    first = jb.Loader(KEY, ROWS, 8, start=5)
    sampler, sharding = jb.Epochs(N, 8, remainder="drop"), jb.PerDevice()
    second = jb.Loader(
        jax.random.PRNGKey(7), jnp.asarray(ROWS), sampler, sharding=sharding, prefetch=0
    )
    second.set_state(first.get_state())
    assert_same(jb.unshard(second.peek()), first.peek())


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ((jax.random.key(1), ROWS, 4), 4, "another key"),
        ((None, ROWS, SAMPLERS["pad"]), SAMPLERS["pad"], "another key"),
        ((KEY, ROWS[1:], 4), 4, r"\b36\b.*\b37\b"),
        ((KEY, ROWS, 5), 4, r"batch_size.* 5\b.* 4\b"),
        ((KEY, ROWS, 8), SAMPLERS["pad"], "remainder.*'pad'"),
        ((KEY, ROWS, 8), SAMPLERS["ramp"], "kind.*'Ramp'"),
        ((None, ROWS, 37), SAMPLERS["ramp"], "another key.*kind.*'Ramp'"),
        ((KEY, ROWS, jb.Weighted(LENGTHS, 8)), SAMPLERS["weighted"], "weights.*differ"),
        ((KEY, ROWS, jb.Buckets(LENGTHS[::-1], 8)), jb.Buckets(LENGTHS, 8), "lengths.*differ"),
        ((KEY, ROWS, jb.Poisson(N, 5.5, max_size=8)), SAMPLERS["poisson-sparse"], "expected_size"),
    ],
)
def test_a_state_of_another_run_is_refused_by_name(saved, now, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(KEY, ROWS, now).set_state(jb.Loader(*saved).get_state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*[Uu]pgrade"),
        ({"version": 0}, "damaged.*'version'"),
        ({"version": None}, "'version'.*missing"),
        ({"step": -1}, "'step'.*-1"),
        ({"step": 1.5}, "damaged"),
        ({"step": True}, "damaged"),
        ({"step": "3"}, "damaged"),
        ({"empty_epochs": 1}, "damaged"),
        ({"sampler": {}}, "damaged"),
        ({"sampler": 3}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_leaves_the_loader_as_it_was(change, message):
    loader = jb.Loader(KEY, ROWS, 4, start=2)
    before = loader.get_state()
    with pytest.raises(ValueError, match=message):
        loader.set_state(before | {"step": 18} | change)
    assert loader.get_state() == before


def test_a_setting_that_we_do_not_know_is_refused():
    loader = jb.Loader(KEY, ROWS, 4)
    state = loader.get_state() | {"step": 3}
    with pytest.raises(ValueError, match="settings.*stride"):
        loader.set_state(state | {"sampler": state["sampler"] | {"stride": 2}})
    assert loader.step == 0


def test_an_entry_of_the_users_own_is_refused_until_it_is_taken_out():
    loader = jb.Loader(KEY, ROWS, 4)
    state = loader.get_state() | {"step": 3, "best_loss": 0.5}
    with pytest.raises(ValueError, match="'best_loss'.*pop"):
        loader.set_state(state)
    assert loader.step == 0
    state.pop("best_loss")
    loader.set_state(state)
    assert loader.step == 3


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_resumed_training_ends_with_the_same_bits(place):
    data = place(np.random.default_rng(0).normal(size=(70, 5)).astype(np.float32))
    step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w - 1).mean() ** 2)(w))

    def build():
        def noise(key, x):
            return x + jax.random.normal(key, x.shape, x.dtype)

        return jb.Loader(KEY, data, 8, transform=noise, sharding=named(mesh("A"), "data"))

    def train(weights, loader, checkpoints):
        for _ in range(loader.epoch, 3):
            for batch in loader:
                weights = step(weights, batch)
                checkpoints.append((np.asarray(weights), json.dumps(loader.get_state())))
        return np.asarray(weights).tobytes()

    checkpoints = []
    whole = train(np.ones(5, np.float32), build(), checkpoints)
    assert len({weights.tobytes() for weights, _ in checkpoints}) == 24
    for weights, state in checkpoints[3::4]:
        resumed = build()
        resumed.set_state(json.loads(state))
        assert train(weights, resumed, []) == whole


@pytest.mark.filterwarnings("ignore:::orbax")
@pytest.mark.parametrize("handler", ["Json", "Standard", "v1"])
def test_orbax_saves_it_beside_a_model(handler, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    model, path = {"w": jnp.ones(3)}, tmp_path / "checkpoint"
    saved, restored = (jb.Loader(KEY, ROWS, SAMPLERS["ramp"], start=step) for step in (9, 0))
    if handler == "v1":
        ocp.v1.save_checkpointables(path, {"model": model, "loader": saved})
        ocp.v1.load_checkpointables(path, {"model": model, "loader": restored})
    else:
        save, restore = (getattr(ocp.args, handler + verb) for verb in ("Save", "Restore"))
        with ocp.CheckpointManager(path) as manager:
            items = {"model": ocp.args.StandardSave(model), "loader": save(saved.get_state())}
            manager.save(0, args=ocp.args.Composite(**items))
            manager.wait_until_finished()
            items = manager.restore(
                0, args=ocp.args.Composite(loader=restore(restored.get_state()))
            )
        restored.set_state(items["loader"])
    assert restored.get_state() == saved.get_state()


@pytest.mark.parametrize(("primary", "writes"), [(0, False), (1, True), (None, True)])
def test_save_follows_orbaxs_primary_host(primary, writes, tmp_path, monkeypatch):
    v1 = pytest.importorskip("orbax.checkpoint").v1

    class Directory:
        async def await_creation(self):
            return tmp_path

    async def save():
        await (await loader.save(Directory()))

    loader, options = (
        jb.Loader(KEY, ROWS, 4),
        v1.options.MultiprocessingOptions(primary_host=primary),
    )
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    with warnings.catch_warnings(action="ignore"), v1.Context(multiprocessing_options=options):
        asyncio.run(save())
    assert (tmp_path / "loader.json").exists() == writes


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (jb.Weighted(np.ones(N), 8), jb.Weighted(LENGTHS, 8)),
        (jb.Poisson(N, 8), jb.Poisson(N, 4)),
    ],
)
def test_independent_draws_go_on_with_start(old, new):
    state = jb.Loader(KEY, ROWS, old, start=13).get_state()
    with pytest.raises(ValueError, match="start=13"):
        jb.Loader(KEY, ROWS, new).set_state(state)
    assert_same(jb.Loader(KEY, ROWS, new, start=13).peek(), jb.indices_at(KEY, N, new, 13))
    with pytest.raises(ValueError, match="afresh"):
        jb.Loader(jax.random.key(1), ROWS, new).set_state(state)
