"""Reading a long PDF, and Whisper beside mlx-whisper."""

import contextlib
import re
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from bench.contenders import MLX, program
from bench.setting import ON_CPU, TARGET_HEADER, Setting
from bench.work import evaluate_in_peer
from support.chats import user
from support.desktop import children
from support.documents import book, file_part
from support.gpu_counter import Log
from support.gpu_work import total
from support.media import convert_to_mlx, recording, transcribe
from support.perch import AS_A_MAC_IN_FLOAT32, DEADLINE, MB, Server, environment, read_line
from support.places import BIN, REAL_LLM, WHISPER, WHISPER_BASE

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


@contextlib.contextmanager
def mlx_whisper(setting: Setting, folder: Path, env: dict) -> Iterator[Callable[[Path], None]]:
    command = [program(setting, MLX), Path(__file__).with_name("mlx_whisper_peer.py"), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(setting.home, env), text=True, **pipes) as peer:

        def hear(path: Path) -> None:
            print(path, file=peer.stdin, flush=True)
            assert int(read_line(peer, DEADLINE)) > 0

        yield hear


@contextlib.contextmanager
def perch(setting: Setting, folder: Path, env: dict) -> Iterator[Callable[[Path], None]]:
    home = Path(tempfile.mkdtemp(dir=setting.home))
    with Server(home, "--no-cache", "--model-dir", folder, env=env) as server:
        yield lambda path: transcribe(server, path.read_bytes(), model="").raise_for_status()


def race(setting: Setting, folder: Path, path: Path) -> list[str]:
    """They take turns. The first round loads the model, and is not counted."""
    with (
        perch(setting, folder, {}) as own,
        perch(setting, folder, {"PERCH_KERNELS": "off"}) as plain,
        mlx_whisper(setting, folder, {"LD_PRELOAD": "libopenblas.so.0"} if ON_CPU else {}) as peer,
    ):

        def seconds(hear: Callable[[Path], None]) -> float:
            return timeit.timeit(lambda: hear(path), number=1)

        rounds = [list(map(seconds, (own, plain, peer))) for _ in range(1 + setting.rounds)]
    ours, off, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    return [f"{value:.2f}" for value in (ours, off, theirs, theirs / off)]


def gpu_work(setting: Setting, folder: Path, path: Path) -> list[str]:
    extension = Path(evaluate_in_peer(setting, "mlx.core", "__file__"))
    log, counts = Log(setting.home / "gpu-work.log"), []
    for start, env in [
        (perch, log.environment(BIN / "perch") | AS_A_MAC_IN_FLOAT32),
        (mlx_whisper, log.environment(extension)),
    ]:
        with start(setting, folder, env) as hear:
            hear(path)
            log.take()
            hear(path)
            counts.append(total(log.take()))
    return [
        " : ".join(f"{own[name] / unit:.0f}" for own in counts)
        for name, unit in [("launches", 1), ("drains", 1), ("flops", 1e9)]
    ]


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
    rows = [["A minute of speech, s", "Perch", "Kernels off", "mlx-whisper", "Ratio"]]
    rows[0] += ["Launches", "Drains", "GFLOP"] * ON_CPU
    for repo in (WHISPER, WHISPER_BASE):
        folder = setting.home / "weights" / Path(repo).name
        convert_to_mlx(setting.download(repo), folder, "float32" if ON_CPU else "float16")
        rows.append([folder.name, *race(setting, folder, path)])
        rows[-1] += gpu_work(setting, folder, path) if ON_CPU else []
    return [*rows, an_hour(setting)]
