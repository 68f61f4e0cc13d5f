"""A small Hugging Face Hub on loopback, which serves folders and records what it is asked."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/(?P<id>[^/]+/[^/]+)(/revision/(?P<revision>.+))?")
_FILE = re.compile(r"/(?P<id>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class Download(NamedTuple):
    name: str
    ranged: bool
    size: int


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    token: str | None = None
    gated: bool = False


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.requests = []
        self.downloads = []
        self.serves_ranges = True
        self.outage = lambda method, path: None
        """May give a status and headers to answer with."""
        self.before_download = lambda name: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def push(self, name, folder, revision="main"):
        """Publish the folder's files as they are now, and return the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        repository = self.repositories.setdefault(name, Repository())
        repository.commits[commit], repository.refs[revision] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if outage := hub.outage(self.command, path):
            return self._answer(outage[0], b"", outage[1])
        if not (asked := _INFO.fullmatch(path) or _FILE.fullmatch(path)):
            return self._answer(404)
        repository = hub.repositories.get(asked["id"])
        if repository is None:
            return self._refuse(404, "RepoNotFound")
        if repository.token and self.headers["Authorization"] != f"Bearer {repository.token}":
            if not repository.gated:
                return self._refuse(401, "RepoNotFound")
            if asked.re is _FILE:
                return self._refuse(401, "GatedRepo")
        revision = unquote(asked["revision"] or "main")
        commit = repository.refs.get(revision, revision)
        if (files := repository.commits.get(commit)) is None:
            return self._refuse(404, "RevisionNotFound")
        if asked.re is _INFO:
            info = {"id": asked["id"], "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self._answer(200, json.dumps(info).encode())
        if (name := unquote(asked["name"])) not in files:
            return self._refuse(404, "EntryNotFound")
        return self._send_file(name, files[name], commit)

    do_HEAD = do_GET

    def _send_file(self, name, data, commit):
        hub = self.server
        git_blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data))
        etag = git_blob if name.endswith(".json") else hashlib.sha256(data)
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{etag.hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if wanted and hub.serves_ranges:
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = (206 if first <= last else 416), data[first : last + 1]
        if self.command == "GET":
            hub.before_download(name)
            hub.downloads.append(Download(name, bool(wanted), len(data)))
        self._answer(status, data, headers)

    def _refuse(self, status, code):
        self._answer(status, b"", {"X-Error-Code": code})

    def _answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may leave once it has the header.
                self.wfile.write(body)
