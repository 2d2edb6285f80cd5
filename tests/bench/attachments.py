"""Reading a long PDF, and Whisper beside mlx-whisper."""

import contextlib
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from bench.setting import ON_CPU, TARGET_HEADER, Setting
from support.chats import user
from support.desktop import children
from support.documents import book, file_part
from support.media import convert_to_mlx, recording, transcribe
from support.perch import MB, Server, read_line
from support.places import REAL_LLM, WHISPER, WHISPER_BASE

PAGES = 100
MINUTE = [*["english", 1.19] * 8]


def resident_bytes(pid: int) -> int:
    """Of a process and of those that it has started. On Linux alone."""
    with contextlib.suppress(OSError, TypeError):
        own = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return (int(own[1]) << 10) + sum(map(resident_bytes, children(pid)))
    return 0


def watched(server: Server, work: Callable[[], httpx.Response]) -> tuple[float, float]:
    """Gives the seconds that it takes, and the most megabytes that are resident meanwhile."""
    peak, started = 0, time.perf_counter()
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(work)
        while not pending.done():
            peak = max(peak, resident_bytes(server.process.pid))
            time.sleep(0.005)
    pending.result().raise_for_status()
    return time.perf_counter() - started, peak / MB


def documents(setting: Setting) -> list:
    setting.download(REAL_LLM)

    def read(seed: int) -> tuple[float, float]:
        with Server(setting.home, "--no-cache", env=setting.hub) as server:
            source = file_part(book(PAGES, seed=seed))["file"]["file_data"]
            turn = user({"type": "document", "source": {"type": "base64", "data": source}})
            body = {"model": REAL_LLM, "messages": [turn]}
            return watched(server, lambda: server.http.post("/v1/messages/count_tokens", json=body))

    seconds, megabytes = map(statistics.median, zip(*map(read, range(setting.rounds)), strict=True))
    rows = [(f"{PAGES} pages, parsed and tokenized", f"{seconds:.2f} s", "", "", "under 2 s")]
    rows += [("Peak memory meanwhile", f"{megabytes:.0f} MB", "", "", "under 200 MB")] * ON_CPU
    return [TARGET_HEADER, *rows]


def race(setting: Setting, repo: str, path: Path) -> tuple[str, ...]:
    """Each contender has the same weights, and they take turns."""
    folder = setting.home / "weights" / Path(repo).name
    convert_to_mlx(setting.download(repo), folder, "float32" if ON_CPU else "float16")
    command = [setting.peers / "mlx/bin/python", Path(__file__).with_name("mlx_whisper_peer.py")]
    flags = ("--no-cache", "--model-dir", folder)
    with (
        Server(setting.home / "on", *flags) as perch,
        Server(setting.home / "off", *flags, env={"PERCH_KERNELS": "off"}) as plain,
        subprocess.Popen([*command, folder], stdin=-1, stdout=-1, text=True) as peer,
    ):

        def seconds(server: Server | None) -> float:
            started = time.perf_counter()
            if server:
                transcribe(server, path.read_bytes(), model=folder.name).raise_for_status()
            else:
                print(path, file=peer.stdin, flush=True)
                assert int(read_line(peer, 600)) > 0
            return time.perf_counter() - started

        rounds = [list(map(seconds, (perch, plain, None))) for _ in range(1 + setting.rounds)]
    own, off, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    return (folder.name, *(f"{value:.2f}" for value in (own, off, theirs, theirs / off)))


def an_hour(setting: Setting) -> str:
    """A chat is asked over and over meanwhile."""
    setting.download(REAL_LLM)
    minute, hour = recording(*MINUTE), recording(*MINUTE * 60)
    with Server(setting.home, "--no-cache", env=setting.hub) as server:
        server.http.timeout = None

        def chat() -> float:
            started = time.perf_counter()
            server.chat(REAL_LLM, "Count to fifty.", max_tokens=16)
            return time.perf_counter() - started

        alone = statistics.median(chat() for _ in range(5))
        _, short_peak = watched(server, lambda: transcribe(server, minute))
        seconds, long_peak = watched(server, lambda: transcribe(server, hour))
        with ThreadPoolExecutor() as threads:
            pending, beside = threads.submit(transcribe, server, recording(*MINUTE * 5)), []
            while not pending.done():
                beside.append(chat())
    memory = f" It peaks at {long_peak:.0f} MB, and a minute at {short_peak:.0f} MB." * ON_CPU
    return (
        f"An hour takes {seconds:.0f} s.{memory} A reply of 16 tokens takes {alone:.2f} s alone, "
        f"and at most {max(beside):.2f} s beside a transcription."
    )


def speech(setting: Setting) -> list:
    setting.home.mkdir(parents=True, exist_ok=True)
    (path := setting.home / "minute.wav").write_bytes(recording(*MINUTE))
    header = ("A minute of speech, s", "Perch", "Kernels off", "mlx-whisper", "Kernels off / it")
    return [header, *(race(setting, repo, path) for repo in (WHISPER, WHISPER_BASE)), an_hour(setting)]
