import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY, mesh, named
from tests.reference import real_rows

some_lengths = st.lists(st.integers(0, 30), min_size=1, max_size=40)


def ragged(lengths):
    return jb.Ragged.from_list([np.ones(n, np.int32) for n in lengths])


def epoch(data, sampler, number=0):
    steps = range(sampler.num_steps(number), sampler.num_steps(number + 1))
    return [jb.batch_at(KEY, data, sampler, step) for step in steps]


@given(
    some_lengths,
    st.integers(1, 4) | st.sets(st.integers(0, 35), max_size=4).map(sorted),
    st.sampled_from([{"batch_size": 5}, {"max_tokens": 70}]),
    st.sampled_from(["pad", "keep"]),
)
def test_an_epoch_has_every_example_and_token_once(lengths, boundaries, size, remainder):
    sampler = jb.Buckets(lengths, boundaries=boundaries, remainder=remainder, multiple_of=2, **size)
    lengths = np.array(lengths)
    bucket = np.digitize(lengths, sampler.boundaries) if sampler.boundaries else lengths * 0
    rows, real, delivered, shapes = [], 0, 0, set()
    for batch in epoch((np.arange(len(lengths)), ragged(lengths)), sampler, 1):
        (ids, tokens), mask = batch if remainder == "pad" else (batch, slice(None))
        assert len(set(bucket[ids])) == 1
        assert tokens.data.shape[1] == lengths[bucket == bucket[ids[0]]].max()
        assert tokens.data.size <= size.get("max_tokens", np.inf)
        assert len(ids) % 2 == 0 or remainder == "keep"
        rows += ids[mask].tolist()
        real, delivered = real + tokens.mask.sum(), delivered + tokens.mask.size
        shapes.add(tokens.data.shape)
    assert sorted(rows) == list(range(len(lengths)))
    assert real == lengths.sum()
    assert shapes == set(sampler.shapes)
    assert sampler.padding_share == pytest.approx(1 - real / delivered if delivered else 0)


@given(some_lengths, st.integers(1, 4))
def test_chosen_boundaries_pad_as_little_as_any(lengths, count):
    def cost(boundaries):
        bucket = np.searchsorted(boundaries, lengths, side="right")
        return sum((bucket == b).sum() * np.array(lengths)[bucket == b].max() for b in set(bucket))

    distinct = sorted(set(lengths))[1:]
    best = min(map(cost, itertools.combinations(distinct, min(count - 1, len(distinct)))))
    chosen = jb.Buckets(lengths, 2, boundaries=count).boundaries
    assert len(chosen) < count
    assert cost(chosen) == best


def test_examples_and_batches_are_shuffled_anew_each_epoch():
    lengths = np.arange(96) % 4
    sampler = jb.Buckets(lengths, 4, boundaries=4, remainder="drop")
    first, second = (np.asarray(jb.permutation_table(KEY, 96, sampler, epoch=e)) for e in (0, 1))
    assert (lengths[first[:, 0]] != lengths[second[:, 0]]).any()
    assert (np.diff(lengths[first[:, 0]]) < 0).any()
    assert set(map(frozenset, first.tolist())) != set(map(frozenset, second.tolist()))


def test_dropping_loses_only_each_buckets_remainder_and_warns_of_whole_buckets():
    with pytest.warns(UserWarning, match="2 examples .* in every epoch"):
        sampler = jb.Buckets([1] * 7 + [9] * 2, 3, boundaries=[5], remainder="drop")
    rows = real_rows(jb.permutation_table(KEY, 9, sampler))
    assert len(set(rows)) == len(rows) == 6
    assert max(rows) < 7


def test_each_ragged_leaf_is_padded_to_its_own_lengths():
    source, target = ragged([1, 2, 9, 3]), ragged([3, 1, 2, 8])
    lengths = {"source": source.lengths, "target": target.lengths}
    sampler = jb.Buckets(lengths, max_tokens=18, boundaries=[5])
    batches = epoch({"pair": {"source": source, "target": target}}, sampler)
    shapes = {tuple(leaf.data.shape for leaf in b.data["pair"].values()) for b in batches}
    assert shapes == {((2, 2), (2, 3)), ((2, 9), (2, 8))}
    with pytest.raises(ValueError, match="none for the ragged leaf 'other'"):
        jb.Loader(KEY, {"source": source, "other": target}, sampler)


def test_a_leaf_longer_than_its_lengths_is_refused():
    sampler = jb.Buckets([1, 5, 2], 2)
    jb.Loader(KEY, {"x": ragged([1, 5, 2])}, sampler)
    with pytest.raises(ValueError, match="Sequence 2 .* 'x' has length 4, longer than the 2"):
        jb.Loader(KEY, {"x": ragged([1, 5, 4])}, sampler)
    with pytest.raises(ValueError, match="length 6, longer than the 5"):
        jax.jit(lambda data: jb.batch_at(KEY, data, sampler, 0))(ragged([1, 6, 2]))


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, 2], {"batch_size": 2, "boundaries": [5, 3]}, r"sorted.*\[3, 5\]"),
        ([1, 2], {"batch_size": 2, "boundaries": [3, 3]}, "not repeated"),
        ([1, -2], {"batch_size": 2}, "negative, but entry 1 is -2"),
        ([1, 20], {"max_tokens": 10}, "max_tokens=10 .* length 20"),
        ([1, 2], {}, "exactly one"),
        ([1, 2], {"batch_size": 2, "max_tokens": 9}, "exactly one"),
        ([1, 2], {"batch_size": 2, "remainder": "wrap"}, "one of"),
        ([1, 2], {"batch_size": 3, "remainder": "drop"}, "No bucket fills a batch"),
        ([], {"batch_size": 2}, "empty"),
        ({"a": [1], "b": [1, 2]}, {"batch_size": 2}, "one entry per example"),
    ],
)
def test_bad_arguments_are_refused(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Buckets(lengths, **options)


@pytest.mark.parametrize("records", [False, True])
def test_a_length_that_does_not_divide_a_sharded_axis_is_refused_at_the_call(records):
    sequences = [[1] * n for n in [4] * 8 + [7] * 8]
    lengths = list(map(len, sequences))
    data = jb.Records(sequences, longest=7) if records else jb.Ragged.from_list(sequences)
    tiles = named(mesh("EE"), "data", "model")
    for call in jb.Loader, functools.partial(jb.scan, lambda c, b: (c, None), None, steps=1):
        with pytest.raises(ValueError, match=r"size 7.*length_multiple_of=2"):
            call(None, data, jb.Buckets(lengths, 4), sharding=tiles)
    sampler = jb.Buckets(lengths, max_tokens=32, multiple_of=4, length_multiple_of=2)
    batches = [batch.data.mask for batch in jb.Loader(None, data, sampler, sharding=tiles)]
    assert ([x.shape for x in batches], sum(x.sum() for x in batches)) == (
        [(8, 4), (4, 8), (4, 8)],
        88,
    )
