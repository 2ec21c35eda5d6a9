"""Runs the programs of one call of `scan`, and holds the carry between them."""

import collections
import numbers
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, is_compiling, is_traced
from jaxbatch._drivers.carry import SettingsChanged, freeze, numeric_settings, thaw
from jaxbatch._drivers.loops import Step
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.program import Program
from jaxbatch._placement.layout import Layout, replicated
from jaxbatch._placement.shard import mesh_of

# For each `f` and structure of carry: which numbers in Equinox modules `f` was seen to change.
_replaced: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Runner:
    """Holds the carry and `args`, frozen and on the batch's devices."""

    def __init__(self, step: Step, carry: Any, args: Any, pipeline: Pipeline, donate: bool) -> None:
        self._step = step
        self._finisher = pipeline.finisher
        self._layout = pipeline.layout

        given_carry = freeze(carry)
        by_structure = _replaced.setdefault(step.f, collections.defaultdict(set))
        self._replaced_numbers = by_structure[jax.tree.structure(given_carry)]
        if self._replaced_numbers:
            given_carry = freeze(carry, self._replaced_numbers)
        given_args = freeze(args)
        self.carry = _near_batches(given_carry, self._layout)
        self._args = _near_batches(given_args, self._layout)

        # A stream always donates, so that its blocks share one carry and one program.
        self._donates = donate or not pipeline.is_resident
        if is_traced(self.carry, self._args):
            self._donates = False
        if self._donates:
            kept = _buffers((self._args, self._finisher), (given_args, self._finisher))
            if not donate:
                kept |= _buffers(self.carry, given_carry)
            self.carry = _with_own_buffers(self.carry, given_carry, kept)
        # The user's own arrays are donated, and `f` may close over them too.
        self._may_share_constants = self._donates and donate

    def run(self, loop: Callable[..., Any], static: Any, *arguments: Any) -> list[PyTree]:
        """Run a loop of `loops.py`, keep its carry, and return its other results.

        A Python number in an Equinox module is first taken for a setting. If `f` replaces it, or
        fails with it, the loop is traced again with that number as an array.
        """
        first_failure = None
        while True:
            donates = self._donates and not is_traced(self.carry)
            program = self._step.jit(loop, static=1, donate=donates)
            try:
                with mesh_of(self._layout.lead):
                    results = self._launch(program, static, arguments)
            except SettingsChanged as changed:
                positions = list(changed.args)
            except (AttributeError, TypeError) as error:
                positions = numeric_settings(self.carry)
                if not positions and first_failure:  # So the numbers were not the cause.
                    self._replaced_numbers.clear()
                    raise first_failure from None
                if not positions:
                    raise
                first_failure = error
            else:
                self.carry = results[0]
                return list(results[1:])
            self._replaced_numbers.update(positions)
            refrozen = freeze(thaw(self.carry), self._replaced_numbers)
            self.carry = _near_batches(refrozen, self._layout)

    def _launch(self, program: Program, static: Any, arguments: tuple[Any, ...]) -> Any:
        others = (self._args, self._finisher, *arguments)
        if self._may_share_constants:
            constants = program.constants(self._step, static, self.carry, *others)
            if constants:
                kept = _buffers(constants, constants)
                self.carry = _with_own_buffers(self.carry, self.carry, kept)
            self._may_share_constants = False
        return program(self._step, static, self.carry, *others)


def _near_batches(tree: PyTree, layout: Layout) -> PyTree:
    """Place a fresh carry as a returned one would be, so that a second call compiles nothing."""
    lead = layout.lead
    if (lead is not None and not lead.is_fully_addressable) or is_traced(tree) or is_compiling():
        return tree

    def move(leaf: Any) -> Any:
        if lead is None:
            return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
        is_array = isinstance(leaf, jax.Array | np.ndarray | numbers.Number)
        if not is_array or getattr(leaf, "committed", False):
            return leaf
        return jax.device_put(leaf, replicated(lead))

    return jax.tree.map(move, tree)


def _with_own_buffers(carry: PyTree, given: PyTree, kept: set[int | None]) -> PyTree:
    """Copy the arrays that cannot be donated: those that are `kept`, or in the carry twice."""
    taken = set(kept)

    def own(leaf: Any, given_leaf: Any) -> Any:
        buffer = _buffer(leaf, given_leaf)
        if buffer is not None and buffer in taken:
            return jax.device_put(leaf, may_alias=False)
        taken.add(buffer)
        return leaf

    return jax.tree.map(own, carry, given)


def _buffers(placed: PyTree, given: PyTree) -> set[int | None]:
    """Identify the memory of a tree on the batch's devices. `given` is how the user has it."""
    return set(map(_buffer, jax.tree.leaves(placed), jax.tree.leaves(given)))


def _buffer(array: Any, given: Any) -> int | None:
    if not isinstance(array, jax.Array) or is_traced(array):
        return None
    try:
        return array.addressable_shards[0].data.unsafe_buffer_pointer()
    except Exception:  # It has no shard here; or its backend, like Pathways, shows no pointers.
        return id(given)
