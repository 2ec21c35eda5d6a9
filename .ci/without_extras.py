"""Run on an installed jaxbatch with no extras: the core works, and what needs an extra names it."""

import importlib.resources

import jax
import numpy as np

import jaxbatch as jb

assert "site-packages" in jb.__file__, jb.__file__
assert (importlib.resources.files(jb) / "py.typed").is_file()

key, data = jax.random.key(0), np.arange(10)
assert jb.scan(lambda total, batch: (total + batch.sum(), None), 0, key, data, 5)[0] == 45
assert sum(batch[mask].sum() for batch, mask in jb.Loader(key, data, 4, remainder="pad")) == 45
try:
    jb.Loader(key, data, 5, progress=True)
except ImportError as error:
    assert "jaxbatch[progress]" in str(error), error
else:
    raise AssertionError("progress=True worked, so tqdm is installed")
