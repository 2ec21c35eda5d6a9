import gzip
import io
import pickle
import tarfile

import pytest

import jaxbatch as jb
from jaxbatch.datasets import _tar, load_tar
from tests.helpers import KEY

LONG = "d.x/" + "é" * 120


def shard(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size, member.type = (
                (0, tarfile.DIRTYPE)
                if name.endswith("/")
                else (len(name.encode()), tarfile.REGTYPE)
            )
            archive.addfile(member, io.BytesIO(name.encode()))
    return path


def test_samples_follow_webdatasets_rule(tmp_path):
    shard(tmp_path / "0.tar", ["d.x/", "a.JPG", "README", "a.seg.png", f"{LONG}.cls", ".hidden"])
    shard(tmp_path / "1.tar", [])
    shard(tmp_path / "2.tar", [f"{LONG}.txt", "a.cls"])
    expected = [
        {"__key__": "a", "jpg": b"a.JPG", "seg.png": b"a.seg.png"},
        {"__key__": LONG, "cls": f"{LONG}.cls".encode()},
        {"__key__": LONG, "txt": f"{LONG}.txt".encode()},
        {"__key__": "a", "cls": b"a.cls"},
    ]
    assert (
        list(load_tar(tmp_path))
        == list(pickle.loads(pickle.dumps(load_tar(tmp_path / "*.tar"))))
        == expected
    )
    assert list(load_tar([tmp_path / "2.tar", tmp_path / "0.tar"])) == expected[2:] + expected[:2]


def test_threads_read_a_full_shuffle(tmp_path):
    samples = load_tar(shard(tmp_path / "0.tar", [f"{i}.cls" for i in range(200)]))
    records = jb.Records(samples, map=lambda _, sample: int(sample["cls"][:-4]))
    batches = [batch.tolist() for batch in jb.Loader(KEY, records, 10, workers=4)]
    assert batches == jb.permutation_table(KEY, 200, 10).tolist()


def test_an_index_is_cached_until_it_or_its_shard_changes(tmp_path, monkeypatch):
    scans, scan = [], _tar._scan
    monkeypatch.setattr(_tar, "_scan", lambda path: scans.append(1) or scan(path))

    def keys():
        return [sample["__key__"] for sample in load_tar(path, cache=tmp_path / "indexes")], len(
            scans
        )

    path = shard(tmp_path / "0.tar", ["first.cls"])
    assert keys() == keys() == (["first"], 1)
    shard(path, ["other.cls"])
    assert keys() == (["other"], 2)
    (index,) = (tmp_path / "indexes").iterdir()
    for count, damage in enumerate([lambda x: x[:100], lambda x: x.replace(b"other", b"wrong")], 3):
        index.write_bytes(damage(index.read_bytes()))
        assert keys() == keys() == (["other"], count)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (gzip.compress, "compressed.*gunzip"),
        (lambda x: x[:515], "truncated"),
        (lambda x: x[:1024], "truncated"),
        (lambda x: x[:1100], "truncated"),
        (lambda x: x[:1024] + b"?" * 512 + x[1536:], "truncated, damaged"),
        (lambda x: x[:1024] + x, "holds a.cls twice"),
    ],
)
def test_a_bad_archive_is_named(damage, message, tmp_path):
    path = shard(tmp_path / "0.tar", ["a.cls", "b.cls"])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"0.tar .*{message}"):
        load_tar(path)
