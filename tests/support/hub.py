"""A Hugging Face endpoint on loopback that serves one folder as any repository."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        self.requests = []
        # What a search can find, as /api/models lists it.
        self.listed = []
        # With one, the files of a repository named `gated` are for its bearer alone.
        self.token = None
        # Sizes to list in place of the true ones.
        self.claimed_sizes = {}
        # Changes the weights on their way out.
        self.spoil = lambda data: data
        # Cleared, it holds the weights back half way.
        self.flowing = threading.Event()
        self.flowing.set()
        # Cleared, it takes requests and says nothing.
        self.answering = threading.Event()
        self.answering.set()
        # Sent in place of every answer, as by a network that wants a sign-in.
        self.page = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *details):
        self.flowing.set()
        self.answering.set()
        self.shutdown()
        super().__exit__(*details)

    def search(self, query):
        def matches(model):
            is_tagged = "filter" not in query or query["filter"] in model["tags"]
            return is_tagged and query.get("search", "").lower() in model["id"].lower()

        found = sorted(
            filter(matches, self.listed),
            key=lambda model: model.get(query.get("sort"), 0),
            reverse=query.get("direction") == "-1",
        )
        return found[: int(query.get("limit", 1000))]

    def checksum(self, name):
        return hashlib.sha256(self.files[name]).hexdigest()

    def tree(self):
        for name, data in self.files.items():
            entry = {
                "path": name,
                "size": self.claimed_sizes.get(name, len(data)),
                "oid": hashlib.sha1(data).hexdigest(),
            }
            is_large = name.endswith(".safetensors")
            yield entry | ({"lfs": {"oid": self.checksum(name)}} if is_large else {})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rsplit("/", 1)[-1]
        hub.requests.append((name, self.headers))
        hub.answering.wait(120)
        if "/missing/" in self.path:
            return self.send_error(404)
        if (
            "/gated/resolve/" in self.path
            and self.headers["Authorization"] != f"Bearer {hub.token}"
        ):
            return self.send_error(401)
        if hub.page:
            data = hub.page
        elif (address := urlsplit(self.path)).path == "/api/models":
            data = json.dumps(hub.search(dict(parse_qsl(address.query)))).encode()
        elif "/tree/" in self.path:
            data = json.dumps(list(hub.tree())).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            data = json.dumps({"sha": "c0ffee", "siblings": siblings}).encode()
        else:
            data = hub.files[name]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        if not name.endswith(".safetensors"):
            return self.wfile.write(data[start:])
        data = hub.spoil(data[start:])
        self.wfile.write(data[: len(data) // 2])
        hub.flowing.wait(120)
        return self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *_):
        pass
