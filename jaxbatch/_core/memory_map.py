"""Maps of files on Linux. Python's own `mmap` is not used, since each keeps a descriptor open."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

_CLOSE_ON_EXEC = 1


def map_file(descriptor: int, size: int, *, writable: bool) -> np.ndarray:
    """Return the first `size` bytes of a file. The map ends with the last view of them."""
    protection = mmap.PROT_READ
    if writable:
        protection |= mmap.PROT_WRITE
    address = libc().mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise _last_error()
    buffer = (ctypes.c_char * size).from_address(address)
    # It is not unmapped at exit, since a thread may still be reading then.
    weakref.finalize(buffer, libc().munmap, address, size).atexit = False
    memory = memoryview(buffer)
    return np.frombuffer(memory if writable else memory.toreadonly(), np.uint8)


def open_memory_file(name: str) -> int:
    """Return the descriptor of a new file in memory. conda's Python has no `os.memfd_create`."""
    if sys.platform != "linux" or not hasattr(libc(), "memfd_create"):
        raise OSError("This system has no files in memory.")
    descriptor = libc().memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


@functools.cache
def libc() -> Any:
    library: Any = ctypes.CDLL(None, use_errno=True)
    extent = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.argtypes = [*extent, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mmap.restype = ctypes.c_void_p
    library.madvise.argtypes = [*extent, ctypes.c_int]
    library.munmap.argtypes = extent
    return library
