import copy
import pickle

import numpy as np
import pytest

from jaxbatch._core.generators import Generators


def pairs(count):
    keys = np.random.default_rng(count).integers(2**32, size=(count, 2), dtype=np.uint32)
    keys[:4] = [[0, 0], [7, 0], [0, 7], [2**32 - 1, 2**32 - 1]]
    generators = Generators(keys)
    return [(generators[slot], np.random.default_rng(key)) for slot, key in enumerate(keys)]


@pytest.mark.parametrize("count", [4, 8, 1000])
def test_each_starts_where_numpys_own_does(count):
    for ours, theirs in pairs(count):
        assert ours.bit_generator.state == theirs.bit_generator.state


def spawn_twice(rng):
    return [child.random() for child in rng.spawn(2) + rng.spawn(1)]


def pickled_midway(rng):
    rng.random()
    rng.spawn(1)
    rng = pickle.loads(pickle.dumps(rng))
    return rng.random(), spawn_twice(rng)


@pytest.mark.parametrize(
    "use",
    [
        spawn_twice,
        pickled_midway,
        lambda rng: spawn_twice(copy.deepcopy(rng)),
        lambda rng: rng.bit_generator.seed_seq.entropy.tolist(),
        lambda rng: rng.bit_generator.seed_seq.generate_state(4).tolist(),
        lambda rng: np.random.Philox(rng.bit_generator.seed_seq).random_raw(),
        lambda rng: np.random.SFC64(rng.bit_generator.seed_seq).random_raw(),
    ],
)
def test_its_seed_serves_as_a_seed_sequence_does(use):
    for ours, theirs in pairs(16):
        assert use(ours) == use(theirs)
