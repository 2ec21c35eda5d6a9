"""The saved state of a `Loader`. This is a stored format: states of every version must open.

It holds only integers below 2**31, so that JSON and every Orbax handler store it unchanged.
"""

import hashlib
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._pipeline.plan import Plan, epoch_of
from jaxbatch.samplers import Sampler

VERSION = 1
_LIKELY_DIGEST = 2**20  # a saved number above this is taken for a digest, and not shown
_POSITION = "version", "step", "empty_epochs"
_CHUNKS_DIFFER = (
    " The chunks follow the files and how they are loaded. For one, adding or dropping longest= in "
    "load_parquet moves them where a row group has empty lists at its edge."
)


def identity(plan: Plan, step: int) -> dict[str, Any]:
    """Everything that decides the batches before `step`."""
    settings = _settings(plan, step)
    return {
        "key": digest(("key", *jax.tree.leaves(plan.key))),
        "num_examples": plan.sampler.num_examples,
        "sampler": {name: int(x) if _is_small(x) else digest(x) for name, x in settings.items()},
    }


def digest(value: Any) -> int:
    """31 bits that depend on `value`, and not on the machine or on versions of libraries."""
    return int.from_bytes(hashlib.sha256(_encode(value)).digest()[:4], "big") >> 1


def position(state: Any, plan: Plan) -> tuple[int, int]:
    """The `step` and `empty_epochs` of a state, if it belongs to this plan."""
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

    expected, differences = identity(plan, step), {}
    if _field(state, "key") != expected["key"]:
        differences["key"] = "another key"
    if (size := _field(state, "num_examples")) != expected["num_examples"]:
        differences["size"] = (
            f"another size of data ({size} examples, not {expected['num_examples']})"
        )
    differences |= _sampler_differences(saved, expected["sampler"], _settings(plan, step))
    if differences:
        raise ValueError(
            f"The state was saved with {' and '.join(differences.values())}. "
            + _advice(list(differences), saved, plan.sampler, step)
        )

    sampler = plan.sampler
    epoch = epoch_of(sampler, step) - empty_epochs
    if empty_epochs and (epoch < 0 or sampler.num_steps(epoch) != step):
        raise _damaged("empty_epochs", empty_epochs)
    if added := [name for name in state if name not in (*_POSITION, *expected)]:
        warnings.warn(f"The state has the entries {added}, which are not a Loader's.", stacklevel=3)
    return step, empty_epochs


def _settings(plan: Plan, step: int) -> dict[str, Any]:
    sampler = plan.sampler
    staged = sampler._staged(step) if sampler._changes else {}
    return {"kind": type(sampler).__name__} | sampler.fingerprint() | staged


def _sampler_differences(
    saved: Mapping[str, Any], expected: dict[str, int], settings: dict[str, Any]
) -> dict[str, str]:
    """By setting, and in both directions."""
    differences = {}
    for name, setting in settings.items():
        if name != "kind" and name not in saved:
            differences[name] = f"another sampler (it had no {name})"
        elif (was := _field(saved, name)) != expected[name]:
            if _is_small(setting) and was < _LIKELY_DIGEST:
                detail = f"was {was}, not {setting}"
            else:
                detail = f"was not {setting!r}" if isinstance(setting, str) else "differed"
            differences[name] = f"another sampler (its {name} {detail})"
            if name == "kind":
                return differences
    if unknown := ", ".join(str(name) for name in saved if name not in expected):
        differences["unknown"] = f"sampler settings that this one lacks ({unknown})"
    return differences


def _advice(differing: list[str], saved: Mapping[str, Any], sampler: Sampler, step: int) -> str:
    if sampler._draws_independently and not {"key", "kind"} & set(differing):
        return (
            f"The steps of {type(sampler).__name__} do not depend on those before, so to go on "
            f"with these arguments, pass start={step} to the Loader in place of calling set_state."
        )
    if not set(differing) <= set(staged := sampler._staged(step)):
        return (
            "Build the Loader with the same arguments as then. With these it has to start afresh, "
            "from step 0 and best with a new key, and rows that the run has seen will come again."
        ) + _CHUNKS_DIFFER * bool({"chunks", "orders"} & set(differing))
    if not step:
        return "It was saved before the first batch, so there is nothing to restore: leave it out."
    spellings = []
    for name in differing:
        was, now = _field(saved, name), staged[name]
        before = was if name == "batch_size" and was < _LIKELY_DIGEST else "<as before>"
        spellings.append(f"{name}={{0: {before}, {step}: {now if _is_small(now) else '<new>'}}}")
    return (
        f"To change course, keep every stage before step {step} as it was, and add one there: "
        f"{', '.join(spellings)}."
    )


def _field(state: Mapping[str, Any], name: str) -> int:
    value: Any = state.get(name)
    if isinstance(value, np.ndarray | jax.Array) and not value.shape:  # as Orbax may restore it
        value = value.item()
    if not _is_small(value, checks.LIMIT + 1):
        raise _damaged(name, value)
    return int(value)


def _damaged(name: str, value: Any) -> ValueError:
    found = "missing" if value is None else repr(value)
    return ValueError(f"The state is damaged: {name!r} is {found}. Pass what get_state() returned.")


def _is_small(value: Any, most: int = checks.LIMIT) -> bool:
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
