"""Pickling the data for worker processes, with an error that names what cannot be pickled."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from jaxbatch._core.extras import require
from jaxbatch._running import parts
from jaxbatch._running.turns import taking_turns, turn


class CannotSend(ValueError):
    """Raised while a file's handle is pickled, if a worker could not read the same data."""


def pickled(target: Any, argument: str = "processes=True") -> bytes:
    """Return `target` as a worker gets it. `argument` is how the user asked for workers.

    `target.named_parts()` lists the user's objects in it, by the names that the user knows.
    """
    cloudpickle = require("cloudpickle", argument, "processes")
    script = sys.modules["__main__"]
    if script.__name__ == "__mp_main__":
        # `multiprocessing` started this process and renamed the script. Workers cannot import it.
        cloudpickle.register_pickle_by_value(script)
    dumps = cloudpickle.dumps
    with taking_turns(), turn(target):
        try:
            return dumps(target)
        except CannotSend:
            raise
        except Exception as error:
            name, value = _culprit(dumps, dict(target.named_parts())) or ("data", target)
            raise TypeError(
                f"{argument} sends the data to each worker, but {name}, a "
                f"{type(value).__name__}, cannot be pickled ({error}). Create it on first use, in "
                f"the worker; or leave out {argument}."
            ) from error


def _culprit(
    dumps: Callable[[Any], bytes], suspects: Mapping[str, Any], depth: int = 8
) -> tuple[str, Any] | None:
    """Return the name and the value of the innermost of `suspects` that cannot be pickled."""
    if not depth:
        return None
    for name, value in suspects.items():
        try:
            dumps(value)
        except Exception:
            return _culprit(dumps, _parts_by_name(name, value), depth - 1) or (name, value)
    return None


def _parts_by_name(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, types.FunctionType):
        is_own = not parts.is_library(value.__module__)
        found = parts.function_parts(value, is_own=is_own)
    elif isinstance(value, dict | list | tuple):
        found = parts.item_parts(value) | parts.attribute_parts(value, {})
    elif isinstance(value, parts.WRAPPERS):
        found = parts.wrapper_parts(value)
    else:
        found = parts.attribute_parts(value, {})
    return {name + label: part for label, part in found.items()}
