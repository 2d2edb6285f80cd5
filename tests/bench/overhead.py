"""What a token costs beside its arithmetic, and how near decoding comes to the memory's speed."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.contenders import MLX, PERCH, PLAIN, start
from bench.race import tokens_per_second
from bench.setting import TARGET_HEADER
from support.chats import endless, words
from support.places import REAL_LLM, TINY


def tiny_speed(setting, name, folder):
    def one_round(number):
        started = time.perf_counter()
        reply = contender.complete(words(5, number), max_tokens=500, **endless("llama"))
        return reply["usage"]["completion_tokens"] / (time.perf_counter() - started)

    with start(setting, name, folder) as contender:
        return statistics.median(map(one_round, range(3 * setting.rounds)))


def work_per_token(setting, name, folder):
    with start(setting, name, folder, {"PERCH_COUNT_OPERATIONS": "1"}) as contender:
        step = contender.complete("Tell me a story.")["stats"]["steps"][-1]
    return f"{step['operations']} operations, {step['waits']} wait"


def measure(setting):
    tiny, real = setting.weights(TINY / "llama"), setting.weights(REAL_LLM)
    ours, theirs = (tiny_speed(setting, name, tiny) for name in (PLAIN, MLX))
    yield TARGET_HEADER
    yield (
        "Tiny Llama, kernels off",
        f"{ours:.0f} tokens/s",
        f"{theirs:.0f} for mlx-lm",
        f"{ours / theirs:.2f}",
        "at least 2",
    )
    on, off = (work_per_token(setting, name, real) for name in (PERCH, PLAIN))
    yield "A token of SmolLM2", on, f"{off} with kernels off", "", "1 wait"


def bytes_per_second(threads=2):
    """Reads more than any cache holds, on each thread."""
    arrays = [np.ones(1 << 26, np.int64) for _ in range(threads)]

    def one_round(_):
        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.max, arrays))
        return sum(array.nbytes for array in arrays) / (time.perf_counter() - started)

    return max(map(one_round, range(5)))


def packed(setting):
    def speed(folder):
        with start(setting, PERCH, folder) as contender:
            return setting.median(lambda n: tokens_per_second(contender, 1, n, 128))

    dense = setting.weights(REAL_LLM)
    four_bit = setting.convert(
        dense, "-4bit", "-m", "mlx_lm", "convert", "-q", "--hf-path", dense, "--mlx-path"
    )
    slow, fast, limit = speed(dense), speed(four_bit), bytes_per_second()
    read = slow * (dense / "model.safetensors").stat().st_size
    yield TARGET_HEADER
    yield (
        "4-bit decode",
        f"{fast:.1f} tokens/s",
        f"{slow:.1f} unquantized",
        f"{fast / slow:.2f}",
        "above 1",
    )
    yield (
        "Weights read in decode",
        f"{read / 1e9:.1f} GB/s",
        f"{limit / 1e9:.1f} for a plain read",
        f"{read / limit:.2f}",
        "",
    )
