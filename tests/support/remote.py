"""A loopback server that gives the same files as a web server, the Hub and three object stores."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np
import onnx

from tests.support.graphs import graph

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
_PAGE = 4


def split_scale(inner, outer, location="weights.bin"):
    """A graph and its external data, for y = inner * outer * x. `inner` is in the graph."""
    text = "(float[N, W] x) => (float[N, W] y) { t = Mul(x, outer) y = Mul(t, inner) }"
    model = onnx.load_from_string(graph(text, outer=np.float32([outer]), inner=np.float32(inner)))
    weight = model.graph.initializer[0]
    data = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, location, offset=0, length=len(data))
    weight.ClearField("raw_data")
    return model.SerializeToString(), data


def aws_variables(endpoint, key="test", secret="test"):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


class Remote(ThreadingHTTPServer):
    """`files` are at /web/, in the repository org/tiny, and in the bucket `bucket`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []  # each one's path and headers
        self.reads = []  # each download's name and first byte
        self.status = None  # of every reply
        self.statuses = {}  # of a file's replies
        self.redirect = None  # where a file of the web server has moved
        self.cuts = []  # the bytes after which each of the next downloads breaks off
        self.on_cut = lambda: None
        self.damages = 0  # how many of the next downloads have a wrong byte
        self.has_ranges = True
        self.etag = lambda content: f'"{hashlib.md5(content).hexdigest()}"'
        self.token = None  # that the Hub asks for
        self.card, self.base_files = {}, ()  # those of `files` that are in base/tiny
        self.gate = threading.Event()  # replies wait while it is clear
        self.gate.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.gate.set()
        self.shutdown()
        self.server_close()

    @property
    def variables(self):
        return aws_variables(self.url) | {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN_PATH": "/dev/null",
            "HF_TOKEN": "",
            "GOOGLE_BASE_URL": self.url,
            "GOOGLE_BEARER_TOKEN": "test",
            "AZURE_STORAGE_CONNECTION_STRING": (
                f"AccountName=test;AccountKey=dGVzdA==;BlobEndpoint={self.url}"
            ),
        }

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    @property
    def downloaded(self):
        return {name for name, _ in self.reads}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.server.gate.wait()
        url = urlsplit(self.path)
        with suppress(ConnectionError):
            self._route(unquote(url.path), dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def _route(self, path, query):
        remote = self.server
        if remote.status:
            self._send(remote.status)
        elif path.startswith("/web/") and remote.redirect:
            self._send(302, location=remote.redirect)
        elif found := re.fullmatch(r"/(?:web|moved|bucket)/(.+)", path):
            self._file(found[1])
        elif path.rstrip("/") == "/bucket":
            self._bucket(query)
        elif path.startswith(("/api/", "/org/", "/base/")):
            self._hub(path, query)
        else:
            self._send(404, b"<Error><Code>NoSuchBucket</Code></Error>")

    def _hub(self, path, query):
        remote, login = self.server, self.headers["authorization"]
        is_base = "/base/tiny/" in path
        files = {n: c for n, c in remote.files.items() if (n in remote.base_files) == is_base}
        if remote.token and login not in (None, f"Bearer {remote.token}"):
            self._send(401)
        elif not (is_base or "/org/tiny/" in path) or (remote.token and not login):
            self._send(401, x_error_code="RepoNotFound")
        elif revision := path.partition("/revision/")[2]:
            if revision in ("main", "refs/pr/1", remote.commit):
                self._send(
                    200, json.dumps({"sha": remote.commit, "cardData": remote.card}).encode()
                )
            else:
                self._send(404, x_error_code="RevisionNotFound")
        elif path.endswith(f"/tree/{remote.commit}"):
            entries, start = [*map(_hub_entry, files.items())], int(query.get("cursor", 0))
            link = f'<{remote.url}{path}?recursive=true&cursor={start + _PAGE}>; rel="next"'
            more = {"link": link} if entries[start + _PAGE :] else {}
            self._send(200, json.dumps(entries[start : start + _PAGE]).encode(), **more)
        else:
            name = path.partition(f"/resolve/{remote.commit}/")[2]
            self._file(name if name in files else "")

    def _bucket(self, query):
        listed = [
            (escape(name), len(content), self.server.etag(content))
            for name, content in sorted(self.server.files.items())
            if name.startswith(query.get("prefix", ""))
        ]
        if "comp" in query:
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
                f"<Etag>{etag[1:-1]}</Etag><Content-Length>{size}</Content-Length>"
                "<Content-Type>a/b</Content-Type></Properties></Blob>"
                for name, size, etag in listed
            )
            text = f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"
        else:
            objects = "".join(
                f"<Contents><Key>{name}</Key><Size>{size}</Size><ETag>{etag}</ETag>"
                "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
                for name, size, etag in listed
            )
            text = f"<ListBucketResult>{objects}</ListBucketResult>"
        self._send(200, text.encode())

    def _file(self, name):
        remote, asked = self.server, self.headers["range"]
        if name in remote.statuses or (content := remote.files.get(name)) is None:
            return self._send(remote.statuses.get(name, 404))
        headers = {"last_modified": _DATE} | ({"etag": remote.etag(content)} if remote.etag else {})
        status, start, size, cut = 200, 0, len(content), None
        if asked and remote.has_ranges:
            first, last = asked.removeprefix("bytes=").split("-")
            status, start, end = 206, int(first), int(last or size - 1)
            headers["content_range"] = f"bytes {start}-{end}/{size}"
            content = content[start : end + 1]
        if self.command == "GET" and asked != "bytes=0-0":
            remote.reads.append((name, start))
            if remote.cuts:
                cut = remote.cuts.pop(0)
                remote.on_cut()
            elif remote.damages:
                remote.damages -= 1
                content = content[:-1] + bytes([content[-1] ^ 1])
        return self._send(status, content, cut, **headers)

    def _send(self, status, body=b"", cut=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body), "connection": "close"}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])


def _hub_entry(file):
    name, content = file
    oid = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": oid}
    large = {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(content).hexdigest()}}
    return entry if name.endswith(".json") else entry | large
