"""Shared file systems, imitated by what each is documented to refuse or to remember."""

import builtins
import collections
import errno
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxbatch as jb
from jaxbatch._precompute import folder as folders
from tests.precompute.reference import expected, files_of, rows_of, varied

ROWS = range(200)


def callers_at_once(path, count=3):
    def call(_):
        barrier.wait(30)
        return rows_of(jb.precompute(varied, ROWS, path))

    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as callers:
        return list(callers.map(call, range(count)))


@pytest.fixture
def bucket(monkeypatch):
    """gcsfuse renames no folder and links no file. It gives how often each file was written to."""

    def files_only(rename):
        def checked(source, *rest, **options):
            if os.path.isdir(source):
                raise OSError(errno.EMFILE, "Too many open files", os.fspath(source))
            return rename(source, *rest, **options)

        return checked

    def link(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def counted(file, mode="r", *rest, **options):
        if set(mode) & set("wax+"):
            assert "w" in mode, f"{file} is changed, and so uploaded again"
            uploads[file] += 1
        return real_open(file, mode, *rest, **options)

    uploads, real_open = collections.Counter(), open
    monkeypatch.setattr(os, "rename", files_only(os.rename))
    monkeypatch.setattr(os, "replace", files_only(os.replace))
    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(builtins, "open", counted)
    monkeypatch.setattr(io, "open", counted)
    return uploads


def test_a_bucket_gets_each_file_once_through_a_stop_a_check_and_several_callers(bucket, tmp_path):
    with pytest.raises(ZeroDivisionError):
        jb.precompute(lambda row: varied(row + 0 // (row - 99)), ROWS, tmp_path, progress=True)
    assert callers_at_once(tmp_path) == [expected(varied, ROWS)] * 3
    jb.precompute(lambda row: varied(row), ROWS, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["fingerprints", "manifest.json", "part-00000"]
    assert len(bucket) > 32 and set(bucket.values()) == {1}


@pytest.fixture
def nfs(monkeypatch, tmp_path):
    """Each thread is a host, for which a name that was missing stays so for a while."""

    def remembering(look_up):
        def cached(path, *rest, **options):
            if not str(path).startswith(str(tmp_path)):
                return look_up(path, *rest, **options)
            key = (threading.get_ident(), str(path))
            if time.monotonic() < missing_until.get(key, 0):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
            try:
                return look_up(path, *rest, **options)
            except FileNotFoundError:
                missing_until[key] = time.monotonic() + 1
                raise

        return cached

    def making(make, position):
        def made(*paths, **options):
            make(*paths, **options)
            missing_until.pop((threading.get_ident(), str(paths[position])), None)

        return made

    missing_until = {}
    for module, name in (os, "stat"), (os, "listdir"), (builtins, "open"), (io, "open"):
        monkeypatch.setattr(module, name, remembering(getattr(module, name)))
    monkeypatch.setattr(os, "mkdir", making(os.mkdir, 0))
    monkeypatch.setattr(os, "replace", making(os.replace, 1))


def test_hosts_that_remember_missing_names_all_get_the_result(nfs, tmp_path):
    assert callers_at_once(tmp_path / "out") == [expected(varied, ROWS)] * 3


def test_a_host_that_remembers_the_folder_itself_as_missing(nfs, tmp_path):
    assert not (tmp_path / "out").exists()
    with ThreadPoolExecutor(1) as other_host:
        other_host.submit(os.mkdir, tmp_path / "out").result()
    assert rows_of(jb.precompute(varied, ROWS, tmp_path / "out")) == expected(varied, ROWS)


@pytest.mark.parametrize("names", [["unfinished"], []])
def test_a_host_that_remembers_missing_folders_while_another_joins(nfs, tmp_path, names):
    path = tmp_path / "out"

    def stop_while_joining():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(folders.Folder, "drop_pieces", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                jb.precompute(varied, ROWS, tmp_path / "other")

    with ThreadPoolExecutor(1) as other_host:
        other_host.submit(stop_while_joining).result()
        for name in *names, "unfinished/pieces", "unfinished/joining":
            assert not (path / name).exists()
        other_host.submit(os.rename, tmp_path / "other", path).result()
    assert rows_of(jb.precompute(varied, ROWS, path)) == expected(varied, ROWS)


@pytest.mark.parametrize("name", ["scratch", "scratch/out"])
def test_a_link_to_a_disk_that_is_not_there_is_named(tmp_path, name):
    (tmp_path / "scratch").symlink_to(tmp_path / "disk")
    with pytest.raises(FileNotFoundError, match=r"scratch is a link to .*disk, which is not there"):
        jb.precompute(varied, ROWS, tmp_path / name)
    (tmp_path / "disk").mkdir()
    assert rows_of(jb.precompute(varied, ROWS, tmp_path / name)) == expected(varied, ROWS)


def test_a_host_that_is_overtaken_while_it_remembers_missing_names(nfs, tmp_path):
    def f(row):
        if row == 100 and next(first_time, False):
            with ThreadPoolExecutor(1) as other_host:
                other_host.submit(jb.precompute, varied, ROWS, tmp_path).result()
        return varied(row)

    first_time = iter([True])
    assert rows_of(jb.precompute(f, ROWS, tmp_path)) == expected(varied, ROWS)


def test_a_folder_that_is_deleted_during_the_run_is_filled_anew(tmp_path):
    def f(row):
        if row == 100 and next(first_time, False):
            (tmp_path / "out").rename(tmp_path / "bin")
        return varied(row)

    first_time = iter([True])
    assert rows_of(jb.precompute(f, ROWS, tmp_path / "out")) == expected(varied, ROWS)


def test_a_piece_that_stays_missing_is_named(tmp_path, monkeypatch):
    def lose_piece(folder, manifest):
        end_computing(folder, manifest)
        folder.piece(3).unlink()

    end_computing = folders.Folder.end_computing
    monkeypatch.setattr(folders.Folder, "end_computing", lose_piece)
    monkeypatch.setattr(folders, "_PAUSES", [0, 0])
    with pytest.raises(ValueError, match="damaged.*pieces/3/piece is missing"):
        jb.precompute(varied, ROWS, tmp_path)


@pytest.mark.parametrize("point", range(4))
def test_a_published_file_is_never_replaced(point, tmp_path, monkeypatch):
    """A second contender runs from start to end before each step of the first."""

    def interrupted(operation):
        def step(*arguments):
            if next(steps) == point:
                folders.publish(tmp_path / "second", target)
                seen.append(target.read_text())
            return operation(*arguments)

        return step

    target, steps, seen = tmp_path / "out/name", iter(range(99)), []
    for name in "first", "second":
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(os, "replace", interrupted(os.replace))
    monkeypatch.setattr(os, "listdir", interrupted(os.listdir))
    folders.publish(tmp_path / "first", target)
    assert seen == ["second"] and files_of(tmp_path) == {"out/name": b"second"}
