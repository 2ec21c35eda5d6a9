import gzip
import io
import pickle
import shutil
import subprocess
import tarfile

import pytest

import jaxbatch as jb
from jaxbatch.datasets import _tar, load_tar
from tests.datasets.test_idx import write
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
    scans, scan = [], _tar.Samples.scan
    monkeypatch.setattr(_tar.Samples, "scan", lambda *given: scans.append(1) or scan(*given))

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
        (lambda x: x[:1024] + b"?" * 512 + x[1536:], "damaged"),
        (lambda x: x[:1024] + x, "a.cls.*twice"),
    ],
)
def test_a_bad_archive_is_named(damage, message, tmp_path):
    path = shard(tmp_path / "0.tar", ["a.cls", "b.cls"])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"0.tar .*{message}"):
        load_tar(path)


def tar(folder, *arguments):
    """With the real program."""
    if not shutil.which("tar"):
        pytest.skip("needs tar")
    subprocess.run(["tar", "cf", "../0.tar", *arguments], cwd=folder, check=True)
    return folder.parent / "0.tar"


def test_archives_end_to_end_are_all_read_and_one_of_half_zeros_is_refused(tmp_path):
    path = shard(tmp_path / "0.tar", [f"{i}.cls" for i in range(100)])
    content = path.read_bytes()
    path.write_bytes(content + shard(tmp_path / "1.tar", ["last.cls"]).read_bytes())
    assert [x["cls"] for x in load_tar(path)][-2:] == [b"99.cls", b"last.cls"]
    for zeroed in (
        content[:51200].ljust(len(content), b"\0"),
        content[:1024] + bytes(2**15) + content,
    ):
        path.write_bytes(zeroed)
        with pytest.raises(ValueError, match="0.tar.*truncated.*zeros"):
            load_tar(path)


@pytest.mark.parametrize("blocks", ["1", "20", "2048"])
def test_files_in_another_order_are_refused_and_the_advice_works(blocks, tmp_path):
    names = ["0.jpg", "1.jpg", "0.cls", "1.cls"]
    for name in names:
        write(tmp_path, f"d/{name}", name.encode())
    with pytest.raises(ValueError, match="0.tar.*--sort=name"):
        load_tar(tar(tmp_path / "d", *names))
    assert list(load_tar(tar(tmp_path / "d", "-b", blocks, "--sort=name", "."))) == [
        {"__key__": f"./{i}", "cls": b"%d.cls" % i, "jpg": b"%d.jpg" % i} for i in range(2)
    ]


def test_links_are_followed_and_metadata_is_skipped(tmp_path):
    folder = write(tmp_path, "d/b.jpg", b"B").parent
    (
        write(folder, "__meta__/x.json", b"{}"),
        write(folder, "z/blob", b"Z"),
        write(tmp_path, "out", b"O"),
    )
    (folder / "c.jpg").hardlink_to(folder / "b.jpg")
    for link, target in (
        ("a.jpg", "z/blob"),
        ("c.png", "a.jpg"),
        ("z/d.jpg", "../c.jpg"),
        ("z/e.jpg", "../../out"),
    ):
        (folder / link).symlink_to(target)
    expected = [
        {"__key__": "./a", "jpg": b"Z"},
        {"__key__": "./b", "jpg": b"B"},
        {"__key__": "./c", "jpg": b"B", "png": b"Z"},
        {"__key__": "./z/d", "jpg": b"B"},
    ]
    with pytest.raises(ValueError, match="./z/e.jpg.*--dereference"):
        load_tar(tar(folder, "--sort=name", "."))
    assert list(load_tar(tar(folder, "--sort=name", "--exclude=e.jpg", "."))) == expected
    followed = load_tar(tar(folder, "--sort=name", "--dereference", "."))
    assert list(followed) == [*expected, {"__key__": "./z/e", "jpg": b"O"}]


@pytest.mark.parametrize("size", [512, 1024, 4096, 8192])
@pytest.mark.parametrize("start", [3072, 4096, 7168])
def test_zeros_in_place_of_samples_are_refused(start, size, tmp_path):
    path = shard(tmp_path / "0.tar", [f"{i}.cls" for i in range(24)])
    content = bytearray(path.read_bytes())
    content[start : start + size] = bytes(size)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"0.tar.*damaged.*byte {start:,}"):
        load_tar(path)


@pytest.mark.parametrize("blocks", ["1", "20", "64"])
def test_archives_that_cat_has_joined_may_repeat_their_keys(blocks, tmp_path):
    write(tmp_path, "d/0.cls", b"0"), write(tmp_path, "d/1.cls", b"1")
    path = tar(tmp_path / "d", "-b", blocks, "0.cls", "1.cls")
    path.write_bytes(path.read_bytes() * 3)
    assert [sample["cls"] for sample in load_tar(path)] == [b"0", b"1"] * 3


def test_samples_that_lie_apart_are_refused_beside_a_repeated_name(tmp_path):
    with pytest.raises(ValueError, match="--sort=name"):
        load_tar(shard(tmp_path / "0.tar", ["0.jpg", "1.jpg", "0.cls", "1.cls", "0.jpg"]))


def test_a_first_name_that_looks_like_a_compressor(tmp_path):
    assert load_tar(shard(tmp_path / "0.tar", ["BZh9.cls"]))[0]["__key__"] == "BZh9"
