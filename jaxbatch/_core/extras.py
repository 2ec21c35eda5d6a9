"""The optional libraries, which are imported only when a feature needs them.

No module imports one at its top. It calls `require` to use a library, and `is_instance` to
recognise a library's objects among the user's data.
"""

import importlib
import sys
from typing import Any

PACKAGES = {
    "images": '"opencv-python-headless>=4.13" "pillow>=11"',
    "orbax": "orbax-checkpoint",
    "parquet": "fsspec pyarrow",
    "processes": 'cloudpickle "loky>=3.7" psutil',
    "progress": "tqdm",
    "remote": "aiohttp fsspec",
    "tfds": 'google-crc32c "protobuf>=5" array-record',
    "tfrecord": 'google-crc32c "protobuf>=5"',
    "zstd": "backports.zstd",
}
"""What each extra installs. Naming these to pip works however jaxbatch itself was installed."""


def require(module: str, feature: str, extra: str) -> Any:
    """Import `module`. If it is missing, the error says that `feature` needs this `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs the packages of the extra jaxbatch[{extra}] ({error}). "
            f"Install them with: pip install {PACKAGES[extra]}"
        ) from error


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Return whether `value` is an instance of one of the named `classes` of `module`.

    It imports nothing, since a library that was never imported has no instances.
    """
    library = sys.modules.get(module)
    if library is None:
        return False
    for class_name in classes:
        # The class may be missing from this version, or while another thread imports the library.
        class_ = getattr(library, class_name, None)
        if class_ is not None and isinstance(value, class_):
            return True
    return False
