"""Readers for common formats. They read the paths and URLs that you give, and never unpickle.

Every reader that takes `paths` follows these rules.

- A name that exists is taken literally, even with `[` or `{` in it. A list or a brace range gives
  each of its names in turn, even if they repeat or mix splits. One that is missing is an error.
- A folder gives the files with the reader's extension, at any depth, sorted by name. A compression
  or a shard's number may follow the extension. A wildcard gives the files and folders that match.
  Links are followed, but a file that lies beside a link to it comes once.
- Both leave out the files that only accompany data: names that begin with `.`, folders such as
  `_temporary` (but not `_day=1`), `_SUCCESS`, `README`, `LICENSE`, checksums, indexes, `.bak` files
  and metadata in `.json`.
- Both refuse a missing shard, such as `00002-of-00004`, and two sets of shards. Shards count from 0
  or 1, and a wildcard need not have those that it would not match.
- Both refuse `a.jsonl` beside `a.jsonl.gz`, an unfinished file such as `b.jsonl.part`, training
  files beside held-out ones, and a Delta, Iceberg or Hudi table. But `a.tar.gz` cannot be read, so
  it is left out beside `a.tar`.
- A folder is refused if it has data and also files that may be data, such as `part-00001`. Where
  those are all that it has, they are read. Any bytes could be tokens, so `load_tokens` needs a
  wildcard that matches nothing else.

A file that changes after loading is an error at its next read. That goes by the inode, size and
time on a disk, by the size and time on another machine, and by the size and ETag on a server.
Chunks that are in memory already keep their old rows. On the Hugging Face Hub, a branch is turned
into its commit when it is loaded.

These hold for servers.

- Up to 64 requests run at once. s3fs gets as many connections, unless you set that number.
- A request that fails is tried three more times, within about five seconds. A server that answers
  nothing for 90 seconds is a `ConnectionError` too, except during a listing or a `filecache::`
  download, which only the client's own timeouts end. A refusal is a `PermissionError`.
- Status 429 is waited for as long as it asks: up to ten times, and ten minutes each time.
- A server that has no ranges needs `filecache::`. Zarr opens URLs itself, with its own retries.
- A chunk of a `subset` is fetched with the rows between its own, unless it has fewer than one in
  16. Under a lazy `pack`, each document is a request.
"""

from jaxbatch.datasets._idx import load_idx, load_mnist
from jaxbatch.datasets._image_folder import load_image_folder
from jaxbatch.datasets._jsonl import load_jsonl
from jaxbatch.datasets._megatron import load_megatron
from jaxbatch.datasets._movielens import load_movielens
from jaxbatch.datasets._npy import load_npy
from jaxbatch.datasets._parquet import load_parquet
from jaxbatch.datasets._precomputed import load_precomputed
from jaxbatch.datasets._tables import from_arrow
from jaxbatch.datasets._tar import load_tar
from jaxbatch.datasets._tfds import load_tfds
from jaxbatch.datasets._tfrecord import load_tfrecord
from jaxbatch.datasets._tokens import load_tokens

__all__ = [
    "from_arrow",
    "load_idx",
    "load_image_folder",
    "load_jsonl",
    "load_megatron",
    "load_mnist",
    "load_movielens",
    "load_npy",
    "load_parquet",
    "load_precomputed",
    "load_tar",
    "load_tfds",
    "load_tfrecord",
    "load_tokens",
]
