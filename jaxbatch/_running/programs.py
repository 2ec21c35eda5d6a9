"""Compiled programs that live as long as the user's functions in them, and no longer."""

import functools
import hashlib
import io
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_HASHED_BYTES = 2**20  # a larger array counts as unchanged while it is the same object


class _State(NamedTuple):
    digest: bytes
    objects: list[weakref.ref[Any]]


class UserFunction:
    """Stands for a user's function in the static part of a program, without keeping it alive.

    One that `watches` its function is replaced when an attribute of that changes.
    """

    def __init__(self, function: Callable[..., Any], key: Any, watches: bool) -> None:
        self._reference: Callable[[], Any]
        try:
            weak = weakref.WeakMethod if isinstance(function, types.MethodType) else weakref.ref
            self._reference = weak(function, lambda _: _forget(key))
        except TypeError:  # it takes no weak reference, so the latest of its type is kept alive
            self._reference = lambda: function
        self.watches = watches
        self.traces = 0
        self._state = _state_of(function) if watches else None

    @property
    def function(self) -> Any:
        return self._reference()

    def __call__(self, *arguments: Any) -> Any:
        self.traces += 1
        is_current = self.watches and _is_unchanged(self._state, self.function)
        result = self.function(*arguments)
        # A change made by the call itself, as to a counter, is accepted. An earlier one is not.
        self._state = _state_of(self.function) if is_current else None
        return result

    def stands_for(self, function: Callable[..., Any]) -> bool:
        mine = self.function
        is_same = mine is function or (isinstance(function, types.MethodType) and mine == function)
        return is_same and (not self.watches or _is_unchanged(self._state, function))


_functions: dict[Any, UserFunction] = {}
_programs: dict[tuple[Any, ...], Any] = {}


def user_function(function: Callable[..., Any], *, watch: bool = False) -> UserFunction:
    """Return the same `UserFunction` for the same function, which the caller has to keep alive."""
    owner = function.__self__ if isinstance(function, types.MethodType) else function
    identity = id(owner) if type(owner).__weakrefoffset__ else type(owner)
    key = identity, getattr(function, "__func__", None), watch
    if key not in _functions or not _functions[key].stands_for(function):
        _forget(key)
        _functions[key] = UserFunction(function, key, watch)
    return _functions[key]


def jit_for(
    owners: Sequence[UserFunction | None], function: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """Return `jax.jit(function, **options)`, cached until one of the `owners` is gone."""
    leaves, structure = jax.tree.flatten(options)
    key = tuple(owners), function, structure, *leaves
    program = _programs.get(key)
    if program is None:
        # JAX keeps what it compiles for as long as the function lives, so give it a new one.
        fresh = functools.wraps(function)(functools.partial(function))
        program = jax.jit(fresh, **options)
        _programs[key] = program
    return program


def _forget(key: Any) -> None:
    gone = _functions.pop(key, None)
    if gone is None:
        return
    for program_key in list(_programs):
        owners = program_key[0]
        if gone in owners:
            _programs.pop(program_key, None)


def _state_of(value: Any) -> _State | None:
    """Return a digest of what an object holds now, and the code and the arrays in it.

    Code and large arrays count only by their identity. Small arrays count by that as well as by
    their values: a program may share the memory of the array that it was traced with, so it cannot
    serve an equal copy.
    """
    objects = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            is_code = isinstance(part, types.FunctionType | types.ModuleType | type)
            if not (is_code or isinstance(part, np.ndarray | jax.Array)):
                return None
            objects.append(weakref.ref(part))
            is_small = isinstance(part, np.ndarray) and part.nbytes <= _HASHED_BYTES
            return None if is_small else id(part)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
    except Exception:  # what cannot be looked into counts as changed
        return None
    return _State(hashlib.sha256(stream.getbuffer()).digest(), objects)


def _is_unchanged(state: _State | None, value: Any) -> bool:
    if state is None:
        return False
    now = _state_of(value)
    if now is None or now.digest != state.digest:
        return False
    return all(a() is b() for a, b in zip(state.objects, now.objects, strict=True))
