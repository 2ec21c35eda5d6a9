"""The fingerprint of a function: its code, and every value that it can reach.

A fingerprint has a short text for each part, under a name such as `f > config.rate`. So two of them
can say what differs. It follows closures, defaults, attributes and items wherever they lead. It
follows globals only in the user's own code, and knows a library's functions and classes by name.

There are two kinds, which differ only in how they know arrays and other objects.

| Kind    | For                 | Arrays                       | Objects                          |
| Quick   | `scan` and `Loader` | By identity, or a few bytes  | By their attributes, or identity |
| Lasting | `precompute`        | By their contents            | By what `pickle` would save      |

A lasting one is equal in every process that runs the same program. It holds digests and no values,
since it is stored, and a function may close over a password. Taking either kind never raises.
"""

import collections
import contextlib
import gc
import hashlib
import inspect
import itertools
import logging
import marshal
import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import is_typed_key
from jaxbatch._core.extras import is_instance
from jaxbatch._running import parts
from jaxbatch._running.parts import Parts

Accepted: TypeAlias = dict[str, list[str | None]]
"""For each part, the texts that count as unchanged. `None` stands for a part that is not there."""

# How each of the simplest values is written. `repr` refuses a huge integer.
_SPELLINGS: dict[type, Callable[[Any], str]] = {
    type(None): repr,
    bool: repr,
    int: hex,
    float: repr,
    complex: repr,
    str: repr,
}
_PLAIN = frozenset({*_SPELLINGS, bytes, list, tuple, dict})
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
_BUFFERS = (bytes, bytearray, memoryview, pickle.PickleBuffer)

_TALLY = "#"  # It begins the text of a container, in which a call may keep a log or a cache.
_MOST_ITEMS = 256  # A longer container is one part, and is read this many items at a time.
_LONGEST_NAME = 4096  # This ends a chain of objects that might go on for ever.
_MOST_QUICK_PARTS = 2**17
_MOST_QUICK_BYTES = 2**21
_BYTES_AT_ONCE = 2**22
_POINTER_BYTES = np.dtype(object).itemsize

# Flax and `abc` keep these for themselves. They are many, and say nothing about what a call gives.
_BOOKKEEPING = {"._trace_state", "._pytree__state", "._pytree__nodes", "._id", "._abc_impl"}


class Fingerprint(NamedTuple):
    parts: dict[str, str]
    references: list[Any]
    """While these live, no other object gets the identity of one that is named in `parts`."""


def fingerprint(
    name: str, value: Any, *, lasting: bool, stand_in: Callable[[Any], Any] | None = None
) -> Fingerprint:
    """Return the fingerprint of a function, or of any other value.

    `stand_in` is asked about each array and object, and may return something to take in its place.
    That is for files, which are known by their names and times.
    """
    walk = _Walk(lasting, stand_in, _home_of(value))
    texts = walk.texts(name, value, {})
    if lasting:
        texts = {name: _concealed(text) for name, text in texts.items()}
    return Fingerprint(texts, walk.references)


def accepted_parts(before: Fingerprint, after: Fingerprint) -> Accepted:
    """Return what counts as unchanged, given the fingerprints from before and after a call.

    If the call changed a number or a container, that is a counter, a log or a cache, and it no
    longer counts. Anything else may be as the call found it or as it left it, like a model that is
    loaded on first use.
    """
    accepted: Accepted = {}
    tallies: tuple[str, ...] = ()
    for name in before.parts | after.parts:  # A container comes before its items.
        old = before.parts.get(name)
        new = after.parts.get(name)
        if old == new:
            accepted[name] = [old]
        elif old and new and _is_tally(old) and _is_tally(new):
            tallies += (f"{name}[",)
        elif not name.startswith(tallies):
            accepted[name] = [old, new]
    return accepted


def changed_parts(accepted: Accepted, now: Fingerprint) -> list[str]:
    """Return the names of the parts that have changed. A new part changes the one that holds it."""
    texts = now.parts
    return [name for name, choices in accepted.items() if texts.get(name) not in choices]


class _Walk:
    """Goes through all that a value reaches. Each `_describe` method gives a text and the parts."""

    def __init__(self, lasting: bool, stand_in: Callable[[Any], Any] | None, home: Any) -> None:
        self.references: list[Any] = []
        self._lasting = lasting
        self._stand_in = stand_in
        self._home = home
        self._parts_left = _MOST_QUICK_PARTS
        self._bytes_left = _MOST_QUICK_BYTES
        self._methods: dict[type, Callable[[Any], tuple[str, Parts]]] = {}
        self._classes: dict[type, tuple[str | None, Parts]] = {}
        self._mentioned: set[str] = set()
        self._seen: dict[int, tuple[str, Any]] = {}

    def texts(self, name: str, value: Any, seen: dict[int, tuple[str, Any]]) -> dict[str, str]:
        """Return the text of `value` and of all its parts, apart from those that were `seen`."""
        self._seen = seen
        texts: dict[str, str] = {}
        modules = []
        # It goes level by level, so a value that several parts share gets its shortest name.
        level = [(name, value)]
        while level:
            next_level = []
            for name, value in level:
                if id(value) in seen:
                    texts[name] = f"the same as {seen[id(value)][0]}"
                    continue
                if type(value) is not tuple:  # Python may or may not share equal tuples.
                    seen[id(value)] = (name, value)
                if type(value) is types.ModuleType and self._is_own(value.__name__):
                    modules.append((name, value))
                texts[name], inner = self._describe(name, value)
                for label, part in inner.items():
                    spell = _SPELLINGS.get(type(part))
                    if spell is not None:
                        texts[name + label] = spell(part)
                    elif label not in _BOOKKEEPING:
                        next_level.append((name + label, part))
            level = next_level or list(self._mentioned_attributes(modules, texts))
        return texts

    def _mentioned_attributes(
        self, modules: list[tuple[str, types.ModuleType]], texts: dict[str, str]
    ) -> Iterator[tuple[str, Any]]:
        """Of the user's modules, yield the new attributes whose names the code so far mentions."""
        for name, module in modules:
            for attribute in sorted(self._mentioned.intersection(vars(module))):
                if f"{name}.{attribute}" not in texts and not attribute.startswith("__"):
                    yield f"{name}.{attribute}", vars(module)[attribute]

    def _describe(self, name: str, value: Any) -> tuple[str, Parts]:
        self._parts_left -= 1
        if len(name) > _LONGEST_NAME or (self._parts_left < 0 and not self._lasting):
            return self._unknown(value), {}
        try:
            kind = type(value)
            if self._stand_in is not None and kind not in _PLAIN:
                replacement = self._stand_in(value)
                if replacement is not value:
                    return "stand-in", {".": replacement}
            if kind not in self._methods:
                self._methods[kind] = self._method_for(value)
            return self._methods[kind](value)
        except Exception:
            return self._unknown(value), {}

    def _unknown(self, value: Any) -> str:
        """What cannot be seen into makes `scan` trace again, and is left to the spot check."""
        if self._lasting:
            return type(value).__qualname__
        return f"unknown {uuid.uuid4()}"

    def _method_for(self, value: Any) -> Callable[[Any], tuple[str, Parts]]:
        kind = type(value)
        if kind in _SPELLINGS or issubclass(kind, np.generic | np.dtype | range | logging.Logger):
            return self._describe_by_repr
        if kind in _BUFFERS:
            return self._describe_buffer
        if kind in _CONTAINERS:
            return self._describe_container
        if issubclass(kind, np.ndarray):
            return self._describe_numpy
        if isinstance(value, jax.Array) or is_instance(value, "torch", "Tensor"):
            return self._describe_tensor
        if issubclass(kind, types.ModuleType):
            return self._describe_module
        if is_instance(value, "absl.flags", "FlagValues"):
            return self._describe_flags
        if is_instance(value, "flax.nnx", "Variable") and not self._lasting:
            return self._describe_variable
        if issubclass(kind, parts.WRAPPERS):
            return self._describe_wrapper
        if issubclass(kind, type):
            return self._describe_class
        if callable(value):
            return self._describe_callable
        return self._describe_object

    def _describe_by_repr(self, value: Any) -> tuple[str, Parts]:
        if type(value) in _SPELLINGS:
            return _SPELLINGS[type(value)](value), {}
        if isinstance(value, np.generic):  # Its `repr` depends on NumPy's print options.
            return f"{value.dtype} {value.item()!r}", {}
        if isinstance(value, logging.Logger):
            return "logger", {}
        return repr(value), {}

    def _describe_buffer(self, value: Any) -> tuple[str, Parts]:
        return f"bytes {_digest([value])}", {}

    def _describe_module(self, module: types.ModuleType) -> tuple[str, Parts]:
        return f"module {module.__name__}", {}

    def _describe_flags(self, flags: Any) -> tuple[str, Parts]:
        """Take only the values, since the rest has addresses in it, which differ by process."""
        return "flags", {f".{name}": flags[name].value for name in flags}

    def _describe_container(self, container: Any) -> tuple[str, Parts]:
        text = f"{_TALLY}{type(container).__name__} of {len(container)}"
        if isinstance(container, set | frozenset):  # Each process orders a set in its own way.
            return f"{text} {_digest(sorted(self._content([item]) for item in container))}", {}
        if len(container) <= _MOST_ITEMS:
            items = parts.item_parts(container)
            return f"{text} {''.join(items)}", items
        if isinstance(container, Mapping):
            container = itertools.chain(container.keys(), container.values())
        return f"{text} {_digest(map(self._content, _in_groups(container)))}", {}

    def _content(self, items: list[Any]) -> bytes:
        """Return bytes that are equal for equal items. The items are too many to name."""
        if _is_plain(items):
            return marshal.dumps(items, 2)  # Later versions also record which objects are shared.
        seen = self._seen
        try:
            return ascii(self.texts("", items, seen.copy())).encode()
        finally:
            self._seen = seen

    def _describe_numpy(self, array: np.ndarray) -> tuple[str, Parts]:
        text = f"array {array.dtype} {array.shape}"
        if not self._lasting:
            is_small = array.nbytes <= min(self._bytes_left, _MOST_QUICK_BYTES // 2)
            if not is_small:
                return f"{text} {self._identity(array)}", {}
            self._bytes_left -= array.nbytes
        inner = {}
        if isinstance(array, np.ma.MaskedArray):
            inner[".mask"] = np.ma.getmaskarray(array)
        return f"{text} {_digest(self._array_content(np.asarray(array)))}", inner

    def _array_content(self, array: np.ndarray) -> Iterator[Any]:
        if array.dtype.hasobject:
            yield from map(self._content, _in_groups(array.flat))
            return
        rows = np.atleast_1d(array)
        step = max(1, _BYTES_AT_ONCE * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), step):
            yield rows[start : start + step].ravel().view(np.uint8)

    def _describe_tensor(self, tensor: Any) -> tuple[str, Parts]:
        if not self._lasting:
            return f"tensor {self._identity(tensor)}", {}
        text = f"tensor {tensor.dtype} {tuple(tensor.shape)}"
        if is_typed_key(tensor):
            tensor = jax.random.key_data(tensor)
        elif not isinstance(tensor, jax.Array):  # NumPy lacks some of PyTorch's dtypes.
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            tensor = flat.view(sys.modules["torch"].uint8)
        return f"{text} {_digest(self._array_content(np.asarray(tensor)))}", {}

    def _describe_variable(self, variable: Any) -> tuple[str, Parts]:
        """A model has hundreds of NNX variables, so each is one part if it holds one array."""
        text, inner = self._describe_object(variable)
        text += f" {inner.pop('._var_metadata', None)}"
        if isinstance(inner.get("._raw_value"), jax.Array):
            text += f" {self._identity(inner.pop('._raw_value'))}"
        return text, inner

    def _describe_wrapper(self, wrapper: Any) -> tuple[str, Parts]:
        return type(wrapper).__name__, parts.wrapper_parts(wrapper)

    def _describe_class(self, class_: type) -> tuple[str, Parts]:
        if self._is_own(class_.__module__):
            return f"class {class_.__qualname__}", parts.class_parts(class_)
        return f"class {class_.__module__}.{class_.__qualname__}", {}

    def _describe_callable(self, value: Any) -> tuple[str, Parts]:
        is_function = isinstance(value, types.FunctionType)
        attributes = getattr(value, "__dict__", {})
        if not (is_function or "__wrapped__" in attributes):
            return self._describe_object(value)
        if not self._is_own(value.__module__) and parts.import_path(value):
            return f"function {parts.import_path(value)}", {}
        if is_function:
            return self._describe_function(value)
        # A decorator such as `jax.jit` or `functools.cache` has made it from a function.
        text = "decorated"
        inner: Parts = {}
        if not self._lasting or self._is_own(type(value).__module__):
            text, inner = self._describe_object(value)
        return text, inner | {".__wrapped__": attributes["__wrapped__"]}

    def _describe_function(self, function: types.FunctionType) -> tuple[str, Parts]:
        is_own = self._is_own(function.__globals__.get("__name__"))
        inner = parts.function_parts(function, is_own=is_own)
        code = parts.read_code(function.__code__)
        if is_own:
            self._mentioned |= code.names
            for module in code.imports:
                if module in sys.modules and self._is_own(module):
                    inner[f" > {module}"] = sys.modules[module]
        return f"function {code.digest}", inner

    def _describe_object(self, value: Any) -> tuple[str, Parts]:
        kind = type(value)
        if kind not in self._classes:
            is_own = self._is_own(kind.__module__)
            name = None if is_own else f"{kind.__module__}.{kind.__qualname__}"
            self._classes[kind] = (name, parts.slots_of(kind))
        library_name, slots = self._classes[kind]
        text = library_name or "object"

        inner = None
        if self._lasting and not isinstance(value, Iterator):
            with contextlib.suppress(Exception):
                inner = parts.pickled_parts(value)
        if inner is None:
            inner = parts.attribute_parts(value, slots)
            if issubclass(kind, _CONTAINERS):
                inner[".items"] = _as_builtin(value)
            elif not self._lasting and _may_hide_values(kind, slots):
                text += f" {self._identity(value)}"
        if library_name is None:
            inner[".__class__"] = kind
        return f"{text} {''.join(inner)}", inner

    def _identity(self, value: Any) -> int:
        """Return a number for this very object, if possible without keeping the object alive."""
        # Python gives the same weak reference again for as long as someone holds it.
        with contextlib.suppress(TypeError):
            value = weakref.ref(value)
        self.references.append(value)
        return id(value)

    def _is_own(self, module: Any) -> bool:
        return module == self._home or not parts.is_library(module)


def _home_of(function: Any) -> str | None:
    """Return the module of a function. It counts as the user's, even in an installed package."""
    if isinstance(function, types.FunctionType | types.MethodType):
        with contextlib.suppress(Exception):
            return inspect.unwrap(function).__module__
    return None


def _may_hide_values(kind: type, slots: Parts) -> bool:
    """Return whether an object is larger than its attributes explain, as one made in C is."""
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    shown_bytes = object.__basicsize__ + pointers * _POINTER_BYTES
    return kind is object or kind.__basicsize__ > shown_bytes


def _as_builtin(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, set | frozenset):
        return set(container)
    return list(container)


def _is_plain(items: list[Any]) -> bool:
    """Return whether there are only numbers and texts in `items`, at a few levels at most."""
    for _ in range(8):
        if not _PLAIN.issuperset(map(type, items)):
            return False
        items = gc.get_referents(*items)
        if not items:
            return True
    return False


def _in_groups(items: Iterable[Any]) -> Iterator[list[Any]]:
    remaining = iter(items)
    while True:
        group = list(itertools.islice(remaining, _MOST_ITEMS))
        if not group:
            return
        yield group


def _is_tally(text: str) -> bool:
    return text[0] in f"{_TALLY}-0123456789"


def _concealed(text: str) -> str:
    digest = _digest([ascii(text).encode()])
    if _is_tally(text):
        return f"{_TALLY}{digest}"
    return f"={digest}"


def _digest(pieces: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:24]
