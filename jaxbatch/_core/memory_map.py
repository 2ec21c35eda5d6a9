"""Maps of files on Linux. Python's own `mmap` is not used, since each keeps a descriptor open."""

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np


def map_file(descriptor: int, size: int, *, writable: bool) -> np.ndarray:
    """Return the first `size` bytes of a file. The map ends with the last view of them."""
    protection = mmap.PROT_READ
    if writable:
        protection |= mmap.PROT_WRITE
    address = libc().mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    buffer = (ctypes.c_char * size).from_address(address)
    # It is not unmapped at exit, since a thread may still be reading then.
    weakref.finalize(buffer, libc().munmap, address, size).atexit = False
    memory = memoryview(buffer)
    return np.frombuffer(memory if writable else memory.toreadonly(), np.uint8)


@functools.cache
def libc() -> Any:
    library: Any = ctypes.CDLL(None, use_errno=True)
    extent = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.argtypes = [*extent, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mmap.restype = ctypes.c_void_p
    library.madvise.argtypes = [*extent, ctypes.c_int]
    library.munmap.argtypes = extent
    return library
