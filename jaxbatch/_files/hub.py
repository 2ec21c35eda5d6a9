"""The Hugging Face Hub as a server.

The Hub rations requests, and those to its API most strictly. So a branch is turned into its commit
once. The files of a commit cannot change, which means that each folder is listed once, and that no
file is checked again.
"""

import posixpath
import sys
import threading
import urllib.parse
from typing import Any

from jaxbatch._files.file import FOLDER, Identity
from jaxbatch._files.fsspec_servers import FsspecServer, identity_from_info
from jaxbatch._files.places import Entry

_TIMEOUT = 60.0  # seconds


class Hub(FsspecServer):
    """Paths are spelled as the user gave them. Only the requests name the commit."""

    _learning = threading.Lock()  # Threads that need the same answer make one request.

    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._commits: dict[tuple[str, str, str], str] = {}
        self._listings: dict[str, dict[str, Identity]] = {}

    def has_changed(self, path: str, identity: Identity) -> bool:
        return _is_in_bucket(path) and super().has_changed(path, identity)

    def _identify_in_time(self, path: str) -> Identity:
        """The client sleeps through a 429 while it lists a folder, which is no silence."""
        return self._identify(path)

    def _identify(self, path: str) -> Identity:
        if _is_in_bucket(path):
            return super()._identify(path)
        folder, name = posixpath.split(path)
        with self._learning:
            if not self._resolved(path).path_in_repo:
                return FOLDER
            identity = self._listing(folder).get(name)
        if identity is None:
            raise FileNotFoundError(path)
        return identity

    def _entries(self, folder: str) -> list[Entry]:
        if _is_in_bucket(folder):
            return super()._entries(folder)
        with self._learning:
            listing = self._listing(folder)
        return [Entry(name, f"{folder}/{name}", listing[name].is_folder) for name in listing]

    def _range(self, path: str, start: int, stop: int) -> bytes:
        """The file system's own read would sleep through a 429, which would look like silence."""
        if _is_in_bucket(path):
            return super()._range(path, start, stop)
        library = sys.modules["huggingface_hub"]
        resolved = self._resolved(path)
        name = urllib.parse.quote(resolved.path_in_repo)
        commit = self._commit(resolved)
        url = f"{self._origin.endpoint}/{_repository(resolved)}/resolve/{commit}/{name}"
        headers = library.utils.build_hf_headers(token=self._origin.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = library.get_session().get(url, headers=headers, timeout=_TIMEOUT)
        library.utils.hf_raise_for_status(response)
        return response.content

    def _resolved(self, path: str) -> Any:
        """Return the repository, the revision and the path in it. Only the first call asks."""
        try:
            return self._origin.resolve_path(path)
        except FileNotFoundError as error:
            if type(error.__cause__).__name__ == "GatedRepoError":
                raise PermissionError(str(error.__cause__)) from error
            raise

    def _commit(self, resolved: Any) -> str:
        branch = (resolved.repo_type, resolved.repo_id, resolved.revision)
        if branch not in self._commits:
            api = sys.modules["huggingface_hub"].HfApi(self._origin.endpoint, self._origin.token)
            info = api.repo_info(
                resolved.repo_id, repo_type=resolved.repo_type, revision=resolved.revision
            )
            self._commits[branch] = info.sha
        return self._commits[branch]

    def _listing(self, folder: str) -> dict[str, Identity]:
        if folder not in self._listings:
            resolved = self._resolved(folder)
            commit = self._commit(resolved)
            pinned = f"{_repository(resolved)}@{commit}/{resolved.path_in_repo}".rstrip("/")
            listing = {}
            for info in self._origin.ls(pinned, detail=True):
                if info["name"] != pinned:  # `ls` of a file gives the file.
                    listing[posixpath.basename(info["name"])] = identity_from_info(info)
            self._listings[folder] = listing
        return self._listings[folder]


def _repository(resolved: Any) -> str:
    if resolved.repo_type == "model":
        return resolved.repo_id
    return f"{resolved.repo_type}s/{resolved.repo_id}"


def _is_in_bucket(path: str) -> bool:
    """A bucket has no commits, so it is read as any other file system is."""
    return path.startswith("buckets/")
