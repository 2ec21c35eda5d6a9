"""Batches for `pmap`, on four simulated devices or on all the accelerators."""

import flax.jax_utils
import jax

import jaxbatch as jb
from benchmarks.timing import compare, per_batch
from benchmarks.workloads import workload


def run(options, report):
    work = workload("images", options.scale)
    key, count = jax.random.key(0), jax.local_device_count()
    data = jax.device_put(work.data)

    def eager_batches():
        order = jax.random.permutation(key, work.rows)
        for rows in order[: work.steps * work.batch_size].reshape(work.steps, -1):
            yield {name: x[rows].reshape(count, -1, *x.shape[1:]) for name, x in data.items()}

    epochs = {"usual pipeline": lambda: flax.jax_utils.prefetch_to_device(eager_batches(), 2)}
    for place, dataset in ("device", data), ("host", work.data):
        batches = jb.create_input_iter(key, dataset, work.batch_size)
        epochs[f"`create_input_iter`, data on {place}"] = batches.__iter__
        loader = jb.Loader(key, dataset, work.batch_size, sharding=jb.PerDevice())
        epochs[f"`Loader` with `PerDevice`, data on {place}"] = loader.__iter__
    cost = compare(
        {n: per_batch(e, work.steps, options.limit) for n, e in epochs.items()}, options.rounds
    )
    report.per_batch(f"Images on {count} devices", cost)
    usual = cost.pop("usual pipeline")
    for name, ours in cost.items():
        report.ratio(f"{name}: speed over the usual `pmap` pipeline", usual / ours, at_least=3)
