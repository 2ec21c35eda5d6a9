"""The folder that is being filled, perhaps by several callers at once.

Nobody waits for anybody, and there are no locks. A caller writes a file once, in its own folder,
and then *publishes* it. The first to publish a name wins, and that file never changes afterwards.

    unfinished/callers/<caller>/       The drafts of one caller and its workers
    unfinished/fingerprints/           Notes that say which pieces agree with which fingerprints
    unfinished/pieces/plan.json        The settings, and where the pieces begin
    unfinished/pieces/<number>/piece   A finished piece. To make its folder is to claim the piece.
    unfinished/joining/manifest.json   It appears when all the pieces are there.
    part-00000/                        Pieces that have been joined, and are then deleted
    manifest.json                      It appears last.
    fingerprints/                      Notes of other fingerprints that gave the same results

A claim is only a hint that shares out the work, since its owner may have died.

Two rules let this work on shared file systems. Only files are renamed, since a mounted bucket can
neither rename a folder nor link a file. And a name is looked for by listing its folder, since NFS
goes on saying for a while that a name is missing once it has been.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxbatch._files.places import DISK
from jaxbatch.datasets._precomputed import MANIFEST, UNFINISHED, damaged, read_versioned

_PLAN = "plan.json"
_PIECE = "piece"
_RUNNING = "running"
_NOTES = "fingerprints"
_IN_UNFINISHED = {"callers", "pieces", "joining", _NOTES, "claims"}  # The last is of version 1.

_PAUSES = [0, 0, 0.1, 0.2, 0.5, 1, 2, 4, 8, 16, 32]
"""The seconds before each new attempt. Together they outlast the minute for which NFS caches."""


class Folder:
    """The folder, as one caller and its workers use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.caller = uuid.uuid4().hex
        self._unfinished = path / UNFINISHED
        self.own = self._unfinished / "callers" / self.caller
        self._pieces = self._unfinished / "pieces"
        self._joining = self._unfinished / "joining"
        self.notes_on_pieces = self._unfinished / _NOTES
        self.notes_on_result = path / _NOTES
        self._known_pieces: set[int] = set()

    # How far the work is

    def is_finished(self) -> bool:
        return MANIFEST in names_in_folder(self.path)

    def is_computed(self) -> bool:
        """Return whether all the pieces have been made. From then on, they may be deleted."""
        return MANIFEST in names_in_folder(self._joining) or self.is_finished()

    def has_left(self) -> bool:
        """Return whether the caller has stopped. That is how an executor's workers learn of it."""
        return not (self.own / _RUNNING).exists()

    def refuse_others_files(self) -> None:
        """Raise if an unfinished folder holds anything that `precompute` did not write.

        A folder that was listed but cannot be opened is not taken for empty. Its error is retried.
        """
        found = _visible(names_in_folder(self.path))
        within = set()
        if UNFINISHED in found:
            within = _visible(set(os.listdir(self._unfinished)))
        if found <= {UNFINISHED} and within <= _IN_UNFINISHED:
            return
        has_plan = self._pieces.name in within and _PLAN in os.listdir(self._pieces)
        if has_plan or self.is_computed():
            return
        parts = {name for name in found if re.fullmatch(r"part-\d{5}", name)}
        if parts and found - parts <= {_NOTES}:
            raise damaged(self.path, f"{MANIFEST} is missing")
        raise FileExistsError(
            f"precompute needs a folder of its own, but did not write what is in {self.path}. Pass "
            f"a new or an empty one. {DISK.describe(self.path)}"
        )

    # One caller's stay

    def retrying(self, attempt: Callable[[], None]) -> None:
        """Call `attempt` again whenever it misses a file of this folder.

        Usually another caller has got further and deleted that file, which the next attempt sees.
        """
        for pause in _PAUSES:
            try:
                return attempt()
            except OSError as error:
                if not self._has_vanished(error):
                    raise
                missing = error
            self._known_pieces = set()
            time.sleep(pause)
        raise damaged(self.path, f"{missing.filename or 'a file'} is missing") from missing

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Surround all that a caller writes to an unfinished folder."""
        try:
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(parents=True)
            for path in self._unfinished, self._pieces, self._joining, self.own.parent, self.own:
                claim(path)
            (self.own / _RUNNING).touch()
            yield
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(
                    f"The finished pieces in {self.path} are kept. Make room there, and call "
                    "precompute again."
                )
            self._release_claims()
            raise
        finally:
            with contextlib.suppress(OSError):
                (self.own / _RUNNING).unlink()
            shutil.rmtree(self.own, ignore_errors=True)

    def tidy(self) -> None:
        """Remove all that is unfinished, also what a caller that was killed has left."""
        with contextlib.suppress(OSError):  # It ends when there is no such folder to list.
            for name in names_in_folder(self.path):
                if re.fullmatch(rf"\.{UNFINISHED}-[0-9a-f]{{32}}", name):  # Version 1 left these.
                    shutil.rmtree(self.path / name)
            for _ in range(3):  # A late worker may add a file while the others are deleted.
                if not set(os.listdir(self._unfinished)) <= _IN_UNFINISHED:
                    return
                self.drop_pieces(self._claimed())  # No piece may outlast the plan.
                shutil.rmtree(self._unfinished, ignore_errors=True)

    # Pieces

    def piece(self, number: int) -> Path:
        return self._pieces / str(number) / _PIECE

    def claim_piece(self, number: int) -> bool:
        return claim(self.piece(number).parent)

    def has_piece(self, number: int) -> bool:
        return _PIECE in names_in_folder(self.piece(number).parent)

    def pieces(self) -> set[int]:
        """Return the numbers of the finished pieces."""
        claimed = self._claimed()
        new = set(filter(self.has_piece, claimed - self._known_pieces))
        self._known_pieces = (self._known_pieces & claimed) | new
        return self._known_pieces

    def drop_pieces(self, numbers: range | set[int]) -> None:
        for number in numbers:
            shutil.rmtree(self.piece(number).parent, ignore_errors=True)

    def publish_plan(self, plan: dict[str, Any], number: int, draft: Path) -> None:
        """Publish the plan unless there is one, together with the draft of piece `number`.

        Whoever reads the plan first moves that draft into place. So a caller who comes second
        always has results to compare its own function with, before it adds any.
        """
        first_piece = [number, self.caller, draft.name]
        self.publish_json(plan | {"first_piece": first_piece}, self._pieces / _PLAN)

    def plan(self) -> dict[str, Any] | None:
        if _PLAN not in names_in_folder(self._pieces):
            return None
        plan = read_versioned(self._pieces / _PLAN, self.path)
        if "first_piece" in plan:
            number, caller, name = plan["first_piece"]
            draft = self.own.with_name(caller) / Path(name).name
            if not self.has_piece(int(number)):
                with contextlib.suppress(FileNotFoundError):  # Another has just moved it.
                    draft.replace(self.piece(int(number)))
        return plan

    def end_computing(self, manifest: dict[str, Any]) -> None:
        self.publish_json(manifest, self._joining / MANIFEST)

    def manifest_to_be(self) -> dict[str, Any]:
        return read_versioned(self._joining / MANIFEST, self.path)

    # Publishing

    def new_draft(self) -> Path:
        return self.own / uuid.uuid4().hex

    def publish_json(self, content: Any, target: Path) -> None:
        while target.name not in names_in_folder(target.parent):
            draft = self.new_draft()
            write_json(draft, content)
            publish(draft, target)

    def _claimed(self) -> set[int]:
        return {int(name) for name in names_in_folder(self._pieces) if name.isdigit()}

    def _release_claims(self) -> None:
        """Remove the empty folders of pieces, so that the next call goes in order again."""
        with contextlib.suppress(OSError):
            for number in self._claimed() - self.pieces():
                self.piece(number).parent.rmdir()

    def _has_vanished(self, error: OSError) -> bool:
        if error.errno == errno.ESTALE:  # NFS says so of an open file that another host deleted.
            return error.__cause__ is None  # With a cause, it is an error of `f` or of the input.
        is_ours = Path(str(error.filename)).is_relative_to(self.path)
        return isinstance(error, FileNotFoundError) and is_ours


def publish(draft: Path, target: Path) -> None:
    """Give a draft the name `target`, unless a file has that name. The draft is used up either way.

    A rename would replace an existing file, so a look for the name beforehand is not enough. Each
    contender therefore moves its draft next to the target, and deletes the others' drafts there.
    Only then does it look and rename. Of two contenders, one has lost its draft by then, or sees
    the other's file. Both may have lost their drafts, so callers go on until the target is there.
    """
    folder = target.parent
    claim(folder)
    prefix = f".{target.name}."
    candidate = folder / f"{prefix}{draft.name}"
    draft.replace(candidate)
    try:
        for name in os.listdir(folder):
            if name.startswith(prefix) and name != candidate.name:
                (folder / name).unlink(missing_ok=True)
        if target.name not in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                candidate.replace(target)
    finally:
        candidate.unlink(missing_ok=True)


def missing_error(path: Path) -> FileNotFoundError:
    """Return the error for which `Folder.retrying` makes another attempt."""
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))


def claim(path: Path) -> bool:
    """Make a folder, and return whether it is new. Even on a bucket, only one caller succeeds."""
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def names_in_folder(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except FileNotFoundError:
        return set()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Give a new file. Its contents are on the disk afterwards, and so outlast a power cut."""
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, content: Any) -> None:
    with writing(path) as file:
        file.write(json.dumps(content).encode() + b"\n")


def sync(folder: Path) -> None:
    """Have the names in a folder outlast a power cut, on the file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _visible(names: set[str]) -> set[str]:
    return {name for name in names if not name.startswith(".") and name != "lost+found"}
