"""What a Python value is made of, one level deep: a function's variables, an object's attributes.

`fingerprint.py` follows these parts to the end, and `pickling.py` follows them to the one that
cannot be pickled. Each part has a label, which is added to its owner's name: `.rate` for an
attribute, `[3]` for an item, and ` > rate` for a variable that a function uses.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from typing import Any, NamedTuple, TypeAlias

Parts: TypeAlias = dict[str, Any]

WRAPPERS = (
    functools.partial,
    types.MethodType,
    types.BuiltinMethodType,
    types.MethodWrapperType,
    staticmethod,
    classmethod,
    property,
)

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PICKLE_PROTOCOL = 5  # With it, libraries hand over their buffers without copying them.


class Code(NamedTuple):
    """What a function's code does, apart from its name, its comments and where it was written."""

    digest: str
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]
    """Every global and attribute that it mentions."""


@functools.lru_cache(maxsize=1024)
def read_code(code: types.CodeType) -> Code:
    """Describe `code`, together with the functions that are defined inside it."""
    signature = (code.co_argcount, code.co_kwonlyargcount, code.co_varnames)
    steps: list[Any] = [signature, code.co_exceptiontable]
    global_names: set[str] = set()
    imports: set[str] = set()
    names = set(code.co_names)
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, types.CodeType):
            inner = read_code(argument)
            global_names.update(inner.globals)
            imports.update(inner.imports)
            names.update(inner.names)
            argument = inner.digest
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))  # Each process orders a set in its own way.
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(argument)
        elif instruction.opname == "IMPORT_NAME":
            imports.add(argument)
        elif instruction.opname == "KW_NAMES":  # Python 3.11 does not look these up.
            argument = code.co_consts[instruction.arg or 0]
        steps.append((instruction.opname, argument))
    digest = hashlib.sha256(ascii(steps).encode()).hexdigest()
    return Code(digest, tuple(sorted(global_names)), tuple(sorted(imports)), frozenset(names))


def is_library(module_name: Any) -> bool:
    """Return whether a module is Python's or an installed package's, and so not the user's own."""
    if not isinstance(module_name, str) or module_name in ("__main__", "__mp_main__"):
        return False
    package = module_name.partition(".")[0]
    if package == "jaxbatch" or package in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None)
    if path is None:  # A namespace package has no file, but its modules have.
        path = getattr(sys.modules.get(module_name), "__file__", None)
    if not isinstance(path, str):
        return False
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def import_path(value: Any) -> str | None:
    """Return the name by which a function or a class can be imported, if there is one."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    found = sys.modules.get(module)
    for attribute in name.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    if found is not value:
        return None
    return f"{module}.{name}"


def function_parts(function: types.FunctionType, *, is_own: bool) -> Parts:
    """Return a function's closure and defaults. For the user's own, add globals and attributes."""
    code = function.__code__
    variables = {}
    if is_own:
        for name in read_code(code).globals:
            if name in function.__globals__:
                variables[name] = function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            variables[name] = cell.cell_contents
    parameters = code.co_varnames[: code.co_argcount]
    variables.update(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    variables.update(function.__kwdefaults__ or {})

    parts = {f" > {name}": value for name, value in variables.items()}
    for name, value in vars(function).items():
        if is_own and not _is_special(name):
            parts[f".{name}"] = value
    return parts


def class_parts(class_: type) -> Parts:
    """Return a class's bases, methods and attributes, without what Python notes about it."""
    parts = {".__bases__": class_.__bases__}
    for name, value in list(vars(class_).items()):
        if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
            continue
        if not _is_special(name) or name == "__call__" or inspect.isfunction(value):
            parts[f".{name}"] = value
    return parts


def wrapper_parts(value: Any) -> Parts:
    """Return what one of the `WRAPPERS` stands for."""
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {".__self__": value.__self__, ".__func__": value.__func__}
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return {".__self__": value.__self__, ".__name__": value.__name__}
    if isinstance(value, staticmethod | classmethod):
        return {".__func__": value.__func__}
    return {".fget": value.fget}


def item_parts(container: Any) -> Parts:
    """Return the items of a dict or of a sequence."""
    if not isinstance(container, dict | types.MappingProxyType):
        return {f"[{i}]": item for i, item in enumerate(container)}
    parts = {}
    for i, (key, item) in enumerate(list(container.items())):
        if type(key) in (str, int):
            parts[f"[{key!r}]"] = item
        else:
            parts[f"[key {i}]"] = key
            parts[f"[value {i}]"] = item
    return parts


def slots_of(class_: type) -> Parts:
    """Return the descriptors of the attributes that a class keeps outside its `__dict__`."""
    slots = {}
    for base in class_.__mro__:
        if "__slots__" in vars(base):
            for slot in filter(inspect.ismemberdescriptor, vars(base).values()):
                slots[f".{slot.__name__}"] = slot
    return slots


def attribute_parts(value: Any, slots: Parts) -> Parts:
    """Return an object's attributes, without running any of its code."""
    parts = {}
    if type(value).__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__").copy()
        parts = {f".{name}": attribute for name, attribute in attributes.items()}
    for label, slot in slots.items():
        try:
            parts[label] = slot.__get__(value)
        except AttributeError:  # It is not assigned yet.
            continue
    return parts


def pickled_parts(value: Any) -> Parts:
    """Return what `pickle` would save of an object, or raise if it would.

    That shows what a library keeps outside Python, such as a tokenizer's vocabulary, and leaves out
    its locks and caches.
    """
    reduce = copyreg.dispatch_table.get(type(value))
    reduced: Any
    if reduce is None:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    else:
        reduced = reduce(value)
    if isinstance(reduced, str):
        return {".__name__": reduced}

    padded: Any = (*reduced, None, None, None)
    maker, arguments, state, items, pairs = padded[:5]
    parts: Parts = {".__reduce__": (maker, *arguments)}
    if type(state) is dict and all(isinstance(name, str) for name in state):
        parts |= {f".{name}": attribute for name, attribute in state.items()}
    else:
        parts[".__getstate__"] = state
    if items is not None or pairs is not None:
        parts[".items"] = [*(items or ()), *(pairs or ())]
    return parts


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
