import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import assert_same


def unpack(packed):
    for tokens, segments, positions in zip(*packed.values(), strict=True):
        assert not tokens[segments == 0].any()
        for segment in range(1, segments.max() + 1):
            assert positions[segments == segment].tolist() == list(
                range((segments == segment).sum())
            )
            yield tokens[segments == segment].tolist()


@given(
    st.lists(st.integers(0, 25), max_size=30),
    st.integers(1, 25),
    st.sampled_from(["split", "truncate"]),
)
def test_sequences_come_back_whole_or_cut_as_asked(lengths, length, too_long):
    sequences = [list(range(100 * i + 1, 100 * i + 1 + n)) for i, n in enumerate(lengths)]
    packed = jb.pack(jb.Ragged.from_list(sequences), length, too_long=too_long)
    last = None if too_long == "split" else 1
    pieces = [s[i : i + length] for s in sequences for i in range(0, len(s), length)[:last]]
    assert sorted(unpack(packed)) == pieces
    used = np.sort((packed["segment_ids"] > 0).sum(1))
    assert len(used) < 2 or used[0] + used[1] > length  # no two rows could have been one


def test_pairs_that_fill_a_row_are_found():
    lengths = np.random.default_rng(0).permutation([*range(1, 100), *range(1, 100)])
    assert jb.pack(jb.Ragged.from_list(map(np.ones, lengths)), 100)["segment_ids"].all()


def test_feature_axes_and_device_data():
    ragged = jb.Ragged.from_list([np.ones((2, 3), np.float32), np.ones((1, 3), np.float32)])
    packed = jb.pack(jax.device_put(ragged), 4)
    assert isinstance(packed["tokens"], jax.Array)
    assert packed["tokens"].shape == (1, 4, 3)
    assert_same(packed, jb.pack(ragged, 4))


def test_a_sequence_that_is_too_long_is_refused():
    with pytest.raises(ValueError, match='Sequence 1 has length 3.*too_long="split"'):
        jb.pack(jb.Ragged.from_list([[1], [1, 2, 3]]), 2)
