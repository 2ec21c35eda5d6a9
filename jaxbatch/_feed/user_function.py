"""The user's `f` and `transform`, and the programs that hold them.

JAX traces a function once, and keeps the values that it closed over then. So a driver calls
`current` first, which compares the function's fingerprint with the last one. If it differs, the
function gets a new `UserFunction`, which JAX has never seen and so traces again.

Programs are kept for as long as the user keeps the function, and no longer. JAX's caches hold a
`UserFunction`, so that must not hold the function. Drivers hold a `Lease`, which is how we know
when nobody needs its programs any more.
"""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxbatch._feed.program import Compiled, Program
from jaxbatch._running.fingerprint import Fingerprint, accepted_parts, changed_parts, fingerprint


class UserFunction:
    """Stands for a user's function, as it was at one time, in the static part of a program."""

    def __init__(
        self, reference: Callable[[], Any], first: Fingerprint, compiled: Compiled
    ) -> None:
        self.reference = reference
        self.compiled = compiled
        """The function's earlier and later versions share it, since their traces may be equal."""
        self._first = first
        self._latest = (first, first)
        self._accepted = accepted_parts(first, first)
        self._is_mixed = False

    def __call__(self, *arguments: Any) -> Any:
        """Trace the function, and note what it changes by itself, such as a counter."""
        function = self.reference()
        before = _fingerprint(function)
        try:
            return function(*arguments)
        finally:
            after = _fingerprint(function)
            self._latest = (before, after)  # They keep the identities in them valid.
            self._accepted = accepted_parts(before, after)
            if changed_parts(self._accepted, self._first):
                # A loader met a new type of record after the user had changed a value.
                self._is_mixed = True

    def matches(self, now: Fingerprint) -> bool:
        return not self._is_mixed and not changed_parts(self._accepted, now)


class Lease:
    """Keeps the programs of a `UserFunction`. Whoever holds it also has to hold the function."""

    def __init__(self, function: UserFunction) -> None:
        self.function = function
        weakref.finalize(self, _drop_programs, function)


_leases: dict[tuple[Any, Any], Lease] = {}
_programs: dict[tuple[Any, ...], Any] = {}


def current(function: Callable[..., Any]) -> Lease:
    """Return the same lease for the same function, for as long as its fingerprint is the same."""
    key = _key_of(function)
    now = _fingerprint(function)
    compiled = Compiled()
    lease = _leases.get(key)
    if lease is not None:
        if _is_same(lease.function.reference(), function) and lease.function.matches(now):
            return lease
        compiled = lease.function.compiled
    lease = Lease(UserFunction(_reference_to(function, key), now, compiled))
    _leases[key] = lease
    return lease


def jit_for(
    owners: Sequence[UserFunction | None],
    function: Callable[..., Any],
    *,
    home: Sharding | None = None,
    **options: Any,
) -> Any:
    """Return `function`, compiled as by `jax.jit` and cached until one of the `owners` is gone.

    `owners` are the user's functions that it calls. `home` is on the devices where it runs.
    """
    leaves, structure = jax.tree.flatten(options)
    key = tuple(owners), function, home, structure, *leaves
    program = _programs.get(key)
    if program is None:
        first_owner = next(filter(None, owners), None)
        if first_owner is None:
            program = jax.jit(function, **options)
        else:
            program = Program(function, first_owner.compiled, home, **options)
        _programs[key] = program
    return program


def traced_once(function: UserFunction) -> Callable[..., Any]:
    """Wrap the function, so that all the programs that call it with equal types share a trace."""
    return functools.partial(jit_for([function], _call, static_argnums=(0,)), function)


def _call(function: UserFunction, *arguments: Any) -> Any:
    return function(*arguments)


def _fingerprint(function: Callable[..., Any]) -> Fingerprint:
    return fingerprint("f", function, lasting=False)


def _key_of(function: Callable[..., Any]) -> tuple[Any, Any]:
    """Python makes a new object whenever a method is looked up, so that is known by its owner."""
    owner: Any = function
    if isinstance(function, types.MethodType):
        owner = function.__self__
    method = getattr(function, "__func__", None)
    if type(owner).__weakrefoffset__:
        return id(owner), method
    return type(owner), method  # We cannot know when it goes, so only the latest of a type is kept.


def _reference_to(function: Callable[..., Any], key: tuple[Any, Any]) -> Callable[[], Any]:
    def forget(_: Any) -> None:
        _leases.pop(key, None)

    try:
        if isinstance(function, types.MethodType):
            return weakref.WeakMethod(function, forget)
        return weakref.ref(function, forget)
    except TypeError:
        return lambda: function


def _is_same(known: Any, function: Callable[..., Any]) -> bool:
    if isinstance(function, types.MethodType):
        return bool(known == function)
    return known is function


def _drop_programs(function: UserFunction) -> None:
    for key in list(_programs):
        owners = key[0]
        if function in owners:
            _programs.pop(key, None)
