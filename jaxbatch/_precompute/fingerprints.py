"""What the results depend on, so that a later call can tell whether it has to check them all.

`_running/fingerprint.py` takes the fingerprints. This module says what they are taken of.

The manifest has the fingerprints of the call that finished the folder. Any others that were found
to give the same results are in *notes*: small files that are written once, each with a new name.
"""

import contextlib
import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxbatch._precompute.folder import claim, names_in_folder, write_json
from jaxbatch._precompute.inputs import Inputs
from jaxbatch._precompute.stand_ins import stand_in
from jaxbatch._running.fingerprint import (
    Accepted,
    Fingerprint,
    accepted_parts,
    changed_parts,
    fingerprint,
)
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.records import Records

_LIBRARIES_OF_DATA = {"builtins", "numpy", "pandas", "polars", "pyarrow", "datasets", "jaxbatch"}
_LIBRARIES_OF_DATA |= {"h5py", "netCDF4", "tensorstore", "xarray", "zarr"}


class Fingerprints:
    """The fingerprints of `f` and of the input, as they are when a call begins.

    What the user's code changes while it runs, such as a counter or a cache, does not count. That
    holds for `f`, and for a dataset or a `map` of the user's in the input. It must not hold for the
    values of the input, or an `f` that edits its records would hide every later change to them. So
    the code is taken apart from the values, and only the code is looked at again after it has run.
    """

    def __init__(self, f: Callable[[Any], Any] | None, inputs: Inputs) -> None:
        self._f = f
        self._code_in_data: list[Any] = []
        data = inputs.structure.unflatten(inputs.sources)
        self._data = fingerprint("data", data, lasting=True, stand_in=self._without_code)
        self._before = self._with_code()

    def changes_since(self, stored: list[Accepted]) -> list[str]:
        """Return the parts that differ from the closest stored fingerprints. It may be none."""
        changes = [changed_parts(accepted, self._before) for accepted in stored]
        return min(changes, key=len, default=["f or data, whose fingerprints are missing"])

    def before_calls(self) -> Accepted:
        return accepted_parts(self._before, self._before)

    def after_calls(self) -> Accepted:
        return accepted_parts(self._before, self._with_code())

    def _with_code(self) -> Fingerprint:
        parts = fingerprint("f", self._f, lasting=True, stand_in=stand_in).parts
        for number, code in enumerate(self._code_in_data):
            name = f"data's {type(code).__name__} {number + 1}"
            parts |= fingerprint(name, code, lasting=True, stand_in=stand_in).parts
        return Fingerprint(parts | self._data.parts, [])

    def _without_code(self, value: Any) -> Any:
        """Stand in for a value of the input, and set aside any code of the user's in it."""
        plain = stand_in(value)
        if not isinstance(value, Records | LazyArray):
            return plain
        return self._set_aside(plain)

    def _set_aside(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self._set_aside(part) for name, part in value.items()}
        library = type(value).__module__.partition(".")[0]
        if library in _LIBRARIES_OF_DATA and not callable(value):
            return value
        self._code_in_data.append(value)
        return f"code {len(self._code_in_data)}"


def read_notes(folder: Path) -> list[dict[str, Any]]:
    """Return the notes in a folder. One that was cut off is left out, and only costs a check."""
    notes = []
    for name in sorted(names_in_folder(folder)):
        with contextlib.suppress(OSError, ValueError):
            note = json.loads((folder / name).read_bytes())
            if isinstance(note, dict) and "fingerprints" in note:
                notes.append(note)
    return notes


def write_note(folder: Path, fingerprints: Accepted, **about: Any) -> None:
    claim(folder)
    write_json(folder / f"{uuid.uuid4().hex}.json", about | {"fingerprints": fingerprints})
