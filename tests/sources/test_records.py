import zlib

import chex
import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, stack

X, Y = np.arange(30, dtype=np.float32).reshape(10, 3), np.arange(10)
DICTS = [{"x": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]


def assert_batches_equal(dataset, arrays):
    loader = jb.Loader(KEY, jb.Records(dataset), 4, remainder="pad", workers=2)
    assert_same(list(loader), list(jb.Loader(KEY, arrays, 4, remainder="pad")))


def test_lists():
    assert_batches_equal(DICTS, {"x": X, "y": Y})
    assert_batches_equal([[x, (y,)] for x, y in zip(X, Y, strict=True)], [X, (Y,)])


def test_pytorch_datasets():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    assert_batches_equal(torch.utils.data.Subset(dataset, range(10)), (X, Y))
    with pytest.raises(TypeError, match="Records"):
        jb.Loader(KEY, dataset, 2)


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(DICTS)
    assert_batches_equal(dataset, {"x": X, "y": Y})
    assert_batches_equal(dataset.with_format("numpy"), {"x": X, "y": Y})


def test_grain_sources():
    grain = pytest.importorskip("grain")
    assert_batches_equal(grain.MapDataset.source(DICTS).map(lambda record: record["x"]), X)


def test_a_batched_read_is_used_and_its_failure_is_narrowed_to_a_record():
    class Batched(list):
        def __getitems__(self, indices):
            calls.append(indices)
            return [self[i] for i in indices]

        def __getitem__(self, index):
            return 6 // (index - 5)

    calls, records = [], jb.Records(Batched(range(9)))
    assert (jb.take(records, [8, 6]).tolist(), calls) == ([2, 6], [[8, 6]])
    with pytest.raises(ZeroDivisionError, match=r"record 5\b"):
        jb.take(records, [4, 5])


@pytest.mark.parametrize("error", [StopIteration(), UnicodeDecodeError("utf-8", b"", 0, 1, "bad")])
def test_awkward_errors_are_reported_too(error):
    class Failing(list):
        def __getitem__(self, index):
            raise error

    with pytest.raises(RuntimeError, match=r"record 0\b") as caught:
        list(jb.Loader(None, jb.Records(Failing([1])), 1))
    assert caught.value.__cause__ is error


def test_collate_sees_one_batch_at_a_time_in_every_driver():
    records = jb.Records(range(8), lambda batch: np.array(batch) - min(batch))
    assert jb.epoch_batches(None, records, 4).tolist() == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("records", "error", "message"),
    [
        (jb.Records([{"x": [1]}, {"x": [1, 2]}]), ValueError, r"[Rr]ecord 1\['x'\].*\(2,\)"),
        (jb.Records([{"x": 1}, {"x": 1, "y": 2}]), ValueError, "[Rr]ecord 1.*fields"),
        (jb.Records([{"text": "a"}, {"text": "b"}]), TypeError, r"\['text'\].*strings"),
        (jb.Records([1, 2], lambda batch: np.ones(3)), ValueError, r"\(3,\).* 2 records"),
    ],
)
def test_records_that_cannot_be_stacked_are_named(records, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(None, records, 2).peek()


def test_iterables_are_refused():
    with pytest.raises(TypeError, match="map-style"):
        jb.Records(iter(DICTS))


def draw(rng, record):
    return {"row": record, "draw": -1 if rng is None else rng.integers(2**30)}


def test_map_draws_depend_only_on_the_key_the_step_the_slot_and_the_leaf():
    data = {"a": jb.Records(range(12), map=draw), "b": jb.Records(range(12), map=draw)}
    expected = jb.epoch_batches(KEY, data, 4, epoch=1)
    parts = jb.concat(jb.split(None, data, [5, 7]))
    for other in (
        stack(jb.Loader(KEY, data, 4, start=3, workers=3)),
        stack(jb.batch_at(KEY, parts, 4, step) for step in (3, 4, 5)),
        stack(
            map(
                jb.unshard,
                jb.Loader(KEY, parts, 4, start=3, sharding=jb.PerDevice(jax.devices()[:2])),
            )
        ),
        jb.scan(lambda c, b: (c, b), None, KEY, parts, 4, epoch=1)[1],
    ):
        assert_same(other, expected)
    assert_same(jb.epoch_batches(KEY, {"b": data["b"]}, 4, epoch=1)["b"], expected["b"])
    others = jb.epoch_batches(KEY, data, 4), jb.epoch_batches(jax.random.key(0), data, 4, epoch=1)
    assert len(np.unique([x[leaf]["draw"] for x in (expected, *others) for leaf in "ab"])) == 72
    for unkeyed in jb.batch_at(None, data, 4, 0), jb.take(data, [0]):
        assert set(unkeyed["a"]["draw"]) == {-1}


def test_columns_and_our_own_sources_are_records():
    columns = {"text": ["ab", "c"], "ids": jb.Ragged.from_list([[1], [2, 3]]), "y": np.arange(2)}
    records = jb.Records(
        columns, map=lambda _, r: len(r["text"]) + 10 * r["ids"].sum() + 100 * r["y"]
    )
    assert jb.take(records, [1, 0]).tolist() == [151, 12]
    with pytest.raises(ValueError, match="columns.*length"):
        jb.Records(columns | {"y": [1]})


def test_a_batched_read_may_give_a_whole_batch():
    class Whole(list):
        def __getitems__(self, indices):
            return {"x": np.array(indices)}

    assert jb.take(jb.Records(Whole(range(9)), lambda batch: batch), [4, 2])["x"].tolist() == [4, 2]


SEQUENCES = [list(range(1, n + 1)) for n in (0, 1, 2, 2, 6, 7, 1, 5)]


@pytest.mark.parametrize(
    "collate",
    [None, lambda rs: {"ids": [r["ids"] for r in rs], "y": np.array([r["y"] for r in rs])}],
)
def test_uneven_fields_come_out_as_a_ragged_does(collate):
    records = jb.Records(
        [{"ids": x, "y": i} for i, x in enumerate(SEQUENCES)], collate, longest={"ids": 9}
    )
    ragged = jb.Ragged.from_list(SEQUENCES)
    arrays = {"ids": jb.Ragged(ragged.values, ragged.offsets, longest=9), "y": np.arange(8)}
    for sampler in 4, jb.Buckets({"ids": ragged.lengths}, 3, boundaries=2):
        assert_same(*(list(jb.Loader(KEY, data, sampler)) for data in (records, arrays)))


@pytest.mark.parametrize(
    ("options", "sampler", "message"),
    [
        ({"longest": 6}, 8, r"[Rr]ecord 5.* 7\b.*longest=6"),
        ({"longest": 9}, jb.Buckets([6] * 8, 8), r"[Rr]ecord 5.* 7\b.*bucket.* 6\b"),
        (
            {"longest": {"id": 9}, "map": lambda _, x: {"ids": 1}},
            8,
            r"longest.*\['id'\].*\['ids'\]",
        ),
    ],
)
def test_a_record_that_is_too_long_or_lacks_the_field_is_an_error(options, sampler, message):
    with pytest.raises(ValueError, match=message):
        jb.batch_at(None, jb.Records(SEQUENCES, **options), sampler, 0)


def failing(*bad):
    def visit(rng, record):
        if record in bad:
            raise OSError("unreadable")
        return draw(rng, record)

    return visit


def test_a_failure_is_masked_and_its_slot_holds_the_next_row_of_the_view():
    records = jb.Records(range(12), map=failing(2, 3, 7), errors="mask")
    part, sound = (jb.split(None, x, [8, 4])[0] for x in (records, jb.Records(range(12), map=draw)))
    with pytest.warns(UserWarning, match="map.*record [237].*unreadable"):
        batch, real = jb.batch_at(KEY, part, 8, 0)
    expected = jb.batch_at(KEY, sound, 8, 0)
    assert batch["row"].tolist() == [{2: 4, 3: 4, 7: 0}.get(row, row) for row in expected["row"]]
    assert_same((batch["draw"], real), (expected["draw"], batch["row"] == expected["row"]))


def test_map_and_errors_belong_to_each_part():
    lenient = jb.Records(range(4), map=failing(1), errors="mask")
    joined = jb.concat([lenient, jb.Records(range(10, 14), map=failing(13))])
    with pytest.warns(UserWarning, match="record 1"):
        batch, real = jb.take(joined, [5, 1])
    assert (batch["row"].tolist(), real.tolist()) == ([11, 2], [True, False])
    with pytest.raises(OSError, match="map.*record 3"):
        jb.take(joined, [7])


def test_many_failures_and_those_of_collate_are_never_masked():
    with pytest.warns(UserWarning, match="record 0"):
        assert (
            jb.take(jb.Records(range(200), map=failing(*range(99)), errors="mask"), [0]).data["row"]
            == 99
        )
    with pytest.raises(RuntimeError, match="100 records.*record 0"):
        jb.take(jb.Records(range(200), map=failing(*range(100)), errors="mask"), [0])
    with pytest.raises(ZeroDivisionError, match=r"collate.*records \[3, 1\]"):
        jb.take(jb.Records(range(4), lambda _: 1 / 0, errors="mask"), [3, 1])


def test_array_record_shards(tmp_path):
    writing = pytest.importorskip("array_record.python.array_record_module")
    writer = writing.ArrayRecordWriter(str(tmp_path / "shard"), "group_size:1")
    for i in range(10):
        writer.write(b"%d" % i)
    writer.close()
    source = pytest.importorskip("grain").sources.ArrayRecordDataSource(str(tmp_path / "shard"))
    assert jb.take(jb.Records(source, map=lambda _, text: int(text)), [7, 2]).tolist() == [7, 2]


def test_records_inside_records_get_generators_of_their_own():
    def outer(rng, record):
        return record | {"outer": rng.integers(2**30)}

    inner = jb.Records(range(12), map=draw)
    columns = {"a": inner, "b": jb.concat(jb.split(None, inner, [5, 7])), "c": {"a": inner}}
    data = jb.Records(columns | {"d": jb.Records(inner)}, map=outer)
    batches = jb.epoch_batches(KEY, data, 4)
    draws = [batches["outer"], batches["c"]["a"]["draw"], *(batches[x]["draw"] for x in "abd")]
    assert len(np.unique(draws)) == 60
    assert_same(stack(jb.Loader(KEY, data, 4, workers=2)), batches)
    assert_same(jb.epoch_batches(KEY, jb.Records(columns), 4)["a"], batches["a"])
    plain = jb.Records({"y": np.arange(12)}, map=outer)
    assert_same(jb.epoch_batches(KEY, plain, 4)["outer"], batches["outer"])
    assert set(jb.batch_at(None, jb.Records(columns), 4, 0)["a"]["draw"]) == {-1}


BOX = np.ones((1, 4), np.float32)


@pytest.mark.parametrize("empty", [[], (), np.array([]), np.array([], np.float32)], ids=repr)
@pytest.mark.parametrize("collate", [None, lambda rs: {"boxes": [r["boxes"] for r in rs]}])
def test_a_batch_of_empty_fields_has_the_type_of_the_next_record_with_any(empty, collate):
    boxes = [{"boxes": x} for x in (BOX, empty, empty, None, np.ones((9, 4), np.float32))]
    records = jb.Records(boxes, collate, longest={"boxes": 8})
    for rows in [1], [2, 1]:
        data, mask = jb.take(records, rows)["boxes"]
        chex.assert_shape(data, (len(rows), 8, 4))
        chex.assert_type(data, np.float32)
        assert not mask.any()
    joined = jb.concat([records, jb.Records(boxes[:1], longest={"boxes": 8})])
    assert jb.take(joined, [1, 5])["boxes"].data.sum((1, 2)).tolist() == [0, 4]


def test_the_search_for_a_type_is_bounded_and_an_empty_array_with_a_shape_needs_none():
    def visit(empty):
        return lambda _, i: reads.append(i) or (BOX if i == 0 else empty)

    for empty, count, shape in ([], 100, (1, 8)), (BOX[:0], 1, (1, 8, 4)):
        reads = []
        assert jb.take(jb.Records(range(999), map=visit(empty), longest=8), [1]).data.shape == shape
        assert len(reads) == count


@pytest.mark.parametrize("collate", [None, np.stack])
def test_a_stand_in_from_another_bucket_gives_way_to_a_record_of_the_batch(collate):
    def image(_, row):
        return np.full((4, 6) if row % 2 else (6, 4), row + 0 // (row - 2))

    records = jb.Records(range(8), collate, map=image, errors="mask")
    buckets = jb.Buckets([1, 2] * 4, 4, boundaries=2, remainder="drop")
    with pytest.warns(UserWarning, match="map.*record 2") as caught:
        images, real = jb.batch_at(None, records, buckets, 0)
    chex.assert_shape(images, (4, 6, 4))
    assert (real.tolist(), len(caught)) == ([True, False, True, True], 1)
    assert images[real, 0, 0].tolist() == [0, 4, 6]


def test_a_stand_in_is_cut_to_the_bucket_of_the_record_that_failed():
    records = jb.Records([0, 5, 1, 5], map=lambda _, n: [n // n] * n, longest=5, errors="mask")
    buckets = jb.Buckets([2, 5, 1, 5], 2, boundaries=2, remainder="drop")
    with pytest.warns(UserWarning, match="record 0"):
        (data, mask), real = jb.batch_at(None, records, buckets, 0)
    assert (data.tolist(), real.tolist()) == ([[1, 1], [1, 0]], [False, True])
    assert mask.tolist() == [[False, False], [True, False]]


def columns(records):
    return {name: [record[name] for record in records] for name in records[0]}


PAIRS = [{"a": list(range(1, n + 1)), "b": np.ones((6 - n, 2), np.float32)} for n in range(6)]


@pytest.mark.parametrize("collate", [None, columns])
def test_each_field_is_truncated_by_itself_as_the_message_advises(collate):
    def records(**options):
        return jb.Records(PAIRS, collate, longest={"a": 3, "b": 4}, **options)

    with pytest.raises(ValueError, match='too_long="truncate"'):
        jb.take(records(), np.arange(6))
    cut = [{"a": pair["a"][:3], "b": pair["b"][:4]} for pair in PAIRS]
    expected = jb.take(jb.Records(cut, longest={"a": 3, "b": 4}), np.arange(6))
    assert_same(jb.take(records(too_long="truncate"), np.arange(6)), expected)
    assert len(PAIRS[5]["a"]) == 5


def test_a_field_is_truncated_to_its_bucket_and_never_beyond_its_own_longest():
    records = jb.Records([[1, 2, 3, 4, 5]] * 2, longest=4, too_long="truncate")
    for given, row in (2, [1, 2]), (6, [1, 2, 3, 4, 0, 0]):
        assert jb.batch_at(KEY, records, jb.Buckets([given] * 2, 2), 0).data.data[0].tolist() == row


def test_truncation_belongs_to_each_part_and_holds_through_around_and_precompute(tmp_path):
    cut = jb.Records([{"x": [1, 2, 3]}] * 2, longest={"x": 2}, too_long="truncate")
    both = jb.concat([cut, jb.Records([{"x": [4, 5, 6]}, {"x": [7] * 4}], longest={"x": 3})])
    assert jb.take(both, [0, 2])["x"].data.tolist() == [[1, 2, 0], [4, 5, 6]]
    with pytest.raises(ValueError, match=r" 4\b.*longest=3"):
        jb.take(both, [0, 3])
    assert jb.around({"r": cut}, {"r": [0, 1]})["r"][0]["x"].data.tolist() == [[1, 2]] * 2
    assert jb.precompute(None, cut, tmp_path)["x"][:].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"too_long": "truncate"}, "too_long.*longest="),
        ({"too_long": "split", "longest": 2}, "too_long.*'split'"),
    ],
)
def test_too_long_is_checked_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        jb.Records([[1]], **options)


def test_a_longest_that_misses_the_field_says_how_to_name_it():
    def first_two(longest):
        records = jb.Records(
            [{"ids": [1, 2, 3]}, {"ids": [4]}], longest=longest, too_long="truncate"
        )
        return jb.take(records, [0, 1])

    for longest, fix in ({"id": 2}, r"longest=.*\['id'\]"), (2, 'longest={"ids": 512}'):
        with pytest.raises(ValueError, match=fix):
            first_two(longest)
    assert first_two({"ids": 2})["ids"].data.tolist() == [[1, 2], [4, 0]]


def test_no_rows_of_records_over_a_source_is_a_plain_error():
    records = jb.Records(jb.Windows(np.arange(9), 3), map=lambda rng, window: window)
    with pytest.raises(ValueError, match="record by record"):
        jb.take(records, [])


@pytest.mark.parametrize("size", [3, 64])
def test_a_records_generator_is_numpys_for_its_key(size):
    """The keys are worked out with JAX alone, and they decide draws that must never change."""
    data = {"x": jb.Records(range(2 * size), map=lambda rng, _: rng.integers(2**31, size=3))}
    leaf_key = jax.random.fold_in(KEY, 0xBA7C0004)
    leaf_key = jax.random.fold_in(leaf_key, zlib.crc32(b"data['x']"))
    for step, batch in enumerate(jb.Loader(KEY, data, size, sharding="host")):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(leaf_key, step), np.arange(size)
        )
        generators = map(np.random.default_rng, np.asarray(jax.random.key_data(keys)))
        assert_same(batch["x"], np.stack([rng.integers(2**31, size=3) for rng in generators]))
    assert step == 1


def test_one_longest_for_tuples_says_how_to_name_their_fields():
    pairs = [(np.ones(length, np.float32), length) for length in (2, 3)]
    with pytest.raises(ValueError, match=r"Record 0 .* longest=\{0: 512\}"):
        jb.take(jb.Records(pairs, longest=4), [0, 1])
    signals, lengths = jb.take(jb.Records(pairs, longest={0: 4}), [0, 1])
    assert signals.mask.sum(1).tolist() == lengths.tolist() == [2, 3]
