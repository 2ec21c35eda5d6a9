import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests import reference
from tests.helpers import KEY, assert_same, memmap

LENGTHS = [3, 0, 40, 1, 0, 7, 0]
SEQUENCES = [
    np.full((n, 2), i + 1, np.float32) * np.arange(2, 4, dtype=np.float32)
    for i, n in enumerate(LENGTHS)
]
RAGGED = jb.Ragged.from_list(SEQUENCES)


@pytest.fixture(params=["host", "device", "disk", "strided-disk"])
def ragged(request, tmp_path):
    if request.param.endswith("disk"):
        values = RAGGED.values if request.param == "disk" else np.asfortranarray(RAGGED.values)
        return jb.Ragged(memmap(tmp_path, values), RAGGED.offsets)
    return jax.device_put(RAGGED) if request.param == "device" else RAGGED


def test_rows_are_zero_padded_to_the_longest(ragged):
    rows = [6, 2, 1, 0, 2]
    assert_same(jb.take(ragged, rows), reference.pad(SEQUENCES, rows, 40))
    assert ragged.lengths.tolist() == LENGTHS
    assert_same(list(ragged), SEQUENCES)


def test_empty_slots_have_no_real_token(ragged):
    tokens, _ = jb.epoch_batches(KEY, ragged, 4, remainder="pad")
    assert tokens.mask.sum() == sum(LENGTHS)


def test_split_and_concat_keep_sequences_whole(ragged):
    parts, ids = zip(*jb.split(KEY, (ragged, np.arange(7)), [4, 0, 3]), strict=True)
    for part, rows in zip(parts, ids, strict=True):
        assert_same(list(part), [SEQUENCES[row] for row in rows])
        assert part.lengths.tolist() == [LENGTHS[row] for row in rows]
    joined = jb.concat(parts)
    assert_same(jb.take(joined, range(7)), reference.pad(SEQUENCES, np.concatenate(ids), 40))


def test_splitting_in_memory_needs_little_more_than_the_parts():
    ragged = jb.Ragged(np.ones(4_000_000, np.uint8), np.arange(0, 4_000_001, 200))
    tracemalloc.start()
    jb.split(KEY, ragged, [0.9, 0.1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * ragged.values.nbytes


def test_a_large_one_splits_on_a_device_as_on_the_host():
    ragged = jb.Ragged(np.arange(1_200_000, dtype=np.int32), np.arange(0, 1_200_001, 200))
    assert_same(*(jb.split(KEY, x, [0.9, 0.1]) for x in (jax.device_put(ragged), ragged)))


def test_from_padded_undoes_padding():
    padded = reference.pad(SEQUENCES, range(7), 50).data
    for array in padded, jnp.asarray(padded):
        assert_same(jb.Ragged.from_padded(array, LENGTHS), RAGGED)


def test_empty_lists_do_not_decide_the_dtype():
    assert jb.Ragged.from_list([[], [1, 2]]).values.dtype.kind == "i"
    for nothing in jb.Ragged.from_list([[], []]), jax.device_put(jb.Ragged.from_list([[], []])):
        chex.assert_shape(jb.Loader(KEY, nothing, 2).peek().data, (2, 0))


def test_gradients_reach_the_values():
    def total(values):
        return jb.take(jb.Ragged(values, RAGGED.offsets), [0, 3]).data.sum()

    assert np.flatnonzero(jax.grad(total)(jnp.asarray(RAGGED.values))[:, 0]).tolist() == [
        0,
        1,
        2,
        43,
    ]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: jb.Ragged(np.ones(5), [0, 2, 4]),
            ValueError,
            r"offsets.* 5\b.* 4\b",
        ),
        (lambda: jb.Ragged(np.ones(5), [2, 3]), ValueError, "cumsum"),
        (lambda: jb.Ragged(np.ones(5), [0, 4, 3, 5]), ValueError, "sequence 1.*negative"),
        (lambda: jb.Ragged(np.ones(5), [0, 5], longest=4), ValueError, r"longest.* 5\b"),
        (lambda: jb.Ragged.from_list([1, 2]), ValueError, "scalar"),
        (lambda: jb.Ragged.from_list([["a"]]), TypeError, "strings"),
        (lambda: jb.Ragged.from_list([np.ones((1, 2)), np.ones((1, 3))]), ValueError, "first axis"),
        (lambda: jb.Ragged.from_padded(np.ones((2, 3)), [1, 4]), ValueError, "above 3"),
        (lambda: jb.Ragged.from_padded(np.ones((2, 3)), [1, -1]), ValueError, "negative"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_truncating_is_a_view(ragged):
    short = ragged.truncate(3)
    assert_same(jb.take(short, range(7)), reference.pad([x[:3] for x in SEQUENCES], range(7), 3))
    assert (short.lengths.max(), ragged.truncate(99).longest) == (3, 40)
    assert short.values.parts[0] is ragged.store
