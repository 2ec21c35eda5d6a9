"""WebDataset shards, indexed once and then read in any order."""

import array
import hashlib
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import locate, offsets_of
from jaxbatch._files.local import LocalFile
from jaxbatch._running.threads import wait_for
from jaxbatch.datasets._files import PathLike, first_bytes
from jaxbatch.datasets._paths import Paths, expand

_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}
_INDEX_VERSION = 1


def load_tar(paths: Paths, *, cache: PathLike | None = None) -> "Shards":
    """The samples of WebDataset shards, as a map-style dataset for `Records`.

    A sample is `{"__key__": str, suffix: bytes}`: the consecutive files of one shard whose names
    agree up to the first dot of their base name. Several threads may read at once.

    Args:
        paths: A file, a folder, a glob or a list of those. A list keeps its order, and the others
            are sorted by name. The archives must not be compressed.
        cache: A folder for the indexes, which otherwise take a pass over the headers on every
            call. An index is rebuilt if its shard has changed, or if it is damaged.
    """
    names = expand(paths, (".tar", ".tgz", ".tar.gz"))
    folder = None if cache is None else Path(cache).expanduser()
    indexes = [_scan(name) if folder is None else _cached(name, folder) for name in names]
    return Shards([LocalFile(name) for name in names], indexes)


class _Index(NamedTuple):
    """Sample `i` of a shard is its members `firsts[i]:firsts[i + 1]`."""

    firsts: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    name_offsets: np.ndarray
    names: np.ndarray


class Shards:
    def __init__(self, files: list[LocalFile], indexes: list[_Index]) -> None:
        self._files, self._indexes = files, indexes
        self._edges = offsets_of([len(index.firsts) - 1 for index in indexes])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[dict[str, Any]]:
        numbers = np.array([range(len(self))[row] for row in rows], np.int64)
        shards = locate(self._edges, numbers)
        reads, pending, within = [], [], numbers - self._edges[shards]
        for shard, row in zip(shards.tolist(), within.tolist(), strict=True):
            index = self._indexes[shard]
            members = range(*index.firsts[row : row + 2].tolist())
            start, last = int(index.starts[members[0]]), members[-1]
            size = int(index.starts[last] + index.sizes[last]) - start
            content = np.empty(size, np.uint8).data
            pending += self._files[shard].read([(start, size, 0)], content)
            reads.append((index, members, start, content))
        wait_for(pending)
        return [_sample(*read) for read in reads]

    def __repr__(self) -> str:
        return f"<{len(self)} samples in {len(self._files)} tar shards>"


def _sample(index: _Index, members: range, start: int, content: memoryview) -> dict[str, Any]:
    sample: dict[str, Any] = {}
    for i in members:
        name = index.names[index.name_offsets[i] : index.name_offsets[i + 1]].tobytes()
        sample["__key__"], suffix = _key_and_suffix(name.decode(errors="surrogateescape"))
        sample[suffix] = content[index.starts[i] - start :][: index.sizes[i]].tobytes()
    return sample


def _key_and_suffix(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower() if stem else ""


def _scan(path: str) -> _Index:
    head = first_bytes(Path(path))
    if tool := next((tool for magic, tool in _COMPRESSED.items() if head.startswith(magic)), None):
        raise ValueError(
            f"{path} is compressed, so it cannot be read by offset. Unpack it with {tool}, to a "
            "plain .tar."
        )
    firsts, starts, sizes, ends = (array.array("q") for _ in range(4))
    names, key, suffixes = bytearray(), None, set[str]()
    try:
        with tarfile.open(path, "r:", encoding="utf-8") as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                new_key, suffix = _key_and_suffix(member.name)
                if not (member.isreg() and suffix):
                    continue
                if new_key != key:
                    key, suffixes = new_key, set()
                    firsts.append(len(starts))
                if suffix in suffixes or member.issparse():
                    problem = "twice in one sample" if suffix in suffixes else "as a sparse file"
                    raise ValueError(
                        f"{path} holds {member.name} {problem}. Write the shard again without that."
                    )
                suffixes.add(suffix)
                names += member.name.encode(errors="surrogateescape")
                starts.append(member.offset_data)
                sizes.append(member.size)
                ends.append(len(names))
            # `tarfile` takes a header that is missing or damaged for the end.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no end marker at byte {archive.offset:,}")
    except tarfile.TarError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a tar archive ({error}). Copy it again."
        ) from error
    firsts.append(len(starts))
    ends.insert(0, 0)
    return _Index._make(map(np.array, (firsts, starts, sizes, ends, names)))


def _cached(path: str, folder: Path) -> _Index:
    status = os.stat(path)
    stamp = np.array([_INDEX_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    saved = folder / f"{Path(path).name}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.npz"
    try:
        with saved.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            if np.array_equal(arrays["stamp"], stamp):
                return _Index(*(arrays[name] for name in _Index._fields))
    except Exception:  # missing, or damaged in any of the ways that a zip's checksums reveal
        pass
    index = _scan(path)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:  # hosts may race
        np.savez(file, stamp=stamp, **index._asdict())
    os.chmod(file.name, 0o644)
    os.replace(file.name, saved)
    return index
