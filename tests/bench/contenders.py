"""Starts Perch or a peer on loopback, with its caches on."""

import ctypes
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from bench.setting import ON_CPU
from support.desktop import free_port, running
from support.perch import Api, environment, wait_for
from support.places import BIN

PERCH, PLAIN, LLAMA, MLX, VLLM = NAMES = (
    "Perch",
    "Kernels off",
    "llama.cpp",
    "mlx-lm, mlx-vlm",
    "vllm-mlx",
)


class Contender(Api):
    def __init__(self, port, model, process):
        super().__init__(f"http://127.0.0.1:{port}")
        self.model, self.process = model, process

    def complete(self, messages, **options):
        return self.ask(self.model, messages, **options).raise_for_status().json()

    def answers(self):
        assert self.process.poll() is None, f"{self.process.args} ended"
        try:
            response = self.ask(self.model, "Warm up.")
        except httpx.TransportError:
            return False
        return response.status_code != 503 and response.raise_for_status()

    def peak_megabytes(self) -> float:
        if not ON_CPU:
            return peak_footprint(self.process.pid) / 2**20
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def peak_footprint(pid: int) -> int:
    """In bytes, on macOS. The resident size would leave Metal's buffers out."""
    # struct rusage_info_v4 as 64-bit words, and the place of ri_lifetime_max_phys_footprint.
    version, usage, peak = 4, (ctypes.c_uint64 * 37)(), 30
    if ctypes.CDLL(None, use_errno=True).proc_pid_rusage(pid, version, usage):
        raise OSError(ctypes.get_errno(), "proc_pid_rusage failed")
    return usage[peak]


def program(setting, name):
    mlx, vllm, llama = (setting.peers / place / "bin" for place in ("mlx", "vllm-mlx", "llama.cpp"))
    return {MLX: mlx / "python", VLLM: vllm / "vllm-mlx", LLAMA: llama / "llama-server"}.get(
        name, BIN / "perch"
    )


def installed(setting):
    return [name for name in setting.contenders if program(setting, name).exists()]


def arguments(setting, name, folder):
    sees = (folder / "preprocessor_config.json").exists()
    if name == MLX:
        return ["-m", "mlx_vlm.server" if sees else "mlx_lm.server", "--model", folder]
    if name == VLLM:
        return ["serve", folder, "--continuous-batching", *(["--mllm"] if sees else [])]
    if name != LLAMA:
        return ["serve", "--model-dir", folder]
    converter = [
        setting.peers / "converter/convert_hf_to_gguf.py",
        folder,
        "--outtype",
        "f32" if ON_CPU else "bf16",
    ]
    flags = ["--model", setting.convert(folder, ".gguf", *converter, "--outfile")]
    if sees:
        flags += [
            "--mmproj",
            setting.convert(folder, "-tower.gguf", *converter, "--mmproj", "--outfile"),
        ]
    slots = 1 if sees else 8
    return [
        *flags,
        "--parallel",
        str(slots),
        "--ctx-size",
        str(2048 * slots),
        "--threads",
        str(os.cpu_count()),
    ]


@contextmanager
def start(setting, name, folder, env=None):
    setting.home.mkdir(exist_ok=True)
    port, home = free_port(), Path(tempfile.mkdtemp(dir=setting.home))
    env = environment(home, env) | {"APC_ENABLED": "1", "HF_HUB_OFFLINE": "1"}
    if name == PLAIN:
        env["PERCH_KERNELS"] = "off"
    if name in (MLX, VLLM) and ON_CPU:
        env["LD_PRELOAD"] = "libopenblas.so.0"
    command = [
        program(setting, name),
        *arguments(setting, name, folder),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with running(command, env, subprocess.DEVNULL, subprocess.DEVNULL) as process:
        contender = Contender(port, folder.name if name in (PERCH, PLAIN) else str(folder), process)
        wait_for(contender.answers, 600)
        yield contender
