"""The saved state of a `Loader`. This is a stored format: states of every version must open.

It holds only integers below 2**31, so that JSON and every Orbax handler store it unchanged.
"""

import hashlib
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbatch import _checks
from jaxbatch._drivers.schedule import Schedule, epoch_of

VERSION = 1


def identity(schedule: Schedule) -> dict[str, Any]:
    """Everything that decides the batches, apart from the step."""
    settings = _settings(schedule)
    return {
        "key": digest(("key", *jax.tree.leaves(schedule.key))),
        "num_examples": schedule.sampler.num_examples,
        "sampler": {name: int(x) if _is_small(x) else digest(x) for name, x in settings.items()},
    }


def digest(value: Any) -> int:
    """31 bits that depend on `value`, and not on the machine or on versions of libraries."""
    return int.from_bytes(hashlib.sha256(_encode(value)).digest()[:4], "big") >> 1


def position(state: Any, schedule: Schedule, expected: dict[str, Any]) -> tuple[int, int]:
    """The `step` and `empty_epochs` of a state, if it belongs to this schedule."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be the dict that get_state() gave, got {type(state).__name__}."
        )
    if (version := _field(state, "version")) != VERSION:
        fix = "Upgrade jaxbatch." if version > VERSION else "It is damaged."
        raise ValueError(
            f"The state has format version {version}; this release reads {VERSION}. {fix}"
        )
    step, empty_epochs = _field(state, "step"), _field(state, "empty_epochs")
    if not isinstance(saved := state.get("sampler"), Mapping):
        raise _damaged("sampler", saved)

    differences = []
    if _field(state, "key") != expected["key"]:
        differences.append("another key")
    if (size := _field(state, "num_examples")) != expected["num_examples"]:
        differences.append(
            f"another size of data ({size} examples, not {expected['num_examples']})"
        )
    for name, setting in _settings(schedule).items():
        if (was := _field(saved, name)) != expected["sampler"][name]:
            if _is_small(setting):
                detail = f"was {was}, not {setting}"
            else:
                detail = f"was not {setting!r}" if isinstance(setting, str) else "differed"
            differences.append(f"another sampler (its {name} {detail})")
            if name == "kind":
                break
    if differences:
        raise ValueError(
            f"The state was saved with {' and '.join(differences)}. Build the Loader with the same "
            "arguments as then. To go on with these instead, pass start=state['step']."
        )

    sampler = schedule.sampler
    epoch = epoch_of(sampler, step) - empty_epochs
    if empty_epochs and (epoch < 0 or sampler.num_steps(epoch) != step):
        raise _damaged("empty_epochs", empty_epochs)
    return step, empty_epochs


def _settings(schedule: Schedule) -> dict[str, Any]:
    return {"kind": type(schedule.sampler).__name__} | schedule.sampler.fingerprint()


def _field(state: Mapping[str, Any], name: str) -> int:
    value: Any = state.get(name)
    if isinstance(value, np.ndarray | jax.Array) and not value.shape:  # as Orbax may restore it
        value = value.item()
    if not _is_small(value, _checks.LIMIT + 1):
        raise _damaged(name, value)
    return int(value)


def _damaged(name: str, value: Any) -> ValueError:
    found = "missing" if value is None else repr(value)
    return ValueError(f"The state is damaged: {name!r} is {found}. Pass what get_state() returned.")


def _is_small(value: Any, most: int = _checks.LIMIT) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and 0 <= value <= most


def _encode(value: Any) -> bytes:
    if isinstance(value, tuple | list):
        return b"(%b)" % b",".join(map(_encode, value))
    if isinstance(value, np.ndarray) and value.ndim:
        little = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        return f"{little.dtype.str}{little.shape}".encode() + hashlib.sha256(little.data).digest()
    if isinstance(value, np.generic | np.ndarray):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return repr(value).encode()
    raise TypeError(
        f"A sampler's fingerprint may hold numbers, strings, arrays and tuples, but not {value!r}. "
        "Define fingerprint() to list the settings that decide the rows."
    )
