"""A `Mixture` with no batch size, against its parts run by themselves."""

import gc
import json
import math
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from jaxbatch.samplers import Selection
from tests.helpers import KEY, compilations, mesh, named
from tests.reference import real_rows
from tests.samplers.cases import LENGTHS, SAMPLERS, Backwards, N, ragged
from tests.samplers.draws import draws


def batches(sampler, steps, start=0, key=KEY):
    """Return each step's number of slots, and its real rows."""
    rows = np.arange(sampler.num_examples, dtype=np.int32)
    loader = jb.Loader(key, rows, sampler, sharding="host", start=start)
    return [(len(jax.tree.leaves(x)[0]), real_rows(x)) for x in loader.stream(steps)]


def rng_of_samplers():
    """Return the `Rng` that the drivers give to a sampler's `select` for `KEY`."""
    given_rngs = []

    class Recording(Backwards):
        def select(self, rng, steps):
            given_rngs.append(rng)
            return super().select(rng, steps)

    batches(Recording(1, 1), 1)
    return given_rngs[0]


def alone(part, number, steps):
    """Return what `batches` does for one part, from its `select` under the key for its place."""
    rng = rng_of_samplers().fold(number)
    with np.errstate(over="ignore"):
        rows, mask, shapes = part.select(rng, np.arange(steps, dtype=np.uint32)[:, None])
    if mask is None:
        mask = np.ones(rows.shape, bool)
    if shapes is None:
        shapes = np.zeros(steps, int)
    result = []
    for step in range(steps):
        size = part.shapes[shapes[step]].size
        real = rows[step, :size][mask[step, :size]]
        result.append((size, (real + N * number).tolist()))
    return result


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(sorted(SAMPLERS)), st.integers(0, 9)), min_size=1, max_size=6
    ).filter(lambda parts: any(weight for _, weight in parts))
)
def test_each_step_is_the_next_batch_of_one_part_and_counts_follow_the_weights(chosen):
    parts = [SAMPLERS[name] for name, _ in chosen]
    weights = np.array([w for _, w in chosen])
    sampler = jb.Mixture(parts, weights)
    assert sampler.masked == any(part.masked for part in parts)
    assert sampler.num_steps(3) == 3 * sum(part.num_steps() for part in parts)

    # Steps are divided as examples are, where a batch of one shows which part gets each.
    owners = [rows[0] for _, rows in batches(jb.Mixture([1] * len(parts), weights, 1), 60)]
    own = [alone(part, number, 60) for number, part in enumerate(parts)]
    assert batches(sampler, 60) == [own[part].pop(0) for part in owners]
    counts = np.cumsum(np.eye(len(parts))[owners], axis=0)
    shares = np.arange(1, 61)[:, None] * weights / weights.sum()
    assert np.abs(counts - shares).max() <= math.ceil(math.log2(len(parts)))


def test_a_parts_batches_depend_on_neither_the_others_nor_the_weights():
    def of_second(first, others, weights):
        sampler = jb.Mixture([first, SAMPLERS["ramp"], *others], weights)
        start = first.num_examples
        every = [[row - start for row in rows] for _, rows in batches(sampler, 200)]
        return [rows for rows in every if rows and 0 <= rows[0] < N][:20]

    expected = of_second(jb.Epochs(5, 2), [], [0, 1])
    assert len(expected) == 20
    assert of_second(jb.Poisson(900, 30), [SAMPLERS["keep"]] * 3, [3, 2, 1, 1, 1]) == expected
    assert of_second(jb.Epochs(5, 2), [], {0: [1, 1], 7: [1, 0], 30: [2, 5]}) == expected


def test_equal_parts_are_shuffled_apart():
    rows = [rows for _, rows in batches(jb.Mixture([jb.Epochs(50, 50)] * 2, [1, 1]), 2)]
    assert rows[0] != [row - 50 for row in rows[1]]


@pytest.mark.parametrize("weights", [[1] * 9, [500, *[1] * 8], {0: [0] * 8 + [1], 99: range(9)}])
def test_a_compiled_loop_gives_the_same_rows_however_the_steps_fall_to_the_parts(weights):
    sampler = nine_parts(weights)
    _, rows = jb.scan(rows_of, None, KEY, jnp.arange(9 * N), sampler, steps=1100, start=50)
    assert rows.tolist() == [rows for _, rows in batches(sampler, 1100, start=50)]


def nine_parts(weights):
    return jb.Mixture([jb.Epochs(N, 2), Backwards(N, 2), jb.Weighted(LENGTHS + 1, 2)] * 3, weights)


def rows_of(_, batch):
    return None, batch


def test_new_weights_compile_nothing():
    rows = jnp.arange(2 * N)

    def run(weights):
        return jb.scan(rows_of, None, KEY, rows, jb.Mixture([SAMPLERS["drop"]] * 2, weights))[1]

    run([1, 1])
    with compilations() as compiled:
        second = np.asarray(run([0, 1]))
    assert not compiled
    assert second.min() >= N


def test_it_works_under_vmap_and_shard_map():
    sampler = jb.Mixture([SAMPLERS["drop"], SAMPLERS["weighted"]], [2, 1])
    assert draws(sampler, 9).tolist() == [rows for _, rows in batches(sampler, 9)]
    keys = jax.random.split(KEY, 2)
    two = jax.sharding.Mesh(jax.devices()[:2], ("seeds",))
    table = jax.vmap(lambda key: jb.permutation_table(key, 2 * N, sampler))
    each = jax.shard_map(table, mesh=two, in_specs=jax.P("seeds"), out_specs=jax.P("seeds"))
    expected = [[rows for _, rows in batches(sampler, 9, key=key)] for key in keys]
    assert jax.jit(each)(keys).tolist() == expected


@pytest.mark.parametrize("place", [lambda x: x, jax.device_put], ids=["host", "device"])
def test_parts_keep_their_own_lengths_and_equal_shapes_share_a_trace(place):
    parts = [ragged([2] * 4 + [5] * 4), ragged([5] * 4 + [9] * 4), ragged([1] * 4)]
    samplers = [*(jb.Buckets(x.lengths, 4) for x in parts[:2]), jb.Epochs(4, 4)]
    traced = set()
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=3)
    def count(total, padded):
        traced.add(padded.data.data.shape)
        return total + padded.data.mask.sum(), None

    total, _ = jb.scan(count, 0, KEY, place(jb.concat(parts)), jb.Mixture(samplers, [2, 2, 1]))
    assert total == 4 * (2 + 5 + 5 + 9 + 1)
    assert traced == {(4, 2), (4, 5), (4, 9)}


@pytest.mark.parametrize("place", [lambda x: x, jax.device_put], ids=["host", "device"])
def test_buckets_check_their_own_rows_at_any_depth(place):
    short = [1, 2, 3]
    long = [7, 8, 9]
    inner = jb.Mixture([jb.Buckets(short, 3), jb.Buckets(long, 3)], [1, 1])
    sampler = jb.Mixture([jb.Epochs(2, 2), inner], [1, 2])
    jb.Loader(KEY, {"x": place(ragged([30, 1, *short, *long]))}, sampler)
    with pytest.raises(ValueError, match="Sequence 0 .* 'x' has length 7.*part 0.*part 1"):
        jb.Loader(KEY, {"x": place(ragged([30, 1, *long, *short]))}, sampler)


def test_traced_lengths_are_checked_against_the_longest_shape():
    sampler = jb.Mixture([jb.Buckets([1, 2], 2), jb.Buckets([7, 8], 2)], [1, 1])

    @jax.jit
    def tokens(data, sampler):
        return jb.scan(lambda n, batch: (n + batch.data.mask.sum(), None), 0, KEY, data, sampler)[0]

    assert tokens(ragged([1, 2, 7, 8]), sampler) == 18
    with pytest.raises(ValueError, match="9, longer"):
        tokens(ragged([1, 2, 7, 9]), sampler)


def test_a_users_check_gets_its_own_rows_once_and_the_data_is_not_kept():
    seen = []

    class Checking(Backwards):
        def check(self, keyed, ragged):
            seen.append((keyed, [row.tolist() for row in ragged["a/b"]]))

    leaf = jb.Ragged.from_list([[1], [2, 3], [], [4, 5]])
    sampler = jb.Mixture([jb.Epochs(1, 1), Checking(3, 1)], [1, 1])
    for step in range(3):
        jb.batch_at(KEY, {"a": {"b": leaf}}, sampler, step)
    assert seen == [(True, [[2, 3], [], [4, 5]])]
    leaf = weakref.ref(leaf)
    gc.collect()
    assert leaf() is None


def test_poisson_keeps_its_law_within_its_own_steps():
    sampler = jb.Mixture([jb.Epochs(10, 2), jb.Poisson(6, 1.5)], [1, 2])
    own = [rows for size, rows in batches(sampler, 30_000) if size != 2]
    sets = np.bincount([sum(1 << (row - 10) for row in rows) for rows in own], minlength=64)
    sizes = np.array([bin(members).count("1") for members in range(64)])
    expected = 20_000 * 0.25**sizes * 0.75 ** (6 - sizes)
    assert len(own) == 20_000
    assert ((sets - expected) ** 2 / expected).sum() < 110  # the 99.98th percentile of χ²(63)
    counts = list(map(len, own))
    assert abs(np.corrcoef(counts[1:], counts[:-1])[0, 1]) < 0.03


def test_step_of_finds_the_rows_of_parts_that_go_through_epochs():
    chunks = jb.Chunks(30, 4, lanes=2, chunk=7)
    parts = [chunks, jb.Mixture([5, 4], [1, 1], 2), jb.Epochs(3, 1), jb.Poisson(5, 1)]
    sampler = jb.Mixture(parts, {0: [2, 1, 0, 1], 5: [1, 1, 0, 0]})
    first = np.full(42, -1)
    seen = []
    for step, (_, rows) in enumerate(batches(sampler, 40)):
        seen += [row for row in rows if row < 30]
        for row in rows:
            if row < 42 and first[row] < 0 and (row >= 30 or len(seen) <= 28):
                first[row] = step
    assert jb.step_of(KEY, 47, sampler, np.arange(42)).tolist() == first.tolist()
    with pytest.raises(TypeError, match="got Poisson"):
        jb.step_of(KEY, 47, sampler, [44])


def loader(*parts, weights=(3, 1), **options):
    sampler = jb.Mixture(parts, weights)
    return jb.Loader(KEY, np.arange(sampler.num_examples), sampler, sharding="host", **options)


def test_a_part_changes_its_batch_size_at_the_step_that_the_refusal_gives():
    first = loader(jb.Epochs(400, 4), jb.Epochs(400, 4))
    seen = np.concatenate(list(first.stream(40))).tolist()
    state = json.loads(json.dumps(first.get_state()))
    for size in 8, {0: 4, 9: 8}:
        with pytest.raises(ValueError, match=r"parts' batch_size differed.*come to: \[30, 10\]"):
            loader(jb.Epochs(400, 4), jb.Epochs(400, size)).set_state(state)

    second = loader(jb.Epochs(400, 4), jb.Epochs(400, {0: 4, 10: 8}))
    second.set_state(state)
    for batch in second.stream(40):
        seen += batch.tolist()
        assert len(batch) == (8 if batch[0] >= 400 else 4)
        loader(jb.Epochs(400, 4), jb.Epochs(400, {0: 4, 10: 8})).set_state(second.get_state())
    assert len(set(seen)) == len(seen) == 360
    with pytest.raises(ValueError, match="parts' batch_size"):
        first.set_state(second.get_state())


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (jb.Epochs(N, 8), "parts' kind differed"),
        (jb.Buckets(LENGTHS[::-1], 8), "parts' lengths differed"),
        (jb.Buckets(LENGTHS, 8, groups=LENGTHS > 100), "had no parts' groups"),
    ],
)
def test_a_state_with_another_part_is_refused_by_name(part, message):
    state = loader(SAMPLERS["custom"], jb.Buckets(LENGTHS, 8), start=9).get_state()
    with pytest.raises(ValueError, match=f"{message}.*start afresh"):
        loader(SAMPLERS["custom"], part).set_state(state)


@pytest.mark.devices(8)
def test_a_part_whose_batches_do_not_divide_among_the_devices_is_refused_with_the_fix():
    def build(remainder, multiple_of):
        buckets = jb.Buckets([1] * 6, 3, multiple_of=multiple_of)
        sampler = jb.Mixture([jb.Epochs(9, 4, remainder=remainder), buckets], [3, 2])
        return jb.Loader(KEY, np.arange(15), sampler, sharding=named(mesh("A"), "data"))

    for options in ("keep", 4), ("pad", 1):
        with pytest.raises(ValueError, match='multiple_of=.*remainder="pad"'):
            build(*options)
    assert sorted(row for batch in build("pad", 4) for row in real_rows(batch)) == list(range(15))


class Outside(Backwards):
    def select(self, rng, steps):
        return Selection(super().select(rng, steps).rows + 4)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jb.Mixture([jb.Epochs(4, 2), 9], [1, 1]), TypeError, r"sizes\[1\] is 9.*Epochs"),
        (lambda: jb.Mixture(np.array([4, 9]), [1, 1]), TypeError, "and a batch_size"),
        (lambda: jb.Mixture(jb.Epochs(4, 2), [1]), TypeError, "must be a list"),
        (lambda: jb.Mixture([], []), ValueError, "empty"),
        (lambda: jb.Mixture([jb.Epochs(4, 2)], [1], shuffle=True), ValueError, "Leave it out"),
        (lambda: jb.Mixture([jb.Epochs(4, 2)], [1, 1]), ValueError, "one weight per part"),
        (lambda: jb.Mixture([SAMPLERS["ramp"]], [1], 4), TypeError, "leave out the Mixture's"),
        (lambda: jb.Mixture([jb.Epochs(2**30, 1)] * 2, [1, 1]), ValueError, "number of examples"),
        (
            lambda: jb.indices_at(None, 5, jb.Mixture([jb.Epochs(5, 2)], [1]), 0),
            ValueError,
            "skip the same last 1.*part 0",
        ),
        (
            lambda: loader(Outside(4, 2), jb.Epochs(9, 1)).peek(),
            ValueError,
            "rows of Outside.*out of range",
        ),
    ],
)
def test_mistakes_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
