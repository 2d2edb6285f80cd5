"""SmolLM2 and SmolVLM in each contender in turn, as a client sees them."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench.contenders import LLAMA, MLX, PERCH, PLAIN, VLLM, installed, start
from bench.screenshots import screenshot
from support.chats import assistant, user, words
from support.places import REAL_LLM, REAL_VLM

SPEED, MEMORY = "tokens/s", "MB"


def seconds(contender, messages):
    """Until the first token."""
    started = time.perf_counter()
    contender.complete(messages, max_tokens=1)
    return time.perf_counter() - started


def tokens_per_second(contender, streams, number, tokens=64):
    """Of all streams together, their short prompts included."""

    def ask(stream):
        prompt = f"Write a long story about {words(4, 100 * streams + 10 * number + stream)}."
        return contender.complete(prompt, max_tokens=tokens)["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(ask, range(streams))) / (time.perf_counter() - started)


def text_figures(setting, contender):
    return {
        ("1,000-token prompt", "s"): setting.median(
            lambda n: seconds(contender, f"{n} {words(968, n)}")
        ),
        ("Decode, one stream", SPEED): setting.median(lambda n: tokens_per_second(contender, 1, n)),
        ("Eight streams", SPEED): setting.median(lambda n: tokens_per_second(contender, 8, n)),
    }


def image_figures(setting, contender):
    def showing(number):
        return user(screenshot(number), "What is on this page?")

    first, chat = setting.median(lambda n: seconds(contender, [showing(10 + n)])), []
    for number in range(4):
        chat.append(showing(number))
        fourth = seconds(contender, chat)
        chat.append(assistant("Some text."))
    follow_up = setting.median(
        lambda n: seconds(contender, [*chat, user(f"{n}. Which page came first?")])
    )
    return {
        ("First image", "s"): first,
        ("Fourth image in a chat", "s"): fourth,
        ("Text follow-up after four images", "s"): follow_up,
    }


def ratio(figures, unit, ours, theirs):
    """Above 1 is faster. For memory it is Perch's share, so below 1 is smaller."""
    rivals = [figures[name] for name in theirs if name in figures]
    if ours not in figures or not rivals:
        return ""
    if unit == "s":
        return f"{min(rivals) / figures[ours]:.2f}"
    return f"{figures[ours] / (max if unit == SPEED else min)(rivals):.2f}"


def table(setting, repo, measure):
    folder, rows, names = setting.weights(repo), {}, installed(setting)
    for name in names:
        with start(setting, name, folder) as contender:
            figures = measure(setting, contender) | {
                ("Peak memory", MEMORY): contender.peak_megabytes()
            }
        print(name, figures, file=sys.stderr)
        for row, figure in figures.items():
            rows.setdefault(row, {})[name] = figure
    yield [repo.split("/")[1], *names, "Perch / llama.cpp", "Kernels off / best Python peer"]
    for (label, unit), figures in rows.items():
        digits = {"s": 2, SPEED: 1, MEMORY: 0}[unit]
        cells = [f"{figure:.{digits}f}" for figure in figures.values()]
        yield [
            f"{label}, {unit}",
            *cells,
            ratio(figures, unit, PERCH, [LLAMA]),
            ratio(figures, unit, PLAIN, [MLX, VLLM]),
        ]


def text(setting):
    return table(setting, REAL_LLM, text_figures)


def images(setting):
    return table(setting, REAL_VLM, image_figures)
