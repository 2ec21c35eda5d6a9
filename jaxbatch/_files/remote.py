"""A file on a server. Its ranges are fetched side by side, and a request that fails is repeated."""

import abc
import bisect
import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxbatch._core.extras import require
from jaxbatch._files import failures
from jaxbatch._files.failures import Refused, Silent, Unreachable
from jaxbatch._files.file import BadFile, File, FileFault, Identity, Ranges
from jaxbatch._files.places import Entry, Place
from jaxbatch._running.threads import Pending, ThreadPool, result_of, wait_until_done

Result = TypeVar("Result")

MOST_REQUESTS = 64

_PAUSES = 0.1, 0.3, 0.9  # seconds before each further try
_LONGEST_TRYING = 5.0  # seconds after the first failure; a client may have retries of its own
_RATIONED_PAUSES = 0.5, 1, 2, 4, 8, 15, 15, 15, 15, 15  # the same, after a 429 that names no time
_LONGEST_WAIT = 600.0  # seconds that a server may ask for; the Hub's limits last for five minutes
_GAP = 1024  # fewer bytes than this between two ranges cost less than another request
_LONGEST_SILENCE = 90.0  # seconds in which a server has answered no request at all
_FIRST_PIECE = 2**23  # bytes; on a slow line, a larger request would look like silence

_requests = ThreadPool(MOST_REQUESTS)
_clients = ThreadPool(1024)  # Clients are called here, so that one which hangs can be left behind.


class Server(Place):
    """Subclasses make single requests, and this gives them retries and plain errors."""

    _silent_since = -math.inf
    _last_waited = -math.inf

    def __getstate__(self) -> dict[str, Any]:
        clocks = ("_silent_since", "_last_waited")
        return {name: x for name, x in vars(self).items() if name not in clocks}

    @abc.abstractmethod
    def _identify(self, path: str) -> Identity: ...

    @abc.abstractmethod
    def _entries(self, folder: str) -> list[Entry]: ...

    @abc.abstractmethod
    def _range(self, path: str, start: int, stop: int) -> bytes: ...

    def identify(self, path: str) -> Identity | None:
        try:
            return self._ask(path, lambda: self._identify_in_time(path))
        except FileNotFoundError:
            return None

    def entries(self, folder: str) -> list[Entry]:
        return self._ask(folder, lambda: self._entries(folder))

    def open(self, path: str, identity: Identity) -> File:
        return RemoteFile(self, path, identity)

    def has_changed(self, path: str, identity: Identity) -> bool:
        return not identity.matches(self.identify(path))

    def range(self, path: str, start: int, stop: int) -> bytes:
        """Fetch a range. A long one comes in pieces, which grow while they arrive quickly."""
        pieces = []
        size = _FIRST_PIECE
        while start < stop:
            began = time.monotonic()
            end = min(start + size, stop)
            pieces.append(self._ask(path, functools.partial(self._piece, path, start, end)))
            start = end
            if time.monotonic() - began < _LONGEST_SILENCE / 10:
                size *= 2
        return b"".join(pieces)

    def _identify_in_time(self, path: str) -> Identity:
        return self._watched(path, self._identify, path)

    def _piece(self, path: str, start: int, stop: int) -> bytes:
        content = self._watched(path, self._range, path, start, stop)
        if len(content) < stop - start:
            raise ConnectionError(f"got {len(content):,} of {stop - start:,} bytes")
        if len(content) > stop - start:
            raise BadFile(
                f"The server of {self.shown(path)} does not serve ranges of bytes. Put "
                '"filecache::" before the URL, which downloads the files.'
            )
        return content

    def _watched(self, path: str, request: Callable[..., Result], *arguments: Any) -> Result:
        """Make a short request, and give up if the server answers neither it nor any other.

        The clients' own timeouts add up to many minutes, since each of their layers tries again.
        So do ours. The silence is therefore counted for the server, across requests.
        """
        if time.monotonic() - self._last_waited > _LONGEST_SILENCE / 20:
            self._silent_since = time.monotonic()  # Nobody was asking, so it was not silent.
        self._last_waited = time.monotonic()
        answer = _clients.submit(request, *arguments)
        answer.add_done_callback(self._note_answer)
        while not wait_until_done([answer], _LONGEST_SILENCE / 200):
            self._last_waited = time.monotonic()
            if self._last_waited - self._silent_since > _LONGEST_SILENCE:
                raise Silent(
                    f"{self.shown(path)} could not be read: its server has answered nothing for "
                    f"{_LONGEST_SILENCE:.0f} seconds. Check the server and the connection, and try "
                    "again."
                )
        return answer.result()

    def _note_answer(self, answer: Future[Any]) -> None:
        # Any other error may be the client's own timeout.
        error = answer.exception()
        if error is None or isinstance(error, FileNotFoundError) or failures.is_rationed(error):
            self._silent_since = time.monotonic()

    def _ask(self, path: str, request: Callable[[], Result]) -> Result:
        """Make a request, again if it fails. A server that rations them is waited for."""
        pauses = list(_PAUSES)
        rationed_pauses = list(_RATIONED_PAUSES)
        deadline = None
        while True:
            try:
                return request()
            except (FileNotFoundError, FileFault, ImportError):
                raise
            except Exception as error:
                # A query may be a signature, which does not belong in a log.
                cause = f"{type(error).__name__}: {error}".partition("?")[0]
                if failures.is_refusal(error):
                    raise Refused(
                        f"The server refused {self.shown(path)} ({cause}). Check the name and your "
                        "credentials, or pass a filesystem= that has them."
                    ) from error
                if failures.is_rationed(error):
                    asked = failures.seconds_to_wait(error)
                    if not rationed_pauses or asked > _LONGEST_WAIT:
                        raise Unreachable(
                            f"{self.shown(path)} could not be read, because its server rations "
                            f"requests ({cause}). Try again later, or download the files."
                        ) from error
                    pause = max(asked, rationed_pauses.pop(0))
                else:
                    deadline = deadline or time.monotonic() + _LONGEST_TRYING
                    if not pauses or time.monotonic() > deadline:
                        raise Unreachable(
                            f"{self.shown(path)} could not be read, in several tries ({cause}). "
                            "Check the server and the connection, and try again."
                        ) from error
                    pause = pauses.pop(0)
            wait_until_done([Future()], pause)  # Unlike `sleep`, it ends if the thread is stopped.


class RemoteFile(File):
    is_remote = True

    def __init__(self, server: Server, path: str, identity: Identity) -> None:
        super().__init__(path, server.shown(path), identity)
        self._server = server

    def read(self, ranges: Ranges, out: memoryview) -> Pending:
        def copy(start: int, stop: int, some: Ranges) -> None:
            content = memoryview(self._range(start, stop))
            for offset, size, at in some:
                out[at : at + size] = content[offset - start :][:size]

        def finish(copies: list[Future[None]]) -> None:
            for future in copies:
                result_of(future)
            self.check()

        copies = []
        for start, stop, some in _requests_for(ranges):
            copies.append(_requests.submit(copy, start, stop, some))
        if not copies:
            return []
        finished = _requests.submit(finish, copies)
        return [functools.partial(result_of, finished)]

    def fetch(self, start: int, stop: int, thread: threading.Thread | None = None) -> bytes:
        if stop <= start:
            return b""
        return result_of(_requests.submit(self._range, start, stop), thread=thread)

    def check(self) -> None:
        if self._server.has_changed(self.path, self.identity):
            raise self.changed()

    def _range(self, start: int, stop: int) -> bytes:
        try:
            return self._server.range(self.path, start, stop)
        except FileNotFoundError as error:
            raise self.changed() from error
        except Silent:
            raise
        except Unreachable:
            self.check()  # a file that has shrunk fails too
            raise


def _requests_for(ranges: Ranges) -> list[tuple[int, int, Ranges]]:
    """Merge ranges that touch or nearly do. Return the start, stop and ranges of each request."""
    ranges = sorted((offset, size, at) for offset, size, at in ranges if size)

    # Before version 2026.9, fsspec loses bytes if it is given a range that repeats an earlier one
    # or lies inside it. Such a range adds nothing to a request, so it is left out.
    starts: list[int] = []
    stops: list[int] = []
    for offset, size, _ in ranges:
        if not stops or offset + size > stops[-1]:
            starts.append(offset)
            stops.append(offset + size)
    utils = require("fsspec.utils", "Reading from a server", "remote")
    paths = [""] * len(starts)  # They are all in one file.
    _, starts, stops = utils.merge_offset_ranges(paths, starts, stops, max_gap=_GAP, sort=False)

    requests: list[tuple[int, int, Ranges]] = []
    first = 0
    for start, stop in zip(starts, stops, strict=True):
        end = bisect.bisect_left(ranges, (stop,))  # This is the first range of the next request.
        requests.append((start, stop, ranges[first:end]))
        first = end
    return requests
