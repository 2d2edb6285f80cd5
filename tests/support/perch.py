"""Runs the `perch` command, and talks to a server as a client would."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx

from support.places import BIN

# On Linux, `PERCH_DEVICE=metal make test` runs the whole suite as a Mac does.
ON_METAL = sys.platform == "darwin" or os.environ.get("PERCH_DEVICE") == "metal"
# How much more headroom Perch reserves on Metal than on the CPU, and on the device under test.
METAL_ROOM = 240 << 20
EXTRA_ROOM = METAL_ROOM if ON_METAL else 0
AS_A_MAC = {"PERCH_DEVICE": "metal", "PERCH_PRECISION": ""}
AS_A_MAC_IN_FLOAT32 = AS_A_MAC | {"PERCH_PRECISION": "float32"}
MB = 1 << 20
# In seconds. It only ends a command that would hang.
DEADLINE = 900
# Shared, because each client would otherwise parse every root certificate again.
TLS = httpx.create_ssl_context(trust_env=False)


def environment(home, extra=None):
    """Nothing of the developer's own Perch or Hugging Face set-up gets through, but the device."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "PERCH_"))}
    inherited |= {k: v for k, v in os.environ.items() if k in AS_A_MAC}
    if "PERCH_DEVICE" in inherited | (extra or {}):
        # MLX compiles chains into this folder, and one process can load what another is writing.
        worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0")
        inherited["TMPDIR"] = f"{tempfile.gettempdir()}/perch-tests-{os.getuid()}-{worker}"
        Path(inherited["TMPDIR"]).mkdir(mode=0o700, exist_ok=True)
    return inherited | {"PERCH_HOME": str(home), "HF_HOME": str(home / "hf")} | (extra or {})


def run(home, *arguments, env=None, stdin=""):
    command = [BIN / "perch", *arguments]
    options = {"input": stdin, "capture_output": True, "text": True, "timeout": DEADLINE}
    return subprocess.run(command, env=environment(home, env), **options)


def read_line(process, seconds=120):
    """Gives an empty line if the process ends, and kills one that stays silent."""
    timer = threading.Timer(seconds, process.kill)
    timer.start()
    try:
        return process.stdout.readline()
    finally:
        timer.cancel()


def finish(process, seconds=120):
    """Waits for the process to end. One that does not is killed, and fails the test."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        raise


def wait_for(condition, seconds=60):
    """The limit only ends a test that would hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return value


def refusal(response, status, code):
    """Checks an error's envelope, and gives its message."""
    assert response.status_code == status, response.text
    assert response.json()["error"]["code"] == code, response.text
    return response.json()["error"]["message"]


class Api:
    def __init__(self, url):
        self.url = url
        options = {"limits": httpx.Limits(max_connections=None), "verify": TLS}
        self.http = httpx.Client(base_url=url, timeout=600, trust_env=False, **options)

    @staticmethod
    def body(model, messages, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0} | options

    def ask(self, model, messages="Hello", **options):
        return self.http.post("/v1/chat/completions", json=self.body(model, messages, **options))

    def chat(self, model, messages="Hello", **options):
        response = self.ask(model, messages, **{"logprobs": True, "top_logprobs": 5} | options)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, model, messages="Hello", **options):
        """Closing the generator hangs up."""
        body = self.body(model, messages, stream=True, **options)
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    def tokens(self, model, messages, **options):
        response = self.http.post("/tokenize", json=self.body(model, messages, **options))
        return response.raise_for_status().json()["tokens"]

    def encode(self, model, text):
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return self.http.post("/tokenize", json=body).json()["tokens"]

    def prompt(self, model, messages, **options):
        body = {"model": model, "tokens": self.tokens(model, messages, **options)}
        return self.http.post("/detokenize", json=body).json()["prompt"]

    def models(self):
        listed = self.http.get("/v1/models").json()["data"]
        return {model["id"]: model for model in listed if "alias_of" not in model}

    def state(self, model):
        return self.models().get(model, {}).get("state")

    def load(self, model):
        return self.http.post(f"/v1/models/{model}/load")

    def unload(self, model):
        return self.http.post(f"/v1/models/{model}/unload")

    def patch(self, model, **settings):
        return self.http.patch(f"/v1/models/{model}/settings", json=settings)

    def settings(self, model):
        return self.http.get(f"/v1/models/{model}/settings").json()

    def status(self):
        return self.http.get("/v1/status").json()

    def notices(self):
        return " ".join(notice["text"] for notice in self.status()["notices"])

    def active_bytes(self):
        return self.status()["memory"]["mlx_active_bytes"]


class Server(Api):
    def __init__(self, home, *arguments, env=None, wrapper=()):
        self.home = home
        port = [] if "--port" in arguments else ["--port", "0"]
        command = [*wrapper, BIN / "perch", "serve", *port, *arguments]
        self.process = subprocess.Popen(
            command, env=environment(home, env), stdout=subprocess.PIPE, text=True
        )
        address = re.search(r"http://[^/]+", read_line(self.process))
        assert address, "the server did not start"
        super().__init__(address[0])

    def log(self):
        return "".join(path.read_text() for path in (self.home / "logs").iterdir())

    def peak_resident_bytes(self):
        """On Linux alone."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    def stop(self):
        self.process.terminate()
        finish(self.process)
        self.process.stdout.close()
        self.http.close()
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert self.stop() == 0


def store_settings(home, **settings):
    """For a server that has yet to start."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "settings.json").write_text(json.dumps({"version": 1} | settings))
