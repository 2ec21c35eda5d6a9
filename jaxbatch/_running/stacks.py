"""What another thread is doing now, as far as the functions on its stack show."""

import sys
import threading
import traceback
from concurrent.futures import Future
from types import FrameType

_NETWORK_MODULES = {"threading", "selectors", "socket", "ssl"}


def waits_for(thread: threading.Thread, other: threading.Thread) -> bool:
    """Return whether `thread` is joining `other`, or waiting for a future that needs `other`."""
    awaited = []
    for frame in _frames(thread):
        if _module(frame) not in ("threading", "concurrent.futures._base"):
            break
        awaited.append(frame.f_locals.get("self"))
        awaited.extend(frame.f_locals.get("fs", ()))  # These are the futures of `wait`.
    if any(each is other for each in awaited):
        return True

    futures = [each for each in awaited if isinstance(each, Future) and not each.done()]
    for frame in _frames(other):
        if _module(frame) == "concurrent.futures.thread" and frame.f_code.co_name == "run":
            running = getattr(frame.f_locals.get("self"), "future", None)
            # A future that has not begun may be queued behind the one that `other` is running.
            return any(future is running or not future.running() for future in futures)
    return False


def may_be_in_hdf5(thread: threading.Thread) -> bool:
    """Calls into HDF5 leave no frame, so only a wait for the network elsewhere rules one out."""
    libraries = {"h5py", "netCDF4", "tables"} & set(sys.modules)
    packages = [_module(frame).partition(".")[0] for frame in _frames(thread)]
    if not libraries or not packages:
        return False
    return packages[0] not in _NETWORK_MODULES or bool(libraries & set(packages))


def _frames(thread: threading.Thread) -> list[FrameType]:
    """Return the thread's frames, with the innermost first."""
    innermost = sys._current_frames().get(thread.ident or 0)
    if innermost is None:
        return []
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
