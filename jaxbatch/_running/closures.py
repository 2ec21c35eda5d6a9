"""What a function closes over, and a warning if a cached program has frozen a model in it."""

import contextlib
import dis
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from jaxbatch._core.extras import is_instance
from jaxbatch._running.programs import UserFunction

# The search for models goes this many helpers deep, and looks at this many items of a container.
_DEPTH = 4
_WIDTH = 32


@contextlib.contextmanager
def warning_of_stale_models(**functions: UserFunction | None) -> Iterator[None]:
    """Warn if the call inside finds a function in a cache, and that closes over an NNX model."""
    traces_before = {name: handle.traces for name, handle in functions.items() if handle}
    yield
    if "flax.nnx" not in sys.modules:
        return
    for name, handle in functions.items():
        if handle is None or not handle.traces or handle.traces != traces_before[name]:
            continue
        function = handle.function
        if handle.watches and not hasattr(function, "__code__"):
            continue  # It is an object, which is traced again when its attributes change.
        found = next(_models(name, function, getattr(function, "__module__", None)), None)
        if found:
            warnings.warn(
                f"{name} closes over the NNX object {found!r}, and its program is cached, so it "
                f"still has the values that {found!r} had at the first call. Pass it in "
                f"scan(..., args=({found},)), and use it as f(carry, batch, {found}).",
                stacklevel=4,
            )


def _models(name: str, value: Any, module: str | None, depth: int = _DEPTH) -> Iterator[str]:
    """Yield the names of the variables through which `value` reaches an NNX object."""
    if is_instance(value, "flax.nnx", "Pytree", "Module", "Variable"):
        yield name
    elif depth:
        for label, part in parts_of(value, module, _WIDTH):
            yield from _models(label if label.isidentifier() else name, part, module, depth - 1)


def parts_of(value: Any, module: str | None, most: int | None = None) -> Iterator[tuple[str, Any]]:
    """Yield what a container or a function holds, with a variable's name or a suffix like `[0]`.

    It gives the first `most` items of a container, and the globals of functions of `module` only.
    """
    if isinstance(value, functools.partial):
        yield ".func", value.func
        yield from value.keywords.items()
        for i, part in enumerate(value.args):
            yield f".args[{i}]", part
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
        yield ".__func__", value.__func__
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in itertools.islice(items, most):
            yield f"[{key!r}]", part
    elif callable(value) and not isinstance(value, type) and hasattr(value, "__wrapped__"):
        yield ".__wrapped__", value.__wrapped__
    elif isinstance(value, types.FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield variable, cell.cell_contents
        if module in (value.__module__, None, "functools"):
            for variable in _globals_of(value.__code__):
                yield variable, value.__globals__.get(variable)


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    inner = (_globals_of(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(names.union(*inner))
