import jax
import numpy as np

import jaxbatch as jb
from tests.helpers import KEY


def draws(sampler, steps, start=0, key=KEY):
    """Return the row numbers of many steps at once, in NumPy."""
    at = jax.vmap(lambda step, s: jb.indices_at(key, s.num_examples, s, step), (0, None))
    return jax.device_get(jax.jit(at)(np.arange(start, start + steps, dtype=np.int32), sampler))
