import itertools

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import assert_same, mesh, named

DEVICES = jax.local_device_count()


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.devices(8)
def test_each_entry_of_the_first_axis_goes_to_its_device(size):
    devices = jax.devices()[2:4]
    batches = [{"x": np.arange(6).reshape(2, 3) + i} for i in range(5)]
    placed = list(jb.prefetch_to_device(batches, size, devices))
    assert_same(placed, batches)
    assert [(s.device, s.index[0].start) for s in placed[0]["x"].addressable_shards] == [
        (devices[0], 0),
        (devices[1], 1),
    ]


def test_the_iterator_may_reuse_its_buffer():
    def refill():
        memory = np.zeros(8 * 4096 + 16, np.float32)
        buffer = memory[-memory.ctypes.data % 64 // 4 :][: 8 * 4096]  # aligned, so it can be shared
        for i in range(20):
            buffer[:] = i
            yield buffer

    sharding = named(mesh("E"), "data")
    placed = list(jb.prefetch_to_device(refill(), sharding=sharding))
    assert [np.unique(x).tolist() for x in placed] == [[i] for i in range(20)]
    assert placed[0].sharding == sharding


def test_an_error_arrives_after_the_batches_before_it(threads):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in jb.prefetch_to_device(np.full(DEVICES, 6 // i) for i in (3, 2, 1, 0)):
            seen.append(int(batch[0]))
    assert (seen, threads()) == ([2, 3, 6], [])


def test_break_stops_the_thread(threads):
    for _ in jb.prefetch_to_device(itertools.repeat(np.ones(DEVICES))):
        assert threads()
        break
    assert not threads()


def test_a_wrong_first_axis_names_the_fix():
    with pytest.raises(ValueError, match=r"\['x'\].*\(16,\).*sharding=PerDevice"):
        next(jb.prefetch_to_device([{"x": np.ones(16)}]))


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("library", ["grain", "datasets"])
def test_the_state_is_that_of_the_last_batch_handed_out(library, size):
    module = pytest.importorskip(library)

    def build():
        if library == "grain":
            iterator = iter(
                module.MapDataset.range(40)
                .map(lambda i: {"x": i})
                .shuffle(0)
                .batch(4)
                .to_iter_dataset()
            )
            return iterator, iterator.get_state, iterator.set_state
        dataset = module.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(4).batch(4)
        return (
            ({"x": np.array(b["x"])} for b in dataset),
            dataset.state_dict,
            dataset.load_state_dict,
        )

    iterator, state, _ = build()
    batches = jb.prefetch_to_device(iterator, size, sharding=jax.devices()[0], state=state)
    states, seen = [batches.get_state()], []
    for batch in batches:
        seen.append(batch["x"].tolist()), states.append(batches.get_state())
    for done in 0, 1, 6:
        iterator, _, restore = build()
        restore(states[done])
        assert [batch["x"].tolist() for batch in iterator] == seen[done:]
