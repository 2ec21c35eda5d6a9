"""Every reader picks the same files and gives the same rows, wherever they lie."""

import gzip
import io
import os
import pickle
import shutil
import tarfile
import time
import types

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import datasets
from tests.datasets.test_idx import write
from tests.datasets.test_tfds import EXPECTED, WRITTEN, as_text, plain
from tests.datasets.test_tokens import TOKENS, megatron
from tests.formats import example, framed
from tests.helpers import KEY, stack
from tests.servers import serving

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pytest.importorskip("google_crc32c")


def noise(i, size):
    return np.random.default_rng(i).bytes(size)


def as_parquet(ids, size=0):
    table = pa.table({"id": ids, "noise": [noise(i, size) for i in ids]})
    pq.write_table(table, file := io.BytesIO(), 16, write_statistics=False)
    return file.getvalue()


def as_tar(ids, size=0):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for i in ids:
            (member := tarfile.TarInfo(f"{i}.bin")).size = size
            archive.addfile(member, io.BytesIO(noise(i, size)))
    return file.getvalue()


def as_jsonl(ids, size=0):
    return "".join(f'[{i}, "{noise(i, size).hex()}"]\n' for i in ids).encode()


def mapped(load, get_id):
    return lambda *given, **options: jb.Records(load(*given, **options), map=lambda _, x: get_id(x))


# The suffix, the bytes of a file with some ids, and a loader of the ids.
READERS = {
    "parquet": (".parquet", as_parquet, mapped(datasets.load_parquet, lambda x: x["id"])),
    "tar": (".tar", as_tar, mapped(datasets.load_tar, lambda x: int(x["__key__"]))),
    "jsonl": (".jsonl", as_jsonl, mapped(datasets.load_jsonl, lambda x: x[0])),
    "jsonl.gz": (
        ".jsonl.gz",
        lambda *given: gzip.compress(as_jsonl(*given), 0),
        mapped(datasets.load_jsonl, lambda x: x[0]),
    ),
    "tfrecord": (
        ".tfrecord",
        lambda ids, size=0: b"".join(framed(example(id=i, x=[noise(i, size)])) for i in ids),
        mapped(datasets.load_tfrecord, lambda x: x["id"][0]),
    ),
    "tokens": (
        ".bin",
        lambda ids, size=0: np.repeat(np.array(ids, ">i4"), size or 1).tobytes(),
        lambda paths, **options: datasets.load_tokens(paths, ">i4", **options),
    ),
}
every_reader = pytest.mark.parametrize("reader", READERS)
REMOTE = ["http", "s3fs", "pyarrow"]


def rows(data):
    return jb.take(data, np.arange(len(data))).tolist()


@pytest.fixture(params=["disk", "file://", *REMOTE])
def place(request, tmp_path):
    """`publish` gives the root of `folder` there, and `served` the size of each range since."""
    (folder := tmp_path / "served").mkdir()
    it = types.SimpleNamespace(folder=folder, kind=request.param, options={})
    if request.param in ("disk", "file://"):
        it.publish = lambda: f"{request.param.replace('disk', '')}{folder}"
        yield it
    elif request.param == "http":
        with serving(folder) as it.server:
            it.publish = lambda: it.server.url
            it.served = lambda: [it.server.sent.pop() for _ in it.server.sent[:]]
            yield it
    else:
        it.server = s3 = request.getfixturevalue("s3")
        bucket, is_arrow = s3.upload(folder), request.param == "pyarrow"
        it.options = {"filesystem": s3.arrow()} if is_arrow else {}
        it.publish, it.served = lambda: "s3://" * (not is_arrow) + s3.upload(folder, bucket), s3.set
        yield it


remote = pytest.mark.parametrize("place", REMOTE, indirect=True)


@every_reader
def test_the_same_files_are_meant_everywhere(reader, place):
    suffix, content, load = READERS[reader]
    names = ["t/s-08", "t/s-09", "t/s-10", f"t/x{suffix}/a b", "run[1]/a", "run1/a", "t/_day=1/é"]
    names += ["t/_temporary/0/s-08", "t/.hidden/s-08", "t/_s-11", "t/.s-12"]
    for i, name in enumerate(names):
        write(place.folder, name + suffix, content([2 * i, 2 * i + 1]))
    write(place.folder, "t/_SUCCESS", b""), write(place.folder, "t/README.md", b"Read me")
    root = place.publish()
    options = place.options | ({"columns": ["id"]} if reader == "parquet" else {})
    for paths, files in [
        ("t", [6, 9, 0, 1, 2, 3]),
        ("t/**/*#", [6, 9, 0, 1, 2, 3]),
        ("t/*#", [9, 0, 1, 2, 3]),
        ("t/s-0?#", [0, 1]),
        ("t/?-10#", [2]),
        ("t/s-[1-9]*", [2]),
        ("t/s-{10..08}#", [2, 1, 0]),
        ("{run1,t/x#}/", [5, 3]),
        ("run[1]/*#", [4]),
        ("t/_s-11#", [9]),
        (["t/s-10#", "run1", "t/s-10#"], [2, 5, 2]),
    ]:
        given = [f"{root}/{x}".replace("#", suffix) for x in np.ravel(paths)]
        data = load(given if isinstance(paths, list) else given[0], **options)
        assert rows(data) == [2 * i + j for i in files for j in range(2)], paths
    for missing in "t/s-{08..11}#", "nothing/*", "t/nothing#":
        with pytest.raises(FileNotFoundError, match="(s-11|nothing).* matches no"):
            load(f"{root}/{missing}".replace("#", suffix), **options)


def test_partitions_are_the_same_everywhere(place):
    for i, name in enumerate(
        ["year=2023/city=S%C3%A3o", "year=2024/city=Oslo", "year=2025/city=A"]
    ):
        write(place.folder, f"{name}/0.parquet", as_parquet([i]))
    root = place.publish()
    data = datasets.load_parquet(f"{root}/year=202[34]/*/*", ["year", "city"], **place.options)
    assert {name: list(x) for name, x in data.items()} == {
        "year": [2023, 2024],
        "city": ["São", "Oslo"],
    }
    assert "year" not in datasets.load_parquet(f"{root}/year=2024", **place.options)


def test_tfds_and_megatron_are_the_same_everywhere(place):
    pytest.importorskip("array_record")
    shutil.copytree(WRITTEN, place.folder / "tfds"), megatron(place.folder)
    root = place.publish()
    documents = datasets.load_megatron(f"{root}/corpus.v2.bin", **place.options)
    assert [x.tolist() for x in documents] == [TOKENS[:3].tolist(), [], TOKENS[3:].tolist()]
    for name in "tfrecord/episodes", "array_record/episodes":
        there = datasets.load_tfds(f"{root}/tfds/{name}", **place.options)
        assert as_text(plain(list(there))) == as_text(
            plain(list(datasets.load_tfds(WRITTEN / name)))
        )
    data = datasets.load_tfds(f"{root}/tfds/tfrecord/numbers/", "train[100:]+test", **place.options)
    ids = np.array(EXPECTED["slices"]["train[100:]+test"])
    by_shard = jb.Chunks(57, 3, lanes=2, chunk=[12, 38, 2, 2, 1, 2])
    for key, sampler, same in (
        (KEY, jb.Chunks(data, 3, lanes=2), by_shard),
        (KEY, 3, 3),
        (None, 3, 3),
    ):
        assert (
            stack(jb.Loader(key, data, sampler))["id"] == ids[jb.permutation_table(key, 57, same)]
        ).all()


@every_reader
@pytest.mark.parametrize("change", ["rewritten", "replaced"])
def test_a_file_that_changes_is_an_error_and_loading_again_sees_it(reader, change, place, tmp_path):
    suffix, content, load = READERS[reader]
    old, new = content(range(10, 50)), content(range(50, 90))
    path = write(place.folder, f"a{suffix}", old)
    options = place.options | ({} if reader in ("parquet", "tokens") else {"cache": tmp_path})
    data = load(place.publish(), **options)
    unread = (
        pickle.loads(pickle.dumps(data)) if reader == "tokens" else load(place.publish(), **options)
    )
    assert rows(data) == list(range(10, 50))
    time.sleep(0.02)  # a file's time moves in ticks
    if change == "replaced":
        os.replace(write(tmp_path, "new", new), path)
    else:
        path.write_bytes(new)
    root = place.publish()
    # What was decoded from a server is kept, and gives its old rows until more has to be fetched.
    for stale in [unread] if reader == "jsonl.gz" and place.kind in REMOTE else [unread, data]:
        with pytest.raises(ValueError, match=f"a{suffix} .*replaced"):
            rows(jb.Records(stale, errors="mask") if reader != "tokens" else stale)
    assert rows(load(root, **options)) == list(range(50, 90))


def large(reader, place, count):
    """1,024 rows of about 4 kB in `count` files, and a sampler with 64 chunks of them."""
    suffix, content, load = READERS[reader]
    for i, ids in enumerate(np.split(np.arange(1024), count)):
        write(place.folder, f"{i:02}{suffix}", content(ids.tolist(), 2048))
    data = load(place.publish(), **place.options)
    if reader == "tokens":  # windows overlap by one, as those of a language model do
        data = jb.Records(jb.Windows(data, 2049, 2048), map=lambda _, window: window[0])
    chunk = {} if reader in ("parquet", "jsonl.gz") else {"chunk": 16}
    return data, jb.Chunks(data, 8, lanes=4, remainder="wrap", **chunk)


@remote
@every_reader
def test_an_epoch_under_chunks_fetches_each_once_as_one_range(reader, place):
    data, sampler = large(reader, place, 64 if reader == "jsonl.gz" else 4)
    stored = sum(path.stat().st_size for path in place.folder.iterdir())
    place.served()
    options = {"workers": 2, "processes": place.kind == "s3fs" and reader in ("tokens", "jsonl")}
    with jb.Loader(KEY, data, sampler, **options) as loader:
        batches = stack(loader)
    assert (batches == jb.permutation_table(KEY, len(data), sampler)).all()
    served = place.served()
    assert 0.9 < sum(served) / stored < 1.1, served
    assert 64 <= len(served) <= 72, served


VIEWS = {
    "split": lambda x: jb.split(None, jb.Windows(x, 64), [0.1, 0.9])[1],
    "split tokens": lambda x: jb.Windows(jb.split(None, x, [1000, len(x) - 1000])[1], 64),
    "subset": lambda x: jb.subset(jb.Windows(x, 64), np.arange(1024) % 20 > 0),
    "concat": lambda x: jb.concat([jb.Windows(part, 64) for part in jb.split(None, x, [0.5, 0.5])]),
    "documents": lambda x: jb.Ragged(x, np.r_[0, 0, 5 : len(x) : 64, len(x)]),
    "series": lambda x: jb.Windows(jb.Ragged(x, np.r_[0 : len(x) + 1 : 2048]), 64),
}


@pytest.mark.parametrize("place", ["http"], indirect=True)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_chunks_of_remote_tokens_carry_through_views(view, is_mixed, place):
    for i, shard in enumerate(np.array_split(np.arange(2**16, dtype=np.int32), 3)):
        write(place.folder, f"{i}.bin", shard.tobytes())
    here, there = (
        VIEWS[view](datasets.load_tokens(x, "i4")) for x in (place.folder, place.publish())
    )
    sampler = jb.Chunks(here, 8, lanes=2, chunk=32, remainder="wrap")
    if is_mixed:
        sizes = [512, len(here) - 512]
        parts = [jb.Chunks(n, 1, lanes=1, chunk=32) for n in sizes]
        sampler = jb.Mixture(parts, sizes, 8)
    place.served()
    np.testing.assert_equal(
        *(stack(jb.Loader(KEY, x, sampler, sharding="host")) for x in (there, here))
    )
    served = place.served()
    assert sum(served) < 1.1 * 2**18, served
    assert len(served) < 40, served


@remote
@pytest.mark.parametrize("reader", ["parquet", "tfrecord", "tokens"])
def test_a_server_that_is_slow_fails_or_hangs_up_costs_no_row(reader, place, no_pauses):
    if place.kind == "http":
        asked = {}

        def fault(path):
            """Each file fails three times, which the retries of one request can outlast."""
            asked[path] = asked.get(path, 0) + 1
            return {2: 503, 9: "reset", 14: "cut"}.get(asked[path])

        place.server.delay, place.server.fault = 0.005, fault
    data, sampler = large(reader, place, 4)
    if place.kind != "http":
        place.server.set(delay=0.005, fail_every=29)
    batches = stack(jb.Loader(KEY, data, sampler, workers=2))
    assert (batches == jb.permutation_table(KEY, len(data), sampler)).all()
