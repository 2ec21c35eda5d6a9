"""Run on an installed jaxbatch with no extras: the core works, and what needs an extra names it."""

import gzip
import importlib.resources
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb

assert "site-packages" in jb.__file__, jb.__file__
assert (importlib.resources.files(jb) / "py.typed").is_file()

key, data = jax.random.key(0), np.arange(10)
assert jb.scan(lambda total, batch: (total + batch.sum(), None), 0, key, data, 5)[0] == 45
assert sum(batch[mask].sum() for batch, mask in jb.Loader(key, data, 4, remainder="pad")) == 45
folder = Path(tempfile.mkdtemp())
(folder / "a.jsonl.gz").write_bytes(gzip.compress(b"1\n2\n"))
assert list(jb.datasets.load_jsonl(f"file://{folder}")) == [1, 2]
for extra, use in {
    "progress": lambda: jb.Loader(key, data, 5, progress=True),
    "processes": lambda: jb.Loader(key, jb.Records(data), 5, processes=True),
    "parquet": lambda: jb.datasets.load_parquet("."),
    "images": lambda: jb.images.decode(b"\x89PNG\r\n\x1a\n" + bytes(16)),
}.items():
    try:
        use()
    except ImportError as error:
        assert f"jaxbatch[{extra}]" in str(error), error
    else:
        raise AssertionError(f"The extra {extra} is installed")
