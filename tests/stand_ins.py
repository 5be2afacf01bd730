"""A server on loopback that shows a folder as the Hugging Face Hub and as Google Cloud Storage would.

It answers what huggingface_hub and gcsfs ask for. `FOLDER/datasets/owner/name` is `hf://datasets/owner/name`, and
`FOLDER/bucket` is `gs://bucket`. It has its own process, since tests fork and a server thread would not survive.
"""

import contextlib
import gzip
import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

PAGE = 10  # Entries in one page of a listing.
# A file with one of these in its name is stored with `Content-Encoding: gzip`. Google Cloud Storage unpacks such an
# object and ignores ranges, unless the client accepts gzip. Other servers send ranges of the compressed bytes.
UNPACKED, PACKED = "-unpacked", "-packed"
SIGNATURE = "sig=a%2Fb%3A%7e%2B+c/"  # A file with "signed" in its name needs a GET with this query, to the letter.


@contextlib.contextmanager
def stand_in(folder):
    """Gives the server's endpoint."""
    command = [sys.executable, "-I", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.root, self.query = self.server.folder, dict(parse_qsl(url.query))
        for pattern, answer in [
            (r"GET /api/(datasets/[^/]+/[^/]+)(?:/revision/[^/]+)?", self.repository),
            (r"GET /api/(datasets/[^/]+/[^/]+)/tree/[^/]+/?(.*)", self.tree),
            (r"(?:GET|HEAD) /(datasets/[^/]+/[^/]+)/resolve/[^/]+/(.+)", self.resolve),
            (r"(?:GET|HEAD) /files/(.+)", self.download),
            (r"GET /download/storage/v1/b/([^/]+)/o/(.+)", self.download),
            (r"GET /storage/v1/b/([^/]+)/o/?", self.objects),
            (r"(?:GET|DELETE) /storage/v1/b/([^/]+)/o/(.+)", self.object),
            (r"POST /upload/storage/v1/b/([^/]+)/o", self.upload),
        ]:
            if match := re.fullmatch(pattern, f"{self.command} {url.path}"):
                return answer(*map(unquote, match.groups()))
        return self.missing()

    do_GET = do_HEAD = do_POST = do_DELETE = respond

    def repository(self, repository):
        if not (self.root / repository).is_dir():
            return self.send(401, {"error": "Invalid username or password."}, {"X-Error-Code": "RepoNotFound"})
        return self.send(200, {"id": repository.removeprefix("datasets/")})

    def tree(self, repository, folder):
        top = self.root / repository
        if not (top / folder).is_dir():
            return self.missing()
        page, after = self.page(sorted((top / folder).glob("**/*" if self.flag("recursive") else "*")), "cursor")
        entries = []
        for path in page:
            data = path.read_bytes() if path.is_file() else b""
            about = {"path": path.relative_to(top).as_posix(), "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            entries.append({"type": "file" if path.is_file() else "directory", **about})
        link = f"http://{self.headers['Host']}{urlsplit(self.path).path}?{urlencode({**self.query, 'cursor': after})}"
        return self.send(200, entries, {"Link": f'<{link}>; rel="next"'} if after else {})

    def resolve(self, repository, name):
        """The Hub sends a reader on to where the bytes are."""
        if not (self.root / repository / name).is_file():
            return self.missing()
        return self.send(302, b"", {"Location": "/files" + re.sub("/resolve/[^/]+", "", urlsplit(self.path).path)})

    def download(self, *parts):
        if not (path := self.root.joinpath(*parts)).is_file():
            return self.missing()
        if "signed" in path.name and (self.command, urlsplit(self.path).query) != ("GET", SIGNATURE):
            return self.send(403, b"")
        data, headers = path.read_bytes(), {}
        if UNPACKED in path.name:
            return self.send_chunked(data)
        if PACKED in path.name:
            data, headers = gzip.compress(data, mtime=0), {"Content-Encoding": "gzip"}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, data, headers)
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.send(416, b"")
        return self.send(206, data[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})

    def objects(self, bucket):
        top, prefix = self.root / bucket, self.query.get("prefix", "")
        names = [path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file()]
        names = {name for name in names if name.startswith(prefix)}
        if self.query.get("delimiter"):
            names = {prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names}
        page, after = self.page(sorted(names), "pageToken")
        listing = {
            "kind": "storage#objects",
            "items": [self.about(bucket, name) for name in page if not name.endswith("/")],
            "prefixes": [name for name in page if name.endswith("/")],
        }
        return self.send(200, listing | ({"nextPageToken": after} if after else {}))

    def object(self, bucket, name):
        if not (self.root / bucket / name).is_file():
            return self.missing()
        if self.command == "GET":
            return self.send(200, self.about(bucket, name))
        (self.root / bucket / name).unlink()
        return self.send(204, b"")

    def upload(self, bucket):
        boundary = re.search(r'boundary="(.+)"', self.headers["Content-Type"])[1]
        about, data = (part.partition(b"\n\n")[2] for part in self.body.split(f"\n--{boundary}".encode())[:2])
        name = json.loads(about)["name"]
        (self.root / bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / bucket / name).write_bytes(data)
        return self.send(200, self.about(bucket, name))

    def about(self, bucket, name):
        status = (self.root / bucket / name).stat()
        version = str(status.st_mtime_ns)
        about = {"bucket": bucket, "name": name, "size": str(status.st_size), "generation": version, "etag": version}
        if UNPACKED in name or PACKED in name:
            size = len(gzip.compress((self.root / bucket / name).read_bytes()))
            about |= {"size": str(size), "contentEncoding": "gzip"}
        return about

    def flag(self, name):
        return self.query.get(name, "").lower() == "true"

    def page(self, entries, parameter):
        start = int(self.query.get(parameter, 0))
        return entries[start : start + PAGE], str(start + PAGE) if start + PAGE < len(entries) else None

    def missing(self):
        self.send(404, {"error": "Entry not found"}, {"X-Error-Code": "EntryNotFound"})

    def send_chunked(self, data):
        self.send_response_only(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))

    def send(self, status, content, headers=()):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response_only(status)
        for name, value in {**dict(headers), "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


if __name__ == "__main__":
    server = _Server(("127.0.0.1", 0), _Handler)
    server.folder = Path(sys.argv[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # Ends with its parent, however that ends.
