import bz2
import gzip
import json
import lzma
import random
import shutil
import subprocess
import sys
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbatch as jb
from jaxbatch._files import framing
from jaxbatch.datasets import _json_array, _jsonl, load_jsonl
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
        (b"\x04\x22\x4d\x18" + TEXT, "compressed other than"),
        (zlib.compress(TEXT), "compressed other than"),
        (gzip.compress(gzip.compress(TEXT)), "compressed other than"),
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


def test_what_pzstd_writes(tmp_path):
    """Each of its frames comes after a skippable one."""
    if not shutil.which("pzstd"):
        pytest.skip("needs pzstd")
    path = write(tmp_path, "a.jsonl", b"".join(b'{"x": %d}\n' % i for i in range(300_000)))
    subprocess.run(["pzstd", "-1", "-q", "--rm", path], check=True)
    data = load_jsonl(tmp_path)
    assert len(data) == 300_000
    assert jb.take(data, [0, 299_999])["x"].tolist() == [0, 299_999]


@pytest.mark.parametrize("magic", [b"\x50\x2a\x4d\x18", b"\x5f\x2a\x4d\x18"])
def test_a_skippable_frame_comes_first(magic, tmp_path):
    content = magic + b"\3\0\0\0abc" + zstd(TEXT)
    assert list(load_jsonl(write(tmp_path, "a.jsonl.zst", content))) == VALUES


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_a_damaged_second_frame_is_not_taken_for_the_end(suffix, tmp_path):
    lines = random.Random(0).randbytes(2**18).hex("\n", 50).encode()
    content = PACKS[suffix](b"1\n") + b"??" + PACKS[suffix](lines)[2:]
    with pytest.raises(ValueError, match=f"a.jsonl{suffix} .*damaged"):
        load_jsonl(write(tmp_path, f"a.jsonl{suffix}", content))


@pytest.mark.parametrize("suffix", PACKS)
@pytest.mark.parametrize("indent", [None, 1, "\t"])
@pytest.mark.parametrize("start", [b"", BOM + b"\r\n "])
def test_a_json_array_gives_its_items(start, indent, suffix, tmp_path):
    text = json.dumps(VALUES, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    write(tmp_path, f"a.json{suffix}", PACKS[suffix](start + text.encode() + b"\n"))
    write(tmp_path, f"b.json{suffix}", PACKS[suffix](b"[1, 2]\n[3]\n"))
    write(tmp_path, f"c.json{suffix}", PACKS[suffix](b"[\n]"))
    for _ in range(2):
        data = load_jsonl(tmp_path, cache=tmp_path / ".indexes")
        assert list(data) == data.__getitems__(range(7)) == [*VALUES, [1, 2], [3]]


ITEMS = st.recursive(
    st.sampled_from([None, True, -1.5e-7, 12345, "", 'é],\\"[', "x" * 40]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("a,"), inner),
    max_leaves=5,
)


@given(st.lists(ITEMS), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 9))
def test_items_wherever_a_piece_ends(tmp_path_factory, items, indent, is_ascii, piece):
    folder = tmp_path_factory.mktemp("items")
    text = json.dumps(items, indent=indent, ensure_ascii=is_ascii).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_json_array, "PIECE", piece)
        for content in text, gzip.compress(text):
            data = load_jsonl(write(folder, "a.json", content))
            assert list(data) == items
            records = jb.Records(data, map=lambda _, item: len(json.dumps(item)))
            if items:  # A shuffle decodes a compressed file whole.
                (sizes,) = jb.Loader(KEY, records, len(items), sharding="host")
                assert sorted(sizes) == sorted(len(json.dumps(item)) for item in items)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"x": 1}, {"x": 2}', "item 1.*byte 9"),
        (b'[{"x": 1}, {"x": 2},', "item 2"),
        (b'[{"x": 1}, {"x": "2', "item 1"),
        (b'[{"x": 1},]', "item 1"),
        (b'[\n{"x": 1},\n{"x" 2}, "and much more after it"]', "item 1.*':'"),
        (b"[1, 2][3]", "goes on after its array"),
        (b"[\n1]\n[\n2]", "goes on after its array"),
    ],
)
def test_a_damaged_array_is_named_with_the_place(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"a.json .*{message}"):
        load_jsonl(write(tmp_path, "a.json", content))


def test_other_json_documents_are_named_and_the_advice_works(tmp_path):
    items = [{"x": 1}, {"x": 2}]
    path = write(tmp_path, "a.jsonl", json.dumps(items).encode())
    assert list(load_jsonl(path)) == [items]
    path.write_text(json.dumps(items, indent=1))
    with pytest.raises(ValueError, match=r"several lines.*name it \.json"):
        load_jsonl(path)
    assert list(load_jsonl(path.rename(tmp_path / "a.json"))) == items

    path = write(tmp_path, "b.json", json.dumps({"data": items}, indent=1).encode())
    with pytest.raises(ValueError, match=r"several lines.*Records\(json.load\(file\)\[key\]\)"):
        load_jsonl(path)
    with path.open() as file:
        assert jb.take(jb.Records(json.load(file)["data"]), [1])["x"].tolist() == [2]


def test_a_line_past_the_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(framing, "LARGEST_RECORD", 2**22)
    assert len(load_jsonl(write(tmp_path, "a.jsonl", b"1\n\n" + b"1" * 2**22))) == 2
    with pytest.raises(ValueError, match="4,194,304 bytes.*line 3"):
        load_jsonl(write(tmp_path, "a.jsonl", b"1\n\n" + b"1" * (2**22 + 1)))


@pytest.fixture(params=["msgspec", "without the extra"])
def either_parser(request, monkeypatch):
    if request.param == "msgspec":
        pytest.importorskip("msgspec")
    else:
        monkeypatch.setitem(sys.modules, "msgspec.json", None)
    _jsonl._quick_parser.cache_clear()
    assert (_jsonl._quick_parser() is _jsonl._parse_usual_line) == (request.param != "msgspec")
    yield
    _jsonl._quick_parser.cache_clear()


def test_either_parser_gives_what_json_loads_does(either_parser, tmp_path):
    draw = random.Random(0)
    lines = [
        *["-0", "-0.0", "1e999", "-1e999", "1E-999", "5e-324", "1.0", "1e2", "NaN", "-Infinity"],
        *[r'"\ud800"', r'"\ud83d\ude00"', r'"\u0000\/"', '{"b": 1, "a": 2, "b": 3}', " [ ] "],
        *(str(sign * 2**bits + 1) for bits in (53, 63, 64, 200) for sign in (1, -1)),
        *(f"{draw.getrandbits(90)}.{draw.getrandbits(70)}e{i - 360}" for i in range(700)),
    ]
    data = load_jsonl(write(tmp_path, "a.jsonl", "\n".join([*lines, ""]).encode()))
    assert repr(list(data)) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize(
    "line",
    [b"[1,]", b"01", b"1.", b'"\t"', b'"\\x"', b"{} {}", b'"\xff"', b'{"\xc3": 1}', b"{1: 2}"],
)
def test_either_parser_refuses_what_json_loads_does(either_parser, line, tmp_path):
    data = load_jsonl(write(tmp_path, "a.jsonl", b"1\n" + line + b"\n"))
    with pytest.raises(ValueError, match="line 2: it is not"):
        data[1]
