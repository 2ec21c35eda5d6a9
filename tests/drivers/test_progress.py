import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._drivers import progress
from tests.helpers import KEY, assert_same, compilations, mesh, named

ROWS = np.arange(12, dtype=np.int32)


def collect(carry, batch):
    return carry, batch


def scan(key, data, progress=True, **options):
    return jb.scan(collect, None, key, data, 4, epoch=1, epochs=2, progress=progress, **options)[1]


def last_bar(capsys):
    jax.effects_barrier()
    return capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize(
    "run",
    [
        lambda: scan(KEY, ROWS),
        lambda: scan(KEY, jnp.asarray(ROWS)),
        lambda: jax.jit(scan)(KEY, ROWS),
        lambda: jax.vmap(scan, (0, None))(KEY[None], jnp.asarray(ROWS))[0],
        lambda: jax.jit(lambda data: scan(KEY, data, sharding=named(mesh("E"), "data")))(ROWS),
    ],
    ids=["host", "device", "jit", "vmap", "sharded"],
)
def test_scan_shows_the_epoch_the_rate_and_the_time_left(run, capsys, threads):
    assert_same(run(), scan(KEY, ROWS, progress=False))
    assert re.match(r"epoch 2: 100%.* 6/6 \[\d+:\d+<\d+:\d+, .*batch", last_bar(capsys))
    assert not threads()


@pytest.mark.parametrize("sharding", [None, named(mesh("E"), "data")], ids=["plain", "sharded"])
def test_a_long_scan_gives_the_same_results_and_gradients_with_a_bar(sharding, capsys):
    def run(data, progress):
        def add(total, batch):
            return total + batch.sum(), batch

        options = {"steps": 709, "sharding": sharding, "progress": progress}  # a prime
        return jb.scan(add, 0.0, KEY, data, 4, **options)

    data = jnp.arange(12.0)
    assert_same(run(data, True), run(data, False))
    assert "709/709" in last_bar(capsys)
    if sharding is None:
        assert jax.grad(lambda data: run(data, True)[0])(data).sum() == 4 * 709


@pytest.mark.parametrize(("interval", "reports"), [(0, 33), (1e6, 3)])
def test_a_compiled_loop_calls_back_only_when_the_bar_is_due(interval, reports, monkeypatch):
    reached, reach = [], progress.Bar.reach
    monkeypatch.setattr(progress, "_INTERVAL", interval)
    monkeypatch.setattr(progress.Bar, "reach", lambda *a: reached.append(a[1]) or reach(*a))
    jb.scan(collect, None, KEY, jnp.asarray(ROWS), 4, steps=8192, progress=True)
    jax.effects_barrier()
    assert (len(reached), reached[:2], reached[-1]) == (reports, [0, 256], 8192)


def test_a_bar_under_vmap_over_the_epoch_follows_the_first(capsys):
    def run(epoch, progress):
        return jb.scan(collect, None, KEY, jnp.asarray(ROWS), 4, epoch=epoch, progress=progress)[1]

    epochs = jnp.array([5, 2])
    assert_same(*(jax.vmap(run, (0, None))(epochs, progress) for progress in (True, False)))
    assert re.match(r"epoch 5: 100%.* 3/3", last_bar(capsys))


def test_a_second_scan_has_its_own_bar_and_compiles_nothing(capsys):
    data = jnp.asarray(ROWS)
    scan(KEY, data), last_bar(capsys)
    with compilations() as compiled:
        scan(KEY, data)
    assert "6/6" in last_bar(capsys)
    assert not compiled


def test_a_loader_shows_a_bar_per_epoch(capsys):
    loader = jb.Loader(KEY, ROWS, 4, progress=True)
    for epoch in range(2):
        assert len(list(loader)) == 3
        assert re.match(rf"epoch {epoch}: 100%.* 3/3", last_bar(capsys))


def test_without_tqdm_the_extra_is_named(monkeypatch):
    progress.bar_class.cache_clear()
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"jaxbatch\[progress\]"):
        jb.Loader(KEY, ROWS, 4, progress=True)
