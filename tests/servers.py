"""A web server on loopback that serves ranges of a folder's files, with delay and faults."""

import contextlib
import functools
import http.server
import re
import threading
import time
from pathlib import Path


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        path, server = Path(self.translate_path(self.path)), self.server
        if not path.is_file():
            return super().do_GET()
        server.open.add(self)
        server.most_open = max(server.most_open, len(server.open))
        time.sleep(server.delay)
        server.open.discard(self)
        if server.is_failing:
            return self.send_error(503)
        size, asked = (
            path.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        start, last = map(int, asked.groups()) if asked else (0, size - 1)
        if server.is_stalled(path, start, last):
            return server.has_ended.wait()
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(last + 1 - start)
        server.sent.append(len(content))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    delay, is_failing, most_open = 0, False, 0

    def is_stalled(self, path, start, last):
        return False


@contextlib.contextmanager
def serving(folder):
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.open, server.sent, server.url = set(), [], f"http://127.0.0.1:{server.server_port}"
        server.has_ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.has_ended.set()
            server.shutdown()
