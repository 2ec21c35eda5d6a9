"""Every kind of source, and every kind of view, over rows that say which row they are.

To add a source, write a function of `(ids, path)` that returns a leaf whose rows are `table(ids)`.
It may write files at `path`. Then give it a name in one of these:

- `IN_MEMORY`, if it holds its values itself;
- `CHUNKED`, if it is stored in chunks, which have to be of `CHUNK` rows;
- `MAPPED`, if it reads through a `LocalFile`;
- `STORED`, for any other that lies in a file.

A source whose rows are dicts puts `table(ids)` under the key "tokens".
"""

import gzip
import threading
import time

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.formats import example, framed, from_text
from tests.helpers import KEY, memmap

WIDTH, CHUNK = 6, 4


def table(ids):
    return (np.asarray(ids)[:, None] * 10 + np.arange(WIDTH)).astype(np.int32)


def ragged(ids, values=lambda flat: flat):
    """Row `i` has from 1 to `WIDTH` values, and is padded to `WIDTH`."""
    lengths = np.asarray(ids) % WIDTH + 1
    flat = table(ids)[np.arange(WIDTH) < lengths[:, None]]
    return jb.Ragged(values(flat), np.cumsum([0, *lengths]), longest=WIDTH)


def ids_of(batch):
    """The rows that a batch of any of the sources holds. It checks all their values."""
    batch = jax.device_get(batch["tokens"] if isinstance(batch, dict) else batch)
    data, mask = batch if isinstance(batch, jb.Masked) else (batch, True)
    ids = data[:, 0] // 10
    if isinstance(batch, jb.Masked):
        assert (mask.sum(1) == ids % WIDTH + 1).all()
    is_repeated = isinstance(batch, jb.Masked) and data[~mask].any()  # as `around` pads
    padding = data.max(1, keepdims=True) if is_repeated else 0
    np.testing.assert_array_equal(data, np.where(mask, table(ids)[:, : data.shape[1]], padding))
    return ids.tolist()


class OneAtATime:
    """Seeks and then reads, as a file does. It counts the times that two threads were inside."""

    def __init__(self, array):
        self.array, self.inside, self.collisions = array, set(), 0

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        self.inside.add(threading.get_ident())
        time.sleep(1e-4)
        self.collisions += len(self.inside) > 1
        self.inside.discard(threading.get_ident())
        return self.array[index]


class Handle(OneAtATime):
    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)


class Logged(Handle):
    """It adds each index that it is asked for to a list."""

    def __init__(self, array, asked):
        super().__init__(array)
        self.asked = asked

    def __getitem__(self, index):
        self.asked.append(index)
        return self.array[index]


def hdf5(array, path, **options):
    h5py = pytest.importorskip("h5py")
    chunks = (CHUNK, *array.shape[1:])
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file.create_dataset("x", data=array, chunks=chunks, maxshape=(None, *chunks[1:]), **options)
    return h5py.File(path.with_suffix(".h5"))["x"]


def zarr(array, path, **options):
    options = {"chunks": (CHUNK, *array.shape[1:])} | options
    return pytest.importorskip("zarr").create_array(
        path.with_suffix(".zarr"), data=array, **options
    )


def netcdf(array, path):
    library = pytest.importorskip("netCDF4")
    with library.Dataset(path.with_suffix(".nc"), "w") as file:
        axes = [file.createDimension(f"axis{i}", size) for i, size in enumerate(array.shape)]
        chunks = (min(CHUNK, len(array)), *array.shape[1:])
        file.createVariable("x", array.dtype, axes, chunksizes=chunks)[:] = array
    return library.Dataset(path.with_suffix(".nc"))["x"]


def xarray(array, path):
    netcdf(array, path).group().close()
    opened = pytest.importorskip("xarray").open_dataarray(path.with_suffix(".nc"))
    return opened.assign_coords(axis0=np.arange(len(array))[::-1])


def tensorstore(array, path):
    zarr(np.concatenate([array[:1]] * CHUNK + [array]), path)
    spec = {"driver": "zarr3", "kvstore": f"file://{path.with_suffix('.zarr')}"}
    return pytest.importorskip("tensorstore").open(spec).result()[CHUNK:]


def dask(array, path):
    return pytest.importorskip("dask.array").from_zarr(zarr(array, path))


def parquet(values, path, rows=CHUNK, **options):
    library = pytest.importorskip("pyarrow.parquet")
    library.write_table(library.core.pa.table({"x": values}), path.with_suffix(".pq"), rows)
    return jb.datasets.load_parquet(path.with_suffix(".pq"), **options)["x"]


def arrow(array):
    library = pytest.importorskip("pyarrow")
    return library.FixedSizeListArray.from_arrays(array.ravel(), WIDTH)


def hugging_face(values, path):
    library = pytest.importorskip("datasets")
    library.Dataset.from_dict({"x": values[::-1]}).save_to_disk(path)
    dataset = library.load_from_disk(path).select(range(len(values))[::-1], keep_in_memory=True)
    return jb.datasets.from_arrow(dataset)["x"]


def shards(flat, path):
    path.mkdir()
    for i, piece in enumerate(np.array_split(flat, 2)):
        piece.tofile(path / f"{i}.bin")
    return jb.datasets.load_tokens(path, flat.dtype)


def jsonl(ids, path, opener=open):
    """A file for each chunk."""
    path.mkdir()
    for first in range(0, len(ids), CHUNK):
        with opener(path / f"{first:03}.jsonl", "wt") as file:
            file.writelines(f"{row}\n" for row in table(ids[first : first + CHUNK]).tolist())
    return jb.datasets.load_jsonl(path)


def tfrecord(ids, path):
    pytest.importorskip("google_crc32c")
    path.write_bytes(b"".join(framed(example(tokens=row)) for row in table(ids)))
    return jb.datasets.load_tfrecord(path)


def lazy_pack(ids, path):
    flat = mapped(table(ids).ravel(), path)
    return jb.pack(jb.Ragged(flat, np.arange(0, len(flat) + 1, WIDTH)), WIDTH, lazy=True)["tokens"]


def stencil(ids, values=lambda flat: flat):
    """Each row is a series, in which only one anchor fits."""
    flat, labels = values(table(ids).ravel()), np.repeat(np.arange(len(ids)), WIDTH)
    return jb.around({"x": flat}, {"x": range(-2, WIDTH - 2)}, groups=labels)["x"]


def stencil_with_mask(ids, place=lambda data: data):
    """The offsets reach past the end of each series, which has as many steps as `ragged` gives."""
    series = ragged(ids)
    labels = np.repeat(np.arange(len(ids)), series.lengths)
    steps = jb.around(
        place({"x": series.values}), {"x": range(WIDTH)}, groups=labels, edges="repeat"
    )
    return jb.subset(steps["x"], series.offsets[:-1])


def budgets(ids, path):
    """Each row is full with `WIDTH` examples, whose labels it holds."""
    labels = table(ids).ravel()
    nodes = jb.Ragged(np.zeros(len(labels)), np.arange(len(labels) + 1))
    return jb.pack({"nodes": nodes, "label": labels}, {"nodes": WIDTH}, lazy=True)["label"].data


def mapped(array, path):
    return memmap(path.parent, array, path.name)


def shuffled_labels(values):
    return pytest.importorskip("pandas").Series(list(values), index=np.arange(len(values))[::-1])


def uneven(ids):
    return [row[: i % WIDTH + 1] for i, row in zip(ids, table(ids), strict=True)]


# Each takes the rows' ids and a path without a suffix.
IN_MEMORY = {
    "array": lambda ids, path: table(ids),
    "device": lambda ids, path: jax.device_put(table(ids)),
    "frame": lambda ids, path: pytest.importorskip("pandas").DataFrame(table(ids), index=ids[::-1]),
    "handle": lambda ids, path: Handle(table(ids)),
    "records": lambda ids, path: jb.Records(OneAtATime(table(ids))),
    "records of a series": lambda ids, path: jb.Records(shuffled_labels(table(ids))),
    "records, uneven": lambda ids, path: jb.Records(uneven(ids), longest=WIDTH),
    "sparse": lambda ids, path: pytest.importorskip("scipy.sparse").csc_array(table(ids)),
    "arrow": lambda ids, path: pytest.importorskip("pyarrow").chunked_array(
        [arrow(table(ids[:1])), arrow(table(ids[1:]))]
    ),
    "polars": lambda ids, path: pytest.importorskip("polars").Series(table(ids)),
    "truncated": lambda ids, path: jb.Windows(
        jb.Ragged.from_list(np.tile(table(ids), 2)).truncate(WIDTH), WIDTH
    ),
    "ragged": lambda ids, path: ragged(ids),
    "ragged on a device": lambda ids, path: jax.device_put(ragged(ids)),
    "windows": lambda ids, path: jb.Windows(table(ids).ravel(), WIDTH),
    "windows on a device": lambda ids, path: jax.device_put(jb.Windows(table(ids).ravel(), WIDTH)),
    "windows of series": lambda ids, path: jb.Windows(jb.Ragged.from_list(table(ids)), WIDTH, 1),
    "windows of series on a device": lambda ids, path: jb.Windows(
        jax.device_put(jb.Ragged.from_list(table(ids))), WIDTH, 1
    ),
    "lazy pack to budgets": budgets,
    "around": lambda ids, path: stencil(ids),
    "around on a device": lambda ids, path: jax.device_put(stencil(ids)),
    "around records": lambda ids, path: stencil(ids, lambda flat: jb.Records(flat.tolist())),
    "around, masked": lambda ids, path: stencil_with_mask(ids),
    "around, masked, on a device": lambda ids, path: stencil_with_mask(ids, jax.device_put),
    "windows across series": lambda ids, path: jb.Windows(
        jb.Ragged.from_list(table(ids)), WIDTH, cross=True
    ),
}
MAPPED = {
    "map": lambda ids, path: mapped(table(ids), path),
    "strided map": lambda ids, path: mapped(np.asfortranarray(table(ids), ">i4"), path),
    "ragged map": lambda ids, path: ragged(ids, lambda flat: mapped(flat, path)),
    "windows of a map": lambda ids, path: jb.Windows(mapped(table(ids).ravel(), path), WIDTH),
    "lazy pack": lazy_pack,
    "around a map": lambda ids, path: stencil(ids, lambda flat: mapped(flat, path)),
    "token shards": lambda ids, path: jb.Windows(shards(table(ids).ravel(), path), WIDTH),
    "precomputed": lambda ids, path: jb.precompute(None, table(ids), path),
    "precomputed text": lambda ids, path: jb.Records(
        jb.precompute(str, table(ids).tolist(), path), map=from_text
    ),
    "JSONL": jsonl,
    "TFRecord": tfrecord,
    "records of a map": lambda ids, path: jb.Records({"tokens": mapped(table(ids), path)}),
}
CHUNKED = {
    store.__name__: lambda ids, path, store=store: store(table(ids), path)
    for store in (hdf5, zarr, netcdf, xarray, tensorstore, dask)
} | {
    "parquet": lambda ids, path: parquet(arrow(table(ids)), path),
    "parquet lists, not counted": lambda ids, path: parquet(
        uneven(ids), path, longest={"x": WIDTH}
    ),
    "gzipped JSONL": lambda ids, path: jsonl(ids, path, gzip.open),
    "records of HDF5": lambda ids, path: jb.Records(hdf5(table(ids), path)),
}
STORED = (
    MAPPED
    | CHUNKED
    | {
        "parquet lists": lambda ids, path: parquet(uneven(ids), path),
        "hugging face": lambda ids, path: hugging_face(uneven(ids), path),
        "ragged HDF5": lambda ids, path: ragged(ids, lambda flat: hdf5(flat, path)),
        "around Zarr": lambda ids, path: stencil(ids, lambda flat: zarr(flat, path)),
        "windows of Zarr": lambda ids, path: jb.Windows(zarr(table(ids).ravel(), path), WIDTH),
    }
)
SOURCES = IN_MEMORY | STORED


def shuffled_part(n, size):
    return jb.split(KEY, np.arange(n), [n - size, size])[1]


# Each takes a function from ids to a source, and gives the view and the ids that it should have.
VIEWS = {
    "whole": lambda make: (make(np.arange(24)), np.arange(24)),
    "split": lambda make: (jb.split(KEY, make(np.arange(36)), [12, 24])[1], shuffled_part(36, 24)),
    "consecutive": lambda make: (
        jb.split(None, make(np.arange(36)), [6, 24, 6])[1],
        np.arange(6, 30),
    ),
    "concat": lambda make: (jb.concat(map(make, np.split(np.arange(24), [9, 10]))), np.arange(24)),
    "subset": lambda make: (
        jb.subset(make(np.arange(9)), np.arange(24) * 5 % 9),
        np.arange(24) * 5 % 9,
    ),
    "filter": lambda make: (
        jb.subset(make(np.arange(36)), np.arange(36) % 3 > 0),
        np.flatnonzero(np.arange(36) % 3),
    ),
    "nested": lambda make: (
        jb.concat(
            [
                jb.split(KEY, jb.concat([make(np.arange(7)), make(np.arange(7, 20))]), [4, 16])[1],
                jb.split(None, make(np.arange(20, 30)), [2, 8])[1],
            ]
        ),
        np.r_[shuffled_part(20, 16), 22:30],
    ),
}
