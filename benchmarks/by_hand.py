"""The best loops that we know how to write by hand for an accelerator."""

import collections
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

THREADS = 4


def shuffled_rows(count, size):
    rng = np.random.default_rng(0)
    while True:
        yield from rng.permutation(count)[: count // size * size].reshape(-1, size)


def in_threads(make_batch, count, size, threads=THREADS):
    """Threads that each make a batch, transfer it, and wait for that."""

    def work(rows):
        return jax.block_until_ready(jax.device_put(make_batch(rows)))

    rows = shuffled_rows(count, size)
    with ThreadPoolExecutor(threads) as pool:
        futures = collections.deque(pool.submit(work, x) for x in itertools.islice(rows, threads))
        while True:
            futures.append(pool.submit(work, next(rows)))
            yield futures.popleft().result()


def arrays(work):
    def gather(rows):
        return {name: x.take(rows, 0) for name, x in work.data.items()}

    return in_threads(gather, work.rows, work.batch_size)


def columns(work):
    """The columns of one dtype go as one array, which a program parts again."""
    by_dtype = collections.defaultdict(list)
    for name, column in work.data.items():
        by_dtype[column.dtype].append(name)

    def gather(rows):
        blocks = []
        for dtype, names in by_dtype.items():
            blocks.append(np.empty((len(names), len(rows)), dtype))
            for name, out in zip(names, blocks[-1], strict=True):
                work.data[name].take(rows, out=out, mode="clip")
        return blocks

    @jax.jit
    def parted(blocks):
        names = itertools.chain(*by_dtype.values())
        return dict(zip(names, itertools.chain(*blocks), strict=True))

    return (parted(blocks) for blocks in in_threads(gather, work.rows, work.batch_size))


def records(dataset, size, threads):
    def stack(rows):
        first = dataset[rows[0]]
        batch = np.empty((size, *first.shape), first.dtype)
        batch[0] = first
        for slot in range(1, size):
            batch[slot] = dataset[rows[slot]]
        return batch

    return in_threads(stack, len(dataset), size, threads)


def compiled_epochs(step, rows, size, epochs, unroll):
    """`lax.scan` over a table of row numbers."""

    @jax.jit
    def run(carry, key, data):
        orders = jax.vmap(lambda k: jax.random.permutation(k, rows))(jax.random.split(key, epochs))
        table = orders[:, : rows // size * size].reshape(-1, size)

        def body(carry, chosen):
            return step(carry, jax.tree.map(lambda x: x[chosen], data))

        return jax.lax.scan(body, carry, table, unroll=unroll)

    return run
