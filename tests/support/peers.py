"""Several servers on loopback that share a model, as several Macs would."""

import contextlib
import re
import signal
import socket
import threading
from pathlib import Path

from support.perch import Api, Server

KEY = "a-key-that-both-macs-know"


def lender(home: Path, *flags: object, env: dict[str, str] | None = None, key: str = KEY) -> Server:
    server = Server(home, "--share", "--api-key", key, *flags, env=env)
    server.http.headers["Authorization"] = f"Bearer {key}"
    return server


def borrowing(*urls: str) -> list[str]:
    return ["--peer", *urls, "--peer-key", KEY]


def port_of(server: Api) -> str:
    return server.url.rpartition(":")[2]


def end(server: Server) -> None:
    """Stops a server that may be paused, or dead."""
    server.process.send_signal(signal.SIGCONT)
    server.stop()


def tcp_sockets(server: Server) -> list[tuple[str, int, bool]]:
    """On Linux: each one's own address in hexadecimal, its port, and whether it listens."""
    own = set()
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own |= set(re.findall(r"socket:\[(\d+)", str(descriptor.readlink())))
    tables = [path for path in map(Path, ["/proc/net/tcp", "/proc/net/tcp6"]) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return [
        (row[1].split(":")[0], int(row[1].split(":")[1], 16), row[3] == "0A")
        for row in rows
        if row[9] in own
    ]


class Wire:
    """Stands for the network between two servers, and records all that crosses it."""

    def __init__(self, target: Api) -> None:
        self.listener, self.port = socket.create_server(("127.0.0.1", 0)), int(port_of(target))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.recorded = bytearray()
        # Once it is set, the next bytes to cross have a bit flipped.
        self.damages = threading.Event()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                threading.Thread(target=self.join, args=(near,), daemon=True).start()

    def join(self, near: socket.socket) -> None:
        gone = contextlib.suppress(ConnectionRefusedError)
        with near, gone, socket.create_connection(("127.0.0.1", self.port)) as far:
            back = threading.Thread(target=self.copy, args=(far, near), daemon=True)
            back.start()
            self.copy(near, far)
            back.join()

    def copy(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if self.damages.is_set():
                    self.damages.clear()
                    data[-1] ^= 1
                self.recorded += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.listener.close()
