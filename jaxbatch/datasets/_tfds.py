"""Datasets as TFDS has prepared them: shards, and JSON files that describe those."""

import itertools
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from jaxbatch._files.file import FOLDER, BadFile, File
from jaxbatch._files.find import listed
from jaxbatch._files.locate import locate
from jaxbatch._files.paths import PathLike, cache_folder, one_path
from jaxbatch._files.patterns import is_hidden
from jaxbatch._files.places import Place
from jaxbatch._files.shard import PlainShard, Shard, StreamedShard
from jaxbatch._sources.shards import Part, Shards
from jaxbatch.datasets._array_record import array_record_shard
from jaxbatch.datasets._mistakes import refuse_impostor
from jaxbatch.datasets._tfds_features import Features
from jaxbatch.datasets._tfds_splits import rows_of_split
from jaxbatch.datasets._tfrecord import Frames

_INFO = "dataset_info.json"
_FEATURES = "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def load_tfds(
    folder: PathLike, split: str = "train", *, cache: PathLike | None = None, filesystem: Any = None
) -> Shards:
    """A split of a dataset that TFDS has prepared, as records by position, in its shards' order.

    A record is what `tfds.as_numpy` gives, except that images stay encoded, `Text` is `str`, and a
    nested `Dataset` is a dict of columns. On a disk it allows a full shuffle, and each shard is
    also a chunk, for `Chunks`. It needs the `tfds` extra, and neither TensorFlow nor TFDS.

    The frames of a `Video` stay encoded too. An image of uint16 is
    `images.decode(x, channels=None)`, and one of floats is that with `.view(np.float32)`. Bytes of
    `Text` that are not UTF-8 are kept, by `surrogateescape`, and `Text` that was `None` is `""`. A
    `RaggedTensor` comes as a list. A feature class of the dataset's own, lazy `Audio`, and `Text`
    with an encoder are errors; `load_tfrecord` gives what they store.

    Args:
        folder: The path or URL of a folder that holds `dataset_info.json`, or one version that
            does, such as `~/tensorflow_datasets/mnist`. Its files are TFRecord or ArrayRecord.
        split: As TFDS spells it: `"train"`, `"train[:90%]"`, `"train[100:]+test"` or `"all"`.
        cache: A folder for the indexes of TFRecord shards on a disk. Otherwise a shard is indexed
            when it is first read.
        filesystem: A file system of fsspec or pyarrow.
    """
    given = one_path("folder", folder, "Load each dataset by itself, and join them with concat")
    [(place, path)] = locate([given], filesystem)
    path = _version_in(place, path.rstrip("/") or path)
    info = _json(place.file(posixpath.join(path, _INFO)))
    file_format = info.get("fileFormat", "tfrecord")
    if file_format not in ("tfrecord", "array_record"):
        raise ValueError(
            f"{place.shown(path)} has its shards in {file_format}, but load_tfds reads TFRecord "
            'and ArrayRecord. Prepare it with file_format="tfrecord".'
        )
    if not place.probe(posixpath.join(path, _FEATURES)):
        raise _too_old(place.shown(path), f"has no {_FEATURES}")
    features = Features(_json(place.file(posixpath.join(path, _FEATURES))))

    splits = {each["name"]: each for each in info.get("splits", [])}
    lengths = {}
    for name, described in splits.items():
        lengths[name] = list(map(int, described.get("shardLengths", [])))
        if "numShards" in described and not lengths[name]:
            raise _too_old(place.shown(path), f"does not state the lengths of the shards of {name}")

    sizes = {}  # These are the records in each shard that is needed, by its path.
    rows_by_shard = []
    for name, rows in rows_of_split(split, lengths):
        edges = itertools.pairwise(itertools.accumulate(lengths[name], initial=0))
        for number, (first, end) in enumerate(edges):
            start = max(rows.start, first)
            stop = min(rows.stop, end)
            if start < stop:
                shard_name = _shard_name(info["name"], splits[name], file_format, number)
                shard_path = posixpath.join(path, shard_name)
                sizes[shard_path] = end - first
                rows_by_shard.append((shard_path, start - first, stop - first))

    indexes = cache_folder(cache)
    shards = {}
    for shard_path, file in zip(sizes, listed(place.each(place.file, sizes)), strict=True):
        shards[shard_path] = _shard(file, sizes[shard_path], file_format, indexes)
    parts = [Part(shards[shard_path], start, stop) for shard_path, start, stop in rows_by_shard]
    return Shards(parts, features, always_chunks=True)


def _version_in(place: Place, folder: str) -> str:
    """Return `folder`, or the one below it that describes a dataset, as `config/1.0.0` may."""
    level = [folder]
    for depth in range(3):
        found = [each for each in level if place.probe(posixpath.join(each, _INFO))]
        if len(found) > 1:
            shown = ", ".join(map(place.shown, found[:8]))
            raise ValueError(f"There are {len(found)} datasets or versions. Pass one: {shown}")
        if found:
            return found[0]
        if depth == 0 and place.identify(folder) != FOLDER:
            break
        below = []
        for each in level:
            for entry in sorted(place.entries(each)):
                if entry.is_folder and not is_hidden(entry) and "incomplete" not in entry.name:
                    below.append(entry.path)
        level = below
    raise FileNotFoundError(
        f"{place.shown(folder)} holds no {_INFO}, nor a version that does. Pass the folder of a "
        'dataset that TFDS has prepared, such as "~/tensorflow_datasets/mnist": nothing is '
        f"downloaded. For shards alone, use load_tfrecord. {place.describe(folder)}"
    )


def _json(file: File) -> Any:
    content = file.whole()
    refuse_impostor(content[:64], file.name)
    try:
        return json.loads(content)
    except ValueError as error:
        raise BadFile(f"{file.name} is truncated or damaged ({error}). Copy it again.") from None


def _too_old(folder: str, sign: str) -> ValueError:
    return ValueError(
        f"{folder} {sign}, so an older TFDS wrote it, or the copy is not whole. Prepare it again "
        f'with TFDS 4 or later; or read a split with load_tfrecord("{folder}/*-train.tfrecord*").'
    )


def _shard_name(dataset: str, split: dict[str, Any], file_format: str, number: int) -> str:
    count = len(split["shardLengths"])
    width = max(5, len(str(count)))
    fields = {
        "DATASET": dataset,
        "SPLIT": split["name"],
        "FILEFORMAT": file_format,
        "SHARD_INDEX": f"{number:0{width}}",
        "NUM_SHARDS": f"{count:0{width}}",
        "SHARD_X_OF_Y": f"{number:0{width}}-of-{count:0{width}}",
    }
    template = split.get("filepathTemplate") or _TEMPLATE
    return re.sub(r"\{(\w+)\}", lambda field: fields.get(field[1], field[0]), template)


def _shard(file: File, size: int, file_format: str, cache: Path | None) -> Shard:
    if file_format == "array_record":
        return array_record_shard(file, size)
    if file.is_remote:
        return StreamedShard(file, Frames(), size)
    return PlainShard(file, Frames(), size, cache)
