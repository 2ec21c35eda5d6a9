"""A web server on loopback that serves ranges of a folder's files, with delay and faults."""

import contextlib
import functools
import gzip
import http.server
import io
import re
import threading
import time
from pathlib import Path


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        path, server = Path(self.translate_path(self.path)), self.server
        if (fault := server.fault(path)) == "reset":
            self.close_connection = True
            return None
        if self.has_failed(fault):
            return None
        if not path.is_file() or fault == "no ranges":
            return super().do_GET()
        server.open.add(self)
        server.most_open = max(server.most_open, len(server.open))
        time.sleep(server.delay)
        server.open.discard(self)
        size, asked = (
            path.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        start, last = map(int, asked.groups()) if asked else (0, size - 1)
        if server.is_stalled(path, start, last):
            return server.has_ended.wait()
        compresses = server.compresses and "gzip" in self.headers["Accept-Encoding"]
        with (
            io.BytesIO(gzip.compress(path.read_bytes())) if compresses else path.open("rb") as file
        ):
            file.seek(start)
            content = file.read(last + 1 - start)
        if asked and not content:
            return self.send_error(416)
        server.sent.append(len(content))
        server.last_headers = self.headers
        self.send_response(206 if asked else 200)
        if compresses:
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.close_connection |= fault == "cut"
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    def do_HEAD(self):
        if not self.has_failed(self.server.fault(Path(self.translate_path(self.path)))):
            super().do_HEAD()

    def has_failed(self, fault):
        if isinstance(fault, int):
            self.send_error(fault)
        elif isinstance(fault, tuple):
            self.reply(*fault)
        return isinstance(fault, int | tuple)

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def end_headers(self):
        if (path := Path(self.translate_path(self.path))).is_file():
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        super().end_headers()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    delay, is_failing, most_open = 0, False, 0
    compresses = False
    """Whether it serves ranges of the gzipped file to a client that accepts gzip."""

    def fault(self, path):
        """A status to answer with, a status and headers, or "reset", "cut" or "no ranges"."""
        return 503 if self.is_failing else None

    def handle_error(self, request, address):
        """A client may hang up once it has seen the headers."""

    def is_stalled(self, path, start, last):
        return False


@contextlib.contextmanager
def serving(folder, handler=Handler):
    with Server(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        server.open, server.sent, server.url = set(), [], f"http://127.0.0.1:{server.server_port}"
        server.has_ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.has_ended.set()
            server.shutdown()
