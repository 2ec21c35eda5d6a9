"""A file system of pyarrow as a server.

fsspec can wrap these too, but then tells no ETag, and a file's time only to the second.
"""

import sys
import threading
from typing import Any

from jaxbatch._files.file import FOLDER, Identity
from jaxbatch._files.local import MOST_DESCRIPTORS
from jaxbatch._files.places import Entry
from jaxbatch._files.remote import Server


class ArrowServer(Server):
    """Opening a file on S3 is a request of its own. So files stay open from a check to a read."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        self._open_files: dict[str, Any] = {}
        self._lock = threading.Lock()
        # A file on S3 holds no descriptor or connection, so many of those may stay open.
        self._most_open = 2**16 if filesystem.type_name == "s3" else MOST_DESCRIPTORS

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowServer, (self._filesystem,)

    def spelled(self, path: str) -> str:
        return path.rpartition("://")[2].rstrip("/")

    def _identify(self, path: str) -> Identity:
        version = None
        if path not in self._open_files or self._filesystem.type_name != "s3":
            info = self._filesystem.get_file_info(path)
            if info.type.name == "NotFound":
                raise FileNotFoundError(path)
            if not info.is_file:
                return FOLDER
            version = info.mtime_ns
        file = self._open_again(path)
        return Identity(file.size(), str(file.metadata().get("ETag", version)))

    def _entries(self, folder: str) -> list[Entry]:
        found = self._filesystem.get_file_info(sys.modules["pyarrow.fs"].FileSelector(folder))
        return [Entry(info.base_name, info.path, not info.is_file) for info in found]

    def _range(self, path: str, start: int, stop: int) -> bytes:
        file = self._open_files.get(path)
        if file is None:
            file = self._open_again(path)
        return file.read_at(stop - start, start)

    def _open_again(self, path: str) -> Any:
        """Open a file and keep it. It closes with its last reference, so never under a read."""
        file = self._filesystem.open_input_file(path)
        with self._lock:
            self._open_files.pop(path, None)
            self._open_files[path] = file
            if len(self._open_files) > self._most_open:
                del self._open_files[next(iter(self._open_files))]
        return file
