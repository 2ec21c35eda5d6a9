"""An S3 server on loopback: moto in its own process, with delay, faults and a count of reads."""

import contextlib
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class S3:
    def __init__(self, port):
        self.url, self._buckets = f"http://127.0.0.1:{port}", itertools.count()

    def set(self, delay=0, fail_every=0, allows=("list", "read")):
        """Gives the size of each range that was served since the last call.

        `methods` then has that of each request, and `most_open` how many there were at once.
        """
        settings = json.dumps({"delay": delay, "fail_every": fail_every, "allows": allows}).encode()
        with urllib.request.urlopen(f"{self.url}/_settings", settings) as answer:
            served, self.methods, self.most_open = json.load(answer)
        return served

    def upload(self, folder, bucket=None):
        """Gives the bucket that has the folder's files. It goes round the clients' caches."""
        import boto3

        client = boto3.client("s3")
        if not bucket:
            client.create_bucket(Bucket=(bucket := f"bucket-{next(self._buckets)}"))
        for path in filter(Path.is_file, folder.rglob("*")):
            client.put_object(
                Bucket=bucket, Key=str(path.relative_to(folder)), Body=path.read_bytes()
            )
        client.close()
        return bucket

    def arrow(self):
        import pyarrow.fs

        keys = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
        return pyarrow.fs.S3FileSystem(endpoint_override=self.url, **keys)


@contextlib.contextmanager
def running():
    """While it runs, `s3://` leads to it, in child processes too, and to nothing else."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", __file__], **pipes) as process:
        server = S3(int(process.stdout.readline()))
        environment = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test") | {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ENDPOINT_URL_S3": server.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        with mock.patch.dict(os.environ, environment):
            yield server


def serve():
    """It ends when its input closes, so it never outlives whoever started it."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    moto, settings, served, reads = create_backend_app("s3"), {}, [], itertools.count(1)
    methods, waiting, open_counts = [], [], []

    def is_denied(request):
        """Without the right to list, a missing key is denied too."""
        allows = settings.get("allows", ["list", "read"])
        if "list-type" in request["QUERY_STRING"] or "list" in allows:
            return ("list" if "list-type" in request["QUERY_STRING"] else "read") not in allows
        statuses = []
        moto(request | {"REQUEST_METHOD": "HEAD"}, lambda status, _: statuses.append(status))
        return "read" not in allows or statuses[0].startswith("404")

    def application(request, respond):
        if request["PATH_INFO"] == "/_settings":
            settings.update(json.loads(request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))))
            answer = json.dumps([served, methods, max(open_counts, default=0)]).encode()
            served[:] = methods[:] = open_counts[:] = []
            respond("200 OK", [("Content-Length", str(len(answer)))])
            return [answer]
        methods.append(request["REQUEST_METHOD"])
        waiting.append(None), open_counts.append(len(waiting))
        time.sleep(settings.get("delay", 0))
        waiting.pop()
        if is_denied(request):
            answer = b"" if request["REQUEST_METHOD"] == "HEAD" else DENIED
            respond("403 Forbidden", [("Content-Length", str(len(answer)))])
            return [answer]
        if request["REQUEST_METHOD"] != "GET" or request["QUERY_STRING"]:
            return moto(request, respond)
        turn, left = divmod(next(reads), settings.get("fail_every") or sys.maxsize)
        if not left and turn % 2:
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []
        served.append(len(content := b"".join(moto(request, respond))))
        return [content if left else content[: len(content) // 2]]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    serve()
