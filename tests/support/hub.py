"""A Hugging Face endpoint on loopback that serves one folder as any repository."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        self.requests = []
        # Changes the weights on their way out.
        self.spoil = lambda data: data
        # Cleared, it holds the weights back half way.
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *details):
        self.flowing.set()
        self.shutdown()
        super().__exit__(*details)

    def tree(self):
        for name, data in self.files.items():
            entry = {"path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            is_large = name.endswith(".safetensors")
            yield entry | ({"lfs": {"oid": hashlib.sha256(data).hexdigest()}} if is_large else {})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rsplit("/", 1)[-1]
        hub.requests.append((name, self.headers))
        if "/missing/" in self.path:
            return self.send_error(404)
        if "/tree/" in self.path:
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
        hub.flowing.wait()
        return self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *_):
        pass
