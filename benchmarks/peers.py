"""Each loader in its strongest form for arrays in memory.

Each function takes a workload, and returns a function that gives one shuffled epoch of batches, in
NumPy where that is what the loader makes. PyTorch, Grain and tf.data gather a whole batch of
indices at once, which is several times quicker than the row-by-row form in their manuals.
"""

import jax
import numpy as np

import jaxbatch as jb


def ours_on_device(work):
    return jb.Loader(jax.random.key(0), jax.device_put(work.data), work.batch_size).__iter__


def ours_on_host(work):
    return jb.Loader(jax.random.key(0), work.data, work.batch_size).__iter__


def ours_as_numpy(work):
    return jb.Loader(jax.random.key(0), work.data, work.batch_size, sharding="host").__iter__


def shuffled_table(work):
    order = np.random.default_rng().permutation(work.rows)
    return order[: work.steps * work.batch_size].reshape(work.steps, -1)


def gather(work, rows):
    return {name: x.take(rows, 0) for name, x in work.data.items()}


def numpy_loop(work):
    return lambda: (gather(work, rows) for rows in shuffled_table(work))


def datarax_pipeline(work):
    from datarax.pipeline import Pipeline

    return Pipeline.from_arrays(
        work.data, batch_size=work.batch_size, seed=0, shuffle=True, drop_last=True
    )


def datarax(work):
    pipeline = datarax_pipeline(work)

    def epoch():
        yield from pipeline
        pipeline.reset()

    return epoch


def cyreal_loader(work):
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    source = ArraySource(jax.device_put(work.data), ordering="shuffle")
    loader = DataLoader([source, BatchTransform(work.batch_size)])
    return loader, loader.init_state(jax.random.key(0))


def cyreal(work):
    loader, state = cyreal_loader(work)
    advance = jax.jit(loader.next)

    def epoch():
        nonlocal state
        for _ in range(work.steps):
            batch, state, _ = advance(state)
            yield batch

    return epoch


class Batches:
    """A map-style dataset whose items are the batches of a shuffled table."""

    def __init__(self, work):
        self.work, self.table = work, shuffled_table(work)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, step):
        return gather(self.work, self.table[step])


def grain(work):
    import grain

    in_memory = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return lambda: grain.MapDataset.source(Batches(work)).to_iter_dataset(in_memory)


def jax_dataloader(work):
    import jax_dataloader as jdl

    dataset = jdl.ArrayDataset(*work.data.values())
    loader = jdl.DataLoader(
        dataset, "jax", batch_size=work.batch_size, shuffle=True, drop_last=True
    )
    return lambda: (dict(zip(work.data, batch, strict=True)) for batch in loader)


def tensorflow():
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def tf_data(work):
    tf = tensorflow()
    data = {name: tf.constant(x) for name, x in work.data.items()}

    def epoch():
        tables = tf.data.Dataset.from_tensor_slices(shuffled_table(work))
        batches = tables.map(lambda rows: {n: tf.gather(x, rows) for n, x in data.items()})
        return batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()

    return epoch


def pytorch(work):
    import torch

    class Tensors(torch.utils.data.Dataset):
        def __getitem__(self, rows):
            return [torch.from_numpy(x).index_select(0, rows) for x in work.data.values()]

    def epoch():
        table = torch.from_numpy(shuffled_table(work))
        for batch in torch.utils.data.DataLoader(Tensors(), None, sampler=table):
            yield {name: x.numpy() for name, x in zip(work.data, batch, strict=True)}

    return epoch


OURS = {"jaxbatch, data on device": ours_on_device, "jaxbatch, data on host": ours_on_host}
PEERS = {
    "NumPy loop": numpy_loop,
    "datarax": datarax,
    "cyreal": cyreal,
    "Grain": grain,
    "jax-dataloader": jax_dataloader,
    "PyTorch": pytorch,
    "tf.data": tf_data,
}
