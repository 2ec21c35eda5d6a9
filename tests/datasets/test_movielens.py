import gzip

import chex
import numpy as np
import pytest

from jaxbatch.datasets import load_movielens
from tests.helpers import assert_same

ROWS = [(7, 193609, 4.5, 964982703), (1, 3, 3.0, 881250949), (7, 50, 0.5, 1537799250)]
NAMES = ("user", "item", "rating", "timestamp")
EXPECTED = dict(zip(NAMES, map(np.array, zip(*ROWS, strict=True)), strict=True))
HEADER = "userId,movieId,rating,timestamp\n"


def lines(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


BODY = lines("{},{},{},{}")
CSV = HEADER + BODY
SAVED = {
    "tabs": lines("{}\t{}\t{}\t{}"),
    "colons": lines("{}::{}::{}::{}"),
    "spaces": lines("{}  {} {} {}"),
    "csv": CSV,
    "no header": BODY,
    "BOM": "\ufeff" + CSV,
    "BOM without header": "\ufeff" + BODY,
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "blank lines": "\n" + CSV.replace("\n", "\n \n,,,\n"),
    "title": "Ratings, as of 2018,,\n\n" + CSV,
    "title without header": "MovieLens 100k\n" + lines("{}\t{}\t{}\t{}"),
    "letter case": HEADER.upper() + BODY,
    "snake case": "user_id, item_id, Rating, timestamp\n" + lines("{}, {}, {}, {}"),
    "quotes": '"userId","movieId","rating","timestamp"\n' + lines('"{}","{}","{}","{}"'),
    "reordered": "timestamp,rating,movieId,userId\n" + lines("{3},{2},{1},{0}"),
    "decimal commas": "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": HEADER + lines('{},{},"{}",{}').replace(".", ","),
    "index column": "," + HEADER + lines("0,{},{},{},{}"),
    "text column": HEADER.replace("\n", ",title\n") + lines('{},{},{},{},"Amélie, Le"'),
    "trailing separators": CSV.replace("\n", ",\n"),
    "np.savetxt": lines("{:.18e} {:.18e} {:.18e} {:.18e}"),
    "whole floats": HEADER + lines("{}.0,{}.0,{},{}.0"),
}


def load(folder, text, encoding="utf-8", **options):
    (folder / "ratings.csv").write_bytes(text.encode(encoding))
    return load_movielens(folder, **options)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    ratings = load(tmp_path, SAVED[name])
    assert_same(ratings, EXPECTED)
    chex.assert_type(list(ratings.values()), [np.int32, np.int32, np.float32, np.int64])


def test_the_encoding_of_a_column_that_is_not_read_does_not_matter(tmp_path):
    assert_same(load(tmp_path, SAVED["text column"], "cp1252"), EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_encodings_are_named(encoding, tmp_path):
    with pytest.raises(ValueError, match="ratings.csv.*UTF-16.*UTF-8"):
        load(tmp_path, CSV, encoding)


def test_a_compressed_file(tmp_path):
    (tmp_path / "ratings.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    assert_same(load_movielens(tmp_path / "ratings.csv.gz"), EXPECTED)


@pytest.mark.parametrize("header", ["", "user,item,rating\n"])
def test_three_columns_are_told_that_the_timestamp_is_missing(header, tmp_path):
    with pytest.raises(ValueError, match="timestamp.*zeros"):
        load(tmp_path, header + lines("{},{},{}"))
    mended = load(tmp_path, header.replace("\n", ",timestamp\n") + lines("{},{},{},0"))
    assert_same(mended, EXPECTED | {"timestamp": np.zeros(3)})


@pytest.mark.parametrize(
    "text",
    ["1" * 2**20 + "x", f"1,2,3,{'1' * 2**20}x", " " * 2**20 + "?"],
    ids=["digits", "field", "spaces"],
)
def test_a_huge_line_is_refused(text, tmp_path):  # in quadratic time, this would take hours
    with pytest.raises(ValueError, match="line 1|no ratings"):
        load(tmp_path, text)


def test_dense_ids_keep_the_originals_beside_them(tmp_path):
    ratings = load(tmp_path, CSV, dense_ids=True)
    assert (ratings["user"].tolist(), ratings["item"].tolist()) == ([1, 0, 1], [2, 0, 1])
    assert_same(ratings["item_id"], EXPECTED["item"])


@pytest.mark.parametrize(
    "line",
    ["1,2,x,964982703", "1,2,3", "1,2,3,5,964982703", "1,,3,4", "1.5,2,3,4", "1,2,nan,4",
     "-1,2,3,4", "1,2,3,9.65E+08", "1.000,2,3,4", f"{2**64},2,3,4", '1,2,"3,4', "17"],
)  # fmt: skip
@pytest.mark.parametrize("before", ["", HEADER, CSV + BODY * 9000], ids=["first", "second", "late"])
def test_a_line_that_does_not_parse_is_named(before, line, tmp_path):
    with pytest.raises(ValueError, match=rf"ratings.csv.*line {before.count(chr(10)) + 1}\b"):
        load(tmp_path, f"{before}{line}\n{BODY}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "no ratings"),
        (CSV[:-4], "line 4.*truncated"),
        ("a,b,c,d\n" + BODY, "line 1.*which column"),
        ("user,item,rating,rating\n" + BODY, "line 1.*header.*once"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"ratings.csv.*{message}"):
        load(tmp_path, text)


def test_a_folder_needs_exactly_one_ratings_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="u.data"):
        load_movielens(tmp_path)
    (tmp_path / "u.data").write_text(SAVED["tabs"])
    with pytest.raises(ValueError, match="both.*u.data.*ratings.csv"):
        load(tmp_path, CSV)
    assert_same(load_movielens(tmp_path / "u.data"), EXPECTED)
