"""Builds gpu_counter.cpp for a program, and reads the log that it writes."""

import fcntl
import hashlib
import json
import os
import subprocess
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
BUILDS = Path(os.environ.get("PERCH_BUILD_CACHE") or USER_CACHE / "perch-build") / "gpu-counter"


def build(program: Path) -> Path:
    """Once for each version of the source and of the MLX that the program links."""
    links = subprocess.check_output(["ldd", program], text=True, timeout=60)
    mlx = Path(links.split("libmlx.so => ")[1].split(" (0x")[0]).resolve().parents[1]
    inputs = SOURCE.read_bytes() + bytes(mlx) + (mlx / "include/mlx/version.h").read_bytes()
    library = BUILDS / f"{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    BUILDS.mkdir(parents=True, exist_ok=True)
    # pytest's workers get here together.
    with (BUILDS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".unfinished")
            compiler = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{mlx}/include"]
            linking = [f"-L{mlx}/lib", "-lmlx", f"-Wl,-rpath,{mlx}/lib"]
            subprocess.run([*compiler, SOURCE, "-o", unfinished, *linking], check=True, timeout=600)
            unfinished.rename(library)
    return library


class Log:
    """The submissions and drains of one process, each a Counter."""

    def __init__(self, path: Path):
        self.path, self.position = path, 0
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def environment(self, program: Path) -> dict[str, str]:
        """`program` is an executable or a Python extension that links MLX."""
        return {"LD_PRELOAD": f"libopenblas.so.0 {build(program)}", "GPU_WORK_LOG": str(self.path)}

    def take(self) -> list[Counter]:
        """The events since the last call."""
        with self.path.open("rb") as file:
            file.seek(self.position)
            lines = [line for line in file if line.endswith(b"\n")]
        self.position += sum(map(len, lines))
        return [Counter(json.loads(line)) for line in lines]
