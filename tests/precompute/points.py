"""Interrupts `precompute` before each of its operations on files, one run for each.

It is a program of its own, since it forks, and an audit hook cannot be taken away again.
"""

import errno
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import jaxbatch as jb
from jaxbatch._precompute import joining
from tests.precompute.reference import expected, results_in, rows_of

ROWS = range(1, 5)
joining.PART_BYTES = 50
event, root = sys.argv[1], Path(sys.argv[2])
countdown, calls, others = None, [], []


def varied(row):
    return ([row] * row for _ in range(row % 3))


def other(row):
    return ([-row] * row for _ in range(row % 3))


def count(row):
    """It logs through a generator, so that the log is no part of the fingerprint of `f`."""
    counter.send(row)


def counting():
    while True:
        calls.append((yield))


counter = counting()
next(counter)


def run(f):
    def counted(row):
        count(row)
        return f(row)

    return rows_of(jb.precompute(counted, ROWS, folder))


def attempt(f):
    try:
        assert run(f) == expected(f, ROWS)
        return "result"
    except ValueError as error:
        assert re.search(r"\bstale\b", str(error)), error
        return "refused"


def hook(name, arguments):
    global countdown
    if countdown is None or name not in EVENTS or (countdown := countdown - 1) >= 0:
        return
    countdown = None
    if event == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if event == "full disk":
        raise OSError(errno.ENOSPC, "No space left on device")
    # The first caller stands still all the while, as a dead one would.
    others.append(attempt(varied if event == "another caller" else other))


def interrupted(point):
    """Whether the run was long enough to reach that point."""
    global countdown
    if event == "kill":
        if pid := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert status in (0, -signal.SIGKILL)
            return status != 0
        countdown = point
        run(varied)
        os._exit(0)
    countdown = point
    try:
        others.append(attempt(varied))
    except OSError as error:
        assert (event, error.errno) == ("full disk", errno.ENOSPC), error
    was_reached, countdown = countdown is None, None
    return was_reached


EVENTS = {"open", "os.rename", "os.mkdir", "os.rmdir", "os.remove", "os.listdir", "os.scandir"}
folder = root / "undisturbed"
run(varied)
undisturbed = results_in(folder)
assert sum("part-" in name and "/0.values" in name for name in undisturbed) > 1
sys.addaudithook(hook)
for point in itertools.count():
    folder, others[:] = root / str(point), []
    if not interrupted(point):
        break
    if event == "another function":
        assert sorted(others) == ["refused", "result"], (point, others)
        assert sorted([attempt(varied), attempt(other)]) == ["refused", "result"]
        continue
    assert event != "another caller" or others == ["result"] * 2
    try:
        assert rows_of(jb.datasets.load_precomputed(folder)) == expected(varied, ROWS)
    except (ValueError, FileNotFoundError) as error:
        assert re.search(r" unfinished\b|no manifest", str(error)), error
    saved = [path.parent.name for path in folder.glob("unfinished/pieces/*/piece")]
    calls.clear()
    assert attempt(varied) == "result"
    assert all(calls.count(ROWS[int(piece)]) <= 1 for piece in saved)  # and that was the check
    assert results_in(folder) == undisturbed, point
print(point)
