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
from jaxbatch._feed.plan import Plan, epoch_of
from jaxbatch.samplers import Mixture, Poisson, Sampler, Weighted
from jaxbatch.samplers._mixture import PARTS_PREFIX, settings_before_joining, steps_of_parts
from jaxbatch.samplers._protocol import settings_at

VERSION = 1
_LIKELY_DIGEST = 2**20  # a saved number above this is taken for a digest, and not shown
_ENTRIES = "version", "step", "empty_epochs", "key", "num_examples", "sampler"
_CHUNKS_DIFFER = (
    " The chunks follow the files and how they are loaded. For one, adding or dropping longest= in "
    "load_parquet moves them where a row group has empty lists at its edge."
)
_JOINING = (
    "To let a dataset join, keep the old parts as they were. Put the new one last, in the concat "
    "and as a part of its own in the outermost Mixture, and give it weight 0 in every stage before "
    "step {step}: weights={{0: [<as before>, 0], {step}: <new>}}."
)
_ONLY_MIXTURES_GROW = " A dataset can join only a run that began as a Mixture, even of one part."
_STAGES_OF_PARTS = (
    "Only Epochs, Chunks and Mixture can change course as parts, and their stages count their own "
    "steps. Keep the earlier stages as they were, and add one at the step that the part has come "
    "to: {own_steps}, in the order of the parts. The outer weights change at step {step}."
)


def identity(plan: Plan, step: int) -> dict[str, Any]:
    """Return everything that decides the batches before `step`."""
    return {
        "key": _key_digest(plan),
        "num_examples": plan.sampler.num_examples,
        "sampler": {name: _stored(x) for name, x in settings_at(plan.sampler, step).items()},
    }


def digest(value: Any) -> int:
    """Return 31 bits that depend on `value`, and not on the machine or on any library."""
    return int.from_bytes(hashlib.sha256(_encode(value)).digest()[:4], "big") >> 1


def position(state: Any, plan: Plan) -> tuple[int, int]:
    """Return the `step` and `empty_epochs` of a state, if it belongs to this plan."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be the dict that get_state() gave, got {type(state).__name__}."
        )
    version = _field(state, "version")
    if version != VERSION:
        fix = "Upgrade jaxbatch." if version > VERSION else "It is damaged."
        raise ValueError(
            f"The state has format version {version}; this release reads {VERSION}. {fix}"
        )
    step = _field(state, "step")
    empty_epochs = _field(state, "empty_epochs")
    saved = state.get("sampler")
    if not isinstance(saved, Mapping):
        raise _damaged("sampler", saved)

    sampler = plan.sampler
    differences = {}
    if _field(state, "key") != _key_digest(plan):
        differences["key"] = "another key"
    size = _field(state, "num_examples")
    of_sampler, dataset_joined = _nearest(saved, size, sampler, step)
    differences |= of_sampler
    if differences:
        has_grown = size < sampler.num_examples
        raise ValueError(
            f"The state was saved with {' and '.join(differences.values())}. "
            + _advice(list(differences), saved, sampler, step, has_grown)
        )

    if dataset_joined:
        # A new dataset makes the epochs longer, so the saved count no longer applies.
        empty_epochs = 0
    epoch = epoch_of(sampler, step) - empty_epochs
    if empty_epochs and (epoch < 0 or sampler.num_steps(epoch) != step):
        raise _damaged("empty_epochs", empty_epochs)
    added = [name for name in state if name not in _ENTRIES]
    if added:
        warnings.warn(f"The state has the entries {added}, which are not a Loader's.", stacklevel=3)
    return step, empty_epochs


def _key_digest(plan: Plan) -> int:
    return digest(("key", *jax.tree.leaves(plan.key)))


def _stored(setting: Any) -> int:
    return int(setting) if _is_small(setting) else digest(setting)


def _nearest(
    saved: Mapping[str, Any], size: int, sampler: Sampler, step: int
) -> tuple[dict[str, str], bool]:
    """Return how a state differs from the sampler as it is, or as it was before datasets joined."""
    differences = {}
    if size != sampler.num_examples:
        differences["size"] = f"another size of data ({size} examples, not {sampler.num_examples})"
    readings = [(differences | _sampler_differences(saved, settings_at(sampler, step)), False)]
    for settings in settings_before_joining(sampler, size, step):
        differences = _sampler_differences(saved, settings)
        if not step:  # the stage that the new parts join at has replaced the first
            differences.pop("weights", None)
        readings.append((differences, True))
    return min(readings, key=lambda reading: len(reading[0]))


def _sampler_differences(saved: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, str]:
    """Return a phrase for each setting that differs, or that only one side has."""
    differences = {}
    for name, setting in settings.items():
        shown = name.replace(PARTS_PREFIX, "parts' ")
        if name != "kind" and name not in saved:
            differences[name] = f"another sampler (it had no {shown})"
            continue
        was = _field(saved, name)
        if was == _stored(setting):
            continue
        if _is_small(setting) and was < _LIKELY_DIGEST:
            detail = f"was {was}, not {setting}"
        elif isinstance(setting, str):
            detail = f"was not {setting!r}"
        else:
            detail = "differed"
        differences[name] = f"another sampler (its {shown} {detail})"
        if name == "kind":
            return differences
    unknown = ", ".join(str(name) for name in saved if name not in settings)
    if unknown:
        differences["unknown"] = f"sampler settings that this one lacks ({unknown})"
    return differences


def _advice(
    differing: list[str], saved: Mapping[str, Any], sampler: Sampler, step: int, has_grown: bool
) -> str:
    if isinstance(sampler, Poisson | Weighted) and not {"key", "kind"} & set(differing):
        return (
            f"The steps of {type(sampler).__name__} do not depend on those before, so to go on "
            f"with these arguments, pass start={step} to the Loader in place of calling set_state."
        )
    was_mixture = saved["kind"] == digest("Mixture")
    may_join = has_grown and was_mixture and "key" not in differing
    if may_join and step and {"size", "weights"} & set(differing):
        return _JOINING.format(step=step)
    staged = sampler._staged_settings(step)
    if not set(differing) <= set(staged):
        advice = (
            "Build the Loader with the same arguments as then. With these it has to start afresh, "
            "from step 0 and best with a new key, and rows that the run has seen will come again."
        )
        if {"chunks", "orders"} & {name.replace(PARTS_PREFIX, "") for name in differing}:
            advice += _CHUNKS_DIFFER
        if has_grown and not was_mixture:
            advice += _ONLY_MIXTURES_GROW
        return advice
    if not step:
        return "It was saved before the first batch, so there is nothing to restore: leave it out."
    if isinstance(sampler, Mixture) and any(name.startswith(PARTS_PREFIX) for name in differing):
        own_steps = [max(1, own) for own in steps_of_parts(sampler, step)]
        return _STAGES_OF_PARTS.format(own_steps=own_steps, step=step)
    spellings = []
    for name in differing:
        was = _field(saved, name)
        now = staged[name] if _is_small(staged[name]) else "<new>"
        before = was if name == "batch_size" and was < _LIKELY_DIGEST else "<as before>"
        spellings.append(f"{name}={{0: {before}, {step}: {now}}}")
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
