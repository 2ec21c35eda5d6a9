"""What each driver compares between hosts, so that all work on the same batches.

A host that folds its process index into the key would take its share of another batch than the
others do. Nothing would fail, but rows would be lost and repeated.
"""

import functools
import threading
from typing import Any

import jax

from jaxbatch._core.arrays import Array, is_traced
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers.state import digest, files_digest, key_digest, sampler_settings
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan
from jaxbatch._placement.agreement import check_agreement
from jaxbatch._placement.layout import Layout, devices_of
from jaxbatch.samplers._stages import NEVER


def check_same_run(plan: Plan, pipeline: Pipeline, start: Array | int, steps: int = 0) -> None:
    """Raise on every host unless all run the same steps. `Loader` and `scan` call this once."""
    if not pipeline.layout.spans_processes or plan.is_traced:
        return
    values = _key_and_data(plan.key, pipeline.dataset)
    values["sampler"] = digest([*sampler_settings(plan.sampler, NEVER).values(), plan.shapes])
    if not is_traced(start):
        values["start"] = digest(int(start))
    values["number of steps"] = digest(steps)
    check_agreement(values, pipeline.layout.devices)


def check_same_data(key: Rng | None, dataset: Dataset, layout: Layout) -> None:
    """Raise on every host unless all give a pure function the same key and data for a global array.

    A loop makes such a call in every step, and a comparison waits for the steps before it. So each
    key and dataset is compared once.
    """
    if jax.process_count() == 1 or is_traced(key):
        return
    # A host may ask for its own share by itself, and other threads may call in any order.
    if layout.is_shared_out or threading.current_thread() is not threading.main_thread():
        return
    devices = layout.devices or _devices_of_global_data(dataset)
    if len({device.process_index for device in devices}) > 1:
        _check_once(devices, **_key_and_data(key or Rng(None), dataset))


@functools.lru_cache(maxsize=64)
def _check_once(devices: tuple[Any, ...], **values: int) -> None:
    check_agreement(values, devices)


def _key_and_data(key: Rng, dataset: Dataset) -> dict[str, int]:
    return {
        "key": key_digest(key),
        "size of the data": digest(dataset.size),
        "names and sizes of the files": files_digest(dataset),
    }


def _devices_of_global_data(dataset: Dataset) -> tuple[Any, ...]:
    on_device = [source for source in dataset.sources if source.spec.place == "device"]
    for array in jax.tree.leaves(on_device):
        if isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_addressable:
            return devices_of(array.sharding)
    return ()
