"""A Hugging Face Hub on loopback, with a second server for its signed addresses. It follows huggingface_hub's source.

One folder is served both as the model `org/model` and as the bucket `org/bucket`.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import threading
from collections import Counter
from urllib.parse import quote

from servers import Reply, serve_web

COMMIT = "c0ffee00" * 5
TOKEN = "hf_dummy_token"
SIGNATURE = "s1gnature"


def too_many_requests(seconds):
    return Reply(429, {"RateLimit": f'"resolvers";r=0;t={seconds}'})


def _json(value):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def _hash(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


class MockHub:
    """Counts requests in place of time, so no test depends on a clock.

    A window allows `window` requests to `/resolve/`, and ends once it has refused one. An address serves `lifetime`
    requests. `fault` sees each request to the Hub first, and may return a `Reply`.
    """

    def __init__(self, web, storage):
        self.web, self.storage = web, storage
        self.window = self.lifetime = math.inf
        self.fault = lambda request: None
        self.resolved = Counter()
        self.refusals = 0
        self._in_window = 0
        self._uses = Counter()
        self._lock = threading.Lock()
        web.fault, storage.fault = self._answer, self._check_signature

    def environment(self, home):
        """With these, huggingface_hub knows no other server and no real token."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        own = {"HF_ENDPOINT": self.web.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_TELEMETRY": "1"}
        return inherited | own | {"no_proxy": "127.0.0.1"}

    def _answer(self, request):
        with self._lock:
            if reply := self.fault(request):
                return reply
            if found := re.fullmatch(f"/(?:org/model/resolve/{COMMIT}|buckets/org/bucket/resolve)/(.+)", request.path):
                return self._resolve(found[1], request)
        if found := re.fullmatch(
            f"/api/(?:models/org/model/tree/{COMMIT}|buckets/org/bucket/tree)/?(.*)", request.path
        ):
            return self._list(self.web.root / found[1])
        if re.fullmatch(f"/api/models/org/model(/revision/(main|{COMMIT}))?", request.path):
            return _json({"id": "org/model", "sha": COMMIT})
        if request.path == "/api/buckets/org/bucket":
            created = "2026-01-01T00:00:00.000Z"
            return _json({"id": "org/bucket", "private": True, "createdAt": created, "size": 0, "totalFiles": 0})
        if request.path == "/api/buckets/org/bucket/paths-info":  # asked only of what a listing lacks
            return _json([])
        return Reply(404, {"X-Error-Code": "RepoNotFound"})

    def _list(self, folder):
        if not folder.is_dir():
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        return _json(
            [
                {"path": str(each.relative_to(self.web.root)), "oid": "0"}
                | (
                    {"type": "file", "size": each.stat().st_size, "xetHash": _hash(each)}
                    if each.is_file()
                    else {"type": "directory"}
                )
                for each in folder.iterdir()
            ]
        )

    def _resolve(self, name, request):
        if self._in_window >= self.window:
            self._in_window, self.refusals = 0, self.refusals + 1
            return too_many_requests(0)
        self._in_window += 1
        self.resolved[name] += 1
        file = self.web.root / name
        if file.suffix != ".json":
            address = f"{self.storage.url}/{quote(name)}?Signature={SIGNATURE}{self.resolved[name]}"
            return Reply(302, {"Location": address, "X-Xet-Hash": _hash(file)})
        if not request.query:  # a small file is served by the Hub itself
            return Reply(307, {"Location": f"{quote(request.path)}?cached"})
        data = file.read_bytes()
        if request.start is None:
            return Reply(200, {}, data)
        part = f"bytes {request.start}-{request.stop - 1}/{len(data)}"
        return Reply(206, {"Content-Range": part}, data[request.start : request.stop])

    def _check_signature(self, request):
        with self._lock:
            self._uses[key := (request.path, request.query)] += 1
            return None if SIGNATURE in request.query and self._uses[key] <= self.lifetime else 403


@contextlib.contextmanager
def serve_hub(root):
    with serve_web(root) as web, serve_web(root) as storage:
        yield MockHub(web, storage)
