"""Folders that are stale, unfinished, damaged or somebody else's."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import run_python
from tests.precompute.reference import expected, files_of, results_in, rows_of, varied

load = jb.datasets.load_precomputed
N = 2000


def base(row):
    if row % 10 == 9:
        return None
    return {"n": row, "x": np.float32([row / 255, -1e-9]), "ids": [7] * (row % 4), "s": str(row)}


def but(**changes):
    return lambda row: (x := base(row)) and x | {k: f(x[k]) for k, f in changes.items()}


def stopping_at(last, f=base):
    def stopping(row):
        if row == last:
            raise KeyError("no such word")
        return f(row)

    return stopping


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    jb.precompute(base, range(N), folder / "finished")
    with pytest.raises(KeyError, match="row 1900.*'no such word'"):
        jb.precompute(stopping_at(1900), range(N), folder / "unfinished")
    return folder


@pytest.fixture(params=["finished", "unfinished"])
def folder(request, made, tmp_path):
    return shutil.copytree(made / request.param, tmp_path / "moved")


@pytest.fixture
def finished(made, tmp_path):
    return shutil.copytree(made / "finished", tmp_path / "moved")


@pytest.fixture
def unfinished(made, tmp_path):
    return shutil.copytree(made / "unfinished", tmp_path / "moved")


STALE = {
    "a value": ({"f": but(n=lambda n: n + 1)}, r"row 0.*'n'.* 1\b.* 0\b"),
    "late rows": ({"f": but(n=lambda n: n + (n > 1700))}, r"row 1\d\d\d.*'n'"),
    "odd rows": ({"f": but(n=lambda n: n + n % 2)}, r"row \d*[13579]\b.*'n'"),
    "a scale": ({"f": but(x=lambda x: x * np.float32(255 / 256))}, r"'x'.*\d\.\d"),
    "nan": ({"f": but(x=lambda x: x * np.nan)}, r"'x'.*\bnan\b"),
    "a dtype": ({"f": but(x=np.float64)}, r"float64\[n\].*float32\[n\]"),
    "a length": ({"f": but(ids=lambda x: [*x, 0])}, r"'ids'.*length 1\b.* 0\b"),
    "a text": ({"f": but(s=lambda s: s + "!")}, "'s'.*'0!'.*'0'"),
    "a field": ({"f": lambda row: {"n": row}}, "{'n': ...}"),
    "a stricter filter": (
        {"f": lambda row: base(row) if row % 2 else None},
        r"records.* 0\b.* 1\b",
    ),
    "a looser filter": ({"f": lambda row: base(row) or base(0)}, r"records.* 1\b.* 0\b"),
    "the data": ({"data": range(N)[::-1]}, r"row 0\b"),
    "more rows": ({"data": range(N + 1)}, "2000 rows.*2001"),
    "batch_size": ({"batch_size": 4}, "batch_size=None.*batch_size=4"),
    "ragged": ({"ragged": ["x"]}, r"ragged=\[\].*ragged=\['x'\]"),
}


@pytest.mark.parametrize("change", STALE)
def test_stale_results_are_refused_and_left_alone(change, folder):
    (arguments, message), before = STALE[change], files_of(folder)
    with pytest.raises(ValueError, match=f"{re.escape(str(folder))}.*stale.*{message}"):
        jb.precompute(**{"f": base, "data": range(N), "folder": folder} | arguments)
    assert files_of(folder) == before


def test_a_second_call_computes_a_few_rows_from_first_to_last(tmp_path):
    def f(row):
        calls.append(row)
        return base(row)

    calls = []
    jb.precompute(f, range(N), tmp_path)
    calls.clear()
    before = files_of(tmp_path)
    result = jb.precompute(f, range(N), tmp_path)
    assert (calls[0], calls[-1], len(calls) < N / 100) == (0, N - 1, True)
    assert (rows_of(result), files_of(tmp_path)) == (rows_of(load(tmp_path)), before)


def test_an_exception_loses_only_its_piece(made, tmp_path):
    def f(row):
        calls.append(row)
        if row == 1900 and calls.count(row) == 1:
            raise OSError("The network is down")
        return base(row)

    calls = []
    with pytest.raises(OSError, match="row 1900"):
        jb.precompute(f, range(N), tmp_path)
    with pytest.raises(ValueError, match=r" unfinished\b.*precompute.*again"):
        load(tmp_path)
    jb.precompute(f, range(N), tmp_path)
    assert N < len(calls) < N + N // 32 + 20
    assert results_in(tmp_path) == results_in(made / "finished")


def test_a_rare_kept_row_is_among_those_checked(tmp_path):
    jb.precompute(lambda row: row if row == 777 else None, range(N), tmp_path)
    with pytest.raises(ValueError, match=r"\bstale\b.*row 777"):
        jb.precompute(lambda row: -row if row == 777 else None, range(N), tmp_path)


@pytest.mark.parametrize(("dtype", "noise"), [(np.float32, 3e-4), (jnp.bfloat16, 5e-3)])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_rounding_passes_at_any_scale_and_a_change_does_not(size, dtype, noise, tmp_path):
    """Some of the values are nearly zero, and there the noise is larger than they are."""

    def run(change):
        def f(x):
            return ((x + change * np.cos(99 * x)) * size).astype(dtype)

        return jb.precompute(f, np.sin(np.arange(9000.0)), tmp_path, batch_size=100)

    assert np.array_equal(run(0)[:], run(noise)[:])
    with pytest.raises(ValueError, match=r"\bstale\b"):
        run(20 * noise)


def edit(**changes):
    def change(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def replace(name, change):
    return lambda folder: np.save(folder / name, change(np.load(folder / name)))


IDS, OFFSETS = "part-00000/0.values.npy", "part-00000/0.offsets.npy"
DAMAGE = {
    "newer": (edit(version=3), "version 3.*[Uu]pgrade"),
    "no version": (edit(version=None), "manifest.json.*version None"),
    "cut manifest": (cut("manifest.json"), "manifest.json.*valid"),
    "no fields": (edit(fields=[]), r"\bdamaged\b.*structure"),
    "fewer leaves": (edit(structure=None), r"\bdamaged\b"),
    "other rows": (edit(rows=5), "parts.* 5 rows"),
    "objects": (
        edit(fields=[{"name": "", "kind": "array", "dtype": "object", "shape": []}] * 4),
        "unknown field",
    ),
    "no file": (lambda folder: (folder / IDS).unlink(), "0.values.npy.*missing"),
    "cut file": (cut(IDS), "0.values.npy.*truncated"),
    "pickle": (replace(IDS, lambda x: x.astype(object)), "0.values.npy.*pickle"),
    "another dtype": (replace(IDS, np.float64), r"float64\[\d+\].*int64"),
    "fewer values": (replace(IDS, lambda x: x[1:]), r"int64\[\d+\].*int64\[\d+\]"),
    "offsets": (replace(OFFSETS, lambda x: np.r_[0, 99, x[2:]]), "offsets.*decrease"),
    "transposed": (replace("part-00000/3.values.npy", np.asfortranarray), r"\bdamaged\b"),
    "no manifest": (lambda folder: (folder / "manifest.json").unlink(), "manifest.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_is_refused_with_the_cause(damage, finished):
    spoil, message = DAMAGE[damage]
    spoil(finished)
    before = files_of(finished)
    for use in load, lambda folder: jb.precompute(base, range(N), folder):
        with pytest.raises((ValueError, FileNotFoundError), match=message) as caught:
            use(finished)
        assert str(finished) in str(caught.value)
    assert files_of(finished) == before


@pytest.mark.parametrize("at", [3, -20], ids=["values", "summary"])
def test_a_damaged_piece_is_named_and_can_be_made_again(at, unfinished, made):
    content = bytearray((path := unfinished / "unfinished/pieces/5/piece").read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"\bdamaged\b.*checksum") as caught:
        jb.precompute(base, range(N), unfinished)
    for name in re.findall(rf"{re.escape(str(unfinished))}/\S*\w", str(caught.value)):
        shutil.rmtree(name, ignore_errors=True)
    jb.precompute(base, range(N), unfinished)
    assert results_in(unfinished) == results_in(made / "finished")


def test_unfinished_work_of_a_newer_version_is_refused(unfinished):
    path = unfinished / "unfinished/pieces/plan.json"
    path.write_text(path.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(ValueError, match="version 3"):
        jb.precompute(base, range(N), unfinished)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "unfinished/thesis.tex"])
def test_the_files_of_others_are_never_touched(name, tmp_path, finished):
    (path := tmp_path / "theirs" / name).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises((FileExistsError, ValueError), match="theirs.*(new|another)"):
        jb.precompute(base, range(N), tmp_path / "theirs")
    assert files_of(tmp_path / "theirs") == {name: b"{}"}
    if name != "manifest.json":
        shutil.copytree(tmp_path / "theirs", finished, dirs_exist_ok=True)
        jb.precompute(base, range(N), finished)
        assert (finished / name).exists()


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"folder": "s3://bucket/tokens"}, "folder.*disk.*s3://bucket/tokens"),
        ({"folder": tmp_path / "file"}, "folder.* file"),
        ({"folder": None}, "folder.*NoneType"),
        ({"batch_size": 0}, r"batch_size.* 0\b"),
        ({"ragged": True}, "ragged.*True"),
        ({"processes": 4}, "workers=4, processes=True"),
        ({"executor": "dask"}, r"client.get_executor\(\)"),
        ({"data": np.zeros(0)}, "empty"),
        ({"data": iter([1])}, "list_iterator.*arrays"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            jb.precompute(**{"f": None, "data": range(3), "folder": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(FileNotFoundError, match="no folder"):
        load(tmp_path / "out")


def test_an_error_inside_a_generator_or_a_batch_names_its_rows(tmp_path):
    def f(row):
        yield row
        yield 1 // (row - 50)

    with pytest.raises(ZeroDivisionError, match=r"row 50\b"):
        jb.precompute(f, range(99), tmp_path / "a")
    with pytest.raises(IndexError, match="rows 96 to 98"):
        jb.precompute(lambda x: x[[3]], range(99), tmp_path / "b", batch_size=8)
    assert rows_of(jb.precompute(varied, range(9), tmp_path / "c")) == expected(varied, range(9))


@pytest.mark.parametrize("event", ["kill", "full disk", "another caller", "another function"])
def test_whatever_happens_at_any_point(event, tmp_path):
    points = int(run_python("-m", "tests.precompute.points", event, tmp_path).stdout)
    assert points > 60
