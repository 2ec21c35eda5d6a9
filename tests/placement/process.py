"""One of two processes with two devices each. It prints what it saw, as JSON."""

import contextlib
import io
import json
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from tests.hosts import join


def add_key(key, row):
    return {"row": row, "key": jax.random.key_data(key)}


def sequences():
    return jb.Ragged.from_list([np.full(i % 5, i) for i in range(18)])


def drawn_records():
    """Of uneven length, with random draws, and with a record that fails."""

    def draw(rng, i):
        return [12 // (i - 5), *rng.integers(99, size=i % 3).tolist()]

    warnings.filterwarnings("ignore", ".*record 5")
    return jb.Records(range(8), map=draw, longest=3, errors="mask")


def report(key):
    seen, me = {}, jax.process_index()
    rows = np.arange(9, dtype=np.int32)
    options = {"remainder": "pad", "transform": add_key}
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    both = jax.NamedSharding(mesh, jax.P(("data", "model")))
    auto = jax.NamedSharding(jax.sharding.Mesh(mesh.devices.T, ("a", "b")), jax.P(("a", "b")))

    def whole(tree):
        def gather(x):
            everywhere = jax.NamedSharding(x.sharding.mesh, jax.P())
            return np.asarray(jax.jit(lambda x: x, out_shardings=everywhere)(x)).tolist()

        return [gather(x) for x in jax.tree.leaves(tree)]

    places = {"host": rows, "local": jax.device_put(rows), "rows": jb.shard_data(rows, both)}
    for name, data in places.items():
        loader = jb.Loader(key, data, 4, sharding=both, **options)
        seen[name] = [whole(batch) for batch in loader]
        _, scanned = jb.scan(lambda c, b: (c, b), 0, key, data, 4, sharding=both, **options)
        seen[f"scan-{name}"] = [list(step) for step in zip(*whole(scanned), strict=True)]
    seen["state"] = loader.get_state()
    seen["interleaved"] = [whole(b) for b in jb.Loader(key, rows, 4, sharding=auto, **options)]
    seen["batch_at"] = [
        whole(jb.batch_at(key, rows, 4, s, sharding=both, **options)) for s in range(3)
    ]
    seen["shard"] = whole(jb.shard(rows[:8], both))

    reads = []
    records = jb.Records(range(8), lambda batch: reads.append(batch) or np.array(batch))
    list(jb.Loader(key, records, 4, sharding=jax.NamedSharding(mesh, jax.P("data"))))
    seen["reads"] = reads

    total = jax.pmap(lambda b: jax.lax.psum(b.data["row"].sum(where=b.mask), "i"), "i")
    for name, layout in ("pmap", jb.PerDevice()), ("pmap-local", jb.PerDevice(jax.local_devices())):
        batches = list(jb.Loader(key, rows, 4, sharding=layout, **options))
        seen[name] = [[x.tolist() for x in jax.tree.leaves(jb.unshard(b))] for b in batches]
        seen[f"{name}-sum"] = sum(int(total(b).addressable_shards[0].data.sum()) for b in batches)
    seen["input-iter"] = next(jb.create_input_iter(None, {"image": rows}, 4))["image"].tolist()

    own = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("data",)), jax.P("data"))
    eight = rows[:8]
    scanned = jb.scan(lambda c, b: (c, b), 0, None, eight, 4, sharding=own)[1]
    negated = jb.Loader(None, eight, 4, sharding=own, transform=lambda _, row: -row)
    seen["own-mesh"] = {
        "loader": [batch.tolist() for batch in jb.Loader(None, eight, 4, sharding=own)],
        "transform": [(-batch).tolist() for batch in negated],
        "scan": scanned.tolist(),
        "batch_at": [jb.batch_at(None, eight, 4, step, sharding=own).tolist() for step in range(2)],
    }

    ragged = sequences()
    buckets = jb.Buckets(ragged.lengths, max_tokens=16, boundaries=2, multiple_of=4)
    seen["buckets"] = [whole(batch) for batch in jb.Loader(key, ragged, buckets, sharding=both)]

    seen["errors"] = []
    for arguments in (jax.random.key(me), rows, 4), (key, rows[me:], 4), (key, rows, 4 + 4 * me):
        for sharding in both, jb.PerDevice():
            try:
                jb.Loader(*arguments, sharding=sharding)
            except ValueError as error:
                seen["errors"].append(str(error))

    def refused(call):
        try:
            call()
        except ValueError as error:
            return str(error)

    second = jax.sharding.Mesh(mesh.devices.ravel()[::-1], ("a",))  # it begins on process 1
    with contextlib.redirect_stderr(io.StringIO()) as bar:
        lead = jax.NamedSharding(second, jax.P("a"))
        jb.scan(
            lambda c, b: (c, None),
            None,
            key,
            jb.shard_data(rows, lead),
            4,
            sharding=lead,
            progress=True,
        )
        jax.effects_barrier()
    seen["bar"] = bar.getvalue()
    data = jb.datasets.load_parquet(sys.argv[3], longest={"lists": 20, "unused": 20})
    laned = jb.Loader(key, data, jb.Chunks(data, 244, lanes=8, remainder="pad"), sharding=both)
    batches = list(laned)
    seen["lanes"] = [whole(batch.data["row"])[0] for batch in batches[:: len(batches) // 4]]
    staged = jb.Mixture([5, 4], {0: [1, 0], 2: [1, 1]}, {0: 4, 1: 8}, shuffle=True)
    seen["stages"] = [
        whole(batch) for batch in jb.Loader(key, rows, staged, sharding=both).stream(4)
    ]
    seen["start"] = refused(lambda: jb.Loader(key, rows, 4, sharding=both, start=me))
    uneven = {"x": jb.Records(range(8), lambda batch: np.ones((len(batch), max(batch))))}
    seen["shares"] = [
        refused(lambda: list(jb.Loader(None, uneven, 4, sharding=both))),
        refused(lambda: list(jb.Loader(None, uneven, 4, sharding=jb.PerDevice()))),
        refused(lambda: jb.Loader(None, uneven, 4, sharding=both).peek()),
        refused(lambda: jb.batch_at(None, uneven, 4, 0, sharding=both)),
        refused(lambda: jb.scan(lambda c, b: (c, None), 0, None, uneven, 4, sharding=both)),
    ]
    seen["mapped"] = [whole(batch) for batch in jb.Loader(key, drawn_records(), 4, sharding=both)]
    seen["disagreements"] = disagreements(key, both, refused)
    seen["staying"] = staying(key, both)
    seen["own shares"] = own_shares(key, both)
    seen["own errors"] = [
        refused(lambda: jb.Loader(key, rows, 3, sharding="process")),
        refused(lambda: jb.Loader(jax.random.key(me), rows, 4, sharding="process")),
        refused(lambda: list(jb.Loader(None, uneven, 4, sharding="process"))),
    ]

    # The same as an accelerator is fed: packed, and sent ahead by threads.
    with mock.patch("jaxbatch._feed.tuning.step_runs_on_cpu", lambda _: False):
        for name, sharding in ("sent", both), ("sent interleaved", auto):
            loader = jb.Loader(key, table(), 8, sharding=sharding, remainder="pad")
            seen[name] = [whole(batch) for batch in loader]
        loader = jb.Loader(key, drawn_records(), 4, sharding=both)
        seen["sent records"] = [whole(batch) for batch in loader]
        placed = jb.prefetch_to_device([rows[:8], jb.shard(rows[:8], both)], sharding=both)
        seen["prefetched"] = [whole(batch) for batch in placed]
    return seen


def closing_over_weights(key, sharding):
    def f(total, batch):
        return total + batch.sum() * jnp.sum(weights), None

    rows = np.arange(16, dtype=np.int32)
    places = [np.asarray, jnp.asarray, lambda x: jb.shard(x, sharding)]
    for value, place in enumerate(places):
        weights = place(np.full(8, value, np.int32))
        total, _ = jb.scan(f, np.int32(0), key, rows, 4, sharding=sharding)
        assert total == 120 * 8 * value


def disagreements(key, sharding, refused):
    """The error of each call of `scan` or a pure function, or `None` where the hosts agree."""
    me, rows = jax.process_index(), np.arange(16, dtype=np.int32)
    folded, spread = jax.random.fold_in(key, me), jb.shard_data(rows, sharding)

    def scan(key, data, size=4, sharding=sharding, **options):
        return jb.scan(lambda c, b: (c, b), 0, key, data, size, sharding=sharding, **options)

    def jitted(function, *arguments):
        with jax.set_mesh(sharding.mesh):
            return jax.jit(function)(spread, *arguments)

    def batch_at(key, data, step):
        return jb.batch_at(key, data, 4, step, sharding=sharding)

    calls = {
        "key: streamed": lambda: scan(folded, rows),
        "key: resident": lambda: scan(folded, spread),
        "key: where the data is": lambda: scan(folded, spread, sharding=None),
        "key: per device": lambda: scan(folded, rows, sharding=jb.PerDevice()),
        "key: scan under jit": lambda: jitted(lambda data: scan(folded, data)),
        "size: scan": lambda: scan(key, rows[me:], steps=2),
        "sampler: scan": lambda: scan(key, rows, 4 + 4 * me, steps=2),
        "start: scan": lambda: scan(key, spread, epoch=me),
        "steps: scan": lambda: scan(key, spread, epochs=1 + me),
        "key: batch_at": lambda: batch_at(folded, rows, 0),
        "key: batch_at where the data is": lambda: jb.batch_at(folded, spread, 4, 0),
        "key: batch_at under jit": lambda: jitted(lambda *given: batch_at(folded, *given), 0),
        "key: epoch_batches": lambda: jb.epoch_batches(folded, rows, 4, sharding=sharding),
        "size: take": lambda: jb.take(rows[1 + me :], rows[:4], sharding=sharding),
        "none: scan under jit": lambda: jitted(lambda data: scan(key, data)),
        "none: a traced start": lambda: jitted(lambda x, s: scan(key, x, start=s, steps=2), 1),
        "none: a traced key": lambda: jitted(lambda data, key: scan(key, data), key),
        "none: batch_at under jit": lambda: jitted(lambda *given: batch_at(key, *given), 0),
        "none: batch_at where the data is": lambda: jb.batch_at(key, spread, 4, 0),
        "none: weights that the step closes over": lambda: closing_over_weights(key, sharding),
        "none: a scan of each host's own": lambda: scan(folded, rows, sharding=None),
        "none: a batch of each host's own": lambda: jb.batch_at(folded, rows, 4, me),
    }
    batch_at(key, rows, 0)
    if me:  # Later steps wait for no other process, and nor does a look at its own share.
        batch_at(key, rows, 1)
        jb.batch_at(key, rows, 4, 0, sharding="process")
    return {name: refused(call) for name, call in calls.items()}


def table():
    numbers = np.arange(301, dtype=np.int32)
    return {"a": numbers, "b": numbers[:, None] * [2, 3], "c": numbers / 2, "d": numbers / 4}


def own_shares(key, sharding):
    """What `sharding="process"` gives, and which records it read for that."""
    rows, reads = np.arange(10, dtype=np.int32), []
    data = {
        "records": jb.Records(range(10), lambda batch: reads.append(batch) or np.array(batch)),
        "names": rows.astype(str),
        "spread": jb.shard_data(rows, sharding),
        "words": jb.Ragged.from_list([[i] for i in range(10)]),
    }
    options = {"sharding": "process", "remainder": "pad"}
    batches = list(jb.Loader(key, data, 4, **options))
    seen = {"reads": list(reads)}
    batches.append(jb.batch_at(key, data, 4, 2, **options))
    with jb.Loader(key, data, 4, workers=2, processes=True, **options) as loader:
        batches += list(loader)
    assert {type(x) for x in jax.tree.leaves(batches)} == {np.ndarray}
    seen["batches"] = [
        [x.astype(int).ravel().tolist() for x in jax.tree.leaves(b)] for b in batches
    ]
    alone = jb.Loader(key, data["records"], 4, **options)
    if jax.process_index():  # One process may peek by itself.
        seen["peek"] = alone.peek().data.tolist()
    return seen


def staying(key, sharding):
    """For several kinds of data: the entries that stay, and this process's part of the others."""
    rows, reads = np.arange(8, dtype=np.int32), []
    counted = jb.Records(range(8), lambda batch: reads.append(batch) or np.array(batch))
    table = jb.datasets.load_parquet(sys.argv[4])
    options = {"sharding": {"row": sharding, "name": "host"}}
    loaders = [
        jb.Loader(key, {"row": counted, "name": rows.astype(str)}, 4, **options),
        jb.Loader(key, {"row": rows, "name": jb.shard_data(rows, sharding)}, 4, **options),
        jb.Loader(key, jb.Records({"row": rows, "name": rows.astype(str)}), 4, **options),
        jb.Loader(key, table, 4, **options, workers=2, processes=True),
    ]
    seen = {"whole": [x.tolist() for x in jb.Loader(key, rows, 4, sharding="host")]}
    for i, loader in enumerate(loaders):
        seen[i] = [
            [list(map(int, b["name"])), [x.data.item() for x in b["row"].addressable_shards]]
            for b in loader
        ]
    return seen | {"reads": reads}


if __name__ == "__main__":
    join()
    print(json.dumps(report(jax.random.key(7))))
