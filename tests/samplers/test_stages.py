"""Settings that change during a run, and `step_of`, which finds the step of a row."""

import itertools
import json
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from tests import reference
from tests.drivers.test_state import STORED
from tests.helpers import KEY
from tests.reference import real_rows
from tests.samplers.cases import SAMPLERS, N

ROWS = np.arange(N, dtype=np.int32)


def stages(values):
    return st.builds(
        lambda first, later: {0: first} | later,
        values,
        st.dictionaries(st.integers(1, 20), values, max_size=3),
    )


def run(sampler, steps, key=KEY):
    rows = np.arange(sampler.num_examples)
    return [real_rows(jb.batch_at(key, rows, sampler, step)) for step in range(steps)]


@given(
    stages(st.integers(1, 30)), st.sampled_from(["drop", "pad", "keep", "wrap"]), st.integers(1, 40)
)
def test_each_stage_goes_on_from_where_the_data_stood(sizes, remainder, n):
    if remainder == "drop":
        n = max(n, *sizes.values())
    sampler = jb.Epochs(n, sizes, remainder=remainder)
    batches = list(itertools.islice(reference.batches(n, sizes, remainder), 90))
    row = reference.stream(KEY, n)
    assert run(sampler, 26) == [list(map(row, batch)) for batch in batches[:26]]
    for epoch in range(min(4, batches[-1][0] // n)):
        assert sampler.num_steps(epoch) == sum(batch[0] // n < epoch for batch in batches)
        expected = [-1] * n
        for step, batch in enumerate(batches):
            for position in batch:
                if position // n == epoch:
                    expected[row(position)] = step
        assert jb.step_of(KEY, n, sampler, range(n), epoch=epoch).tolist() == expected


@settings(max_examples=25)
@given(
    stages(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(sum)),
    stages(st.integers(1, 9)),
    st.booleans(),
)
def test_the_parts_of_a_mixture_go_on_in_their_own_orders(weights, sizes, shuffle):
    counts = [7, 11, 3]
    chunks = jb.Chunks(11, 2, lanes=2, chunk=3)
    sampler = jb.Mixture([jb.Epochs(7, 5), chunks, 3], weights, sizes)
    batches = run(sampler, 30)
    laned = reference.lanes(KEY, [0xBA7C0001, 1], [3, 3, 3, 2], 2)
    for part, (start, n) in enumerate(zip([0, 7, 18], counts, strict=True)):
        drawn = [
            (step, row - start)
            for step, rows in enumerate(batches)
            for row in rows
            if start <= row < start + n
        ]
        for draw, (_, row) in enumerate(drawn):
            if part == 1:
                _, expected = laned(draw)
            else:
                epoch, position = divmod(draw, n)
                words = reference.words(KEY, 0xBA7C0001, part, epoch)
                expected = reference.permute(words, n, position)
            assert row == expected
        for epoch in range(2):
            came = {row: step for step, row in drawn[epoch * n : (epoch + 1) * n]}
            said = jb.step_of(KEY, 21, sampler, start + np.arange(n), epoch=epoch).tolist()
            assert {row: step for row, step in enumerate(said) if 0 <= step < 30} == came
        for first, stop in itertools.pairwise([*sorted({*weights, *sizes}), 30]):
            shares = reference.size_at(weights, first)
            examples = sum(map(len, batches[first:stop]))
            count = sum(first <= step < stop for step, _ in drawn)
            assert abs(count - examples * shares[part] / sum(shares)) <= (2 if shares[part] else 0)
    assert list(map(len, batches)) == [reference.size_at(sizes, step) for step in range(30)]
    assert sampler.num_steps() == next(i for i in range(30) if sum(map(len, batches[:i])) >= 21)
    if shuffle:
        shuffled = jb.Mixture([7, chunks, 3], weights, sizes, shuffle=True)
        assert list(map(sorted, run(shuffled, 30))) == list(map(sorted, batches))


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name.startswith("chunks")])
@pytest.mark.parametrize("key", [KEY, None])
def test_step_of_undoes_lanes(name, key):
    sampler = SAMPLERS[name]
    steps = jb.step_of(key, N, sampler, ROWS)
    for step, rows in enumerate(run(sampler, sampler.num_steps() - (name == "chunks-wrap"), key)):
        assert sorted(rows) == np.flatnonzero(steps == step).tolist()
    assert (steps == -1).sum() == (5 if name == "chunks-drop" else 0)


@pytest.mark.parametrize("n", [15, 16, 1023, 1024, 2**18, 2**31 - 1])
def test_step_of_at_any_size_and_step(n):
    step = 10**9
    if n > 16:
        step += 7
    epochs = jb.Epochs(n, 7)
    mixture = jb.Mixture([n - 5, 5], [1, 0], 5)
    for sampler, epoch in (epochs, step // epochs.num_steps()), (mixture, 5 * step // (n - 5)):
        rows = jb.indices_at(KEY, n, sampler, step)
        assert jb.step_of(KEY, n, sampler, rows[:1], epoch=epoch).tolist() == [step]
    assert jb.step_of(KEY, n, mixture, n - 1) == -1
    with pytest.raises(TypeError, match="step_of needs"):
        jb.step_of(KEY, n, jb.Poisson(n, 1), [0])


def test_shuffling_spreads_a_mixture_over_microbatches():
    def corpora(**options):
        rows = np.array(run(jb.Mixture([99, 99], [1, 1], 32, **options), 20))
        return (rows.reshape(20, -1, 2)[..., 0] >= 99).mean()

    assert corpora() in (0, 1)
    assert 0.4 < corpora(shuffle=True) < 0.6


def test_one_stage_or_a_repeated_one_is_the_plain_value():
    def state(sampler):
        return jb.Loader(KEY, ROWS, sampler, start=9).get_state()

    for sizes in {0: 8}, {0: 8, 3: 8}, {0: 8, 9: 4}:
        assert state(sizes) == state(8)
    assert state({0: 8, 8: 4}) != state(8)
    mixture = jb.Mixture([jb.Epochs(20, 3), 3, 14], {0: [5, 2, 3], 2: [0.5, 0.2, 0.3]}, {0: 8})
    assert state(mixture) == state(SAMPLERS["mixture"])
    assert jb.Epochs(N, {0: 8, 3: 8}).steps_per_epoch == 4


@pytest.mark.parametrize("name", ["drop", "wrap", "mixture"])
def test_a_released_state_goes_on_under_a_stage_added_at_its_step(name):
    state = STORED[name]["state"]
    step = STORED[name]["state"]["step"]

    def build(size):
        if name == "mixture":
            return jb.Loader(KEY, ROWS, jb.Mixture([20, 3, 14], [0.5, 0.2, 0.3], size))
        return jb.Loader(KEY, ROWS, size, remainder=name)

    with pytest.raises(ValueError, match="add one there") as refusal:
        build(4).set_state(state)
    spelling = re.search(r"batch_size=(\{.*\})", str(refusal.value))[1]
    assert spelling == f"{{0: 8, {step}: 4}}"
    loader = build(eval(spelling))
    loader.set_state(state)
    assert np.concatenate(list(loader.stream(2))).tolist() == STORED[name]["rows"][0]
    with pytest.raises(ValueError, match="batch_size"):
        build({0: 8, step - 1: 4}).set_state(state)
    with pytest.raises(ValueError, match=f"<as before>, {step + 2}: 8"):
        build(8).set_state(json.loads(json.dumps(loader.get_state())))


def test_a_refusal_says_how_to_change_weights_or_what_starting_afresh_costs():
    def build(weights, **options):
        return jb.Loader(KEY, np.arange(2000), jb.Mixture([1000, 1000], weights, 16, **options))

    first = build([3, 1])
    seen = np.concatenate(list(first.stream(40))).tolist()
    with pytest.raises(ValueError, match=r"weights=\{0: <as before>, 40: <new>\}"):
        build([1, 3]).set_state(first.get_state())
    with pytest.raises(ValueError, match="no shuffle.*afresh.*come again"):
        build([3, 1], shuffle=True).set_state(first.get_state())
    second = build({0: [3, 1], 40: [1, 3]})
    second.set_state(first.get_state())
    seen += np.concatenate(list(second.stream(40))).tolist()
    assert len(set(seen)) == len(seen) == 1280


def test_a_ramp_may_last_a_fraction_of_an_epoch():
    ramp = jb.Ramp(1000, 2, 20, epochs=0.29)
    sizes = list(itertools.islice(reference.ramp_sizes(2, 20, 290), 60))
    assert ramp.size_at(np.arange(60)).tolist() == sizes
    assert jb.Ramp(9, 2, 4, epochs=2.0).fingerprint() == jb.Ramp(9, 2, 4, epochs=2).fingerprint()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jb.Epochs(9, {5: 2}), ValueError, "begin at step 0"),
        (lambda: jb.Epochs(9, {0: 2, -1: 3}), ValueError, "step of batch_size"),
        (lambda: jb.Epochs(9, {0: 2, 4: 10}), ValueError, "larger than the 9"),
        (lambda: jb.Loader(None, np.ones(8), {0: 2, 1: 4}), ValueError, "skip the same last 2"),
        (lambda: jb.Mixture([4, 0], {0: [1, 0], 3: [1, 1]}, 2), ValueError, "Part 1 is empty"),
        (lambda: jb.Mixture([jb.Poisson(4, 1)], [1], 2), TypeError, "an Epochs or a Chunks"),
        (lambda: jb.Ramp(9, 1, 2, epochs=math.pi / 100), ValueError, "epochs must be"),
        (lambda: jax.jit(lambda rows: jb.step_of(KEY, 9, 3, rows))(0), TypeError, "outside jit"),
    ],
)
def test_mistakes_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
