"""The saved state of a `Loader`. This is a stored format: states of every version must open.

It holds only integers below 2**31, so that JSON and every Orbax handler store it unchanged.

Orbax restores an old checkpoint into a fresh state, so no version can add an entry. Version 2
therefore keeps the digest of the files inside two others: it is XORed into `key`, and into the
sampler's `kind`. A loader with the same key and kind gets the same digest back from both, whatever
files it has itself. With no files that digest is 0, which is how a state of version 1 reads too.

That digest covers each reader's files in their order: their sizes, their names below the folder
that they share, and for an image folder the labels. It is not compared if either side has no files,
or while a dataset joins a mixture. Digests are the first bits of a SHA-256. A setting with stages
covers those before the saved step, and in a mixture of whole batches, `parts_` and a name is one
digest of that setting over all the parts.
"""

import hashlib
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.plan import Plan, epoch_of
from jaxbatch.samplers import Mixture, Poisson, Rng, Sampler, Uniform, Weighted
from jaxbatch.samplers._mixture import PARTS_PREFIX, settings_before_joining, steps_of_parts
from jaxbatch.samplers._protocol import settings_at

VERSION = 2
_LIKELY_DIGEST = 2**20  # a saved number above this is taken for a digest, and not shown
_ENTRIES = "version", "step", "empty_epochs", "key", "num_examples", "sampler"
_START_AFRESH = (
    "Build the Loader with the same arguments as then. With these it has to start afresh, from "
    "step 0 and best with a new key, and rows that the run has seen will come again."
)
_FILES_DIFFER = (
    "The files may move to another folder, but have to keep their names, sizes and order. Put them "
    "back as they were. Or go on with these by passing start={step} to the Loader in place of "
    "calling set_state; if rows have changed places, this epoch then loses some and repeats others."
)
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


def identity(plan: Plan, dataset: Dataset, step: int) -> dict[str, Any]:
    """Return everything that decides the batches before `step`, as a state stores it."""
    files = files_digest(dataset)
    settings = sampler_settings(plan.sampler, step)
    settings["kind"] ^= files
    return {
        "key": key_digest(plan.key) ^ files,
        "num_examples": plan.sampler.num_examples,
        "sampler": settings,
    }


def key_digest(key: Rng) -> int:
    return digest(("key", *jax.tree.leaves(key)))


def files_digest(dataset: Dataset) -> int:
    """Return a digest of the files of each reader in the data, or 0 if there are none."""
    listings = dataset.listings()
    if not listings:
        return 0
    return digest(listings)


def sampler_settings(sampler: Sampler, step: int) -> dict[str, int]:
    """Return a number for each setting that decides the rows before `step`."""
    return {name: _stored(setting) for name, setting in settings_at(sampler, step).items()}


def digest(value: Any) -> int:
    """Return 31 bits that depend on `value`, and not on the machine or on any library."""
    return int.from_bytes(hashlib.sha256(_encode(value)).digest()[:4], "big") >> 1


def position(state: Any, plan: Plan, dataset: Dataset) -> tuple[int, int]:
    """Return the `step` and `empty_epochs` of a state, if it belongs to this plan and this data."""
    _check_format(state)
    step = _field(state, "step")
    empty_epochs = _field(state, "empty_epochs")
    size = _field(state, "num_examples")
    sampler = plan.sampler

    files = files_digest(dataset)
    saved_files = _saved_files(state, plan, files)
    saved_key = _field(state, "key") ^ saved_files
    saved = dict(state["sampler"])
    saved["kind"] = _field(saved, "kind") ^ saved_files

    differences = {}
    if saved_key != key_digest(plan.key):
        differences["key"] = "another key"
    of_sampler, dataset_joined = _nearest(saved, size, sampler, step)
    # Data of another size has other files anyway, and is refused unless a dataset is joining.
    is_comparable = files and saved_files and size == dataset.size
    if is_comparable and files != saved_files:
        differences["files"] = "other files (some were renamed, reordered or rewritten)"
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
    return step, empty_epochs


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be the dict that get_state() gave, got {type(state).__name__}."
        )
    version = _field(state, "version")
    if version > VERSION:
        raise ValueError(
            f"The state has format version {version}, but this release reads only up to "
            f"{VERSION}. Upgrade jaxbatch."
        )
    if version < 1:
        raise _damaged("version", version)
    if not isinstance(state.get("sampler"), Mapping):
        raise _damaged("sampler", state.get("sampler"))
    unknown = [name for name in state if name not in _ENTRIES]
    if unknown:
        raise ValueError(
            f"The state has the entries {unknown}, which are not a Loader's, so set_state would "
            "not restore them. Take them out first, as with state.pop(name), or save them beside "
            "the state."
        )


def _saved_files(state: Mapping[str, Any], plan: Plan, own_files: int) -> int:
    """Return the digest of the files that `identity` put into the state's key and kind."""
    kind = settings_at(plan.sampler, 0)["kind"]
    from_key = _field(state, "key") ^ key_digest(plan.key)
    from_kind = _field(state["sampler"], "kind") ^ _stored(kind)
    if from_key == from_kind:
        return from_key

    # The key or the kind differs. If one still gives a likely digest, the caller names the other.
    for files in from_key, from_kind:
        if files in (0, own_files):
            return files
    raise ValueError(
        f"The state was saved with another key, or another sampler (its kind was not {kind!r}), "
        f"or both. {_START_AFRESH}"
    )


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
    if "files" in differing and not {"key", "kind"} & set(differing):
        return _FILES_DIFFER.format(step=step)
    if isinstance(sampler, Poisson | Uniform | Weighted) and not {"key", "kind"} & set(differing):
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
        advice = _START_AFRESH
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
