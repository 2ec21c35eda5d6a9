"""A small corpus for each reader, and the states that releases saved over them.

`python -m tests.released.corpora` adds the states of the installed format version to
`file_states.json`, and changes nothing that is there. Those of version 1 are from b99dcd3.
"""

import json
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np

import jaxbatch as jb
from jaxbatch import datasets
from tests.files.test_contract import READERS
from tests.released.inputs import KEY

FILE = Path(__file__).with_name("file_states.json")
SHARDS = {"a": range(8), "b/é": range(8, 20)}
NAMES = [*READERS, "images", "megatron", "tfds"]


def write(reader, folder):
    """Write 20 rows, and return the files."""
    if reader == "tfds":
        shutil.copytree(FILE.parents[1] / "datasets/tfds/tfrecord/numbers", folder)
        return sorted(folder.glob("*/*-train.*"))
    if reader == "images":
        contents = {f"{'ab'[row > 7]}/{row:02}.png": bytes([row] * (row + 1)) for row in range(20)}
    elif reader == "megatron":
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 1, 20, 21)
        tables = struct.pack("<20i41q", *[1] * 20, *range(20), *range(21))
        contents = {"a.bin": bytes(range(20)), "a.idx": header + tables}
    else:
        suffix, content, _ = READERS[reader]
        contents = {name + suffix: content(list(rows)) for name, rows in SHARDS.items()}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [folder / name for name in contents]


def load(reader, folder):
    """Return data in which a row is its own number."""
    if reader == "tfds":
        return jb.Records(datasets.load_tfds(folder, "train[:20]"), map=lambda _, x: x["id"])
    if reader == "images":
        return jb.Records(datasets.load_image_folder(folder)[0], map=lambda _, x: x["image"][0])
    if reader == "megatron":
        return jb.Records(datasets.load_megatron(min(folder.iterdir())), map=lambda _, x: x[0])
    return READERS[reader][2](folder)


def rows_of(loader, steps=3):
    return np.concatenate(list(loader.stream(steps))).tolist()


def main():
    stored = json.loads(FILE.read_text()) if FILE.exists() else {}
    for reader in NAMES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "corpus")
            write(reader, folder)
            loader = jb.Loader(KEY, load(reader, folder), 4, start=7)
            state = loader.get_state()
            # The sizes of these files depend on the library that writes them.
            if state["version"] == 1 or reader not in ("parquet", "jsonl.gz"):
                entry = {"state": state, "rows": rows_of(loader)}
                stored.setdefault(f"{reader}, version {state['version']}", entry)
    lines = [f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
