"""Against what TFDS read from datasets that it wrote. `tfds/write.py` makes both again."""

import json
import re
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch._files import framing
from jaxbatch._files.local import LocalFile
from jaxbatch.datasets import _tfrecord, load_tfds, load_tfrecord
from tests.helpers import KEY, run_python, stack

pytest.importorskip("google_crc32c")
WRITTEN = Path(__file__).with_name("tfds")
EXPECTED = json.loads((WRITTEN / "expected.json").read_text())
NUMBERS = WRITTEN / "tfrecord/numbers"


def plain(value):
    """As `write.py` records a value."""
    if isinstance(value, dict):
        return {name: plain(x) for name, x in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, bytes | str):
        return value if isinstance(value, str) else {"hex": value.hex()}
    values = value.tolist() if value.dtype != object else list(map(plain, value))
    return {"dtype": value.dtype.name, "shape": value.shape, "values": values}


def as_text(value):
    return json.dumps(value, sort_keys=True)  # in which a NaN equals a NaN


def copied(name, tmp_path):
    return shutil.copytree(WRITTEN / name / "1.0.0", tmp_path / "copy")


def edit(path, change):
    path.write_text(change(path.read_text()))


@pytest.mark.parametrize("name", EXPECTED["kinds"][0])
def test_a_feature_is_what_tfds_gives(name):
    records = list(load_tfds(WRITTEN / "tfrecord/kinds"))
    assert set(records[0]) == set(EXPECTED["kinds"][0])
    assert [as_text(plain(x[name])) for x in records] == [
        as_text(x[name]) for x in EXPECTED["kinds"]
    ]


def test_an_image_of_floats_decodes_as_the_guide_says():
    pytest.importorskip("cv2")
    depths = [x["depth"] for x in load_tfds(WRITTEN / "tfrecord/kinds")]
    decoded = [jb.images.decode(x, channels=4).view(np.float32).tolist() for x in depths]
    assert decoded == EXPECTED["depth"]


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_the_steps_of_an_episode_are_columns(file_format):
    pytest.importorskip(file_format.replace("tfrecord", "google.protobuf"))

    def steps(columns):
        rows = range(len(columns["reward"]))
        is_column = {"is_leaf": lambda x: not isinstance(x, dict)}
        return [plain(jax.tree.map(lambda x, i=i: x[i], columns, **is_column)) for i in rows]

    episodes = load_tfds(WRITTEN / file_format / "episodes")
    found = [x | {"steps": {"steps": steps(x["steps"])}} for x in episodes]
    assert as_text(found) == as_text(EXPECTED["episodes"])
    empty = episodes[1]["steps"]
    chex.assert_shape([empty["action"], empty["observation"]["state"]], [(0, 2), (0, 3)])
    lengths = jb.Records(episodes, map=lambda _, x: len(x["steps"]["reward"]))
    for sampler in 4, jb.Chunks(lengths, 4):
        assert sorted(next(iter(jb.Loader(KEY, lengths, sampler))).tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize("split", EXPECTED["slices"])
def test_a_slice_has_the_rows_of_tfds(split):
    assert [x["id"] for x in load_tfds(NUMBERS, split)] == EXPECTED["slices"][split]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("val", r"no split 'val'.*\['train', 'test'\]"),
        ("train[:151]", "150 records"),
        ("train[:101%]", "150 records"),
        *((x, "split.*TFDS") for x in ("train[3]", "train[:0.5]", "train[]", "", "a b")),
        ("train[5%:2shard]", "5%:2shard.*TFDS"),
    ],
)
def test_a_wrong_split_is_refused(split, message):
    with pytest.raises(ValueError, match=message):
        load_tfds(NUMBERS, split)


def test_a_shard_is_a_chunk_read_once_and_a_full_shuffle_needs_none(cache_room, monkeypatch):
    fetched, fetch = [], LocalFile.fetch
    data = load_tfds(NUMBERS, "train[100:]+test[:6]")
    monkeypatch.setattr(LocalFile, "fetch", lambda *a: fetched.append(a[0].name) or fetch(*a))
    sampler, ids = jb.Chunks(data, 4, lanes=1), np.r_[100:156]
    assert sampler.fingerprint()["chunks"].tolist() == [12, 38, 2, 2, 1, 1]
    assert (
        stack(jb.Loader(KEY, data, sampler))["id"] == ids[jb.permutation_table(KEY, 56, sampler)]
    ).all()
    assert len(fetched) == len(set(fetched)) == 6

    cache_room(0)  # so that chunks would be warned of
    assert (stack(jb.Loader(KEY, data, 4))["id"] == ids[jb.permutation_table(KEY, 56, 4)]).all()


def test_loading_reads_no_shard_and_an_index_is_cached(monkeypatch, tmp_path):
    scans, scan = [], _tfrecord.Frames.scan
    monkeypatch.setattr(_tfrecord.Frames, "scan", lambda *given: scans.append(1) or scan(*given))
    assert (len(load_tfds(NUMBERS)), scans) == (150, [])
    for _ in range(2):
        assert (load_tfds(NUMBERS, cache=tmp_path)[-1]["id"], scans) == (149, [1])


def test_a_folder_has_to_mean_one_version(tmp_path):
    shutil.copytree(NUMBERS / "1.0.0", tmp_path / "numbers/config/1.0.0")
    shutil.copytree(NUMBERS / "1.0.0", tmp_path / "numbers/config/incomplete.X1_2.0.0")
    assert len(load_tfds(tmp_path / "numbers")) == 150
    shutil.copytree(NUMBERS / "1.0.0", tmp_path / "numbers/config/1.1.0")
    with pytest.raises(ValueError, match=r"\b2\b.*versions") as caught:
        load_tfds(tmp_path / "numbers")
    assert len(load_tfds(str(caught.value).rpartition(" ")[2])) == 150
    with pytest.raises(FileNotFoundError, match="other.*dataset_info.json"):
        load_tfds(tmp_path / "other")


@pytest.mark.parametrize("name", ["tfrecord/episodes", "array_record/episodes"])
@pytest.mark.parametrize("chunks", [False, True])
def test_a_shard_that_is_missing_damaged_or_of_another_length_is_named(name, chunks, tmp_path):
    pytest.importorskip("array_record")

    def read():
        records = jb.Records(load_tfds(folder), map=lambda *_: 0, errors="mask")
        return list(jb.Loader(KEY, records, jb.Chunks(records, 1) if chunks else 1))

    folder = copied(name, tmp_path)
    shard = min(folder.glob("*-of-*"))
    edit(folder / "dataset_info.json", lambda x: re.sub(r'(Lengths": \[\s*)"\d"', r'\1"9"', x))
    with pytest.raises(ValueError, match=rf"{shard.name}.* \d records.* 9\b"):
        read()
    shard.write_bytes(shard.read_bytes()[:-500])
    with pytest.raises(ValueError, match=f"{shard.name}.*truncated"):
        read()
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name}.*exist"):
        load_tfds(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tensorflow_datasets.core.features.text_feature.Text", "mine.Words", "mine.Words"),
        ("audio_feature.Audio", "audio_feature.Smell", "'audio'.*Smell"),
        ('"sampleRate"', '"lazyDecode": true, "sampleRate"', "'audio'.*lazy"),
        ('"float16"', '"qint8"', "'half'.*qint8"),
    ],
)
def test_a_feature_that_cannot_be_read_is_named_and_the_advice_works(old, new, message, tmp_path):
    edit(
        (folder := copied("tfrecord/kinds", tmp_path)) / "features.json",
        lambda x: x.replace(old, new),
    )
    with pytest.raises(ValueError, match=f"feature.*{message}.*load_tfrecord"):
        load_tfds(folder)
    assert [x["idx"].item() for x in load_tfrecord(folder)] == [0, -1, -2, -3, -4]


def test_a_record_that_does_not_fit_its_features_is_named(monkeypatch, tmp_path):
    edit(
        (folder := copied("tfrecord/numbers", tmp_path)) / "features.json",
        lambda x: x.replace('"id"', '"x"'),
    )
    with pytest.raises(ValueError, match="00001-of-00004.*record 2.*'x'.*lacks"):
        load_tfds(folder)[40]
    kinds = load_tfds(WRITTEN / "tfrecord/kinds")
    assert kinds[4]["idx"] == -4
    monkeypatch.setattr(framing, "LARGEST_RECORD", 5)
    with pytest.raises(ValueError, match="'zipped'.* 5 bytes"):
        kinds[4]


def test_the_features_of_old_datasets(tmp_path):
    """Before it used protobuf, TFDS wrote each feature as its type and content."""

    def feature(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    inner = feature("feature.Tensor", {"shape": [None], "dtype": "int32"})
    fixed = feature("sequence_feature.Sequence", {"feature": inner, "length": 1})
    folder = copied("tfrecord/numbers", tmp_path)
    (folder / "features.json").write_text(
        json.dumps(feature("features_dict.FeaturesDict", {"id": fixed}))
    )
    edit(
        folder / "dataset_info.json", lambda x: re.sub(r'"(fileFormat|filepathTemplate)".*', "", x)
    )
    assert plain(load_tfds(folder)[7]) == plain({"id": np.int32([[7]])})


def test_neither_tensorflow_nor_tfds_is_imported():
    script = f"""
import sys, jaxbatch as jb
assert jb.datasets.load_tfds({str(NUMBERS)!r})[3] == {{"id": 3}}
assert not [name for name in sys.modules if name.startswith("tensorflow")]
"""
    run_python("-c", script)


def test_a_dataset_that_states_no_lengths_is_not_taken_for_empty(tmp_path):
    folder = copied("tfrecord/numbers", tmp_path)
    edit(
        folder / "dataset_info.json",
        lambda x: re.sub(r'"shardLengths": [^]]*]', '"numShards": "4"', x),
    )
    with pytest.raises(ValueError, match=r"\blengths\b.*load_tfrecord"):
        load_tfds(folder)
    assert [x["id"].item() for x in load_tfrecord(folder / "*-train.*")] == list(range(150))


def test_optional_text_and_images_of_sixteen_bits():
    pytest.importorskip("cv2")
    found = []
    for record in load_tfds(WRITTEN / "tfrecord/sensors"):
        for name in "grey", "colour":
            record[name] = jb.images.decode(record[name], channels=None)
        record["depth"] = jb.images.decode(record["depth"], channels=None).view(np.float32)
        found.append(plain(record))
    assert [record["note"] for record in found] == ["a", "", "c"]
    assert as_text(found) == as_text(EXPECTED["sensors"])


def test_a_folder_of_tfds_3_is_named_and_the_advice_works(tmp_path):
    folder = copied("tfrecord/numbers", tmp_path)
    (folder / "features.json").unlink()
    with pytest.raises(ValueError, match="features.json.*older TFDS") as caught:
        load_tfds(folder)
    glob = re.search(r'load_tfrecord\("(.*)"\)', str(caught.value))[1]
    assert [x["id"].item() for x in load_tfrecord(glob)] == list(range(150))
