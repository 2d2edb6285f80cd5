"""SmolLM2 with one stream and with eight, beside `mlx_lm server` on the same weights and BLAS."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support.chats import words
from support.checkpoints import editing, editing_tensors
from support.desktop import free_port, is_listening, running
from support.perch import Api, Server, run, wait_for
from support.places import REAL_LLM

TOKENS = 64
ROUNDS = 3
ON_CPU = sys.platform == "linux"


def copy_weights(home, hub):
    """On the CPU Perch widens to float32, so the peer gets float32 too."""
    listed = json.loads(run(home, "models", "--json", env=hub).stdout)
    source = next(model["path"] for model in listed if model["id"] == REAL_LLM.replace("/", "--"))
    folder = shutil.copytree(source, home / "weights/model")
    if ON_CPU:
        with editing_tensors(folder) as tensors, editing(folder / "config.json") as config:
            tensors |= {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
            config["torch_dtype"] = "float32"
    return folder


def tokens_per_second(api, model, streams):
    """The median over rounds, of all streams together, their prefills included."""

    def ask(seed):
        response = api.ask(model, f"Write a long story about {words(4, seed)}.", max_tokens=TOKENS)
        return response.raise_for_status().json()["usage"]["completion_tokens"]

    def one_round(number):
        started = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            tokens = sum(
                pool.map(
                    ask, range(100 * streams + 10 * number, 100 * streams + 10 * number + streams)
                )
            )
        return tokens / (time.perf_counter() - started)

    api.ask(model, "Warm up.").raise_for_status()
    return statistics.median(map(one_round, range(ROUNDS)))


def measure(home, hub, peers):
    folder, counts, port = copy_weights(home, hub), (1, 8), free_port()
    with Server(home, "--model-dir", folder) as server:
        ours = [tokens_per_second(server, "model", streams) for streams in counts]

    env = os.environ | ({"LD_PRELOAD": "libopenblas.so.0"} if ON_CPU else {})
    command = [peers / "bin/mlx_lm", "server", "--model", folder, "--host", "127.0.0.1"]
    with running(
        [*command, "--port", str(port), "--log-level", "ERROR"], env, stderr=subprocess.DEVNULL
    ):
        wait_for(lambda: is_listening(port))
        peer = Api(f"http://127.0.0.1:{port}")
        theirs = [tokens_per_second(peer, str(folder), streams) for streams in counts]

    names, targets = ("One stream", "Eight streams"), ("", "at least 1")
    return [
        (name, f"{a:.1f} tokens/s", f"{b:.1f} for mlx-lm", f"{a / b:.2f}", target)
        for name, a, b, target in zip(names, ours, theirs, targets, strict=True)
    ]
