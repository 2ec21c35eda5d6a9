"""How a worker process's results reach the training process without being copied.

The worker reads into *segments*: files in memory that have no name, and that both processes map.
They take no room in `/dev/shm`, and the kernel frees one when no process maps it any more, so even
`kill -9` leaves none behind. A reply holds the pickled result, in which each large array stands as
a *loan* of its place in a segment. The worker keeps that array alive until the loan is returned,
which happens when nothing in the training process can see the memory.

Where there can be no segment, as on any system but Linux, arrays are pickled with the rest.
"""

import collections
import functools
import io
import itertools
import os
import pickle
import weakref
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.buffers import BufferPool, aligned_empty
from jaxbatch._core.extras import require
from jaxbatch._core.memory_map import map_file, open_memory_file

# A process can have only so many maps. This many are reached only if the user keeps the batches.
_MOST_SEGMENTS = 1024
_MOST_DESCRIPTORS = 128  # A new segment holds one until the next reply.


class _Loan(NamedTuple):
    number: int
    segment: int
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _Reply(NamedTuple):
    pickled: bytes
    loans: list[_Loan]
    segments: dict[int, int]
    """The size of every segment that the worker has."""
    new_segments: list[int]
    """Those whose descriptors follow this reply."""


class Lender(BufferPool):
    """The worker's side. It is also the pool of buffers that the worker reads into."""

    smallest = 2**14

    def __init__(self, connection: Any) -> None:
        super().__init__()
        self._connection = connection
        self._numbers = itertools.count()
        self._addresses: dict[int, range] = {}  # These are the segments, by their numbers.
        self._descriptors: dict[int, int] = {}
        self._lent: dict[int, np.ndarray] = {}

    def allocate(self, size: int) -> np.ndarray:
        is_full = len(self._addresses) >= _MOST_SEGMENTS
        if is_full or len(self._descriptors) >= _MOST_DESCRIPTORS:
            return super().allocate(size)
        try:
            with open(open_memory_file("jaxbatch"), "r+b", buffering=0) as file:
                file.truncate(size)
                segment = map_file(file.fileno(), size, writable=True)
                descriptor = os.dup(file.fileno())
        except OSError:  # The system lacks or forbids it, or a limit on files has been reached.
            return super().allocate(size)
        number = next(self._numbers)
        self._descriptors[number] = descriptor
        self._addresses[number] = range(segment.ctypes.data, segment.ctypes.data + size)
        weakref.finalize(segment, self._addresses.pop, number)
        return segment

    def send(self, result: Any) -> None:
        """Send a result to the training process. If it cannot be pickled, nothing is sent."""
        stream = io.BytesIO()
        pickler = _pickler_class()(stream, self)
        pickler.dump(result)
        loans = pickler.loans
        for loan, array in loans:
            self._lent[loan.number] = array

        sizes = {number: len(addresses) for number, addresses in self._addresses.copy().items()}
        new = [number for number in self._descriptors if number in sizes]
        self._connection.send(_Reply(stream.getvalue(), [loan for loan, _ in loans], sizes, new))
        for number in new:
            reduction.send_handle(self._connection, self._descriptors[number], os.getppid())
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def take_back(self, loans: list[int]) -> None:
        for number in loans:
            del self._lent[number]

    def lend(self, array: np.ndarray) -> tuple[_Loan, np.ndarray] | None:
        """Return a loan and the array that it is for, which is a copy if `array` is not shared."""
        if array.dtype.hasobject or array.nbytes < self.smallest:
            return None
        place = self._place_of(array) if array.flags.c_contiguous else None
        if place is None:
            copy = aligned_empty(array.shape, array.dtype)
            place = self._place_of(copy)
            if place is None:
                return None
            copy[...] = array
            array = copy
        segment, start = place
        return _Loan(next(self._numbers), segment, start, array.shape, array.dtype), array

    def _place_of(self, array: np.ndarray) -> tuple[int, int] | None:
        """Return the segment that holds an array, and the byte of it at which the array begins."""
        address = array.ctypes.data
        for segment, addresses in self._addresses.copy().items():
            if address in addresses:
                return segment, address - addresses.start
        return None


class Borrower:
    """The training process's side, for one worker."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._segments: dict[int, np.ndarray] = {}
        self.returned: collections.deque[int] = collections.deque()
        """The loans that have ended. The worker is told of them with its next job."""

    def receive(self) -> pickle.Unpickler:
        """Wait for the worker's next reply, and return an unpickler of its result."""
        reply: _Reply = self._connection.recv()
        for number in reply.new_segments:
            descriptor = reduction.recv_handle(self._connection)
            try:
                self._segments[number] = map_file(descriptor, reply.segments[number], writable=True)
            finally:
                os.close(descriptor)
        for number in self._segments.keys() - reply.segments.keys():
            del self._segments[number]
        return _Unpickler(reply.pickled, [self._borrow(loan) for loan in reply.loans])

    def close(self) -> None:
        """Unmap the segments. One that a batch uses stays until that batch is gone."""
        self._segments.clear()

    def _borrow(self, loan: _Loan) -> np.ndarray:
        # As in `BufferPool.take`, every view of the array keeps `memory` alive.
        memory = np.frombuffer(self._segments[loan.segment].data, np.uint8)
        weakref.finalize(memory, self.returned.append, loan.number).atexit = False
        return np.ndarray(loan.shape, loan.dtype, memory, loan.start)


@functools.cache
def _pickler_class() -> Any:
    """Return the worker's pickler. It is defined late, since cloudpickle is an extra."""
    base: Any = require("cloudpickle", "processes=True", "processes").Pickler

    class Pickler(base):
        def __init__(self, stream: io.BytesIO, lender: Lender) -> None:
            super().__init__(stream)
            self._lender = lender
            self.loans: list[tuple[_Loan, np.ndarray]] = []

        def persistent_id(self, value: Any) -> int | None:
            loan = self._lender.lend(value) if type(value) is np.ndarray else None
            if loan is None:
                return None
            self.loans.append(loan)
            return len(self.loans) - 1

    return Pickler


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: list[np.ndarray]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = arrays

    def persistent_load(self, position: int) -> np.ndarray:
        return self._arrays[position]
