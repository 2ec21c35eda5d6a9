"""What another thread is doing now, as far as its stack shows."""

import dis
import sys
import threading
import traceback
from collections.abc import Hashable
from types import FrameType

_WAITS = {"acquire", "get", "join"}  # the calls in which a lock, a queue or a thread blocks
_NETWORK = {"threading", "selectors", "socket", "ssl"}


def waits_for(thread: threading.Thread, other: threading.Thread) -> bool:
    """Whether `thread` is joining `other`, or waiting for the future that `other` works on."""
    awaited = []
    for frame in _frames(thread):
        if _module(frame) not in ("threading", "concurrent.futures._base"):
            break
        awaited += [frame.f_locals.get("self"), *frame.f_locals.get("fs", ())]
    jobs = [x.f_locals.get("self") for x in _frames(other) if _module(x).startswith("concurrent.")]
    own = [other, *(getattr(job, "future", other) for job in jobs)]
    return any(a is b for a in awaited for b in own)


def endless_wait(thread: threading.Thread) -> Hashable | None:
    """The place in the code where `thread` waits for another, if it does so with no timeout."""
    if not (frames := _frames(thread)) or frames[0].f_locals.get("timeout") not in (None, -1):
        return None
    on_this_line = {
        op.argval
        for op in dis.get_instructions(frames[0].f_code)
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and op.positions
        and op.positions.lineno == frames[0].f_lineno
    }
    return tuple((x.f_code, x.f_lineno) for x in frames) if on_this_line & _WAITS else None


def may_be_in_hdf5(thread: threading.Thread) -> bool:
    """Calls into HDF5 leave no frame, so only a wait for the network elsewhere rules one out."""
    libraries = {"h5py", "netCDF4", "tables"} & set(sys.modules)
    modules = [_module(frame).partition(".")[0] for frame in _frames(thread)]
    is_elsewhere = not modules or (modules[0] in _NETWORK and not libraries & set(modules))
    return bool(libraries) and not is_elsewhere


def _frames(thread: threading.Thread) -> list[FrameType]:
    """The innermost comes first."""
    frame = sys._current_frames().get(thread.ident or 0)
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
