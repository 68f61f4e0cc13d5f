"""A small object store on loopback, which misbehaves on request and records what it is asked.

It speaks enough of S3, of Google's XML API, of Azure's blobs and of plain HTTP. It checks no
signature. `MockStore.environment()` leads every client to it, and away from everything else.
"""

import hashlib
import os
import re
import socket
import struct
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

BUCKET = "models"
ACCOUNT = "dummyaccount"
KEY, SECRET = "dummyuser", "dummysecret123"
CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "GCE_", "AZURE_", "IDENTITY_", "STORAGE_EMULATOR_")
CLOUD_VARIABLES += ("SERVICE_ACCOUNT",)  # obstore takes it for a Google key file.
_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def s3_environment(endpoint):
    """botocore asks no metadata service if it has keys, and none at all if that is disabled."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def use_environment(variables, monkeypatch):
    """In place of whatever cloud settings the machine has."""
    for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@dataclass
class Request:
    method: str
    key: str
    query: dict
    headers: dict
    """With names in lower case."""
    range: tuple | None
    """The start and the stop."""
    port: int
    """The client's, which tells its connections apart."""
    sent: int = 0


@dataclass
class Fault:
    """What `MockStore.fault` may give in place of a proper answer."""

    status: int | None = None
    code: str = "Error"
    body: bytes | None = None
    headers: tuple = ()
    reset: bool = False
    cut_after: int | None = None
    stall_after: int | None = None
    """Falls silent after so many bytes of the body, until `release` is set."""
    ignores_range: bool = False
    ignores_if_match: bool = False
    shift: int = 0
    """Serves a range that starts so much later, and says so."""
    bytes_per_second: int | None = None


class MockStore(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.objects, self.etags, self.uploads = {}, {}, {}
        self.requests = []
        self.changes = []
        """Each ("put" or "delete", key), as it took effect."""
        self.page_size = 1000
        self.gives_etags = self.gives_dates = True
        self.date = _DATE
        self.fault = lambda request: None
        """Called on the request's own thread, so it may also wait or replace objects."""
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        """Without asking a name server what this host is called."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def close(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients leave in the middle of an answer."""

    def environment(self):
        return s3_environment(self.url) | {
            "STORAGE_EMULATOR_HOST": self.url,
            "GOOGLE_BEARER_TOKEN": "dummy-google-token",
            "GCE_METADATA_HOST": self.url.removeprefix("http://"),
            "GCE_METADATA_IP": self.url.removeprefix("http://"),
            "AZURE_STORAGE_ACCOUNT": ACCOUNT,
            "AZURE_STORAGE_KEY": "ZHVtbXktYXp1cmUta2V5",
            "AZURE_STORAGE_SERVICE_ENDPOINT": f"{self.url}/{ACCOUNT}",
            "AZURE_MSI_ENDPOINT": f"{self.url}/identity",
        }

    def address(self, scheme, key):
        if scheme == "http":
            return f"{self.url}/{BUCKET}/{quote(key)}"
        return f"{scheme}://{BUCKET}/{key}"

    def put(self, key, data):
        self.objects[key], self.etags[key] = data, f'"{hashlib.md5(data).hexdigest()}"'
        self.changes.append(("put", key))

    def delete(self, key):
        self.objects.pop(key, None)
        self.changes.append(("delete", key))

    def push(self, prefix, folder):
        """Upload a folder, and return its s3:// address."""
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def pull(self, prefix, folder):
        for key, data in self.objects.items():
            if key.startswith(f"{prefix}/"):
                path = folder / key.removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        return folder

    def bytes_sent(self, suffix=""):
        return sum(r.sent for r in self.requests if r.key and r.key.endswith(suffix))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        path = f"/{BUCKET}{url.path}" if url.netloc.startswith(f"{BUCKET}.") else url.path
        bucket, _, key = unquote(path).removeprefix(f"/{ACCOUNT}")[1:].partition("/")
        headers = {name.lower(): value for name, value in self.headers.items()}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("range", ""))
        span = (int(asked[1]), int(asked[2]) + 1) if asked else None
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(headers.get("content-length", 0)))
        self.asked = request = Request(
            self.command, key, query, headers, span, self.client_address[1]
        )
        store.requests.append(request)
        self.fault = fault = store.fault(request) or Fault()
        if fault.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault.body is not None:
            self._answer(fault.status or 200, fault.body, fault.headers)
        elif fault.status:
            self._refuse(fault.status, fault.code, fault.headers)
        elif bucket != BUCKET:
            self._refuse(404, "ContainerNotFound" if "restype" in query else "NoSuchBucket")
        elif self.command not in ("GET", "HEAD"):
            self._write(key, query)
        elif "list-type" in query or query.get("comp") == "list":
            self._list(query)
        elif key in store.objects:
            self._send(store.objects[key], store.etags[key], span)
        else:
            self._refuse(404, "NoSuchKey")

    do_CONNECT = do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _send(self, data, etag, span):
        headers = {"Last-Modified": self.server.date} if self.server.gives_dates else {}
        headers |= {"ETag": etag} if self.server.gives_etags else {}
        if self.headers.get("If-Match", etag) != etag and not self.fault.ignores_if_match:
            return self._refuse(412, "PreconditionFailed")
        if self.headers.get("If-None-Match") == etag:
            return self._answer(304, b"", headers)
        if span is None or self.fault.ignores_range:
            return self._answer(200, data, headers)
        start, stop = span[0] + self.fault.shift, min(span[1] + self.fault.shift, len(data))
        if start >= stop:
            return self._refuse(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._answer(206, memoryview(data)[start:stop], headers)

    def _list(self, query):
        store, prefix = self.server, query.get("prefix", "")
        keys = [key for key in list(store.objects) if key.startswith(prefix)]
        if query.get("delimiter"):
            keys = [prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys]
        keys = sorted(set(keys))
        first = int(query.get("continuation-token") or query.get("marker") or 0)
        stop, azure, entries = first + store.page_size, "comp" in query, []
        for key in keys[first:stop]:
            name, size, etag = (
                escape(key, {"\r": "&#13;"}),
                len(store.objects.get(key, "")),
                store.etags.get(key),
            )
            if key not in store.objects:
                outer, inner = ("BlobPrefix", "Name") if azure else ("CommonPrefixes", "Prefix")
                entries.append(f"<{outer}><{inner}>{name}</{inner}></{outer}>")
            elif azure:
                entries.append(
                    f"<Blob><Name>{name}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
                    f"<Content-Length>{size}</Content-Length><Content-Type>x</Content-Type>"
                    f"<Etag>{etag[1:-1]}</Etag></Properties></Blob>"
                )
            else:
                entries.append(
                    f"<Contents><Key>{name}</Key><Size>{size}</Size><ETag>{etag}</ETag>"
                    "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
                )
        tag = "NextMarker" if azure else "NextContinuationToken"
        more = f"<{tag}>{stop}</{tag}>" if stop < len(keys) else ""
        body = f"<Blobs>{''.join(entries)}</Blobs>" if azure else "".join(entries)
        self._answer(200, f"<Result>{body}{more}</Result>".encode())

    def _write(self, key, query):
        store, answer, upload = self.server, "", query.get("uploadId")
        if query.get("comp") == "batch":
            store.delete(unquote(re.search(rf"DELETE \S*/{BUCKET}/(\S+)", self.body.decode())[1]))
            parts = b"--b\r\nContent-ID: 0\r\n\r\nHTTP/1.1 202 Accepted\r\n\r\n--b--\r\n"
            return self._answer(202, parts, {"Content-Type": "multipart/mixed; boundary=b"})
        if "delete" in query:
            for name in re.findall(r"<Key>([^<]*)</Key>", self.body.decode()):
                store.delete(unescape(name))
                answer += f"<Deleted><Key>{name}</Key></Deleted>"
        elif "uploads" in query:
            store.uploads[upload := uuid.uuid4().hex] = {}
            answer = f"<UploadId>{upload}</UploadId>"
        elif self.command == "DELETE":
            store.uploads.pop(upload) if upload else store.delete(key)
        elif "partNumber" in query:
            store.uploads[upload][int(query["partNumber"])] = self.body
        elif upload:
            store.put(key, b"".join(part for _, part in sorted(store.uploads.pop(upload).items())))
            answer = f"<ETag>{store.etags[key]}</ETag>"
        elif query.get("comp") == "block":
            store.uploads.setdefault(key, {})[query["blockid"]] = self.body
        elif query.get("comp") == "blocklist":
            blocks = store.uploads.pop(key)
            names = re.findall(r"<Uncommitted>([^<]*)<", self.body.decode())
            store.put(key, b"".join(blocks[name] for name in names))
        elif sources := [v for n, v in self.asked.headers.items() if n.endswith("-copy-source")]:
            if (data := store.objects.get(unquote(sources[0]).partition(f"{BUCKET}/")[2])) is None:
                return self._refuse(404, "NoSuchKey")
            store.put(key, data)
        else:
            store.put(key, self.body)
        return self._answer(200, f"<Result>{answer}</Result>".encode(), {"ETag": '"written"'})

    def _refuse(self, status, code, headers=()):
        self._answer(status, f"<Error><Code>{code}</Code></Error>".encode(), headers)

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        stall, cut = self.fault.stall_after, self.fault.cut_after
        body = b"" if self.command == "HEAD" else body[: cut if stall is None else stall]
        self.asked.sent = len(body)
        with suppress(ConnectionError):
            self._write_body(body)
        if stall is not None:
            self.server.release.wait()
        self.close_connection = stall is not None or cut is not None

    def _write_body(self, body):
        if (rate := self.fault.bytes_per_second) is None:
            self.wfile.write(body)
            return
        for start in range(0, len(body), rate // 10):
            self.wfile.write(body[start : start + rate // 10])
            self.server.release.wait(0.1)


def with_environment(group, variables, function, *args, **kwargs):
    """For `ranks.run(size, with_environment, store.environment(), function, ...)`."""
    from pytest import MonkeyPatch

    with MonkeyPatch.context() as monkeypatch:
        use_environment(variables, monkeypatch)
        return function(group, *args, **kwargs)
