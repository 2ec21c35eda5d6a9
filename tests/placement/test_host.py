"""`"host"` in place of a sharding."""

import collections
import dataclasses
import datetime

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, compilations, device, memmap, mesh, named, stack

N = 22
IDS = np.arange(N, dtype=np.int32)
NAMES = np.array([f"name {'x' * (i % 4)}{i}" for i in range(N)])
RECORDS = [{"id": i, "name": str(NAMES[i]), "raw": b"r" * i + b"\0" * (i % 2)} for i in range(N)]
TABLE = np.asarray(jb.permutation_table(KEY, N, 4))
ROWS = named(mesh("E"), "data")
DATA = {"id": IDS, "name": NAMES}
STAYS = {"id": None, "name": "host"}
Pair = collections.namedtuple("Pair", ["id", "name"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Example:
    id: object
    name: object


def kinds(tree):
    return jax.tree.map(lambda x: "host" if type(x) is np.ndarray else x.sharding, tree)


def by_every_driver(data, **options):
    """The first epoch from each driver. All must put each leaf in the same kind of array."""
    loader = jb.Loader(KEY, data, 4, **options)
    peeked, looped = loader.peek(), list(loader)
    single = [jb.batch_at(KEY, data, 4, step, **options) for step in range(len(looped))]
    whole = jb.epoch_batches(KEY, data, 4, **options)
    assert_same((looped, peeked, whole), (single, single[0], stack(single)))
    assert kinds(looped) == kinds(single) == [kinds(peeked)] * len(looped)
    types = [[(type(x), x.dtype) for x in jax.tree.leaves(b)] for b in (whole, *looped, *single)]
    assert all(each == types[0] for each in types)
    return looped


COLUMNS = {
    "int64": np.arange(N) + 2**40,
    "float64": np.arange(N) * 1e300,
    "bfloat16": IDS.astype(jnp.bfloat16),
    "strings": NAMES,
    "bytes": NAMES.astype("S"),
    "dates": np.datetime64("2020-02-27") + IDS.astype("m8[D]"),
    "durations": IDS.astype("m8[ns]"),
    "structured": np.array([(i, i / 2) for i in range(N)], "i8,f4"),
    "objects": np.array([{"answer": i} for i in range(N)]),
    "any length": NAMES.astype(np.dtypes.StringDType()),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_leaf_keeps_its_dtype_and_values(name, tmp_path):
    column = COLUMNS[name]
    places = [column]
    if not column.dtype.hasobject and name != "bfloat16":
        places += [mapped := memmap(tmp_path, column), jb.concat([mapped[:9], mapped[9:]])]
    for data in places:
        batches = by_every_driver(data, sharding="host")
        assert {(type(x), x.dtype) for x in batches} == {(np.ndarray, column.dtype)}
        assert [x.tolist() for x in batches] == column[TABLE].tolist()


def test_columns_of_pandas_and_parquet_bring_their_strings_and_dates(tmp_path):
    pandas, pq = pytest.importorskip("pandas"), pytest.importorskip("pyarrow.parquet")
    days = [datetime.date(2020, 1, 1 + i) for i in range(N)]
    frame = pandas.DataFrame({"id": IDS, "name": NAMES, "day": days})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=5)
    tables = dict(frame), jb.datasets.load_parquet(tmp_path / "a.parquet")
    for data in *tables, jb.datasets.from_arrow(pq.read_table(tmp_path / "a.parquet")):
        for batch in by_every_driver(data, sharding={"id": ROWS, "name": "host", "day": "host"}):
            rows = batch["id"].tolist()
            assert batch["name"].tolist() == NAMES[rows].tolist()
            assert batch["day"].tolist() == [days[row] for row in rows]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray, lambda x: jb.shard_data(x, ROWS)])
def test_batches_may_be_kept_and_written_to(place):
    data = {"x": place(IDS.copy()), "pairs": jb.Windows(place(np.repeat(IDS, 2)), 2)}
    loader = jb.Loader(KEY, data, 4, sharding="host", remainder="pad")
    kept = list(loader.stream(300))
    expected = jax.tree.map(np.copy, kept)
    for leaf in jax.tree.leaves(kept[::2]):
        leaf[...] = 0
    assert_same(kept[1::2], expected[1::2])
    loader.seek(0)
    assert_same(list(loader.stream(300)), expected)
    assert_same(expected, list(jb.Loader(KEY, data, 4, remainder="pad").stream(300)))


def test_batches_are_aligned_and_nothing_is_transferred_or_compiled():
    data = {"x": np.ones((640, 5), np.float32), "y": np.arange(640)}
    loader = jb.Loader(KEY, data, 16, sharding="host")
    before = len(jax.live_arrays())
    with compilations() as compiled, jax.transfer_guard("disallow_explicit"):
        batches = list(loader)
    assert (len(batches), compiled, len(jax.live_arrays()) <= before) == (40, [], True)
    assert {x.ctypes.data % 64 for x in jax.tree.leaves(batches)} == {0}


@pytest.mark.parametrize("remainder", ["drop", "pad", "wrap"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_long_run_has_the_same_rows(remainder, on_disk, tmp_path):
    """Its rows are chosen by a compiled program."""
    rows = np.arange(200_003, dtype=np.int32)
    data = memmap(tmp_path, rows) if on_disk else rows
    table = jb.permutation_table(KEY, rows, 128, remainder=remainder)
    for sharding in "host", None:
        loader = jb.Loader(KEY, data, 128, remainder=remainder, sharding=sharding, start=7)
        assert_same(stack(loader), jax.tree.map(lambda x: x[7:], table))


@pytest.mark.parametrize("sharding", [None, device(2), ROWS])
@pytest.mark.parametrize(
    "pair",
    [
        lambda a, b: {"id": a, "name": b},
        lambda a, b: (b, a),
        lambda a, b: {"both": [a, {"name": b}]},
        Pair,
        Example,
    ],
)
def test_some_entries_stay_and_the_others_go_to_their_devices(pair, sharding):
    where = jb.shard(IDS[:4], sharding).sharding
    records = jb.Records([pair(i, str(name)) for i, name in enumerate(NAMES)])
    for data in pair(IDS, NAMES), pair(jnp.asarray(IDS), NAMES), records:
        batches = by_every_driver(data, sharding=pair(sharding, "host"))
        assert_same(batches, [pair(rows, NAMES[rows]) for rows in TABLE])
        assert kinds(batches[0]) == pair(where, "host")


def listing(records):
    fields = {name: [record[name] for record in records] for name in records[0]}
    return fields | {"id": np.array(fields["id"])}


@pytest.mark.parametrize("collate", [None, listing])
@pytest.mark.parametrize("sharding", ["host", {"id": None, "name": "host", "raw": "host"}])
def test_strings_and_bytes_of_records_come_as_objects(collate, sharding):
    batches = by_every_driver(jb.Records(RECORDS, collate), sharding=sharding)
    for batch, rows in zip(batches, TABLE, strict=True):
        chex.assert_type(batch["id"], np.int64 if sharding == "host" else np.int32)
        for field in "name", "raw":
            assert batch[field].dtype == object
            assert list(batch[field]) == [RECORDS[row][field] for row in rows]
        assert {type(name) for name in batch["name"]} == {str}


def test_only_the_fields_that_go_to_a_device_have_to_fit_it():
    records = jb.Records([{"a": 2**40 + i, "b": [2**30 + 1, 0.5]} for i in range(4)])
    assert jb.take(records, [1], sharding="host")["b"].tolist() == [[2**30 + 1, 0.5]]
    wide = jb.Records([{"a": 2**40 + i, "b": i} for i in range(4)])
    assert jb.take(wide, [1], sharding={"a": "host", "b": None})["a"] == 2**40 + 1
    with pytest.raises(ValueError, match=r"data\['a'\].*int64.*row 1\b"):
        jb.take(wide, [1], sharding={"a": None, "b": "host"})


def test_the_mask_is_numpy_only_if_every_leaf_is():
    data = {"id": IDS, "words": jb.Ragged.from_list([[i] * (1 + i % 3) for i in range(N)])}
    expected = list(jb.Loader(KEY, data, 4, remainder="pad"))
    spelled = jb.Masked({"id": ROWS, "words": "host"}, ROWS)
    for sharding in "host", {"id": "host", "words": "host"}, spelled.data, spelled:
        batches = by_every_driver(data, remainder="pad", sharding=sharding)
        assert_same(batches, expected)  # the padding of the last batch is masked in "words" too
        others = "host" if set(jax.tree.leaves(sharding)) == {"host"} else ROWS
        words = jb.Masked("host", "host")
        assert kinds(batches[-1]) == jb.Masked({"id": others, "words": words}, others)


@pytest.mark.filterwarnings("ignore:.*record 3")
def test_fields_stay_from_inside_the_mask_of_failed_records():
    def read(_, i):
        return {"id": i + 0 // (i - 3), "name": str(NAMES[i])}

    data = {"record": jb.Records(range(N), map=read, errors="mask")}
    sharding = {"record": {"id": ROWS, "name": "host"}}
    batch, _ = jb.batch_at(None, data, 4, 0, remainder="pad", sharding=sharding)
    record, real = batch["record"]
    assert (real.sharding, real.tolist()) == (ROWS, [True, True, True, False])
    assert record["name"].tolist() == NAMES[record["id"].tolist()].tolist()


@pytest.mark.parametrize("remainder", ["drop", "pad"])
@pytest.mark.parametrize("records", [False, True])
def test_a_transform_sees_only_the_rest_and_may_rename_it(records, remainder):
    def double(key, example):
        assert list(example) == ["id"]
        return {"twice": 2 * example["id"], "draw": jax.random.uniform(key)}

    options = {"transform": double, "remainder": remainder}
    sharding = {"twice": ROWS, "draw": None, "name": "host"}
    data = jb.Records(DATA) if records else DATA
    alone = jb.Loader(KEY, {"id": IDS}, 4, **options)
    for batch, rest in zip(by_every_driver(data, sharding=sharding, **options), alone, strict=True):
        names = (fields := batch.data if remainder == "pad" else batch).pop("name")
        assert names.tolist() == NAMES[np.asarray(fields["twice"]) // 2].tolist()
        assert_same(batch, rest)


def test_a_tuple_loses_its_host_entries_for_the_transform():
    options = {"sharding": (None, "host", None), "transform": lambda _, pair: pair[::-1]}
    batch = jb.batch_at(None, (IDS, NAMES, -IDS), 2, 1, **options)
    assert_same(batch, (-IDS[2:4], NAMES[2:4], IDS[2:4]))


@pytest.mark.parametrize("records", [False, True])
def test_worker_processes_give_the_same(records, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table(DATA), tmp_path / "a.parquet", 4)
    data = jb.datasets.load_parquet(tmp_path / "a.parquet")
    data = jb.Records(data) if records else data
    options = {"sharding": STAYS, "workers": 2, "processes": True}
    with jb.Loader(KEY, data, jb.Chunks(data, 2, lanes=2), **options) as loader:
        batches = stack(loader)
    assert sorted(batches["id"].ravel()) == IDS.tolist()
    assert batches["name"].dtype == object
    assert batches["name"].tolist() == NAMES[batches["id"]].tolist()


def test_a_state_does_not_depend_on_where_batches_go():
    loader = jb.Loader(KEY, IDS, 4, sharding="host")
    loader.set_state(jb.Loader(KEY, IDS, 4, start=3).get_state())
    assert_same(stack(loader), TABLE[3:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": "cpu"}, "sharding.*'cpu'"),
        ({"sharding": {"id": "host", "name": None}}, r"data\['name'\].*strings.*host.*sharding="),
        ({"sharding": {"id": None, "title": "host"}}, "'title'.*data.*'id'"),
        ({"sharding": {"name": "host"}}, "prefix"),
        ({"sharding": STAYS | {"more": None}}, "prefix"),
        ({"sharding": (None, "host")}, "prefix"),
        ({"sharding": {"id": None, "name": {"first": "host"}}}, r"'first'.*data\['name'\]"),
        ({"sharding": jb.Masked(STAYS, "host"), "remainder": "pad"}, "mask.*host"),
        ({"sharding": "host", "transform": lambda _, x: x}, "transform.*everything.*host"),
        ({"sharding": STAYS, "transform": lambda _, x: x["id"]}, "prefix.*transform.*host"),
        ({"sharding": STAYS, "transform": lambda _, x: x | {"name": 1}}, "prefix.*transform.*host"),
    ],
)
def test_mistakes_are_refused_at_the_call(options, message):
    for call in jb.Loader, jb.epoch_batches:
        with pytest.raises((ValueError, TypeError), match=message):
            call(KEY, DATA, 4, **options)


@pytest.mark.parametrize("sharding", [{"name": "host"}, STAYS])
def test_no_field_of_a_record_is_left_out_in_silence(sharding):
    records = jb.Records([record | {"raw": 1} for record in RECORDS])
    with pytest.raises(ValueError, match="prefix"):
        list(jb.Loader(KEY, records, 4, sharding=sharding))


def test_what_cannot_give_numpy_refuses():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: jb.batch_at(KEY, x, 4, 0, sharding="host"))(IDS)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda step: jb.batch_at(KEY, IDS, 4, step, sharding="host"))(0)
    for place in jb.shard, jb.shard_data, lambda x, s: jb.prefetch_to_device([x], sharding=s):
        with pytest.raises(TypeError, match="Loader.*host"):
            place(IDS, "host")


def test_scan_refuses_and_its_advice_finds_the_names():
    for sharding in "host", STAYS:
        with pytest.raises(ValueError, match="scan.*host.*np.arange"):
            jb.scan(lambda c, _: (c, None), None, KEY, DATA, 4, sharding=sharding)
    data = {"id": IDS, "row": np.arange(len(NAMES))}
    _, rows = jb.scan(lambda c, batch: (c, batch["row"]), None, KEY, data, 4)
    assert_same(NAMES[np.asarray(rows)], stack(jb.Loader(KEY, DATA, 4, sharding=STAYS))["name"])


def test_the_advice_for_a_list_of_strings_works():
    with pytest.raises(TypeError, match=r"np.array\(strings, object\)"):
        jb.Loader(KEY, DATA | {"name": NAMES.tolist()}, 4, sharding=STAYS)
    data = DATA | {"name": np.array(NAMES.tolist(), object)}
    assert_same(stack(jb.Loader(KEY, data, 4, sharding=STAYS))["name"], NAMES[TABLE])


def test_with_one_process_its_share_is_the_whole_batch():
    data = DATA | {"device": jnp.asarray(IDS), "records": jb.Records(RECORDS)}
    batches = by_every_driver(data, sharding="process", remainder="pad")
    assert_same(batches, by_every_driver(data, sharding="host", remainder="pad"))
    assert {type(x) for x in jax.tree.leaves(batches)} == {np.ndarray}
    assert_same(
        jb.take(DATA, [3, 1], sharding="process"), {"id": IDS[[3, 1]], "name": NAMES[[3, 1]]}
    )


def test_process_stands_for_the_whole_batch_in_numpy():
    for sharding in {"id": None, "name": "process"}, {"id": "process", "name": "process"}:
        with pytest.raises(ValueError, match="process.*whole batch"):
            jb.Loader(KEY, DATA, 4, sharding=sharding)
    with pytest.raises(ValueError, match="transform.*devices"):
        jb.Loader(KEY, IDS, 4, sharding="process", transform=lambda _, x: x)
    with pytest.raises(ValueError, match="scan.*Loader"):
        jb.scan(lambda c, _: (c, None), None, KEY, IDS, 4, sharding="process")
    with pytest.raises(TypeError, match="Loader.*process"):
        jb.shard(IDS, "process")
