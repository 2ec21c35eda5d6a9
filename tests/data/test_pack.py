import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap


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
    chex.assert_shape(packed["tokens"], (1, 4, 3))
    assert_same(packed, jb.pack(ragged, 4))


def test_a_sequence_that_is_too_long_is_refused():
    with pytest.raises(ValueError, match=r'[Ss]equence 1\b.*\b3\b.*too_long="split"'):
        jb.pack(jb.Ragged.from_list([[1], [1, 2, 3]]), 2)


def numbered(lengths):
    return jb.Ragged(np.arange(sum(lengths), dtype=np.int32) + 1, np.cumsum([0, *lengths]))


@given(st.lists(st.integers(0, 12), max_size=40), st.sampled_from([None, 1, 2, 3]))
def test_rows_are_those_of_placing_one_sequence_at_a_time(lengths, most):
    ragged, rows = numbered(lengths), []
    for sequence in sorted(filter(len, ragged), key=len, reverse=True):
        fitting = [
            r for r in rows if sum(map(len, r["in"])) + len(sequence) <= 12 and len(r["in"]) != most
        ]
        row = max(fitting, key=lambda r: (sum(map(len, r["in"])), r["at"]), default=None)
        if row is None:
            rows.append(row := {"in": []})
        row["in"].append(sequence)
        row["at"] = sum(len(r["in"]) for r in rows)
    packed = jb.pack(ragged, 12, max_segments=most)["tokens"]
    assert [row[row > 0].tolist() for row in packed] == [
        np.concatenate(r["in"]).tolist() for r in rows
    ]


def test_columns_stay_together_and_lazy_equals_eager(tmp_path):
    tokens = numbered(np.arange(300) * 7 % 23)
    columns = {"ids": tokens, "labels": jb.Ragged(memmap(tmp_path, -tokens.values), tokens.offsets)}
    options = {"key": KEY, "fill": {"labels": -100}, "too_long": "split"}
    eager, lazy = (jb.pack(columns, 16, lazy=lazy, **options) for lazy in (False, True))
    assert_same(eager["labels"], np.where(eager["segment_ids"] > 0, -eager["ids"], -100))
    assert sorted(eager["ids"][eager["segment_ids"] > 0]) == tokens.values.tolist()
    n = len(eager["ids"])
    for view, sampler in [
        (lambda x: jb.split(KEY, x, [0.5, 0.5])[1], 8),
        (lambda x: jb.concat([x, x]), jb.Mixture([n, n], [1, 2], 8)),
    ]:
        assert_same(*(list(jb.Loader(KEY, view(x), sampler)) for x in (lazy, eager)))


def test_a_lazy_pack_reads_no_token_and_a_key_parts_neighbours():
    class Unread:
        shape, dtype = (4000,), np.dtype(np.int32)

        def __getitem__(self, rows):
            assert rows == slice(0)
            return np.zeros(0, np.int32)

    assert len(jb.pack(jb.Ragged(Unread(), np.arange(0, 4001, 4)), 8, lazy=True)["tokens"]) == 500

    def neighbours(key):
        rows = jb.pack(numbered([4] * 1000), 8, key=key)["tokens"]
        return (abs(rows[:, 4] - rows[:, 0]) == 4).mean()

    assert (neighbours(None), neighbours(KEY) < 0.02) == (1, True)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": numbered([1, 2]), "b": numbered([1, 3])}, {}, "length.*sequence 1"),
        ({"positions": numbered([1])}, {}, "[Rr]ename 'positions'"),
        (numbered([1]), {"fill": {"labels": 1}}, r"fill.*\['labels'\]"),
        (jb.Ragged(np.ones(1, np.uint16), [0, 1]), {"fill": -100}, "-100.*uint16"),
    ],
)
def test_columns_and_fills_that_do_not_fit_are_refused(columns, options, message):
    with pytest.raises(ValueError, match=message):
        jb.pack(columns, 4, **options)
