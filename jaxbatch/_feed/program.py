"""`jax.jit` for programs with the user's code in them, which takes closed-over arrays as arguments.

`jax.jit` makes those arrays a part of what it compiles, so new weights would mean compiling again.
A `Program` first traces its function, and takes these *constants* out of the trace. It compiles
what is left, unless it has compiled an equal trace before, and passes the constants in each call.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbatch._core.arrays import PyTree, is_compiling, is_traced
from jaxbatch._placement.layout import replicated, same_place
from jaxbatch._placement.shard import put

if TYPE_CHECKING:  # It would add a third to the time that importing jaxbatch takes after JAX.
    from jax.extend.core import Jaxpr

_MOST_COMPILED = 32

# These hold Python functions that matter only to `grad` and `vmap`, and are new in every trace.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class Compiled:
    """The programs that were compiled last for one function of the user's, by their traces."""

    def __init__(self) -> None:
        self._programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def equal_to(self, key: Hashable, program: Any) -> Any:
        """Return the program that has this key already. If there is none, keep `program`."""
        program = self._programs.pop(key, program)
        self._programs[key] = program
        if len(self._programs) > _MOST_COMPILED:
            self._programs.popitem(last=False)
        return program


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Structure:
    """Carries the structure of the results out of a trace."""

    tree: Any


class _Trace(NamedTuple):
    """One trace of a program's function, for one set of types."""

    jaxpr: "Jaxpr"
    """Its inputs are the constants, and then the leaves of the arguments."""
    constants: list[Any]
    results: Any
    nested: Callable[..., Any]
    """It runs the trace under `jit`, `vmap` or `grad`. No other trace shares it, since equal traces
    may still differ in their rules for those."""
    launchers: dict[Sharding | None, Callable[..., Any]]
    """Each runs the trace by itself, with the constants on certain devices."""


class Program:
    """Like `jax.jit(function, ...)`. `home` is on the devices where it runs, if they are known."""

    def __init__(
        self,
        function: Callable[..., Any],
        compiled: Compiled,
        home: Sharding | None,
        *,
        static_argnums: Sequence[int] = (),
        donate_argnums: Sequence[int] = (),
        in_shardings: PyTree = None,
        out_shardings: PyTree = None,
    ) -> None:
        # JAX keeps the traces of a function for as long as it lives, so this has to be a new one.
        @functools.wraps(function)
        def flattened(*arguments: Any) -> tuple[list[Any], _Structure]:
            leaves, structure = jax.tree.flatten(function(*arguments))
            return leaves, _Structure(structure)

        self._name = function.__name__
        self._compiled = compiled
        self._home = home
        self._static = static_argnums
        self._donated = donate_argnums
        self._in_shardings = in_shardings
        self._out_shardings = out_shardings
        self._traces: dict[Hashable, _Trace | None] = {}
        options = {} if in_shardings is None else {"in_shardings": in_shardings}
        self._jitted = jax.jit(flattened, static_argnums=static_argnums, **options)

    def __call__(self, *arguments: Any) -> Any:
        leaves, trace = self._find_trace(arguments)
        if trace is None:
            results, structure = self._jitted(*arguments)
            return structure.tree.unflatten(results)
        launcher = self._launcher(trace, arguments, leaves)
        return trace.results.unflatten(launcher(*leaves))

    def constants(self, *arguments: Any) -> list[Any]:
        """Return the arrays that a call with these arguments gets besides them."""
        _, trace = self._find_trace(arguments)
        if trace is None:
            return []
        return trace.constants

    def _dynamic(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(argument for i, argument in enumerate(arguments) if i not in self._static)

    def _find_trace(self, arguments: Sequence[Any]) -> tuple[list[Any], _Trace | None]:
        """Return the leaves of the arguments, and their trace unless JAX has to make the call.

        JAX has such a cache too, but to ask it would take longer than the launch.
        """
        leaves, structure = jax.tree.flatten(self._dynamic(arguments))
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return leaves, None
        try:
            types = tuple(map(jax.typeof, leaves))
        except TypeError:
            return leaves, None  # JAX's own error names the argument.
        static = tuple(arguments[i] for i in self._static)
        key = (_tracing_context(), static, structure, types)
        if key not in self._traces:
            self._traces[key] = self._trace(arguments, leaves)
        return leaves, self._traces[key]

    def _trace(self, arguments: Sequence[Any], leaves: list[Any]) -> _Trace | None:
        traced = self._jitted.trace(*arguments)
        closed = traced.jaxpr
        if len(closed.in_avals) != len(leaves):
            return None  # The function closes over traced values, which JAX has made arguments.
        if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in closed.consts):
            return None  # It closes over something mutable, such as a `jax.Ref`.
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        jaxpr = closed.jaxpr.replace(constvars=[], invars=inputs)
        constants = list(map(_own_copy, closed.consts))
        nested = functools.partial(self._jit(jaxpr), *constants)
        return _Trace(jaxpr, constants, traced.out_info[1].tree, nested, {})

    def _launcher(
        self, trace: _Trace, arguments: Sequence[Any], leaves: list[Any]
    ) -> Callable[..., Any]:
        """Return what runs a trace, given the leaves of the arguments."""
        if is_traced(leaves):
            return trace.nested
        home = self._home
        if home is None and trace.constants:
            home = _first_committed(itertools.chain(leaves, trace.constants))
        if home not in trace.launchers:
            if is_compiling():
                return trace.nested
            constants = [_placed(constant, home) for constant in trace.constants]
            trace.launchers[home] = functools.partial(self._compile(trace, arguments), *constants)
        return trace.launchers[home]

    def _compile(self, trace: _Trace, arguments: Sequence[Any]) -> Callable[..., Any]:
        """Return the trace as a jitted function of flat arguments. It may be compiled already."""
        is_donated = [False] * len(trace.constants)
        for i, argument in enumerate(arguments):
            if i not in self._static:
                is_donated += [i in self._donated] * len(jax.tree.leaves(argument))
        options: dict[str, Any] = {"donate_argnums": tuple(np.flatnonzero(is_donated).tolist())}
        if self._in_shardings is not None:
            shardings = _for_each_leaf(self._in_shardings, self._dynamic(arguments))
            options["in_shardings"] = (None,) * len(trace.constants) + shardings
        if self._out_shardings is not None:
            options["out_shardings"] = tuple(jax.tree.leaves(self._out_shardings))
        key = (_key_of(trace.jaxpr), *options.items())
        return self._compiled.equal_to(key, self._jit(trace.jaxpr, **options))

    def _jit(self, jaxpr: "Jaxpr", **options: Any) -> Callable[..., Any]:
        def run(*inputs: Any) -> tuple[Any, ...]:
            return tuple(jax.core.eval_jaxpr(jaxpr, [], *inputs))

        run.__name__ = self._name  # It is what profiles show.
        return jax.jit(run, **options)


@jax.jit
def _nothing() -> None:
    return None


def _tracing_context() -> Hashable:
    """Return an object that is the same for as long as JAX would use its earlier traces again.

    It changes with x64, the mesh and every other setting that can change a trace.
    """
    return _nothing.trace().jaxpr


def _for_each_leaf(prefix: PyTree, tree: PyTree) -> tuple[Any, ...]:
    """Return the entry of `prefix`, which may be `None`, that applies to each leaf of `tree`."""
    structure: Any
    entries, structure = jax.tree.flatten(prefix, lambda entry: entry is None)
    repeated = []
    for entry, subtree in zip(entries, structure.flatten_up_to(tree), strict=True):
        repeated += [entry] * len(jax.tree.leaves(subtree))
    return tuple(repeated)


def _own_copy(constant: Any) -> Any:
    """Copy a NumPy array that the user may still write to. Our copies are marked as read-only."""
    if isinstance(constant, jax.Array):
        return constant
    array = np.asarray(constant)
    if array.flags.writeable:
        array = array.copy()
        array.flags.writeable = False
    return array


def _first_committed(arrays: Iterable[Any]) -> Sharding | None:
    """Return where a program runs, if one of these arrays has been put on certain devices."""
    for array in arrays:
        if getattr(array, "committed", False):
            return array.sharding
    return None


def _placed(constant: Any, home: Sharding | None) -> Any:
    """Return a constant on a program's devices, so that no launch has to transfer it."""
    with jax.transfer_guard("allow"):
        if home is None:
            return jax.device_put(constant)
        sharding = _first_committed([constant])
        if sharding is not None and same_place(sharding, home):
            return constant
        return put(constant, replicated(home))


def _key_of(jaxpr: "Jaxpr") -> Hashable:
    """Return a value that is equal for two traces only if they compute the same."""
    numbers: dict[Hashable, int] = {}  # A trace that is nested many times is written out once.

    @functools.cache
    def number_of(jaxpr: "Jaxpr") -> int:
        names: dict[Any, int] = {}

        def define(variables: Sequence[Any]) -> Hashable:
            for variable in variables:
                names[variable] = len(names)
            return tuple(variable.aval for variable in variables)

        def use(atom: Any) -> Hashable:
            if hasattr(atom, "val"):  # It is a literal.
                return atom.aval, np.asarray(atom.val).tobytes()
            return names[atom]

        steps = [define([*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            parameters = equation.params
            if equation.primitive.name in _WITH_RULES:
                parameters = {k: v for k, v in parameters.items() if _is_trace(v) or k == "name"}
            settings = tuple((name, setting_key(value)) for name, value in parameters.items())
            inputs = tuple(map(use, equation.invars))
            outputs = define(equation.outvars)
            steps.append((equation.primitive, settings, repr(equation.ctx), inputs, outputs))
        steps.append(tuple(map(use, jaxpr.outvars)))
        return numbers.setdefault(tuple(steps), len(numbers))

    def setting_key(value: Any) -> Any:
        if _is_trace(value) and len(getattr(value, "consts", ())):
            return value  # The user has jitted it, with constants of its own.
        if _is_trace(value):
            return "trace", number_of(getattr(value, "jaxpr", value))
        if isinstance(value, tuple | list):
            return tuple(map(setting_key, value))
        try:
            hash(value)
        except TypeError:
            return object()
        return type(value), value

    number_of(jaxpr)
    return tuple(numbers)


def _is_trace(value: Any) -> bool:
    return hasattr(value, "eqns")
