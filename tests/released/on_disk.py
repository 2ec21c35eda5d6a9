"""Orders that depend on how data is stored. Each function takes an empty folder."""

import io
import tarfile
import warnings

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.released.inputs import KEY, lengths, numbers, state_of_version_1

N = 20_000


def zarr(folder, name="x", chunk=128, width=3):
    values = np.arange(N * width, dtype=np.int32).reshape(N, width)
    return pytest.importorskip("zarr").create_array(
        folder / f"{name}.zarr", data=values, chunks=(chunk, width), dimension_names=["time", "x"]
    )


def ragged(folder):
    ends = np.cumsum(numbers(N, 9))
    return jb.Ragged(zarr(folder), [0, *ends[ends < N], N])


def parquet(folder, **options):
    """Its lists are often empty, at the edges of row groups too."""
    library = pytest.importorskip("pyarrow.parquet")
    for i, rows in enumerate(np.split(np.arange(N), [7000])):
        columns = {"row": rows, "ids": [[row] * (row % 4 * 5) for row in rows.tolist()]}
        library.write_table(library.core.pa.table(columns), folder / f"{9 + i}.parquet", 500)
    return jb.datasets.load_parquet(folder, **options)


def xarray(folder):
    library = pytest.importorskip("xarray")
    dataset = library.Dataset({"v": (["time", "x"], zarr(folder)[:])})
    encoding = {"v": {"chunks": (128, 3)}}
    dataset.to_zarr(folder / "v.zarr", encoding=encoding, consolidated=False)
    return library.open_zarr(folder / "v.zarr", chunks=None, consolidated=False)["v"]


def tensorstore(folder):
    zarr(folder)
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/x.zarr"}
    return pytest.importorskip("tensorstore").open(spec).result()


CHUNKED = {
    "Zarr": zarr,
    "two chunkings": lambda f: [zarr(f, "a", 100), zarr(f, "b", 333, 4)],
    "records beside a larger leaf": lambda f: [
        jb.Records({"a": zarr(f, "a", 100), "b": zarr(f, "b", 50)}),
        zarr(f, "c", 333, 4),
    ],
    "a filter": lambda f: jb.subset(zarr(f), numbers(N, 3) > 0),
    "a concat of parts": lambda f: jb.concat(jb.split(None, zarr(f), [0.301, 0.699])[::-1]),
    "a Ragged": ragged,
    "windows": lambda f: jb.Windows(zarr(f), 6, 4),
    "windows of series": lambda f: jb.Windows(ragged(f), 3, 1),
    "windows across series": lambda f: jb.Windows(ragged(f), 17, 16, cross=True),
    "Parquet": parquet,
    "Parquet with longest": lambda f: parquet(f, longest={"ids": 16}),
    "a slice of xarray": lambda f: xarray(f)[37:],
    "a part of a slice of xarray": lambda f: jb.split(None, xarray(f)[37:], [0.1, 0.9])[1],
    "a slice of TensorStore": lambda f: tensorstore(f)[37:],
}


def under_chunks(build):
    def state_and_batches(folder):
        data = build(folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*chunk=")  # advice, which changes no order
            sampler = jb.Chunks(data, 96, lanes=8, remainder="pad")
        state = state_of_version_1(KEY, sampler, 1000)
        loader = jb.Loader(KEY, data, sampler)
        loader.set_state(state)
        return state, jax.device_get(list(loader.stream(3)))

    return state_and_batches


def image_folder(folder):
    names = [f"{kind}/{name}" for kind in ("b", "B", "a1", "a") for name in NAMES]
    for i, name in enumerate(names):
        (path := folder / f"{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes([i]))
    data, _ = jb.datasets.load_image_folder(folder)
    return [content[0] for content in data["image"]], data["label"]


def tars(folder):
    for i, name in enumerate(NAMES):
        (path := folder / f"{name}.tar").parent.mkdir(exist_ok=True)
        with tarfile.open(path, "w") as archive:
            for key in 2, 1:
                member = tarfile.TarInfo(f"{key}.cls")
                member.size = 2
                archive.addfile(member, io.BytesIO(bytes([i, key])))
    return [list(sample["cls"]) for sample in jb.datasets.load_tar(folder)]


def tokens(folder):
    for i, name in enumerate(NAMES):
        (path := folder / f"{name}.bin").parent.mkdir(exist_ok=True)
        np.full(i + 1, i, np.uint16).tofile(path)
    return [jb.datasets.load_tokens(x, np.uint16)[:] for x in (folder, f"{folder}/**/*.bin")]


def lazy_pack(folder):
    offsets = np.cumsum([0, *lengths(5000)])
    np.arange(offsets[-1], dtype=np.int32).tofile(folder / "0.bin")
    column = jb.Ragged(jb.datasets.load_tokens(folder, np.int32), offsets)
    options = {"too_long": "split", "key": KEY, "fill": {"b": -100}, "lazy": True}
    return jb.batch_at(KEY, jb.pack({"a": column, "b": column}, 256, **options), 64, 3)


NAMES = "10", "9", "Z", "a", "a/0", "a-0", "é"
ORDERS = {f"Chunks of {name}": under_chunks(build) for name, build in CHUNKED.items()} | {
    "the files of an image folder": image_folder,
    "the samples of tar shards": tars,
    "token shards": tokens,
    "lazy pack": lazy_pack,
}
