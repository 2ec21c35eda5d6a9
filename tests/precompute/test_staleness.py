"""When stored results are computed again, and which differences are refused."""

import errno
import gzip
import json
import logging
import multiprocessing
import os
import re
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, run_python
from tests.precompute.reference import expected, files_of, rows_of, varied
from tests.servers import serving
from tests.sources.cases import SOURCES, VIEWS

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")

N = 2000
LABELS = np.arange(N) % 10
CORRECTED = np.where(np.arange(N) == 1234, 7, LABELS)


@pytest.fixture
def passes(caplog):
    """A function that returns the messages of the full checks since it was last called."""

    def passes():
        messages = [x.getMessage() for x in caplog.records if x.name == "jaxbatch"]
        caplog.clear()
        return messages

    caplog.set_level(logging.INFO, "jaxbatch")
    return passes


def same(record):
    return record


# Each of these writes some labels to a folder, and returns a function that opens them.


def in_memory(convert):
    return lambda labels, folder: lambda: convert(labels.copy())


def tokens(labels, folder):
    np.save(folder / "a.npy", labels)
    return lambda: jb.datasets.load_tokens(folder / "a.npy")


def memmap(labels, folder):
    np.save(folder / "a.npy", labels)
    return lambda: np.load(folder / "a.npy", mmap_mode="r")


def shards(labels, folder):
    for i, some in enumerate(np.split(labels, 8)):
        path = folder / f"{i}.jsonl.gz"
        content = "".join(f'{{"y": {label}}}\n' for label in some).encode()
        if not path.exists() or gzip.decompress(path.read_bytes()) != content:
            path.write_bytes(gzip.compress(content))
    return lambda: jb.datasets.load_jsonl(folder)


def parquet(labels, folder):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"y": labels, "ids": labels[:, None].tolist()})
    pq.write_table(table, folder / "a.parquet", 500)
    return lambda: jb.datasets.load_parquet(folder, longest={"ids": 2})


def hdf5(labels, folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "new.h5", "w") as file:
        file["y"] = labels
    (folder / "new.h5").replace(folder / "a.h5")
    return lambda: h5py.File(folder / "a.h5")["y"]


def zarr(labels, folder):
    library = pytest.importorskip("zarr")
    library.open_array(folder / "a", mode="a", shape=N, chunks=100, dtype=int)[:] = labels
    return lambda: library.open_array(folder / "a", mode="r")


def zarr_by_url(labels, folder):
    zarr(labels, folder)
    return lambda: pytest.importorskip("zarr").open_array(f"local://{folder}/a", mode="r")


def tensorstore(labels, folder):
    zarr(labels, folder)
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/a"}
    return lambda: pytest.importorskip("tensorstore").open(spec).result()


def hugging_face(labels, folder):
    datasets = pytest.importorskip("datasets")
    shutil.rmtree(folder / "a", ignore_errors=True)
    datasets.Dataset.from_dict({"y": labels}).save_to_disk(folder / "a")
    return lambda: jb.Records(datasets.load_from_disk(folder / "a"))


def hugging_face_columns(labels, folder):
    records = hugging_face(labels, folder)
    return lambda: jb.datasets.from_arrow(records().dataset)


class Counting:
    def __init__(self, labels):
        self.labels = labels
        self.reads = 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        self.reads += 1
        return self.labels[row]


INPUTS = {
    "array": in_memory(same),
    "list": in_memory(lambda labels: [{"y": label} for label in labels.tolist()]),
    "frame": in_memory(lambda y: jb.Records(pytest.importorskip("pandas").DataFrame({"y": y}))),
    "dataset": in_memory(lambda labels: jb.Records(Counting(labels))),
    "ragged": in_memory(lambda labels: jb.Ragged(labels, np.arange(N + 1))),
    **{f.__name__: f for f in (tokens, memmap, shards, parquet, hdf5, zarr, zarr_by_url)},
    **{f.__name__: f for f in (tensorstore, hugging_face, hugging_face_columns)},
}


@pytest.mark.parametrize("kind", INPUTS)
def test_one_corrected_label_is_refused_and_no_change_costs_no_pass(kind, tmp_path, passes):
    (inputs := tmp_path / "in").mkdir()
    opened = INPUTS[kind](LABELS, inputs)
    data = opened()
    for each in data, data, opened():
        jb.precompute(same, each, tmp_path / "out")
    assert passes() == []
    before = files_of(tmp_path / "out")
    corrected = INPUTS[kind](CORRECTED, inputs)()
    with pytest.raises(ValueError, match=r"stale.*row 1234\b.* 7 .* 4\b.*changed.*data"):
        jb.precompute(same, corrected, tmp_path / "out")
    assert files_of(tmp_path / "out") == before


@pytest.mark.parametrize("kind", SOURCES)
def test_no_source_changes_its_fingerprint_by_being_read(kind, tmp_path, passes):
    paths = (tmp_path / f"part{i}" for i in range(99))
    data, _ = VIEWS["nested"](lambda ids: SOURCES[kind](ids, next(paths)))
    for _ in range(2):
        jb.precompute(lambda record: 0, data, tmp_path / "out")
    assert passes() == []


def test_another_process_takes_the_same_fingerprints(tmp_path):
    script = """
import logging, pathlib, sys, h5py, datasets, numpy as np, xarray, zarr, dask.array, jaxbatch as jb
logging.getLogger("jaxbatch").addHandler(logging.StreamHandler(sys.stdout))
root = pathlib.Path(sys.argv[1])
data = {
    "lines": jb.Records(jb.datasets.load_jsonl(root / "shards"), map=lambda _, x: x["y"] + 1),
    "table": jb.datasets.load_parquet(root / "parquet", longest={"ids": 2}),
    "map": np.load(root / "memmap/a.npy", mmap_mode="r"),
    "hdf5": h5py.File(root / "hdf5/a.h5")["y"],
    "zarr": zarr.open_array(root / "zarr/a", mode="r"),
    "xarray": xarray.open_dataset(root / "a.nc")["y"],
    "arrow": jb.datasets.from_arrow(datasets.load_from_disk(root / "hugging_face/a")),
    "words": [{"word": str(i)} for i in range(2000)],
}
words = {"a", "b", "c"}
jb.precompute(lambda x: len(words), jb.subset(data["lines"], np.arange(9)), root / "view")
jb.precompute(lambda x: len(words), data, root / "out")
"""
    xarray = pytest.importorskip("xarray")
    xarray.Dataset({"y": ("row", LABELS)}).to_netcdf(tmp_path / "a.nc")
    for write in shards, parquet, memmap, hdf5, zarr, hugging_face:
        (tmp_path / write.__name__).mkdir()
        write(LABELS, tmp_path / write.__name__)
    assert [run_python("-c", script, tmp_path).stdout for _ in range(2)] == ["", ""]
    os.utime(tmp_path / "a.nc")
    assert "a.nc" in run_python("-c", script, tmp_path).stdout


def test_writes_through_a_map_that_stays_open_are_seen(tmp_path):
    labels = np.memmap(tmp_path / "labels", int, "w+", shape=N)
    labels[:] = LABELS
    jb.precompute(same, labels, tmp_path / "out")
    labels[1234] = 7
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(same, labels, tmp_path / "out")


def test_a_file_that_f_closes_over_counts(tmp_path):
    def make():
        labels = np.load(tmp_path / "a.npy", mmap_mode="r")
        return jb.precompute(lambda row: labels[row], range(N), tmp_path / "out")

    tokens(LABELS, tmp_path)
    make()
    tokens(CORRECTED, tmp_path)
    with pytest.raises(ValueError, match="stale.*row 1234.*a.npy"):
        make()


def test_a_replaced_image_is_seen(tmp_path):
    (tmp_path / "in/cats").mkdir(parents=True)
    for i in range(200):
        (tmp_path / f"in/cats/{i:03}.png").write_bytes(b"old")
    jb.precompute(None, jb.datasets.load_image_folder(tmp_path / "in")[0], tmp_path / "out")
    (tmp_path / "in/cats/077.png").write_bytes(b"new")
    with pytest.raises(ValueError, match="stale.*row 77"):
        jb.precompute(None, jb.datasets.load_image_folder(tmp_path / "in")[0], tmp_path / "out")


def test_a_replaced_remote_shard_is_seen(tmp_path, passes):
    (served := tmp_path / "served").mkdir()
    shards(LABELS, served)
    with serving(served) as server:
        for _ in range(2):
            jb.precompute(same, jb.datasets.load_jsonl(server.url), tmp_path / "out")
        assert passes() == []
        shards(CORRECTED, served)
        with pytest.raises(ValueError, match=r"stale.*row 1234.*4\.jsonl"):
            jb.precompute(same, jb.datasets.load_jsonl(server.url), tmp_path / "out")


def test_a_view_is_known_by_its_rows(tmp_path, passes):
    data = tokens(np.arange(N), tmp_path)()
    rows = np.arange(N - 1)
    for _ in range(2):
        jb.precompute(same, jb.subset(data, rows), tmp_path / "a")
        jb.precompute(same, jb.split(KEY, data, [0.9, 0.1])[0], tmp_path / "b")
    assert passes() == []
    rows[1234] = N - 1
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(same, jb.subset(data, rows), tmp_path / "a")


def test_an_f_that_edits_its_records_hides_no_change_to_them(tmp_path):
    def f(record):
        record["twice"] = 2 * record["y"]
        return record

    jb.precompute(f, [{"y": label} for label in LABELS.tolist()], tmp_path)
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(f, [{"y": label} for label in CORRECTED.tolist()], tmp_path)


def test_a_map_inside_the_input_counts(tmp_path):
    jb.precompute(None, jb.Records(range(N), map=lambda _, i: i), tmp_path)
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(None, jb.Records(range(N), map=lambda _, i: i + (i == 1234)), tmp_path)


def test_what_cannot_be_seen_into_gets_the_spot_check(tmp_path, passes):
    def f(row):
        with lock:
            return row + int(path.read_text())

    lock, path = threading.Lock(), tmp_path / "offset"
    path.write_text("0")
    for _ in range(2):
        jb.precompute(f, range(99), tmp_path / "out")
    path.write_text("1")
    with pytest.raises(ValueError, match="stale.*deterministic"):
        jb.precompute(f, range(99), tmp_path / "out")
    assert passes() == []


def test_a_harmless_edit_or_a_copy_costs_one_pass_and_the_old_stays_known(tmp_path, passes):
    def run(limit, name="a.npy"):
        data = jb.datasets.load_tokens(tmp_path / name)
        return jb.precompute(lambda y: min(y, limit), data, tmp_path / "out")[:].tolist()

    tokens(LABELS, tmp_path)
    shutil.copy(tmp_path / "a.npy", tmp_path / "b.npy")
    assert run(50) == run(60) == run(60) == run(50) == LABELS.tolist()
    (message,) = passes()
    assert re.search(r"2,000 rows.*\blimit\b", message)
    assert run(50, "b.npy") == run(50, "b.npy") == run(50)
    (message,) = passes()
    assert ".npy" in message


def test_both_ways_on_from_a_refusal_work(tmp_path):
    jb.precompute(same, LABELS, tmp_path / "old")
    with pytest.raises(ValueError, match="new folder.*load_precomputed"):
        jb.precompute(same, CORRECTED, tmp_path / "old")
    assert jb.precompute(same, CORRECTED, tmp_path / "new")[1234] == 7
    assert jb.datasets.load_precomputed(tmp_path / "old")[1234] == 4


def test_a_note_does_not_vouch_for_results_that_are_copied_over_its_own(tmp_path):
    jb.precompute(same, LABELS, tmp_path / "a")
    jb.precompute(None, LABELS, tmp_path / "a")
    jb.precompute(same, CORRECTED, tmp_path / "b")
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(None, LABELS, tmp_path / "a")


def test_a_folder_that_cannot_be_written_to_warns_each_time(tmp_path, monkeypatch, passes):
    def refuse(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", path)

    jb.precompute(same, LABELS, tmp_path)
    monkeypatch.setattr(os, "mkdir", refuse)
    for _ in range(2):
        with pytest.warns(UserWarning, match="every call.*load_precomputed") as caught:
            assert len(jb.precompute(lambda y: y + 0, LABELS, tmp_path)) == N
    assert (len(passes()), caught[0].filename) == (2, __file__)


def stopped(folder, at=1700):
    with pytest.raises(ZeroDivisionError):
        jb.precompute(lambda row: row + 0 // (row - at), range(N), folder)


def test_unfinished_work_is_not_resumed_by_a_function_that_changes_one_row(tmp_path):
    stopped(tmp_path)
    before = files_of(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match="stale.*row 499"):
        jb.precompute(lambda row: -1 if row % 500 == 499 else row, range(N), tmp_path)
    assert (files_of(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_a_corrected_function_checks_the_saved_pieces_once(tmp_path, passes):
    stopped(tmp_path, 1000)
    stopped(tmp_path, 1700)
    assert re.search(r"\b992 rows", *passes())
    stopped(tmp_path, 1700)
    assert passes() == []
    for _ in range(2):
        assert rows_of(jb.precompute(same, range(N), tmp_path)) == list(range(N))
    assert re.search(r"\b1,674 rows", *passes())


def test_a_run_that_is_killed_has_stored_its_fingerprints(tmp_path):
    script = """
import os, sys, jaxbatch as jb
def f(row):
    if row == 1700 and sys.argv[2] == "kill":
        os.kill(os.getpid(), 9)
    return row
if sys.argv[2] == "kill" and os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) != -9)
jb.precompute(f, range(2000), sys.argv[1])
"""
    run_python("-c", script, tmp_path, "kill")
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(lambda row: row + (row == 1234), range(N), tmp_path)
    assert "again" not in run_python("-c", script, tmp_path, "resume").stderr


def test_callers_whose_functions_differ_in_one_row_never_share_a_folder(tmp_path):
    def first(row):
        if row == 100 and not others:
            others.append(True)
            with pytest.raises(ZeroDivisionError):
                jb.precompute(lambda i: i + (i == 1234) + 0 // (i - 1700), range(N), tmp_path)
        return row

    others = []
    with pytest.raises(ValueError, match="stale.*row 1234"):
        jb.precompute(first, range(N), tmp_path)


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("way", ["threads", "processes", "a thread pool", "a process pool"])
def test_the_check_runs_on_the_workers_and_shows_progress(way, is_finished, tmp_path, capsys):
    def edited(wrong_row):
        def f(row):
            if row == 1234:
                with open(log, "a") as file:
                    print(os.getpid(), threading.get_ident(), file=file)
            return row + (row == wrong_row)

        return f

    log, folder = tmp_path / "log", tmp_path / "out"
    if is_finished:
        jb.precompute(same, range(N), folder)
    else:
        stopped(folder)
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(1, spawn) as processes:
        options = {
            "threads": {"workers": 3},
            "processes": {"processes": True},
            "a thread pool": {"executor": threads},
            "a process pool": {"executor": processes},
        }[way]
        with pytest.raises(ValueError, match="stale.*row 1234"):
            jb.precompute(edited(1234), range(N), folder, **options)
        result = jb.precompute(edited(None), range(N), folder, progress=True, **options)
    assert rows_of(result) == list(range(N))
    callers = log.read_text().splitlines()
    assert len(callers) == 2 and f"{os.getpid()} {threading.get_ident()}" not in callers
    assert re.search(r"checking f.*100%.* (2000/2000|1674/1674)", capsys.readouterr().err)


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x | {"row": -1},
        lambda x: x | {"ids": [*x["ids"], 0]},
        lambda x: x | {"ids": [9, *x["ids"][1:]]},
        lambda x: x | {"price": x["price"] + 1e-6},
        lambda x: x | {"more": (x["more"][0].replace("é", "è"), *x["more"][1:])},
        lambda x: x | {"more": (x["more"][0], [b"!!"] * len(x["more"][1]), x["more"][2])},
        lambda x: None,
    ],
    ids=["number", "length", "entry", "float", "text", "texts", "dropped"],
)
def test_a_change_to_one_record_of_any_kind_is_found(change, is_finished, tmp_path, monkeypatch):
    def edited(row):
        records = [change(x) if row == 443 else x for x in varied(row)]
        return filter(None, records)

    monkeypatch.setattr("jaxbatch._precompute.results.BLOCK_BYTES", 3000)
    monkeypatch.setattr("jaxbatch._precompute.joining.PART_BYTES", 9000)
    if is_finished:
        jb.precompute(varied, range(900), tmp_path)
    else:
        with pytest.raises(ZeroDivisionError):
            jb.precompute(lambda row: varied(row + 0 // (row - 800)), range(900), tmp_path)
    with pytest.raises(ValueError, match=r"stale: for rows? 4[2-4]\d"):
        jb.precompute(edited, range(900), tmp_path)
    monkeypatch.setattr("jaxbatch._precompute.results.BLOCK_BYTES", 4500)
    result = jb.precompute(lambda row: varied(row), range(900), tmp_path)
    assert rows_of(result) == expected(varied, range(900))


DAY = 86400
RANDOM = np.random.default_rng(0).normal(size=(N, 3))
TIMES = 1.7e9 + np.linspace(0, 365 * DAY, N)
SCALES = [1e6, 1, 1e-4]
FLOATS = {  # The values, another device's rounding of them, and a real change.
    "times": (TIMES, np.nextafter(TIMES, 0), TIMES + 1),
    "float64": (RANDOM, RANDOM + 1e-14, RANDOM * (1 + 1e-9)),
    "an offset": (np.float32(TIMES), np.float32(TIMES + 200), np.float32(TIMES + 30 * DAY)),
    "scales": (
        np.float32(RANDOM * SCALES),
        np.float32((RANDOM + 5e-4) * SCALES),
        np.float32((RANDOM + np.array([0, 0, 0.1])) * SCALES),
    ),
    "zeros": (
        np.float32(RANDOM * [1e6, 1, 0]),
        np.float32(RANDOM * [1e6, 1, 0] + 1e-4),
        np.float32(RANDOM * [1e6, 1, 0] + [0, 0, 1]),
    ),
    "a constant": (np.full(N, 5, "f4"), np.full(N, 5.002, "f4"), np.full(N, 5.1, "f4")),
    "infinity": (
        np.float32(np.r_[np.inf, np.nan, RANDOM[2:, 0]]),
        np.float32(np.r_[np.inf, np.nan, RANDOM[2:, 0] + 1e-4]),
        np.float32(np.r_[1, np.nan, RANDOM[2:, 0]]),
    ),
    "complex": tuple(np.complex64(RANDOM + 1j * (RANDOM[::-1] + x)) for x in (0, 1e-4, 0.1)),
}


@pytest.mark.parametrize("batch_size", [None, 100])
@pytest.mark.parametrize("kind", FLOATS)
def test_floats_have_room_for_rounding_on_their_columns_own_scale(kind, batch_size, tmp_path):
    values, rounded, changed = FLOATS[kind]
    for each in values, rounded:
        result = jb.precompute(same, each, tmp_path, batch_size=batch_size)
        np.testing.assert_array_equal(result[:], values)
    with pytest.raises(ValueError, match=r"\bstale\b"):
        jb.precompute(same, changed, tmp_path, batch_size=batch_size)


def test_times_that_f_shifts_are_refused(tmp_path):
    jb.precompute(lambda t: t, TIMES, tmp_path)
    with pytest.raises(ValueError, match=r"stale.*1702592000\.0.*1700000000\.0"):
        jb.precompute(lambda t: t + 30 * DAY, TIMES, tmp_path)


def test_the_manifest_holds_no_value_that_f_closes_over(tmp_path):
    password = "open sesame"
    jb.precompute(lambda row: len(password), range(9), tmp_path)
    stored = json.dumps(json.loads((tmp_path / "manifest.json").read_text())["fingerprints"])
    assert "password" in stored and "sesame" not in stored
