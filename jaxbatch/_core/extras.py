"""Optional libraries, imported when a feature needs them."""

import importlib
import sys
from typing import Any


def require(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs {module.split('.')[0]}. "
            f'Install it with: pip install "jaxbatch[{extra}]"'
        ) from error


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` that imports nothing: a library that was never imported has no instances."""
    library = sys.modules.get(module)
    return bool(library) and any(isinstance(value, getattr(library, c, ())) for c in classes)
