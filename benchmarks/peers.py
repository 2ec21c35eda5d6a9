"""Each loader, used as its manual advises for arrays in memory.

Each function takes a workload, and returns a function that gives one shuffled epoch of batches on
the device.
"""

import itertools

import jax
import numpy as np

import jaxbatch as jb


def ours_on_device(work):
    return jb.Loader(jax.random.key(0), jax.device_put(work.data), work.batch_size).__iter__


def ours_on_host(work):
    return jb.Loader(jax.random.key(0), work.data, work.batch_size).__iter__


def numpy_loop(work):
    def epoch():
        order = np.random.permutation(work.rows)
        for rows in order[: work.steps * work.batch_size].reshape(work.steps, -1):
            yield jax.device_put({name: x[rows] for name, x in work.data.items()})

    return epoch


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


def grain(work):
    import grain

    class Rows:
        def __len__(self):
            return work.rows

        def __getitem__(self, row):
            return {name: x[row] for name, x in work.data.items()}

    dataset = grain.MapDataset.source(Rows()).shuffle(seed=0).repeat()
    in_memory = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = iter(dataset.batch(work.batch_size, drop_remainder=True).to_iter_dataset(in_memory))
    return lambda: map(jax.device_put, itertools.islice(batches, work.steps))


def jax_dataloader(work):
    import jax_dataloader as jdl

    dataset = jdl.ArrayDataset(*work.data.values())
    loader = jdl.DataLoader(
        dataset, "jax", batch_size=work.batch_size, shuffle=True, drop_last=True
    )
    return lambda: (jax.device_put(dict(zip(work.data, batch, strict=True))) for batch in loader)


def tensorflow():
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def tf_data(work):
    tf = tensorflow()
    dataset = tf.data.Dataset.from_tensor_slices(work.data).shuffle(work.rows)
    dataset = dataset.batch(work.batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    return lambda: map(jax.device_put, dataset.as_numpy_iterator())


def pytorch(work):
    import torch

    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, work.data.values()))
    loader = torch.utils.data.DataLoader(dataset, work.batch_size, shuffle=True, drop_last=True)
    return lambda: (
        jax.device_put({name: x.numpy() for name, x in zip(work.data, batch, strict=True)})
        for batch in loader
    )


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
