"""One of two hosts. It prints what it saw, as JSON."""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from tests.hosts import join


def labelled_images(path):
    data, _ = jb.datasets.load_image_folder(path, classes=sorted(os.listdir(path)))
    return jb.Records(data, map=lambda *_: 0)


LOADERS = {
    "same": jb.datasets.load_jsonl,
    "renamed": lambda path: jb.Windows(jb.datasets.load_tokens(path, np.uint8), 1),
    "swapped": lambda path: jb.split(None, jb.datasets.load_jsonl(path), [1, 2])[1],
    "shifted": labelled_images,
}


def image(rng, row):
    return {"row": row, "pixels": rng.integers(255, size=(64, 64, 3), dtype=np.uint8)}


@jax.jit
def long_step(batch):
    start = jnp.full((256, 256), batch["pixels"].mean() / 2**16)
    return jax.lax.fori_loop(0, 3000, lambda _, x: jnp.tanh(x @ x), start).sum()


def local_rows(batch):
    return np.asarray(batch["row"].addressable_shards[0].data).tolist()


def until_error(batches, step):
    count = 0
    try:
        for batch in batches:
            step(batch), (count := count + 1)
    except Exception as error:
        return count, str(error)


def report(key, url, folder, tokens):
    seen, me = {}, jax.process_index()
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("hosts",)), jax.P("hosts"))
    images = jb.Records(range(100_000), map=image)
    batches = jb.Loader(key, images, 256, sharding=rows).stream(12)
    batch, seen["ahead"] = next(batches), []
    for _ in range(3):
        loss = long_step(batch)
        batch, _ = next(batches), next(batches)
        seen["ahead"].append(not loss.is_ready())
        loss.block_until_ready()
    seen["rest"] = len(list(batches))

    total = jax.jit(lambda batch: batch.sum())  # it communicates, between the comparisons
    uneven = jb.Records(range(80), lambda some: np.ones((len(some), 1 + (43 in some))))
    failing = jb.Records(range(80), map=lambda _, row: 1 // (row != 47))
    for name, data, prefetch in [
        ("uneven", uneven, 2),
        ("uneven, not ahead", uneven, 0),
        ("uneven, one ahead", uneven, 2 * me),
        ("failing", failing, 2),
    ]:
        seen[name] = until_error(jb.Loader(None, data, 8, sharding=rows, prefetch=prefetch), total)

    seen["listings"] = {}
    for name, load in LOADERS.items():
        try:
            data = load(f"{folder}/{me}/{name}")
            if name != "renamed":
                jb.Loader(key, data, 2, sharding=rows)
            if name in ("same", "renamed"):
                jb.scan(lambda carry, _: (carry, None), 0, key, data, 2, sharding=rows)
        except ValueError as error:
            seen["listings"][name] = str(error)

    windows = jb.Windows(jb.datasets.load_tokens(f"{tokens}/*.bin", np.int32), 1025, 1024)
    sampler = jb.Chunks(windows, 64, lanes=8, chunk=64)
    with jb.Loader(
        key, {"row": windows}, sampler, sharding=rows, workers=2, processes=True
    ) as loader:
        seen["tokens"] = [[window[0] // 1024 for window in local_rows(batch)] for batch in loader]

    table = jb.datasets.load_parquet(url)
    records = jb.Records(table, map=lambda _, x: {"row": x["row"], "sum": x["x"].sum()})
    for name, data, options in ("arrays", table, {}), ("records", records, {"processes": True}):
        sampler = jb.Chunks(data, 1024, lanes=8)
        with jb.Loader(key, data, sampler, sharding=rows, workers=2, **options) as loader:
            seen[name] = list(map(local_rows, loader))

    # A run of one process was saved. It goes on here, on two, with a second dataset.
    with open(f"{folder}/state.json") as file:
        state = json.load(file)
    halves = jb.split(None, table, [0.5, 0.5])
    sampler = jb.Mixture(
        [jb.Chunks(half, 1024, lanes=4) for half in halves],
        {0: [1, 0], state["step"]: [3, 4]},
    )
    with jb.Loader(key, jb.concat(halves), sampler, sharding=rows) as loader:
        loader.set_state(state)
        seen["joined"] = list(map(local_rows, loader.stream(sampler.num_steps() - loader.step)))
    return seen


if __name__ == "__main__":
    join()
    print(json.dumps(report(jax.random.key(7), *sys.argv[3:])))
