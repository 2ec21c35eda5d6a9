import gzip
import re
import struct
import sys
import time

import chex
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._sources.mapped import MappedArray
from jaxbatch.datasets import load_megatron, load_tokens
from tests.datasets.test_idx import write
from tests.helpers import KEY, run_python

TOKENS = np.arange(100, 130, dtype="<u2")


def llm_c(tokens, magic=20240520, version=1):
    return struct.pack("<256i", magic, version, len(tokens), *[0] * 253) + tokens.tobytes()


def megatron(folder, lengths=(3, 0, 7, 20), boundaries=(0, 2, 2, 4), modes=b"", version=1):
    starts = np.cumsum([0, *lengths[:-1]]) * 2
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, 8, len(lengths), len(boundaries))
    index += struct.pack(
        f"<{len(lengths)}i{len(lengths) + len(boundaries)}q", *lengths, *starts, *boundaries
    )
    write(folder, "corpus.v2.idx", index + modes), write(folder, "corpus.v2.bin", TOKENS.tobytes())
    return folder / "corpus.v2"


def test_windows_run_across_shards_of_every_kind(tmp_path):
    write(tmp_path, "a.bin", llm_c(TOKENS[:7])), write(tmp_path, "b.bin", llm_c(TOKENS[:0]))
    np.save(tmp_path / "c.npy", TOKENS[7:9].astype(">u2"))
    write(tmp_path, "d.bin", TOKENS[9:].tobytes())
    tokens = load_tokens(tmp_path, np.uint16)
    chex.assert_shape(tokens, (30,))
    chex.assert_type(tokens, np.uint16)
    assert jb.Windows(tokens, 6, 5)[:].tolist() == [
        TOKENS[i : i + 6].tolist() for i in range(0, 25, 5)
    ]
    assert load_tokens([tmp_path / "c.npy", tmp_path / "a.bin"])[:3].tolist() == [107, 108, 100]
    wide = write(tmp_path, "wide", llm_c(np.uint32([2**17]), 20240801, 7))
    assert load_tokens(wide)[:].tolist() == [2**17]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and rlimits")
def test_thousands_of_shards_and_billions_of_tokens_need_few_descriptors(tmp_path):
    for i in range(2200):
        with open(tmp_path / f"{i:04}.bin", "wb") as file:
            file.write(np.uint16(i).tobytes()), file.truncate(2 * 10**6)
    script = """
import resource, sys, jaxbatch as jb
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tokens = jb.datasets.load_tokens(sys.argv[1], "uint16")
windows = jb.Windows(tokens, 1001, 1000)
print(len(tokens), *jb.take(windows, range(999, len(windows), 1000))[:, -1])
"""
    assert run_python("-c", script, tmp_path).stdout.split() == [
        "2200000000",
        *map(str, range(1, 2200)),
    ]


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (llm_c(TOKENS, magic=7), None, "magic number 7.*dtype=np.uint16"),
        (llm_c(TOKENS, version=2), None, "version 2"),
        (llm_c(TOKENS)[:-2], None, "truncated"),
        (llm_c(TOKENS) + b"xx", None, "damaged"),
        (llm_c(np.uint32([1]), 20240801, 7), None, "uint32.*a.bin.*uint16"),
        (b"odd", np.uint16, "3 bytes"),
    ],
)
def test_a_bad_shard_is_named(content, dtype, message, tmp_path):
    write(tmp_path, "a.bin", llm_c(TOKENS)), write(tmp_path, "b.bin", content)
    with pytest.raises(ValueError, match=f"b.bin .*{message}"):
        load_tokens(tmp_path, dtype)
    with pytest.raises(FileNotFoundError, match=r"train_\*.bin.*match.*a.bin"):
        load_tokens(tmp_path / "train_*.bin")


@pytest.mark.parametrize("modes", [b"", b"\0\1\0\1"])
@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_megatron_gives_documents(modes, suffix, tmp_path):
    documents = load_megatron(f"{megatron(tmp_path, modes=modes)}{suffix}")
    assert [x.tolist() for x in documents] == [TOKENS[:3].tolist(), [], TOKENS[3:].tolist()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": 2}, "idx.*version 2"),
        ({"modes": b"\0"}, "idx.*truncated"),
        ({"boundaries": (0, 3)}, "idx.*damaged.*sequences"),
        ({"lengths": (3, 0, 7, 21)}, "bin.*truncated"),
    ],
)
def test_a_bad_megatron_file_is_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=f"corpus.v2.{message}"):
        load_megatron(megatron(tmp_path, **options))


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (9, "<u4")])
def test_a_fairseq_index_is_named_and_the_advice_works(code, dtype, tmp_path):
    sizes, starts = np.array([3, 7, 20], "<i4"), np.array([0, 3, 10], "<i8") * int(dtype[-1])
    header = struct.pack("<9sQBQ", b"MMIDIDX\0\0", 1, code, 3)
    write(tmp_path, "train.idx", header + sizes.tobytes() + starts.tobytes())
    write(tmp_path, "train.bin", TOKENS.astype(dtype).tobytes())
    with pytest.raises(ValueError, match="train.idx.*fairseq") as caught:
        load_megatron(tmp_path / "train")
    advice = re.search(r"jaxbatch\.Ragged\(.*\)", str(caught.value))[0]
    ragged = eval(advice, {"jaxbatch": jb, "np": np})
    assert [x.tolist() for x in ragged] == [x.tolist() for x in np.split(TOKENS, [3, 10])]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_what_lies_beside_shards_is_not_taken_for_tokens(dtype, tmp_path):
    write(tmp_path, "a.bin", TOKENS.astype(dtype).tobytes()), write(tmp_path, "meta.json", b"{}")
    for name in "LICENSE", "SHA256SUMS", "README.md", "checksums.txt":
        write(tmp_path, name, b"Even")
    for paths in tmp_path, tmp_path / "*":
        assert load_tokens(paths, dtype)[:].tolist() == TOKENS.tolist()
    for stray in "preview.png", "vocab.txt", "todo", "b.bin.gz":
        path = write(tmp_path, stray, gzip.compress(bytes(4)))
        with pytest.raises(ValueError, match=f"{stray}.*glob"):
            load_tokens(tmp_path / "*", dtype)
        assert load_tokens(tmp_path / "*.bin", dtype)[:].tolist() == TOKENS.tolist()
        path.rename(tmp_path / f".{stray}")
    with pytest.raises(ValueError, match="b.bin.gz.*compressed"):
        load_tokens(tmp_path / ".b.bin.gz", dtype)


def test_raw_shards_with_no_extension_need_a_glob(tmp_path):
    write(tmp_path, "shard_0", TOKENS.tobytes()), write(tmp_path, "LICENSE", b"Even")
    with pytest.raises(ValueError, match="shard_0.*glob"):
        load_tokens(tmp_path, np.uint16)
    assert load_tokens(tmp_path / "*", np.uint16)[:].tolist() == TOKENS.tolist()


def test_raw_tokens_whatever_they_are_named_or_begin_with(tmp_path):
    assert load_tokens(write(tmp_path, "a.txt", b"hi"), np.uint8)[:].tolist() == [104, 105]
    for name in "a.npy", "a.bin", "shard_0":
        path = write(tmp_path, name, np.array([0x8B1F, 8], "<u2").tobytes())  # as gzip begins
        assert load_tokens(path, np.uint16)[:].tolist() == [0x8B1F, 8]
    with pytest.raises(ValueError, match="a.npy.*dtype="):
        load_tokens(tmp_path / "a.npy")


def test_a_shard_that_is_rewritten_while_it_is_mapped_is_an_error(tmp_path):
    tokens = load_tokens(write(tmp_path, "a.bin", bytes(2**16)), np.uint16)
    assert not jb.take(tokens, np.arange(0, 2**15, 99)).any()
    time.sleep(0.02)  # a file's time moves in ticks
    write(tmp_path, "a.bin", b"\1" * 2**16)
    with pytest.raises(ValueError, match="a.bin.*changed"):
        jb.take(tokens, np.arange(0, 2**15, 99))


@pytest.mark.parametrize("sharding", ["host", None])
def test_many_shards_are_visited_for_many_batches_at_once(sharding, monkeypatch, tmp_path):
    tokens = np.arange(200 * 2**15, dtype=np.int32)
    for i, shard in enumerate(np.split(tokens, 200)):
        shard.tofile(tmp_path / f"{i:03}.bin")
    visits, copy_spans = [], MappedArray.copy_spans
    monkeypatch.setattr(MappedArray, "copy_spans", lambda *a: visits.append(1) or copy_spans(*a))
    stored = jb.Windows(load_tokens(tmp_path, np.int32), 1025, 1024)
    batches = jb.Loader(KEY, stored, 512, sharding=sharding).stream(96)
    expected = jb.Loader(KEY, jb.Windows(tokens, 1025, 1024), 512, sharding="host").stream(96)
    for batch, wanted in zip(batches, expected, strict=True):
        assert np.array_equal(batch, wanted)
    assert 200 < len(visits) < 200 * 12  # A read of each block of 3 batches would make 32.
