"""A dataset joins a running mixture."""

import json

import chex
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from tests.drivers.test_state import STORED
from tests.helpers import KEY
from tests.reference import real_rows
from tests.released import record
from tests.samplers.cases import N

KINDS = {
    "examples": lambda parts, weights: jb.Mixture(parts, weights, {0: 4, 9: 6}, shuffle=True),
    "batches": jb.Mixture,
}
every_kind = pytest.mark.parametrize("mix", KINDS.values(), ids=KINDS)
A = jb.Epochs(600, 4)
B = jb.Chunks(500, 2, lanes=3, chunk=20)
NEW = jb.Epochs(700, 3)


def loader(sampler, start=0, key=KEY):
    return jb.Loader(key, np.arange(sampler.num_examples), sampler, sharding="host", start=start)


def state_of(sampler, step):
    return json.loads(json.dumps(loader(sampler, step).get_state()))


def rows(loader, steps):
    return [real_rows(batch) for batch in loader.stream(steps)]


@every_kind
@settings(max_examples=15)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 9), st.integers(0, 30))
def test_earlier_steps_stay_and_the_old_parts_go_on_where_they_stood(mix, weights, more, step):
    parts = ([A, B] * 9)[: len(weights) + more]
    stages = {0: weights, 5: weights[::-1]}
    old = mix(parts[: len(weights)], stages)
    kept = {first: x + [0] * more for first, x in stages.items() if first < step}
    new = loader(mix(parts, kept | {step: weights + [3] * more}))
    before = rows(loader(old), step)
    assert rows(new, step) == before

    new.seek(0)
    new.set_state(state_of(old, step))
    assert new.step == step
    seen = [row for batch in before + rows(new, 40) for row in batch]
    assert len(set(seen)) == len(seen)
    assert max(seen) >= old.num_examples
    for part in range(len(weights)):  # what it has given is the beginning of its own order
        only = mix(parts[: len(weights)], np.arange(len(weights)) == part)
        order = [row for batch in rows(loader(only), 100) for row in batch]
        start = sum(x.num_examples for x in parts[:part])
        own = {row for row in seen if start <= row < start + parts[part].num_examples}
        assert set(order[: max(0, len(own) - 6)]) <= own <= set(order[: len(own) + 6])


@every_kind
def test_datasets_join_one_after_another_and_every_state_on_the_way_opens(mix):
    stages = {0: [1, 0, 0], 10: [1, 1, 0], 20: [1, 1, 1]}
    states = [
        state_of(mix([A], [1]), 10),
        state_of(mix([A, B], {0: [1, 0], 10: [1, 1]}), 20),
        state_of(mix([A, B, NEW], stages), 30),
    ]
    last = loader(mix([A, B, NEW], stages))
    for step, state in zip([10, 20, 30], states, strict=True):
        last.set_state(state)
        assert last.step == step


def test_the_stored_states_of_both_releases_accept_a_dataset():
    first = jb.Mixture([20, 3, 14, 9], {0: [0.5, 0.2, 0.3, 0], 1_000_010: [1, 1, 1, 1]}, 8)
    second = jb.Mixture(
        [jb.Chunks(20, 1, lanes=2, chunk=3), 3, 14, jb.Chunks(9, 1, chunk=2), 5],
        {0: [1, 0, 1, 0, 0], 4: [1, 2, 1, 0, 0], 1_000_010: [1] * 5},
        {0: 4, 6: 8},
        shuffle=True,
    )
    for name, sampler in ("mixture", first), ("mixture-stages", second):
        joined = loader(sampler)
        joined.set_state(STORED[name]["state"])
        assert rows(joined, 3) == STORED[name]["rows"]
        assert max(map(max, rows(joined, 100))) >= N


def test_a_recorded_state_of_a_large_mixture_accepts_a_dataset():
    state = json.loads(record.FILE.read_text())["samplers"]["Mixture of 16"]["state"]
    sizes, weights, size = record.samplers()["Mixture of 16"].args
    sampler = jb.Mixture([*sizes, 10**6], {0: [*weights, 0], state["step"]: [*weights, 9]}, size)
    data = np.broadcast_to(np.int8(0), sampler.num_examples)
    joined = jb.Loader(record.KEY, data, sampler)
    joined.set_state(state)
    assert joined.step == state["step"]
    earlier = jb.indices_at(record.KEY, data, sampler, joined.step - 1)
    old = jb.Mixture(sizes, weights, size)
    expected = jb.indices_at(record.KEY, old.num_examples, old, joined.step - 1)
    chex.assert_trees_all_equal(earlier, expected)


def test_epochs_are_counted_anew():
    joined = loader(jb.Mixture([30, 10], {0: [1, 0], 12: [1, 1]}, 5))
    joined.set_state(state_of(jb.Mixture([30], [1], 5), 12))
    assert joined.epoch == 1
    assert len(list(joined)) == 4
    assert joined.epoch == 2


@every_kind
@pytest.mark.parametrize(
    ("parts", "weights"),
    [
        ([A, B, NEW], [3, 1, 1]),
        ([A, B, NEW], [3, 1, 1e-9]),
        ([A, B, NEW], {0: [3, 1, 0], 39: [3, 1, 1]}),
        ([A, B, NEW], {0: [1, 1, 0], 40: [3, 1, 1]}),
        ([NEW, A, B], {0: [0, 3, 1], 40: [1, 3, 1]}),
        ([A, NEW, B], {0: [3, 0, 1], 40: [3, 1, 1]}),
        ([B, A, NEW], {0: [1, 3, 0], 40: [1, 3, 1]}),
        ([jb.Epochs(1300, 4), B], [3, 1]),
    ],
)
def test_a_dataset_that_is_added_in_the_wrong_way_is_shown_the_right_one(mix, parts, weights):
    state = state_of(mix([A, B], [3, 1]), 40)
    wrong = loader(mix(parts, weights), 7)
    with pytest.raises(ValueError, match=r"new one last.*weights=\{0: \[<as before>, 0\], 40: "):
        wrong.set_state(state)
    assert wrong.step == 7
    loader(mix([A, B, NEW], {0: [3, 1, 0], 40: [3, 1, 1]})).set_state(state)


def test_only_the_outermost_mixture_may_gain_parts():
    state = state_of(jb.Mixture([A, jb.Mixture([B], [1])], [3, 1]), 40)
    inner = jb.Mixture([B, NEW], {0: [1, 0], 10: [1, 1]})
    with pytest.raises(ValueError, match="outermost Mixture"):
        loader(jb.Mixture([A, inner], [3, 1])).set_state(state)
    parts = [A, jb.Mixture([B], [1]), NEW]
    loader(jb.Mixture(parts, {0: [3, 1, 0], 40: [3, 1, 1]})).set_state(state)


JOINED = {0: [3, 1, 0], 40: [3, 1, 1]}


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        (([A, B], [3, 1], 4), ([A, B, NEW], JOINED, 8), r"batch_size=\{0: 4, 40: 8\}"),
        (([A, B], [3, 1], 4), ([A, 500, NEW], JOINED, 4), r"lacks \(orders\).*afresh"),
        (([A, B], [3, 1], 4), ([A, B, NEW], JOINED), "had no parts' kind"),
        (([A, B], [3, 1]), ([A, jb.Epochs(500, 2), NEW], JOINED), "parts' kind differed.*afresh"),
        (([A, B, NEW], [3, 1, 0], 4), ([A, B], [3, 1], 4), "1800 examples, not 1100.*afresh"),
    ],
)
def test_every_other_change_is_still_refused(saved, now, message):
    with pytest.raises(ValueError, match=message):
        loader(jb.Mixture(*now)).set_state(state_of(jb.Mixture(*saved), 40))


def test_another_key_or_a_run_that_was_no_mixture_cannot_be_joined():
    sampler = jb.Mixture([A, B, NEW], JOINED)
    with pytest.raises(ValueError, match="another key.*afresh"):
        loader(sampler, key=np.uint32([1, 2])).set_state(state_of(jb.Mixture([A, B], [3, 1]), 40))
    with pytest.raises(ValueError, match="afresh.*began as a Mixture"):
        loader(sampler).set_state(state_of(A, 40))
