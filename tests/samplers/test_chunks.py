import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests import reference
from tests.helpers import KEY
from tests.reference import real_rows


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=9).filter(sum),
    st.integers(1, 11),
    st.integers(1, 20),
    st.sampled_from(["drop", "pad", "keep", "wrap"]),
)
def test_batches_are_the_next_positions_sorted_by_lane(sizes, lanes, size, remainder):
    n = sum(sizes)
    if remainder == "drop":
        size = min(size, n)
    sampler = jb.Chunks(n, size, lanes=lanes, chunk=sizes, remainder=remainder)
    order = reference.lanes(KEY, [0xBA7C0001], sizes, lanes)
    for step, batch in enumerate(itertools.islice(reference.batches(n, {0: size}, remainder), 9)):
        expected = [row for _, row in sorted(map(order, batch), key=lambda pair: pair[0])]
        indices = jb.indices_at(KEY, n, sampler, step)
        assert real_rows(indices) == expected
        if sampler.masked:
            assert indices.mask[: len(batch)].all()
            assert set(indices.data.tolist()) == set(expected)


def test_without_a_key_the_rows_are_in_order():
    table = jb.permutation_table(None, 10, jb.Chunks(10, 4, lanes=3, chunk=3, remainder="pad"))
    assert table.data.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 8, 9]]


@pytest.mark.parametrize("size", [8, 24, 50, 96, 256])
def test_two_hosts_open_each_chunk_about_once_between_them(size):
    n = 64 * 20 * 50
    chunks = np.asarray(jb.permutation_table(KEY, n, jb.Chunks(n, size, chunk=50))) // 50
    assert sum(len(np.unique(share)) for share in np.split(chunks, 2, axis=1)) < 1.1 * n / 50


def test_two_billion_rows_need_only_a_table_of_their_chunks():
    n = 2**31 - 1
    sampler = jb.Chunks(n, 512, chunk=10**6, remainder="wrap")
    rows = jb.indices_at(KEY, n, sampler, 2**31 - 2)
    assert set(jb.step_of(KEY, n, sampler, rows, epoch=511).tolist()) == {2**31 - 2}
    assert len(set((rows // 10**6).tolist())) == 64


def test_data_that_was_chunked_anew_is_refused():
    rows = np.arange(40)
    state = jb.Loader(KEY, rows, jb.Chunks(40, 4, chunk=5)).get_state()
    jb.Loader(KEY, rows, jb.Chunks(40, 4, chunk=[5] * 4 + [0] + [5] * 4)).set_state(state)
    with pytest.raises(ValueError, match="chunks differed"):
        jb.Loader(KEY, rows, jb.Chunks(40, 4, chunk=8)).set_state(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs chunk="),
        ({"chunk": [3, 3]}, "lists 6 rows"),
        ({"chunk": 2, "lanes": 0}, "lanes"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jb.Chunks(np.arange(8), 2, **options)
