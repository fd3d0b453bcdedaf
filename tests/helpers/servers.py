"""Real servers on loopback: one for HTTP, with ranges and injected faults, and moto's for S3."""

import contextlib
import html
import logging
import mimetypes
import os
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


@dataclass
class Request:
    path: str
    query: str
    headers: dict
    start: int | None = None
    """With `stop`, the range that was asked for."""
    stop: int | None = None
    sent: int = 0


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


@dataclass
class Web:
    """`fault` sees each request, and may return a status, "drop", "drip", "stall", "ignore-range" or "change".

    It may also return a whole `Reply`, which is all that a HEAD request heeds.
    """

    root: Path
    url: str = ""
    latency: float = 0.0
    lists_folders: bool = True
    status_if_absent: int = 404
    fault: object = lambda request: None
    requests: list = field(default_factory=list)

    def bytes_sent(self, name=""):
        return sum(request.sent for request in self.requests if request.path.endswith(name))


def _etag(status):
    return f'"{status.st_mtime_ns}-{status.st_size}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _receive(self):
        web = self.server.web
        path, _, query = self.path.partition("?")
        request = Request(unquote(path), query, dict(self.headers))
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            request.start, request.stop = int(asked[1]), int(asked[2]) + 1
        web.requests.append(request)
        time.sleep(web.latency)
        return request, web.fault(request), web.root / request.path.lstrip("/")

    def do_GET(self):
        web = self.server.web
        request, fault, file = self._receive()
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
            self.close_connection = True
        elif isinstance(fault, Reply):
            self._begin(fault.status, len(fault.body), fault.headers)
            self.wfile.write(fault.body)
        elif isinstance(fault, int):
            self._begin(fault, 0)
        elif file.is_file():
            self._send_file(file, request, fault)
        elif file.is_dir() and web.lists_folders:
            self._send_index(file)
        else:
            self._begin(web.status_if_absent, 0)

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    def do_HEAD(self):
        """Enough for an S3 client to take this for a store, and meet the faults."""
        _, fault, file = self._receive()
        if isinstance(fault, Reply):
            self._begin(fault.status, len(fault.body), fault.headers)
        elif file.is_file():
            self._begin(200, file.stat().st_size, {"ETag": _etag(file.stat())})
        else:
            self._begin(self.server.web.status_if_absent, 0)

    def _send_index(self, folder):
        names = (each.name + "/" * each.is_dir() for each in folder.iterdir())
        links = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in ["../", *names])
        page = f"<title>Index of a folder</title>{links}".encode()
        self._begin(200, len(page), {"Content-Type": "text/html"})
        self.wfile.write(page)

    def _send_file(self, file, request, fault):
        status = file.stat()
        headers = {
            "ETag": '"another"' if fault == "change" else _etag(status),
            "Last-Modified": self.date_time_string(status.st_mtime),
            "Content-Type": mimetypes.guess_type(file)[0] or "application/octet-stream",
        }
        start, stop = 0, status.st_size
        if request.start is None or fault == "ignore-range":
            self._begin(200, stop, headers)
        elif request.start >= stop:
            self._begin(416, 0, {"Content-Range": f"bytes */{stop}"})
            return
        else:
            start, stop = request.start, min(request.stop, stop)
            self._begin(206, stop - start, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{status.st_size}"})
        if fault == "drop":
            stop, self.close_connection = (start + stop) // 2, True
        while fault == "drip":  # until the client is gone, or the server
            self.wfile.write(b"\0")
            time.sleep(0.02)
            if self.server.web.fault(request) != "drip":
                self.close_connection = True
                return
        request.sent = stop - start
        if request.sent:
            with file.open("rb") as stream:
                self.connection.sendfile(stream, start, request.sent)

    def _begin(self, status, length, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


class _Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN


@contextlib.contextmanager
def serve_web(root, **settings):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.web = Web(Path(root), f"http://127.0.0.1:{server.server_port}", **settings)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.web
        finally:
            server.shutdown()


@dataclass
class S3:
    client: object
    url: str = "s3://bucket"

    def upload(self, source, key):
        """A file or a folder. Returns its URL."""
        source = Path(source)
        for file in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
            name = key if file == source else f"{key}/{file.relative_to(source)}"
            self.client.put_object(Bucket="bucket", Key=name, Body=file.read_bytes())
        return f"{self.url}/{key}"


def s3_environment(endpoint):
    """With all of these set, no client looks for credentials or a server anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextlib.contextmanager
def serve_s3():
    """Sets the environment for this process, and for those that start within the block."""
    from unittest.mock import patch

    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    try:
        with patch.dict(os.environ, s3_environment(endpoint)):
            client = boto3.Session().client("s3", endpoint_url=endpoint)
            client.create_bucket(Bucket="bucket")
            yield S3(client)
    finally:
        server.stop()
