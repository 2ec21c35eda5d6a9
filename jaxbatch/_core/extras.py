"""Optional libraries, imported when a feature needs them."""

import importlib
import sys
from typing import Any

PACKAGES = {
    "images": '"opencv-python-headless>=4.13"',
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
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs the packages of the extra jaxbatch[{extra}] ({error}). "
            f"Install them with: pip install {PACKAGES[extra]}"
        ) from error


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` that imports nothing: a library that was never imported has no instances."""
    library = sys.modules.get(module)
    return bool(library) and any(isinstance(value, getattr(library, c, ())) for c in classes)
