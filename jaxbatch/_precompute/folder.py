"""A folder that is being filled, perhaps by several callers at once.

Nobody waits for anybody, and there are no locks. Whatever counts is written in the caller's own
folder, and then published by renaming. A rename onto a folder that holds something fails, so the
first to publish a thing wins, and it never changes afterwards.

    unfinished/callers/<caller>/   What one caller has under way. Its workers stop once it is gone.
    unfinished/claims/<name>       Who has begun what. These are only hints, to share out the work.
    unfinished/pieces/             It appears together with the plan and the first piece.
    unfinished/joining/            The manifest to be. It appears when all the pieces are there.
    part-00000/                    Pieces that have been joined, and are then deleted.
    manifest.json                  It appears last.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxbatch._precompute.piece import FILE
from jaxbatch.datasets._files import describe_folder
from jaxbatch.datasets._precomputed import MANIFEST, UNFINISHED, damaged, read_versioned

_PLAN = "plan.json"
_OURS = {"callers", "claims", "pieces", "joining"}
_LEFT_OVER = f".{UNFINISHED}-"


class Overtaken(Exception):
    """The work in hand is not needed any more."""


class Folder:
    """The folder, as one caller and its workers use it."""

    def __init__(self, path: Path) -> None:
        self.path, self.caller = path, uuid.uuid4().hex
        self._work = path / UNFINISHED
        self.own = self._work / "callers" / self.caller
        self._claims, self._pieces = self._work / "claims", self._work / "pieces"
        self._joining = self._work / "joining"

    def is_finished(self) -> bool:
        return (self.path / MANIFEST).exists()

    def is_computed(self) -> bool:
        """Whether all the pieces have been made. From then on, they may be deleted."""
        return self._joining.exists() or self.is_finished()

    def needs_no_worker(self) -> bool:
        """Whether this caller's workers should stop: the pieces are made, or it has left."""
        return self.is_computed() or not self.own.exists()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._refuse_others_files()
        try:
            with self.unless(self.is_finished):
                self.own.mkdir(parents=True)
                self._claims.mkdir(exist_ok=True)
            yield
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(
                    f"The finished pieces in {self.path} are kept. Make room there, and call "
                    "precompute again."
                )
            for claim in self._claims.glob("*"):  # so that the next call goes in order again
                claim.unlink(missing_ok=True)
            raise
        finally:
            self._remove(self.own)

    @contextlib.contextmanager
    def unless(self, is_done: Callable[[], bool]) -> Iterator[None]:
        """Around work whose files may vanish, because another caller got further."""
        try:
            yield
        except (Overtaken, OSError):
            if not is_done():
                raise

    def _refuse_others_files(self) -> None:
        def names(folder: Path) -> set[str]:
            with contextlib.suppress(FileNotFoundError):
                return {x for x in os.listdir(folder) if x[0] != "." and x != "lost+found"}
            return set()

        found, within = names(self.path), names(self._work)
        is_ours = found <= {UNFINISHED} and within <= _OURS
        if is_ours or (self._pieces / _PLAN).exists() or self.is_computed():
            return
        if all(re.fullmatch(r"part-\d{5}", x) and (self.path / x).is_dir() for x in found):
            raise damaged(self.path, f"{MANIFEST} is missing")
        raise FileExistsError(
            f"precompute needs a folder of its own, but did not write what is in {self.path}. Pass "
            f"a new or an empty one. {describe_folder(self.path)}"
        )

    def claim(self, name: str, *, shared: bool = True) -> bool:
        """Whether nobody had claimed `name`: of all workers, or else of this caller's."""
        try:
            ((self._claims if shared else self.own) / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def draft(self) -> Path:
        """A new folder, in which to write something that is to be published."""
        (draft := self.own / uuid.uuid4().hex).mkdir()
        return draft

    def publish(self, draft: Path, name: Path) -> bool:
        """Whether it was the first. If not, the draft stays where it is."""
        _sync(draft)
        try:
            draft.rename(name)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def piece(self, number: int) -> Path:
        return self._pieces / str(number)

    def has_piece(self, number: int) -> bool:
        return (self.piece(number) / FILE).exists()

    def pieces(self) -> set[int]:
        with contextlib.suppress(FileNotFoundError):
            return {int(name) for name in os.listdir(self._pieces) if name.isdigit()}
        return set()

    def plan(self) -> dict[str, Any] | None:
        """What the first piece was made under, once there is one."""
        if not self._pieces.exists():
            return None
        return read_versioned(self._pieces / _PLAN, self.path)

    def found(self, plan: dict[str, Any], number: int, draft: Path) -> bool:
        """Publish the very first piece, unless there is one.

        It appears in one step with the plan. So whoever comes second always has results to hold
        their own function against, before they add any.
        """
        if self._pieces.exists():
            return False
        pieces = self.draft()
        _write_json(pieces / _PLAN, plan)
        _sync(draft)
        draft.rename(pieces / str(number))
        if not (is_first := self.publish(pieces, self._pieces)):
            (pieces / str(number)).rename(draft)
        return is_first

    def close(self, manifest: dict[str, Any]) -> bool:
        """Say that all the pieces are there. Gives whether this caller was the first to."""
        _write_json((draft := self.draft()) / MANIFEST, manifest)
        return self.publish(draft, self._joining)

    def manifest_to_be(self) -> dict[str, Any]:
        return read_versioned(self._joining / MANIFEST, self.path)

    def drop_joined(self, pieces: range) -> None:
        _sync(self.path)  # the part has to outlast a power cut before its pieces go
        for number in pieces:
            shutil.rmtree(self.piece(number), ignore_errors=True)

    def finish(self, manifest: dict[str, Any]) -> None:
        _write_json((draft := self.draft()) / MANIFEST, manifest)
        (draft / MANIFEST).replace(self.path / MANIFEST)  # any other caller's is the same
        _sync(self.path)

    def tidy(self) -> None:
        """Remove all that is unfinished, also what a caller that was killed has left."""
        with contextlib.suppress(OSError):
            if set(os.listdir(self._work)) <= _OURS:
                self._remove(self._work)
        for path in self.path.glob(_LEFT_OVER + "[0-9a-f]" * 32):
            shutil.rmtree(path, ignore_errors=True)

    def _remove(self, path: Path) -> None:
        """It is moved away first, so that nobody can publish from it or into it any more."""
        with contextlib.suppress(OSError):
            path = path.rename(self.path / f"{_LEFT_OVER}{uuid.uuid4().hex}")
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path, mode: str = "wb") -> Iterator[IO[bytes]]:
    """A file whose contents are on the disk afterwards, and so outlast a machine that is lost."""
    with open(path, mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_json(path: Path, content: Any) -> None:
    with writing(path) as file:
        file.write(json.dumps(content).encode() + b"\n")


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can do it for a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
