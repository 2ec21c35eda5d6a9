import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch.datasets import load_movielens
from jaxbatch.datasets._published import parse_published
from jaxbatch.datasets._ratings_format import COLUMNS, RatingsFormat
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
    "whole floats": HEADER + lines("{}.0,{}.0,{},{}.0"),
}


def load(folder, text, encoding="utf-8", **options):
    (folder / "ratings.csv").write_bytes(text.encode(encoding))
    return load_movielens(folder, **options)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    ratings = load(tmp_path, SAVED[name])
    assert_same(ratings, EXPECTED)
    assert [x.dtype for x in ratings.values()] == [np.int32, np.int32, np.float32, np.int64]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_other_encodings(encoding, tmp_path):
    assert_same(load(tmp_path, SAVED["text column"], encoding), EXPECTED)


NUMBER = st.text("0123456789", min_size=1, max_size=16)
RATING = st.from_regex(r"[0-9]{1,3}(\.[0-9])?", fullmatch=True)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(NUMBER, NUMBER, RATING, NUMBER), min_size=1, max_size=4),
    st.sampled_from([",", "\t", "::", " "]),
    st.data(),
)
def test_the_quick_parser_agrees_with_the_careful_one_or_stands_back(rows, delimiter, data):
    form = RatingsFormat("ratings", delimiter, tuple(COLUMNS))

    def check(text, parsed):
        expected = np.array([form.parse(line, 1) for line in text.splitlines()], form.dtype)
        assert_same(parsed, {name: expected[name] for name in COLUMNS})

    text = "".join(delimiter.join(row) + "\n" for row in rows)
    check(text, parse_published(text, form))
    for at in range(len(text)):
        typo = data.draw(st.sampled_from(["", ".", "7", ":", ",", "\n", "-", "7:"]))
        for damaged in text[:at] + typo + text[at:], text[:at] + typo + text[at + 1 :]:
            if parsed := parse_published(damaged, form):
                check(damaged, parsed)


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
    with pytest.raises(ValueError, match=f"ratings.csv, line {before.count(chr(10)) + 1}:"):
        load(tmp_path, f"{before}{line}\n{BODY}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "holds no ratings"),
        (CSV[:-4], "line 4: the file seems truncated"),
        ("a,b,c,d\n" + BODY, "line 1: cannot tell which column is which"),
        ("user,item,rating,rating\n" + BODY, "line 1: the header must name"),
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
    with pytest.raises(ValueError, match="both u.data and ratings.csv"):
        load(tmp_path, CSV)
    assert_same(load_movielens(tmp_path / "u.data"), EXPECTED)
