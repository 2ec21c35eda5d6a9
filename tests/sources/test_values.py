"""Values arrive unchanged, or there is an error whose advice works."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import compat
from tests.helpers import KEY, assert_same, memmap

BIG = 881250949  # float32 cannot hold it


def loaded(data):
    return jb.Loader(None, data, jb.Epochs(data, 1).num_examples).peek()


def test_a_shuffled_frame_is_read_by_position_everywhere():
    frame = pytest.importorskip("pandas").DataFrame({"x": range(50), "y": range(50)})
    frame = frame.sample(frac=1, random_state=0)
    expected = frame["y"].to_numpy()
    assert_same(loaded((jb.Records(frame["x"]), frame["y"])), (expected, expected))
    assert_same(loaded(jb.Records(frame)), {"x": expected, "y": expected})
    assert_same(next(iter(compat.NumpyLoader(frame["x"], 50))), expected)
    sequences = frame["x"].map(np.ones)
    assert [n for _, n in compat.BySequenceLengthSampler(sequences, [9]).ind_n_len] == list(
        expected
    )


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category"])
def test_integers_with_gaps_are_refused_and_the_advice_works(dtype):
    pandas = pytest.importorskip("pandas")
    column = pandas.Series([16777217, None, 0], dtype="Int64").astype(dtype)
    for data in column, column.to_frame("a"), pandas.Index(column):
        with pytest.raises(ValueError, match=r"data\['x'\].*row 1\b.*fillna"):
            loaded({"x": data})
    assert loaded(column.fillna(0)).tolist() == [16777217, 0, 0]


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "ignore::DeprecationWarning")
def test_netcdf_gives_what_indexing_gives_and_names_a_missing_cell(tmp_path):
    file = pytest.importorskip("netCDF4").Dataset(tmp_path / "x.nc", "w")
    variable = file.createVariable("x", "i2", [file.createDimension("n", 6)])
    variable.scale_factor = 0.01
    variable[:4] = values = [0.25, 0.5, 0.75, 1.9]
    np.testing.assert_allclose(jb.take(variable, [3, 0]), [1.9, 0.25])
    np.testing.assert_allclose(jb.take(jb.Windows(variable, 2), [1]), [values[2:]])
    for data in variable, jb.Windows(variable, 3):
        with pytest.raises(ValueError, match=r"data\['x'\].*missing.*row 4"):
            loaded({"x": data})
    filled = jb.Records(variable, map=lambda rng, row: np.ma.filled(row, 0))
    np.testing.assert_allclose(loaded(filled), [*values, 0, 0], rtol=1e-6)


def test_an_array_that_gives_another_dtype_than_it_declares_is_refused():
    class Scaled:
        shape, dtype = (4,), np.dtype(np.int16)

        def __len__(self):
            return 4

        def __getitem__(self, rows):
            return rows / 4

    with pytest.raises(ValueError, match="int16.*float64.*Records"):
        jb.take(Scaled(), [1])
    assert jb.take(jb.Records(Scaled()), [1]).tolist() == [0.25]


def test_a_masked_array_is_refused_and_the_advice_works():
    array = np.ma.array([5, 6], mask=[0, 1])
    with pytest.raises(TypeError, match=r"Masked\(array.filled\(0\), ~np.ma.getmaskarray"):
        loaded(array)
    padded = jb.Masked(array.filled(0), ~np.ma.getmaskarray(array))
    assert_same(loaded(padded), jb.Masked(np.array([5, 0]), np.array([True, False])))


@pytest.mark.parametrize("place", [lambda x: x, jax.device_put], ids=["host", "device"])
def test_mapping_over_a_tree_cannot_move_the_rows_of_a_source(place):
    lengths = np.arange(1, 400)
    ragged = place(jb.Ragged.from_list([np.full(n, n, np.int32) for n in lengths]))
    view = jb.split(KEY, place(jb.Windows(np.arange(99, dtype=np.int32), 2)), [0.5, 0.5])[0]
    series = jb.Windows(ragged, 2)
    for change in lambda x: x + 1, lambda x: x.astype(np.int16), lambda x: x.astype(np.float32):
        for data in ragged, view, series:
            with pytest.raises(ValueError, match="tree.map.*transform="):
                jb.take(jax.tree.map(change, data), [3])
    with pytest.raises(ValueError, match="offsets.*changed"):
        jb.take(jax.tree.map(lambda x: x + (x == 3).astype(x.dtype), ragged), [3])

    expected = jb.take(ragged, [3])
    for harmless in np.asarray, jnp.asarray, lambda x: x.astype(np.uint32):
        assert_same(jb.take(jax.tree.map(harmless, ragged), [3]), expected)
    assert_same(jb.take(jax.jit(lambda x: x)(ragged), [3]), expected)
    assert jb.take(jb.Ragged(ragged.values + 1, ragged.offsets), [3]).data.sum() == 4 * 5
    more = jb.batch_at(None, ragged, 1, 3, transform=lambda _, x: x._replace(data=x.data + 1))
    assert more.filled(0).sum() == 4 * 5


@pytest.mark.parametrize("place", ["host", "disk", "device"])
def test_turning_x64_off_after_building_is_an_error(place, tmp_path):
    values = np.array([1, 2, 3, 2**32 + 5])
    with jax.enable_x64(True):
        data = {"host": values, "disk": memmap(tmp_path, values), "device": jnp.asarray(values)}[
            place
        ]
        loader = jb.Loader(None, {"id": data}, 2)
    with jax.enable_x64(False):
        for use in (
            lambda: list(loader),
            lambda: jb.batch_at(None, {"id": data}, 4, 0, transform=lambda _, x: x),
        ):
            with pytest.raises(ValueError, match=r"\['id'\].*int64.*4294967301"):
                use()


def test_turning_x64_off_in_the_middle_of_a_loop_is_an_error():
    values = np.arange(9) + (np.arange(9) == 8) * 2**32
    with jax.enable_x64(True):
        streams = [
            jb.Loader(None, jb.Records(values), 1).stream(9),
            jb.prefetch_to_device(values, sharding=jax.devices()[0]),
        ]
        assert [next(stream).sum() for stream in streams] == [0, 0]
    for stream in streams:
        with jax.enable_x64(False), pytest.raises(ValueError, match="4294967304.*x64"):
            list(stream)


def test_a_value_that_does_not_fit_is_named_with_its_row(tmp_path):
    values = np.array([[0, 0]] * 5 + [[0, 2**40]])
    for data in values, memmap(tmp_path, values), jb.Records(list(values)):
        with jax.enable_x64(False), pytest.raises(ValueError, match=r"row 5\b"):
            list(jb.Loader(KEY, data, 2))


@pytest.mark.parametrize("records", [[b"a\0", b"bc", b"\0\0"], ["a\0", "bc", ""]])
def test_nuls_at_the_end_of_a_record_are_kept(records):
    assert jb.take(jb.Records(records), range(3)).tolist() == records
    assert jb.take(jb.concat([jb.Records(records)] * 2), [1, 3]).tolist() == records[1::-1]
    assert compat.numpy_collate(records).tolist() == records
    assert next(iter(compat.NumpyLoader(records, 3))).tolist() == records


def test_strings_of_a_later_part_are_not_cut(tmp_path):
    parts = [memmap(tmp_path, np.array([word]), word) for word in ("a", "longer")]
    assert jb.concat(parts)[:].tolist() == ["a", "longer"]


@pytest.mark.parametrize("records", [[0.5, 2**53 + 1], ["a", 1]])
def test_values_that_stacking_would_change_are_refused(records):
    with pytest.raises(ValueError, match="[Rr]ecord 1.*int64.*one dtype"):
        jb.take(jb.Records(records), [0, 1])
    with pytest.raises(ValueError, match=r"sequences\[1\].*int64"):
        jb.Ragged.from_list([[0.5], [2**53 + 1]])


@dataclasses.dataclass
class Plain:
    x: float
    y: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered(Plain):
    pass


def test_dataclasses_that_are_pytrees_are_stacked():
    batch = loaded(jb.Records([{"a": Registered([i, i])} for i in range(3)]))
    assert_same(batch, {"a": Registered(np.array([[0, 0], [1, 1], [2, 2]]))})
    with pytest.raises(ValueError, match="[Rr]ecord 1.*structure"):
        loaded(jb.Records([Registered(1), Registered(1, 2)]))


@pytest.mark.parametrize(
    ("records", "message", "fix"),
    [
        ([Plain(1), Plain(2)], "Plain.*record 0.*dict", lambda x: x.x),
        ([1, None], "None.*record 1.*number", lambda x: x or 2),
        ([b"\1", b"\2"], "bytes.*record 0.*decode", lambda x: np.frombuffer(x, np.uint8)[0]),
        (["1", "2"], "strings.*record 0.*integers", int),
    ],
)
def test_a_field_that_is_no_number_is_named_and_the_advice_works(records, message, fix):
    records = [{"x": x} for x in records]
    with pytest.raises(TypeError, match=rf"data\['x'\].*{message}"):
        loaded(jb.Records(records))
    assert loaded(jb.Records(records, map=lambda _, record: fix(record["x"]))).tolist() == [1, 2]


def test_a_field_whose_dtype_changes_between_batches_is_named():
    scores = [{"score": score} for score in (1, 0, 0.5, 1)]
    change = r"data\['score'\].* int\d+\[\].*float\d+\[\].*step 1"
    with pytest.warns(UserWarning, match=change):
        assert [b["score"].tolist() for b in jb.Loader(None, jb.Records(scores), 2)] == [
            [1, 0],
            [0.5, 1],
        ]

    def collect(carry, batch):
        return carry, batch["score"]

    with pytest.raises(ValueError, match=f"{change}.*np.float32"):
        jb.scan(collect, None, None, jb.Records(scores), 2)
    mended = jb.Records(scores, map=lambda _, record: {"score": np.float32(record["score"])})
    assert jb.scan(collect, None, None, mended, 2)[1].tolist() == [[1, 0], [0.5, 1]]


def test_a_map_that_only_memory_holds_is_pickled_whole(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(8))
    array = np.load(tmp_path / "x.npy", mmap_mode="c")
    array[1] = -1
    for data in jb.split(None, array, [4, 4])[0], jb.Windows(array, 1):
        assert jb.take(pickle.loads(pickle.dumps(data)), [1]).item() == -1


def test_a_sampler_is_not_taken_for_data():
    mixture = jb.Mixture([5, 5], [1, 1], 2)
    for call in (
        lambda: jb.Ramp(mixture, 1, 2, epochs=1),
        lambda: jb.Poisson(mixture, 1),
        lambda: jb.split(KEY, mixture, [0.5, 0.5]),
        lambda: jb.Loader(KEY, {"x": mixture}, 1),
        lambda: jb.concat([mixture]),
    ):
        with pytest.raises(TypeError, match="data.*sampler.*Mixture"):
            call()


def test_a_lazy_column_serves_wherever_an_array_does(tmp_path):
    values = np.arange(1, 21, dtype=np.int32)
    file = memmap(tmp_path, values)
    for cut in lambda x: jb.split(KEY, x, [0.5, 0.5])[0], lambda x: jb.concat([x, x]):
        lazy, plain = cut(file), cut(values)
        for build in jb.Weighted, jb.Buckets:
            rows = [jb.indices_at(KEY, lazy, build(x, 4), 3) for x in (lazy, plain)]
            assert_same(*rows)
        assert_same(jb.take(np.arange(30), lazy), plain)
        for load in np.asarray, jnp.asarray:
            assert_same(loaded(jax.tree.map(load, lazy)), plain)

        with pytest.raises(TypeError, match=r"lazy.*x\[:\] == value"):
            jb.subset(lazy, lazy == 1)
        with pytest.raises(ValueError, match=r"np.asarray\(column\) == 1"):
            jb.subset(lazy, False)
        assert_same(lazy[:] == plain[0], plain == plain[0])
        assert_same(jb.subset(lazy, np.asarray(lazy) > 9)[:], plain[plain > 9])

        batch_at = jax.jit(lambda data, step: jb.batch_at(KEY, data, 4, step))
        with pytest.raises(ValueError, match=r"shard_data\(data, device\)"):
            jax.jit(lambda step, data=lazy: jb.batch_at(KEY, data, 4, step))(1)
        moved = jb.shard_data(lazy, jax.devices()[0])
        assert_same(batch_at(moved, 1), jb.batch_at(KEY, plain, 4, 1))


def frame(values):
    return pytest.importorskip("pandas").DataFrame({"v": np.array([None, *values], object)[1:]})


BESIDE_A_FLOAT = {
    "a field": lambda v: loaded(jb.Records([{"v": v}])),
    "nested lists": lambda v: loaded(jb.Records([[v[:1], v[1:]]])),
    "a NumPy scalar": lambda v: loaded(jb.Records([[np.array(v[0])[()], np.float32(v[1])]])),
    "longest": lambda v: loaded(jb.Records([tuple(v)], longest=2)),
    "longest, of arrays": lambda v: loaded(jb.Records([[np.array([x]) for x in v]], longest=2)),
    "collate": lambda v: loaded(jb.Records([v], list, longest=2)),
    "two collates": lambda v: loaded(jb.concat([jb.Records(v[:1], np.array), jb.Records(v[1:])])),
    "from_list": lambda v: loaded(jb.Ragged.from_list([v])),
    "Ragged": lambda v: loaded(jb.Ragged(v, [0, 2])),
    "from_padded": lambda v: loaded(jb.Ragged.from_padded([v], [2])),
    "Windows": lambda v: loaded(jb.Windows(v, 2)),
    "pandas": lambda v: loaded(jb.datasets.from_arrow(frame(v))),
    "compat": lambda v: next(iter(compat.BatchSizeVaryingDataLoader([(v, 0)] * 2, 1, 1, 1))),
}


@pytest.mark.parametrize("way", BESIDE_A_FLOAT)
def test_an_integer_beside_a_float_is_never_rounded(way):
    def first(values):
        return np.ravel(jax.tree.leaves(BESIDE_A_FLOAT[way](values))[0])[0]

    with jax.enable_x64(False):
        with pytest.raises(ValueError, match=r"int.*\b(round|change)"):
            first([20_000_001, 0.5])
        assert first([20_000_002, 0.5]) == 20_000_002
        assert first([20_000_001.0, 0.5]) == 20_000_000
    with jax.enable_x64(True), pytest.raises((ValueError, TypeError)):
        first([2**53 + 1, 0.5])


def test_an_integer_fill_that_is_rounded_is_refused():
    padded = jb.Masked(np.zeros(1, np.float32), np.array([False]))
    with pytest.raises(ValueError, match="20000001.*float32.*20000000"):
        padded.filled(20_000_001)
    assert padded.filled(20_000_001.0) == padded.filled(20_000_000) == 20_000_000
    with pytest.raises(ValueError, match="1e-50.*float32"):
        padded.filled(1e-50)
    sequences = jb.Ragged(np.zeros(1, np.float32), [0, 1])
    with pytest.raises(ValueError, match="fill.*20000001"):
        jb.pack(sequences, 2, fill=20_000_001)


def test_the_offsets_of_a_ragged_cannot_be_written_to():
    offsets = np.array([0, 1, 3])
    ragged = jb.Ragged(np.arange(3), offsets)
    offsets[1] = 2
    with pytest.raises(ValueError, match="read-only"):
        ragged.offsets[1] = 2
    assert ragged[1].tolist() == [1, 2]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("convert", [np.asarray, np.mean, jnp.asarray, jnp.array, jnp.mean])
def test_a_masked_is_never_stacked_with_its_mask(place, convert):
    with pytest.raises(TypeError, match="Masked"):
        convert(jb.Masked(place([50.0, 0.0]), place([True, False])))


def test_variables_that_begin_with_different_dimensions_are_refused_and_the_advice_works():
    grid = np.arange(9).reshape(3, 3)
    variables = {"a": (("time", "site"), grid), "b": (("site", "time"), grid.T)}
    dataset = pytest.importorskip("xarray").Dataset(variables)

    def each(change):
        return lambda data: {name: change(leaf) for name, leaf in data.items()}

    changes = jb.Records, lambda x: jb.Windows(x, 2), lambda x: jb.subset(x, [2, 0])
    for wrap in dict, jb.Records, *map(each, changes):
        with pytest.raises(ValueError, match=r"\['b'\].*'site'.*transpose\('time', ...\)"):
            jb.take(wrap(dataset), [0])
        batch = jb.take(wrap(dataset.transpose("time", ...)), [0])
        assert_same(batch["a"], batch["b"])


def test_variables_of_other_dimensions_may_be_paired_on_purpose():
    xarray = pytest.importorskip("xarray")
    by_time, by_site = (xarray.DataArray(np.arange(4), dims=name) for name in ("time", "site"))
    with pytest.raises(ValueError, match=r"rename\(\{'site': 'time'\}\)"):
        jb.take((by_time, by_site), [3])
    for data, expected in [
        ((by_time, by_site.rename({"site": "time"})), 1),
        ((by_time, xarray.DataArray(np.arange(4))), 1),
        ((by_time, jb.subset(by_site, [0, 0, 2, 2])), 0),
        ((jb.Windows(by_time, 2), by_site[:2]), 1),
    ]:
        assert jb.take(data, [1])[1].tolist() == [expected]
