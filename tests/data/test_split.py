import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap

ROWS = np.arange(100, dtype=np.int32)


@pytest.mark.parametrize(
    ("n", "sizes", "expected"),
    [
        (100, [0.29, 0.71], [29, 71]),
        (100, np.float32([0.29, 0.71]), [29, 71]),
        (99, [1 / 3, 1 / 3, 1 / 3], [33, 33, 33]),
        (10, [0.8, 1 - 0.8 - 0.1, 0.1], [8, 1, 1]),
        (10, [0.15, 0.15, 0.7], [1, 1, 8]),
        (100, [60, 0, 40], [60, 0, 40]),
    ],
)
def test_parts_have_their_sizes_and_cover_the_data(n, sizes, expected):
    parts = jb.split(KEY, ROWS[:n], sizes)
    assert list(map(len, parts)) == expected
    assert sorted(np.concatenate(parts)) == list(range(n))


def test_the_key_chooses_rows_apart_from_the_epochs():
    assert_same(jb.split(None, ROWS, [30, 70]), (ROWS[:30], ROWS[30:]))
    first = jb.split(KEY, ROWS, [30, 70])[0]
    assert set(first) != set(ROWS[:30])
    assert set(first) != set(jb.permutation(KEY, 100)[:30].tolist())


def test_every_kind_of_leaf_gets_the_same_rows(tmp_path):
    windows = jb.Windows(ROWS, 1)
    leaves = (
        jnp.asarray(ROWS),
        memmap(tmp_path, ROWS),
        jb.Records(range(100)),
        windows,
        jax.device_put(windows),
    )
    for expected, *others in jb.split(KEY, (ROWS, *leaves), [0.3, 0.7]):
        for leaf in jb.Loader(None, others, len(expected)).peek():
            assert_same(leaf.ravel(), expected)
        assert_same(np.asarray(others[1]), expected)
        assert_same(
            jb.split(KEY, others[1], [0.5, 0.5])[1][:], jb.split(KEY, expected, [0.5, 0.5])[1]
        )


def test_works_under_jit():
    parts = jax.jit(lambda key, x: jb.split(key, x, [0.3, 0.7]))(KEY, ROWS)
    assert_same(parts, jb.split(KEY, ROWS, [0.3, 0.7]))


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([0.5, 0.4], ValueError, "sum to 1"),
        ([50, 40], ValueError, "sum.* 100 examples"),
        ([110, -10], ValueError, "negative"),
        (0.8, TypeError, r"\[0.8, 0.2\]"),
    ],
)
def test_sizes_that_do_not_cover_the_data_are_refused(sizes, error, message):
    with pytest.raises(error, match=message):
        jb.split(KEY, ROWS, sizes)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=12), st.data(), st.sampled_from([KEY, None])
)
@settings(max_examples=150)
def test_stratified_parts_keep_their_sizes_and_round_every_class(classes, data, key):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(classes)), classes))
    n = len(labels)
    sizes = np.diff([0, *sorted(data.draw(st.lists(st.integers(0, n), max_size=6))), n]).tolist()
    parts = jb.split(key, np.arange(n), sizes, stratify=labels)
    assert (list(map(len, parts)), sorted(np.concatenate(parts))) == (sizes, list(range(n)))
    for part in parts:
        counts = np.bincount(labels[part], minlength=len(classes))
        assert (abs(counts * n - np.array(classes) * len(part)) < n).all()


@given(
    st.lists(st.integers(1, 9), min_size=4, max_size=12), st.data(), st.sampled_from([KEY, None])
)
def test_a_group_stays_in_one_part(groups, data, key):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(groups)), groups))
    n = len(labels)
    sizes = np.diff([0, *sorted(data.draw(st.lists(st.integers(0, n), max_size=3))), n]).tolist()
    try:
        parts = jb.split(key, np.arange(n), sizes, groups=labels)
    except ValueError as error:
        assert "empty" in str(error) and min(set(sizes) - {0}) < max(groups)
        return
    assert all(len(part) for part, size in zip(parts, sizes, strict=True) if size)
    assert sorted(np.concatenate(parts)) == list(range(n))
    assert sum(len(set(labels[part])) for part in parts) == len(groups)
    assert all(
        abs(len(part) - size) <= max(groups) for part, size in zip(parts, sizes, strict=True)
    )


@pytest.mark.parametrize("option", ["stratify", "groups"])
@pytest.mark.parametrize(
    "relabel",
    [
        lambda x: x + 2**60,
        lambda x: [2**70 + i for i in x.tolist()],
        lambda x: np.char.add("class ", x.astype(str)),
        lambda x: [f"class {i}" for i in x],
        lambda x: x / 8,
        jnp.asarray,
    ],
)
def test_labels_of_any_type_give_the_same_rows(option, relabel, tmp_path):
    labels = np.arange(100) % 7
    expected = jb.split(KEY, ROWS, [0.7, 0.3], **{option: labels})
    parts = jb.split(KEY, memmap(tmp_path, ROWS), [0.7, 0.3], **{option: relabel(labels)})
    assert_same(tuple(map(np.asarray, parts)), expected)
    assert set(expected[1]) != set(
        jb.split(jax.random.key(1), ROWS, [0.7, 0.3], **{option: labels})[1]
    )


def test_a_subset_keeps_kinds_and_its_own_copy_of_the_rows(tmp_path):
    rows, ragged = np.array([5, 5, 0], np.int32), jb.Ragged(memmap(tmp_path, ROWS), np.arange(101))
    chosen = jb.subset((ROWS, jnp.asarray(ROWS), ragged, ragged.values), rows)
    rows[:] = 1
    assert [type(chosen[0]), type(chosen[2]), chosen[3][:].tolist()] == [
        np.ndarray,
        jb.Ragged,
        [5, 5, 0],
    ]
    assert_same(jax.jit(jb.subset)(ROWS, np.array([5, 5, 0])), chosen[1])
    assert [len(leaf) for leaf in jb.subset((ROWS, jnp.asarray(ROWS), ragged), [])] == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.subset(ROWS, [100]), r"\b99\b.*\b100\b"),
        (lambda: jb.subset(ROWS, ROWS[1:] > 0), r"mask.* 100\b"),
        (lambda: jb.subset(ROWS, [[1]]), "a vector"),
        (lambda: jb.split(KEY, ROWS, [50, 50], stratify=[1]), r"stratify.* 100\b"),
        (
            lambda: jb.split(KEY, ROWS, [50, 50], stratify=np.where(ROWS == 3, np.nan, 1)),
            "nan.*row 3",
        ),
        (lambda: jb.split(KEY, ROWS, [50, 50], groups=["a", None] * 50), "None.*row 1"),
        (lambda: jb.split(KEY, ROWS, [50, 25, 25], groups=ROWS % 2), r"groups.* 2\b.* 3 parts"),
        (lambda: jb.split(KEY, ROWS, [50, 50], groups=ROWS, stratify=ROWS), "not both"),
    ],
)
def test_bad_rows_and_labels_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize("option", [None, "stratify", "groups"])
def test_sorted_parts_have_the_same_rows_in_the_order_of_the_data(option, key, tmp_path):
    rows, options = np.arange(90), {option: np.arange(90) * 7 % 11} if option else {}
    data = {
        "disk": memmap(tmp_path, rows),
        "device": jnp.asarray(rows),
        "records": jb.Records(rows),
    }
    data["ragged"] = jb.Ragged(rows, np.arange(91))
    parts = jb.split(key, data, [50, 0, 40], sort=True, **options)
    for part, unsorted in zip(parts, jb.split(key, rows, [50, 0, 40], **options), strict=True):
        for leaf in part.values():
            assert [np.ravel(leaf[i]).item() for i in range(len(leaf))] == sorted(unsorted)


def test_sorted_parts_under_jit():
    def parts(key, data):
        return jb.split(key, data, [0.7, 0.3], sort=True)

    assert_same(jax.jit(parts)(KEY, jnp.arange(50)), parts(KEY, np.arange(50)))


def test_whole_episodes_that_are_sorted_keep_their_steps_in_order():
    steps = {"t": np.arange(60), "next": np.arange(60), "episode": np.arange(60) // 6}
    with pytest.raises(ValueError, match="overlap.*groups=.*sort=True"):
        jb.split(KEY, jb.around(steps, {"next": 1}, groups=steps["episode"]), [0.8, 0.2])
    for part in jb.split(KEY, steps, [0.8, 0.2], groups=steps["episode"], sort=True):
        pairs = jb.around(part, {"next": 1}, groups=part["episode"])
        assert len(pairs["t"]) == len(part["t"]) // 6 * 5
        assert (pairs["next"][:] == pairs["t"][:] + 1).all()


@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize("n", [1000, 40])  # With 40, a hundredth is less than a row.
def test_groups_that_would_leave_a_part_empty_are_refused(key, n):
    rows, groups = np.arange(n), np.arange(n) % 4
    with pytest.raises(ValueError, match="groups.*part 1.*empty.*subset"):
        jb.split(key, rows, [0.98, 0.01, 0.01], groups=groups)
    parts = jb.split(key, rows, [0.5, 0.25, 0, 0.25], groups=groups)
    assert list(map(len, parts)) == [n // 2, n // 4, 0, n // 4]
    assert len(jb.subset(rows, np.isin(groups, [3]))) == n // 4


def test_classes_that_strand_a_later_part_still_get_their_shares():
    classes, sizes = np.array([5, 12, 5, 6, 12]), np.array([3, 9, 20, 8])
    labels = np.repeat(np.arange(5), classes)
    parts = jb.split(None, labels, sizes.tolist(), stratify=labels)
    counts = np.array([np.bincount(part, minlength=5) for part in parts])
    assert counts.sum(1).tolist() == sizes.tolist()
    assert counts.sum(0).tolist() == classes.tolist()
    assert (abs(counts - np.outer(sizes, classes) / 40) < 1).all()


def test_the_parts_of_a_frame_are_frames_with_the_rows_that_its_columns_would_get():
    columns = {"age": np.arange(20) / 2, "city": np.array(["Oslo", "Lima"] * 10, object)}
    frame = pytest.importorskip("pandas").DataFrame(columns, index=range(20, 0, -1))
    for options in {}, {"stratify": frame["city"]}:
        frames = jb.split(KEY, frame, [0.8, 0.2], **options)
        for part, expected in zip(frames, jb.split(KEY, columns, [16, 4], **options), strict=True):
            assert part.to_dict("list") == jax.tree.map(np.ndarray.tolist, expected)
    assert jb.subset(frame, frame["age"] > 8.6).to_dict("list") == {
        "age": [9, 9.5],
        "city": ["Oslo", "Lima"],
    }
    train, _ = jb.split(KEY, frame[["age"]], [16, 4])
    assert train.to_numpy().tolist() == jb.split(KEY, columns["age"][:, None], [16, 4])[0].tolist()
