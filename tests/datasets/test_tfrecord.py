import gzip
import struct
import tracemalloc
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from jaxbatch.datasets import _example, load_tfds, load_tfrecord
from tests.datasets.test_idx import write
from tests.datasets.test_tfds import WRITTEN, plain
from tests.formats import example, field, framed, header
from tests.helpers import KEY
from tests.servers import serving

pytest.importorskip("google_crc32c")
RECORDS = [example(id=i, x=np.float32([i, 0.5])) for i in range(6)]
CONTENT = b"".join(map(framed, RECORDS))
EACH = len(CONTENT) // 6


def test_the_writer_of_these_tests_writes_what_tensorflow_does():
    theirs = WRITTEN / "tfrecord/numbers/1.0.0/numbers-test.tfrecord-00000-of-00004"
    assert theirs.read_bytes() == framed(example(id=150)) + framed(example(id=151))


def test_a_gzipped_sequence_example_that_tensorflow_wrote():
    expected = {
        "id": np.int64([-7]),
        "unset": [],
        "sound": [np.full(t, 0.5, np.float32) for t in range(3)],
        "words": [[b"w0"], [b"w1"], [b"w2"]],
    }
    assert plain(list(load_tfrecord(WRITTEN / "sequence.tfrecord"))) == plain([expected])


def test_values_as_any_writer_may_store_them(tmp_path):
    unpacked = field(2, b"".join(b"\x0d" + struct.pack("<f", x) for x in (1, 2)))
    records = [
        example(i=np.int64([-(2**63), 2**63 - 1]), b=[b"", b"\0\xff"], none=np.int64([])),
        field(1, field(1, field(1, b"f") + field(2, unpacked))),
        example(a=1, b=2) + example(a=3),
        b"",
    ]
    path = write(tmp_path, "a.tfrecord", b"".join(map(framed, records)))
    assert plain(list(load_tfrecord(path))) == plain(
        [
            {"i": np.int64([-(2**63), 2**63 - 1]), "b": [b"", b"\0\xff"], "none": np.int64([])},
            {"f": np.float32([1, 2])},
            {"a": np.int64([3]), "b": np.int64([2])},
            {},
        ]
    )
    assert list(load_tfrecord(path, parse=False)) == records


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_records_of_any_size_wherever_a_piece_ends(pack, tmp_path):
    """The first length begins with gzip's magic number."""
    sizes = [0x8B1F, 0, 2**20 - 0x8B1F - 53, 3, 3 * 2**20, 5, *[2**15] * 70, 1]
    records = [bytes([i]) * size for i, size in enumerate(sizes)]
    (
        write(tmp_path, "a-0-of-2", pack(b"".join(map(framed, records)))),
        write(tmp_path, "a-1-of-2", b""),
    )
    data = load_tfrecord(tmp_path, parse=False)
    assert list(data) == records == [data[i] for i in range(len(data))[::-1]][::-1]


def stored_in(folder, records):
    return load_tfrecord(write(folder, "a.tfrecord", b"".join(map(framed, records))))


def as_one_batch(data):
    """All the records, or the error that refuses them."""
    try:
        return plain(jb.take(data, range(len(data)), sharding="host"))
    except (TypeError, ValueError) as error:
        return str(error)


def assert_parsed_as_one_by_one(data):
    one_by_one = jb.Records([data[row] for row in range(len(data))])
    assert as_one_batch(data) == as_one_batch(one_by_one)


# The parser of whole batches puts a marker between records, which the data may hold too.
VALUES = st.one_of(
    st.lists(st.sampled_from([0, -1, 300, _example._END_VALUE]), max_size=2).map(np.int64),
    st.lists(st.sampled_from([0.5, np.inf, _example._END_VALUE]), max_size=2).map(np.float32),
    st.lists(st.just(b"x"), max_size=1),
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=1, max_size=2), st.data())
def test_a_batch_parsed_at_once_is_the_records_stacked(tmp_path_factory, kinds, data):
    rows = data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=4))
    stored = [example(**dict(data.draw(st.permutations(list(row.items()))))) for row in rows]
    assert_parsed_as_one_by_one(stored_in(tmp_path_factory.mktemp("batch"), stored))


def test_records_that_are_alike_are_parsed_at_once(monkeypatch, tmp_path):
    data = stored_in(tmp_path, RECORDS * 10)
    parsed = mock.create_autospec(_example.Examples.one, side_effect=_example.Examples.one)
    monkeypatch.setattr(_example.Examples, "one", parsed)
    assert jb.take(data, range(60))["id"].tolist() == [[i % 6] for i in range(60)]
    assert parsed.call_count < 6


@pytest.mark.parametrize(
    "other",
    [
        example(id=1, x=np.int64([1, 2])),
        example(id=np.int64([1, 2]), x=np.float32([1])),
        example(id=1, y=np.float32([1, 2])),
        example(id=1, x=np.float32([1, 2])) + field(2, field(1, field(1, b"z"))),
    ],
)
def test_a_record_that_differs_is_not_taken_for_alike(other, tmp_path):
    assert_parsed_as_one_by_one(stored_in(tmp_path, [RECORDS[0], other, RECORDS[1]]))


def test_a_record_that_is_cut_short_is_named_in_a_batch(tmp_path):
    data = stored_in(tmp_path, [RECORDS[0], RECORDS[1][:-1], RECORDS[2]])
    with pytest.raises(ValueError, match="record 1.*tf.train.Example"):
        jb.take(data, range(3))


def test_lengths_that_make_up_for_each_other_are_not_taken_for_alike(tmp_path):
    data = stored_in(tmp_path, [example(x=np.arange(n)) for n in (2, 1, 3)])
    with pytest.raises(ValueError, match=r"[Rr]ecord 1\['x'\].*\(1,\)"):
        jb.take(data, range(3))


def flipped(at):
    return CONTENT[:at] + bytes([CONTENT[at] ^ 1]) + CONTENT[at + 1 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (flipped(2 * EACH + 1), rf"record 2.*byte {2 * EACH}\b.*checksum"),
        (CONTENT + bytes(99), "record 6.*checksum"),
        (CONTENT[:-1], "truncated.*record 5"),
        (CONTENT[: 4 * EACH + 5], "truncated.*record 4"),
        (gzip.compress(CONTENT[:-1]), "truncated.*record 5"),
        (gzip.compress(CONTENT)[:-9], "truncated.*end-of-stream"),
        (zlib.compress(CONTENT)[:-3], "truncated.*end-of-stream"),
        (zlib.compress(CONTENT)[:-4] + bytes(4), "damaged.*check"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (CONTENT + header(2**30 + 1), "1,073,741,824 bytes.*record 6"),
        (CONTENT + header(2**30), "truncated.*record 6"),
    ],
)
def test_a_bad_file_is_named_with_the_place_before_much_is_allocated(content, message, tmp_path):
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"a.tfrecord .*{message}"):
        load_tfrecord(write(tmp_path, "a.tfrecord", content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (flipped(3 * EACH - 6), "checksum"),
        (CONTENT.replace(framed(RECORDS[2]), framed(b"plain text")), "tf.train.Example"),
        (CONTENT.replace(framed(RECORDS[2]), framed(b"\x18\x01")), "parse=False"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_bad_record_is_named_and_the_advice_gets_past_it(content, message, pack, tmp_path):
    data = load_tfrecord(write(tmp_path, "a.tfrecord", pack(content)))
    with pytest.raises(ValueError, match=f'a.tfrecord.*record 2.*{message}.*errors="mask"'):
        list(jb.Loader(KEY, data, 6))
    with pytest.warns(UserWarning, match="a.tfrecord.*record 2"):
        ((batch, mask),) = jb.Loader(KEY, jb.Records(data, errors="mask"), 6)
    assert sorted(batch["id"][mask].ravel()) == [0, 1, 3, 4, 5]


def test_what_tensorflow_wrote_with_zlib(tmp_path):
    content = (WRITTEN / "zlib.tfrecord").read_bytes()
    data = load_tfrecord(write(tmp_path, "a.tfrecord", content * 2), parse=False)
    assert list(data) == [b"record %d" % i for i in range(100)] * 2
    sizes = jb.Records(data, map=lambda _, record: int(record[7:]))
    assert sorted(next(iter(jb.Loader(KEY, sizes, 200))).tolist()) == sorted([*range(100)] * 2)


@pytest.mark.parametrize("index", ["a.tfrecord.idx", "a.tfrecord.index", "a.tfrecord_idx"])
def test_an_index_beside_a_shard_is_no_shard(index, tmp_path):
    write(tmp_path, "a.tfrecord", CONTENT), write(tmp_path, index, b"0 40\n40 40\n80 40\n")
    for paths in tmp_path, tmp_path / "a.tfrecord*":
        assert list(load_tfrecord(paths, parse=False)) == RECORDS


def test_array_record_with_no_metadata(tmp_path):
    library = pytest.importorskip("array_record.python.array_record_module")
    for shard in range(2):
        path = tmp_path / f"a.array_record-0000{shard}-of-00002"
        writer = library.ArrayRecordWriter(str(path), "group_size:1")
        for record in RECORDS[3 * shard : 3 * shard + 3]:
            writer.write(record)
        writer.close()
    with pytest.raises(FileNotFoundError, match="load_tfrecord"):
        load_tfds(tmp_path)
    with serving(tmp_path) as server:
        for paths in tmp_path, server.url:
            assert list(load_tfrecord(paths, parse=False)) == RECORDS
            data = load_tfrecord(paths)
            for sampler in 6, jb.Chunks(data, 6):
                (batch,) = jb.Loader(KEY, data, sampler)
                assert sorted(batch["id"].ravel().tolist()) == list(range(6))

    other = write(tmp_path, "b.tfrecord", CONTENT)
    with pytest.raises(ValueError, match="b.tfrecord .*not ArrayRecord"):
        load_tfrecord(tmp_path)
    with pytest.raises(ValueError, match="00001-of-00002 .*not TFRecord"):
        load_tfrecord([other, path])
    path.write_bytes(path.read_bytes()[:-70_000])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        load_tfrecord(path)
