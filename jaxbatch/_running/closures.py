"""A warning for models that a cached program has kept as they first were."""

import contextlib
import dis
import functools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from jaxbatch._core.extras import is_instance
from jaxbatch._running.programs import UserFunction

_DEPTH, _WIDTH = 4, 32  # how far to look, through helpers and containers


@contextlib.contextmanager
def warning_of_stale_models(**functions: UserFunction | None) -> Iterator[None]:
    """Around a call that traces the functions, unless it finds them in a cache."""
    before = {name: f.traces for name, f in functions.items() if f and f.traces}
    yield
    for name, traces in before.items() if "flax.nnx" in sys.modules else ():
        handle = functions[name]
        assert handle
        function = handle.function
        if handle.traces != traces or (handle.watches and not hasattr(function, "__code__")):
            continue
        if found := next(_models(name, function, getattr(function, "__module__", None)), None):
            warnings.warn(
                f"{name} closes over the NNX object {found!r}, and its program is cached, so it "
                f"still has the values that {found!r} had at the first call. Pass it in "
                f"scan(..., args=({found},)), and use it as f(carry, batch, {found}).",
                stacklevel=4,
            )


def _models(name: str, value: Any, module: str | None, depth: int = _DEPTH) -> Iterator[str]:
    """The names of the variables through which `value` reaches an NNX object."""
    if is_instance(value, "flax.nnx", "Pytree", "Module", "Variable"):
        yield name
    elif depth:
        for inner, part in _parts(name, value, module):
            yield from _models(inner, part, module, depth - 1)


def _parts(name: str, value: Any, module: str | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, *value.args))
        yield from value.keywords.items()
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        yield from ((name, part) for part, _ in zip(parts, range(_WIDTH), strict=False))
    elif callable(value) and not isinstance(value, type) and hasattr(value, "__wrapped__"):
        yield name, value.__wrapped__
    elif isinstance(value, types.FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield variable, cell.cell_contents
        if module in (value.__module__, None, "functools"):
            yield from ((n, value.__globals__.get(n)) for n in _globals_of(value.__code__))


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    inner = (_globals_of(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(names.union(*inner))
