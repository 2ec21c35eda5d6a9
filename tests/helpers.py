import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
from jax.sharding import AxisType

ROOT = Path(__file__).parents[1]
KEY = jax.random.key(7)


def assert_same(actual, expected):
    """Equal structure, shapes and values, wherever the arrays are.

    By itself `chex.assert_trees_all_equal` lets a scalar equal a whole array. With `strict=True` it
    also compares dtypes, which differ between the host and a device.
    """
    chex.assert_trees_all_equal_structs(actual, expected)
    actual = [np.asarray(leaf) for leaf in jax.tree.leaves(actual)]
    expected = [np.asarray(leaf) for leaf in jax.tree.leaves(expected)]
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_equal(actual, expected)


def stack(batches):
    return jax.tree.map(lambda *xs: np.stack(xs), *batches)


def device(number):
    """That device, or another on a machine with fewer."""
    return jax.devices()[number % jax.device_count()]


def mesh(kinds, shape=(4, 2)):
    """A ("data", "model") mesh, with "E" for an Explicit axis and "A" for an Auto one.

    On a machine with too few devices it has one.
    """
    types = tuple({"E": AxisType.Explicit, "A": AxisType.Auto}[kind] for kind in kinds)
    names = ("data", "model")[: len(kinds)]
    shape = shape[: len(kinds)]
    if np.prod(shape) > jax.device_count():
        shape = (1,) * len(shape)
    return jax.make_mesh(shape, names, types, devices=jax.devices()[: np.prod(shape)])


def named(on, *spec):
    return jax.NamedSharding(on, jax.P(*spec))


def memmap(directory, array, name="array"):
    np.save(directory / f"{name}.npy", array)
    return np.load(directory / f"{name}.npy", mmap_mode="r")


def eventually(condition, seconds):
    """Whether `condition()` comes true within that time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True


_collecting = []


def _listen(event, duration, **details):
    for seen in _collecting if event.endswith("backend_compile_duration") else ():
        seen.append(details)


jax.monitoring.register_event_duration_secs_listener(_listen)


@contextlib.contextmanager
def compilations():
    """Collects an entry for every program that XLA compiles."""
    _collecting.append(seen := [])
    try:
        yield seen
    finally:
        _collecting.pop()


def run_python(*arguments, timeout=180, check=True, cwd=ROOT, **environment):
    if "JAX_NUM_CPU_DEVICES" in environment:  # It wants simulated devices, even beside a GPU.
        environment = {"JAX_PLATFORMS": "cpu"} | environment
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env=os.environ | environment,
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
