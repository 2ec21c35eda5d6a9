"""Datasets as TFDS has prepared them: shards, and JSON files that describe those."""

import itertools
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from jaxbatch._files.file import FOLDER, File
from jaxbatch._files.filesystems import place_of
from jaxbatch._files.find import listed, opened
from jaxbatch._files.paths import PathLike, cache_folder, one_path
from jaxbatch._files.places import Place
from jaxbatch._files.shard import PlainShard, Shard, StreamedShard
from jaxbatch._sources.shards import Part, Shards
from jaxbatch.datasets._array_record import array_record_shard
from jaxbatch.datasets._files import refuse_impostor
from jaxbatch.datasets._tfds_features import Features
from jaxbatch.datasets._tfrecord import Frames

_INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_BOUND = r"(?:(-?[\d_]*\.?\d+)(%|shard)?)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:?){_BOUND}\])?")


def load_tfds(
    folder: PathLike, split: str = "train", *, cache: PathLike | None = None, filesystem: Any = None
) -> Shards:
    """A split of a dataset that TFDS has prepared, as records by position, in its shards' order.

    A record is what `tfds.as_numpy` gives, except that images stay encoded, `Text` is `str`, and a
    nested `Dataset` is a dict of columns. On a disk it allows a full shuffle, and each shard is
    also a chunk, for `Chunks`. It needs the `tfds` extra, and neither TensorFlow nor TFDS.

    The frames of a `Video` stay encoded too, and an image of floats is
    `images.decode(x, channels=4).view(np.float32)`. Bytes of `Text` that are not UTF-8 are kept, by
    `surrogateescape`. A `RaggedTensor` comes as a list. A feature class of the dataset's own, lazy
    `Audio`, and `Text` with an encoder are errors; `load_tfrecord` gives what they store.

    Args:
        folder: The path or URL of a folder that holds `dataset_info.json`, or one version that
            does, such as `~/tensorflow_datasets/mnist`. Its files are TFRecord or ArrayRecord.
        split: As TFDS spells it: `"train"`, `"train[:90%]"`, `"train[100:]+test"` or `"all"`.
        cache: A folder for the indexes of TFRecord shards on a disk. Otherwise a shard is indexed
            when it is first read.
        filesystem: A file system of fsspec or pyarrow.
    """
    path = one_path("folder", folder, "Load each dataset by itself, and join them with concat")
    place, path = place_of(path, filesystem)
    path = _version_in(place, path.rstrip("/") or path)
    info = _json(opened(place, posixpath.join(path, _INFO)))
    features = Features(_json(opened(place, posixpath.join(path, "features.json"))))
    if (kind := info.get("fileFormat", "tfrecord")) not in ("tfrecord", "array_record"):
        raise ValueError(
            f"{place.shown(path)} has its shards in {kind}, but load_tfds reads TFRecord and "
            'ArrayRecord. Prepare it with file_format="tfrecord".'
        )
    splits = {each["name"]: each for each in info.get("splits", [])}
    lengths = {name: list(map(int, x.get("shardLengths", []))) for name, x in splits.items()}
    if old := [name for name, x in splits.items() if "numShards" in x and not lengths[name]]:
        raise ValueError(
            f"{place.shown(path)} does not state the lengths of the shards of {old[0]}. "
            "Prepare it again with a newer TFDS, or read its shards with load_tfrecord."
        )

    wanted = []  # each shard's path and length, and the rows to take of it
    for name, start, stop in _ranges(split, lengths):
        edges = itertools.pairwise(itertools.accumulate(lengths[name], initial=0))
        for number, (first, end) in enumerate(edges):
            if max(start, first) < min(stop, end):
                file_name = _shard_name(info["name"], splits[name], kind, number)
                rows = max(start, first) - first, min(stop, end) - first
                wanted.append((posixpath.join(path, file_name), end - first, rows))
    sizes = {shard_path: size for shard_path, size, _ in wanted}
    files = listed(place.each(lambda shard_path: opened(place, shard_path), sizes))
    indexes = cache_folder(cache)
    shards = {
        x: _shard(file, sizes[x], kind, indexes) for x, file in zip(sizes, files, strict=True)
    }
    return Shards([Part(shards[x], *rows) for x, _, rows in wanted], features, always_chunks=True)


def _version_in(place: Place, folder: str) -> str:
    """`folder`, or the one below it that describes a dataset, as `config/1.0.0` may."""
    level = [folder]
    for _ in range(3):
        if found := [x for x in level if place.identify(posixpath.join(x, _INFO))]:
            if len(found) > 1:
                shown = ", ".join(map(place.shown, found[:8]))
                raise ValueError(f"There are {len(found)} datasets or versions. Pass one: {shown}")
            return found[0]
        if level == [folder] and place.identify(folder) != FOLDER:
            break
        below = (entry for x in level for entry in sorted(place.entries(x)) if entry.is_folder)
        level = [x.path for x in below if x.name[0] != "." and "incomplete" not in x.name]
    raise FileNotFoundError(
        f"{place.shown(folder)} holds no {_INFO}, nor a version that does. Pass the folder of a "
        'dataset that TFDS has prepared, such as "~/tensorflow_datasets/mnist": nothing is '
        f"downloaded. For shards alone, use load_tfrecord. {place.describe(folder)}"
    )


def _json(file: File) -> Any:
    refuse_impostor((content := file.whole())[:64], file.name)
    try:
        return json.loads(content)
    except ValueError as error:
        raise ValueError(f"{file.name} is truncated or damaged ({error}). Copy it again.") from None


def _ranges(split: str, lengths: dict[str, list[int]]) -> list[tuple[str, int, int]]:
    """The name of each split that is asked for, and which of its rows."""
    if not isinstance(split, str):
        raise TypeError(f"split must be one string, got {split!r}. Load each split by itself.")
    ranges = []
    for term in map(str.strip, split.split("+")):
        if term == "all":
            ranges += [(name, 0, sum(lengths[name])) for name in lengths]
            continue
        parsed = _SLICE.fullmatch(term)
        name, start, unit, colon, stop, other_unit = parsed.groups() if parsed else [None] * 6
        if parsed and name not in lengths:
            raise ValueError(f"There is no split {name!r}. The splits are {list(lengths)}.")
        unit, is_one_shard = unit or other_unit, colon == "" and unit == "shard" and not stop
        is_whole = all(unit == "%" or "." not in (bound or "") for bound in (start, stop))
        is_slice = colon is None or is_one_shard or (colon and (start or stop))
        if not (name and is_slice and is_whole and other_unit in (None, unit)):
            raise ValueError(
                f"split has {term!r}, which is not as TFDS spells a split. Pass one such as "
                '"train", "train[:90%]", "train[100:200]", "train[2shard]" or "train+test".'
            )
        if is_one_shard:
            stop = str(int(start or 0) + 1) if start != "-1" else None
        total = sum(lengths[name])
        first = _row(start, unit, lengths[name]) if start else 0
        end = _row(stop, unit, lengths[name]) if stop else total
        if max(abs(first), abs(end)) > total:
            raise ValueError(f"split has {term!r}, but {name} has only {total:,} records.")
        ranges.append((name, first + total * (first < 0), end + total * (end < 0)))
    return ranges


def _row(bound: str, unit: str | None, lengths: list[int]) -> int:
    """A percentage goes to the nearest row, and a tie to the even one, as in TFDS."""
    if unit == "%":
        return round(float(bound) * sum(lengths) / 100)
    return sum(lengths[: int(bound)]) if unit == "shard" else int(bound)


def _shard_name(dataset: str, split: dict[str, Any], kind: str, number: int) -> str:
    count = len(split["shardLengths"])
    index, total = (str(n).zfill(max(5, len(str(count)))) for n in (number, count))
    fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": kind}
    fields |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    template = split.get("filepathTemplate") or _TEMPLATE
    return re.sub(r"\{(\w+)\}", lambda field: fields.get(field[1], field[0]), template)


def _shard(file: File, size: int, kind: str, cache: Path | None) -> Shard:
    if kind == "array_record":
        return array_record_shard(file, size)
    if file.is_remote:
        return StreamedShard(file, Frames(), size)
    return PlainShard(file, Frames(), size, cache)
