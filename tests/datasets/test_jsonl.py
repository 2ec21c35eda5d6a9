import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from jaxbatch._files import framing
from jaxbatch.datasets import _jsonl, load_jsonl
from tests.datasets.test_idx import write
from tests.helpers import KEY

VALUES = [{"text": "é\u2028\n\0", "n": 2**70, "x": None}, [1, 0.1], "", None, float("inf")]
TEXT = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES).encode()
BOM = b"\xef\xbb\xbf"


def zstd(content):
    return pytest.importorskip("backports.zstd").compress(content)


PACKS = {"": bytes, ".gz": gzip.compress, ".zst": zstd, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("suffix", PACKS)
@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        TEXT[:-1],
        BOM + TEXT.replace(b"\n", b"\r\n"),
        BOM + b"\n \t\n" + TEXT.replace(b"\n", b" \n\n  "),
    ],
)
def test_a_record_is_what_json_loads_gives(saved, suffix, tmp_path):
    """The file has two frames, as `cat` and parallel compressors make."""
    write(tmp_path, f"a.jsonl{suffix}", PACKS[suffix](saved[:9]) + PACKS[suffix](saved[9:]))
    write(tmp_path, f"b.ndjson{suffix}", PACKS[suffix](b"")), write(tmp_path, "c.jsonl", b"")
    write(tmp_path, "d.json.gz", gzip.compress(b"7")), write(tmp_path, "info.json", b"{}")
    for _ in range(2):
        data = load_jsonl(tmp_path, cache=tmp_path / ".indexes")
        assert list(data) == [data[i - 6] for i in range(6)] == [*VALUES, 7]


@given(st.lists(st.sampled_from(["", " ", "\r", "1", " 22", '"a long line"', " " * 9 + "3", "?"])))
def test_lines_and_their_numbers_wherever_a_piece_ends(tmp_path_factory, lines):
    folder, text = tmp_path_factory.mktemp("lines"), "\n".join(lines).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_jsonl, "PIECE", 4)
        for content in text, gzip.compress(text):
            data = load_jsonl(write(folder, "a.jsonl", content))
            numbered = [(i, line) for i, line in enumerate(lines, 1) if line.strip()]
            assert len(data) == len(numbered)
            for row, (number, line) in enumerate(numbered):
                if line != "?":
                    assert data[row] == json.loads(line)
                    continue
                with pytest.raises(ValueError, match=rf"a.jsonl.*line {number}\b"):
                    data[row]


@pytest.mark.parametrize("bad", [b'{"x": ', b"\xff", b"\0\0\0", b"1 2", b"1\r2"])
def test_a_bad_line_is_named_and_the_advice_gets_past_it(bad, tmp_path):
    data = load_jsonl(write(tmp_path, "a.jsonl", b"10\n\n11\n%b\n13\n" % bad))
    with pytest.raises(ValueError, match=r'a.jsonl.*line 4\b.*errors="mask"'):
        list(jb.Loader(KEY, data, 4))
    with pytest.warns(UserWarning, match="line 4"):
        ((batch, mask),) = jb.Loader(KEY, jb.Records(data, errors="mask"), 4)
    assert sorted(batch[mask]) == [10, 11, 13]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.decode().encode("utf-16"), "UTF-16"),
        (TEXT.decode().encode("utf-16-be"), "UTF-16"),
        (b"<!DOCTYPE html>", "web page"),
        (gzip.compress(TEXT)[:-4], "truncated"),
        (gzip.compress(TEXT)[:-8] + bytes(8), "truncated"),
        (bz2.compress(TEXT)[:-4], "truncated"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"a.jsonl .*{message}"):
        load_jsonl(write(tmp_path, "a.jsonl", content))


def test_a_truncated_zst_file_is_named(tmp_path):
    with pytest.raises(ValueError, match="a.jsonl.zst.*truncated"):
        load_jsonl(write(tmp_path, "a.jsonl.zst", zstd(TEXT * 99)[:-3]))


def test_a_json_document_is_named_and_the_advice_works(tmp_path):
    path = write(tmp_path, "a.json", json.dumps([{"x": 1}, {"x": 2}], indent=1).encode())
    with pytest.raises(ValueError, match=r"several lines.*Records\(json.load\(file\)\)"):
        load_jsonl(path)
    with path.open() as file:
        assert jb.take(jb.Records(json.load(file)), [1])["x"].tolist() == [2]


def test_a_line_past_the_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(framing, "LARGEST_RECORD", 2**22)
    assert len(load_jsonl(write(tmp_path, "a.jsonl", b"1\n\n" + b"1" * 2**22))) == 2
    with pytest.raises(ValueError, match="4,194,304 bytes.*line 3"):
        load_jsonl(write(tmp_path, "a.jsonl", b"1\n\n" + b"1" * (2**22 + 1)))
