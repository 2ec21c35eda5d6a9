"""Memory for batches.

Every source takes the memory for its rows from `aligned_empty`. While a loop reads, that memory
comes from the loop's `BufferPool`, because the kernel needs as long to provide fresh pages as we
need to fill them. In a worker process the pool's buffers are shared with the training process.
"""

import collections
import contextlib
import contextvars
import math
import threading
import time
import weakref
from collections.abc import Iterator

import numpy as np

_ALIGNMENT = 64  # A CPU device takes over an array that begins on such a boundary, with no copy.
_IDLE_SECONDS = 2.0  # A pool frees a buffer that has lain unused for this long.

_pool_in_use: contextvars.ContextVar["BufferPool | None"] = contextvars.ContextVar(
    "jaxbatch_buffer_pool", default=None
)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array like `np.empty`, which is aligned, and comes from the pool in use if any."""
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or not size:
        return np.empty(shape, dtype)
    pool = _pool_in_use.get()
    if pool is None or size < pool.smallest:
        return np.ndarray(shape, dtype, _aligned_bytes(size))
    return np.ndarray(shape, dtype, pool.take(size))


class BufferPool:
    """Lends out buffers, and takes each one back when nothing can see it any more.

    The pool grows to as many buffers as are in use at once, and shrinks when they lie unused.
    Dropping it frees the unused ones. The others are freed with the batches that use them.
    """

    smallest = 2**18
    """Below this many bytes, `malloc` already uses its memory again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unused: list[tuple[np.ndarray, float]] = []
        # The garbage collector may return a buffer while this thread holds the lock. So returned
        # buffers first wait in a queue that needs none.
        self._returned: collections.deque[tuple[np.ndarray, float]] = collections.deque()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make `aligned_empty` take its memory from this pool, on this thread."""
        token = _pool_in_use.set(self)
        try:
            yield
        finally:
            _pool_in_use.reset(token)

    def take(self, size: int) -> np.ndarray:
        """Return a vector of at least `size` bytes."""
        buffer = self._find_unused(size)
        if buffer is None:
            buffer = self.allocate(size)
        # NumPy makes a view of a view point at the first array whose base is no array. Going
        # through a memoryview makes `lent` that array. So every slice of the batch keeps it alive,
        # and so does JAX for as long as it reads or shares the memory.
        lent = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self), buffer).atexit = False
        return lent

    def allocate(self, size: int) -> np.ndarray:
        return _aligned_bytes(size)

    def free_unused(self) -> None:
        with self._lock:
            self._returned.clear()
            self._unused.clear()

    def _find_unused(self, size: int) -> np.ndarray | None:
        with self._lock:
            while self._returned:
                self._unused.append(self._returned.popleft())
            oldest = time.monotonic() - _IDLE_SECONDS
            self._unused = [(buffer, since) for buffer, since in self._unused if since > oldest]
            # The newest comes first, since it may still be in the CPU's cache.
            for i in reversed(range(len(self._unused))):
                buffer, _ = self._unused[i]
                if size <= len(buffer) <= size * 5 // 4:
                    del self._unused[i]
                    return buffer
        return None


def _give_back(pool_reference: weakref.ref[BufferPool], buffer: np.ndarray) -> None:
    pool = pool_reference()
    if pool is not None:
        pool._returned.append((buffer, time.monotonic()))


def _aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT - 1, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
