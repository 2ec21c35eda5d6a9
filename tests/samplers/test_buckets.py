import functools
import itertools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY, mesh, named
from tests.reference import real_rows
from tests.samplers.cases import ragged

some_lengths = st.lists(st.integers(0, 30), min_size=1, max_size=40)


def epoch(data, sampler, number=0):
    steps = range(sampler.num_steps(number), sampler.num_steps(number + 1))
    return [jb.batch_at(KEY, data, sampler, step) for step in steps]


def data_and_real_slots(batch):
    """Return a batch without its mask, and an index that selects its real slots."""
    if isinstance(batch, jb.Masked):
        return batch
    return batch, slice(None)


def padding_share(real, delivered):
    if delivered == 0:
        return 0
    return 1 - real / delivered


@given(
    some_lengths,
    st.integers(1, 4) | st.sets(st.integers(0, 35), max_size=4).map(sorted),
    st.sampled_from([{"batch_size": 5}, {"max_tokens": 70}]),
    st.sampled_from(["pad", "keep"]),
)
def test_an_epoch_has_every_example_and_token_once(lengths, boundaries, size, remainder):
    sampler = jb.Buckets(lengths, boundaries=boundaries, remainder=remainder, multiple_of=2, **size)
    lengths = np.array(lengths)
    bucket = np.searchsorted(sampler.boundaries, lengths, side="right")
    rows = []
    real = 0
    delivered = 0
    shapes = set()
    for batch in epoch((np.arange(len(lengths)), ragged(lengths)), sampler, 1):
        (ids, tokens), mask = data_and_real_slots(batch)
        assert len(set(bucket[ids])) == 1
        longest = lengths[bucket == bucket[ids[0]]].max()
        chex.assert_shape(tokens.data, (len(ids), int(longest)))
        assert tokens.data.size <= size.get("max_tokens", np.inf)
        assert len(ids) % 2 == 0 or remainder == "keep"
        rows += ids[mask].tolist()
        real += tokens.mask.sum()
        delivered += tokens.mask.size
        shapes.add(tokens.data.shape)
    assert sorted(rows) == list(range(len(lengths)))
    assert real == lengths.sum()
    assert shapes == set(sampler.shapes)
    assert sampler.padding_share == pytest.approx(padding_share(real, delivered))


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
    source = ragged([1, 2, 9, 3])
    target = ragged([3, 1, 2, 8])
    lengths = {"source": source.lengths, "target": target.lengths}
    sampler = jb.Buckets(lengths, max_tokens=18, boundaries=[5])
    batches = epoch({"pair": {"source": source, "target": target}}, sampler)
    shapes = {tuple(leaf.data.shape for leaf in b.data["pair"].values()) for b in batches}
    assert shapes == {((2, 2), (2, 3)), ((2, 9), (2, 8))}
    with pytest.raises(ValueError, match="none for .*'other'"):
        jb.Loader(KEY, {"source": source, "other": target}, sampler)


def test_a_leaf_longer_than_its_lengths_is_refused():
    sampler = jb.Buckets([1, 5, 2], 2)
    jb.Loader(KEY, {"x": ragged([1, 5, 2])}, sampler)
    with pytest.raises(ValueError, match="Sequence 2 .*'x'.* 4, longer"):
        jb.Loader(KEY, {"x": ragged([1, 5, 4])}, sampler)
    with pytest.raises(ValueError, match="6, longer"):
        jax.jit(lambda data: jb.batch_at(KEY, data, sampler, 0))(ragged([1, 6, 2]))


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, 2], {"batch_size": 2, "boundaries": [5, 3]}, r"sorted.*\[3, 5\]"),
        ([1, 2], {"batch_size": 2, "boundaries": [3, 3]}, "not repeated"),
        ([1, -2], {"batch_size": 2}, "negative.*entry 1"),
        ([1, 20], {"max_tokens": 10}, "max_tokens=10 .* length 20"),
        ([1, 2], {}, "exactly one"),
        ([1, 2], {"batch_size": 2, "max_tokens": 9}, "exactly one"),
        ([1, 2], {"batch_size": 2, "remainder": "wrap"}, "one of"),
        ([1, 2], {"batch_size": 3, "remainder": "drop"}, "No bucket fills"),
        ([], {"batch_size": 2}, "empty"),
        ({"a": [1], "b": [1, 2]}, {"batch_size": 2}, "one entry per example"),
    ],
)
def test_bad_arguments_are_refused(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Buckets(lengths, **options)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.devices(8)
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
    chex.assert_shape(batches, [(8, 4), (4, 8), (4, 8)])
    assert sum(mask.sum() for mask in batches) == 88


def test_a_leaf_that_is_left_out_is_padded_to_its_own_longest():
    audio = ragged([10, 12, 90, 80])
    text = [[1], [1, 2, 3], [1, 2], [1]]
    sampler = jb.Buckets({"audio": audio.lengths}, max_tokens=180, boundaries=2)
    for leaf in jb.Ragged.from_list(text), jb.Records(text, longest=3):
        batches = [batch.data for batch in epoch({"audio": audio, "text": leaf}, sampler)]
        shapes = {(batch["audio"].data.shape, batch["text"].data.shape) for batch in batches}
        assert shapes == {((2, 12), (2, 3)), ((2, 90), (2, 3))}
        assert sum(batch["text"].mask.sum() for batch in batches) == 7


def test_a_name_that_matches_no_leaf_is_refused_only_beside_a_leaf_that_is_left_out():
    x = ragged([1, 2])
    sampler = jb.Buckets({"ids": [1, 2], "frames": [5, 6]}, 2, boundaries=1)
    records = jb.Records([{"ids": [1], "frame": [1]}] * 2, longest={"ids": 2, "frame": 6})
    for data in {"ids": x, "frame": x}, records:
        with pytest.raises(ValueError, match="'frames'.*no leaf.*'frame'"):
            jb.Loader(KEY, data, sampler)
    for data in {"ids": x}, {"ids": x, "frames": np.ones(2), "text": x}:
        batch, _ = jb.Loader(KEY, data, sampler).peek()
        chex.assert_shape(batch["ids"].data, (2, 2))


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["de", "fr", 7])), min_size=1),
    st.sampled_from([{"batch_size": 3}, {"max_tokens": 70}]),
    st.sampled_from(["pad", "keep"]),
)
def test_a_batch_never_mixes_groups_and_they_share_the_buckets(examples, size, remainder):
    lengths = np.array([n for n, _ in examples])
    labels = [label for _, label in examples]
    options = {"boundaries": 3, "remainder": remainder} | size
    sampler = jb.Buckets(lengths, groups=labels, **options)
    plain = jb.Buckets(lengths, **options)
    assert sampler.boundaries == plain.boundaries
    assert {x.length for x in sampler.shapes} == {x.length for x in plain.shapes}
    assert remainder == "keep" or len(sampler.shapes) <= 3
    rows = []
    real = 0
    delivered = 0
    for batch in epoch((np.arange(len(lengths)), ragged(lengths)), sampler):
        (ids, tokens), mask = data_and_real_slots(batch)
        assert len({labels[i] for i in ids}) == 1
        assert len(set(np.searchsorted(plain.boundaries, lengths[ids], side="right"))) == 1
        assert tokens.data.size <= size.get("max_tokens", np.inf)
        rows += ids[mask].tolist()
        real += tokens.mask.sum()
        delivered += tokens.mask.size
    assert sorted(rows) == list(range(len(lengths)))
    assert real == lengths.sum()
    assert sampler.padding_share == pytest.approx(padding_share(real, delivered))


def test_groups_need_no_lengths_and_may_give_records_shapes_of_their_own():
    sizes = [(4, 6), (6, 4), (5, 5)] * 5 + [(4, 6)]
    images = jb.Records(range(16), map=lambda _, i: np.full(sizes[i], i, np.int32))
    data = {"image": images, "text": ragged(range(16))}
    sampler = jb.Buckets(None, 4, groups=sizes)
    assert sampler.padding_share == pytest.approx(1 - 16 / 24)
    seen = []
    for batch, mask in jb.Loader(KEY, data, sampler, sharding=named(mesh("A"), "data")):
        rows = np.asarray(batch["image"])[np.asarray(mask), 0, 0].tolist()
        assert {sizes[row] for row in rows} == {batch["image"].shape[1:]}
        chex.assert_shape(batch["text"].data, (4, 15))
        seen += rows
    assert sorted(seen) == list(range(16))

    def total(carry, padded):
        return carry + padded.data["image"].max((1, 2)).sum(where=padded.mask), None

    assert jb.scan(total, 0, KEY, data, sampler)[0] == sum(range(16))


def test_groups_enter_the_saved_state():
    def loader(groups):
        return jb.Loader(KEY, np.arange(8), jb.Buckets([1] * 8, 2, groups=groups), start=3)

    state = loader([0, 1] * 4).get_state()
    loader(np.array(["a", "b"] * 4)).set_state(state)
    for other in [0, 0, 1, 1] * 2, None:
        with pytest.raises(ValueError, match="groups"):
            loader(other).set_state(state)


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        (None, {"batch_size": 2}, TypeError, "or groups="),
        (None, {"max_tokens": 9, "groups": [0, 1]}, ValueError, "max_tokens needs lengths"),
        (None, {"batch_size": 2, "groups": [0], "boundaries": [3]}, ValueError, "needs lengths"),
        (None, {"batch_size": 2, "groups": []}, ValueError, "empty"),
        (None, {"batch_size": 2, "groups": "language"}, ValueError, "the column itself"),
        ([1, 2], {"batch_size": 2, "groups": [0]}, ValueError, "each of the 2 rows"),
        ([1, 2], {"batch_size": 2, "groups": [0.5, np.nan]}, ValueError, "nan in row 1"),
    ],
)
def test_bad_groups_are_refused(lengths, options, error, message):
    with pytest.raises(error, match=message):
        jb.Buckets(lengths, **options)
