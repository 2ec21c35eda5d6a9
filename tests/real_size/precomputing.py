"""One of two hosts that precompute features into one folder, and then train on them."""

import json
import sys
import time

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxbatch as jb
from tests import hosts

hosts.join()
embed, calls = jax.jit(lambda x: 2 * x + 1), []


def f(batch):
    calls.append(len(batch))
    time.sleep(0.01)
    return embed(batch)


f(np.zeros(100, np.int32))
multihost_utils.sync_global_devices("ready")
data = jb.precompute(f, np.arange(20_000, dtype=np.int32), sys.argv[3], batch_size=100)
rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
batches = jb.Loader(jax.random.key(0), data, 2000, sharding=rows)
total = sum(int(jax.jit(lambda x: x.sum())(batch)) for batch in batches)
print(json.dumps([sum(calls), total, data[:].tolist() == list(range(1, 40_000, 2))]))
