"""JAX's settings, which are carried over to the threads and processes that work for a caller.

A setting that was made in a `with` block holds only on that thread, and one that was made with
`jax.config.update` holds only in that process.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.experimental

Settings: TypeAlias = dict[str, Any]

# JAX has a context manager for each of these, whose name is the same without "jax_".
_OF_A_THREAD = (
    "jax_enable_x64",
    "jax_default_device",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_numpy_dtype_promotion",
    "jax_threefry_partitionable",
)
_TRANSFER_GUARDS = (
    "jax_transfer_guard_host_to_device",
    "jax_transfer_guard_device_to_device",
    "jax_transfer_guard_device_to_host",
)
_DECIDES_VALUES = re.compile("x64|prng|threefry|random|gumbel|precision|promotion|accurate|softmax")


def of_this_thread() -> Settings:
    """Return the settings that decide a batch's values and its device."""
    return {name: getattr(jax.config, name) for name in _OF_A_THREAD}


def transfer_guards() -> Settings:
    return {name: getattr(jax.config, name) for name in _TRANSFER_GUARDS}


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Give this thread the settings that another got from one of the two functions above."""
    with contextlib.ExitStack() as stack:
        for setting, value in settings.items():
            name = setting.removeprefix("jax_")
            # JAX 0.7 still has `enable_x64` among its experiments.
            module = jax if hasattr(jax, name) else jax.experimental
            stack.enter_context(getattr(module, name)(value))
        yield


def for_worker_process() -> Settings:
    """Return every setting that decides values. Those that choose devices are left out."""
    settings = jax.config.values
    return {name: value for name, value in settings.items() if _DECIDES_VALUES.search(name)}


def apply_in_worker_process(settings: Settings) -> None:
    current = jax.config.values
    for name, value in settings.items():
        if current.get(name, value) != value:
            jax.config.update(name, value)
