"""SmolLM2 and SmolVLM in each contender in turn, as a client sees them."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.contenders import LLAMA, MLX, PERCH, PLAIN, VLLM, installed, start
from bench.screenshots import screenshot
from bench.setting import Setting
from support.chats import assistant, user, words
from support.places import REAL_LLM, REAL_VLM

SPEED, MEMORY = "tokens/s", "MB"
DECODE = ("Decode, one stream", SPEED)
COMPARISONS = {
    "Perch / llama.cpp": (PERCH, [LLAMA]),
    "Kernels off / best Python peer": (PLAIN, [MLX, VLLM]),
}

# A label and its unit.
Row = tuple[str, str]
# Each contender's figure in each row.
Rows = dict[Row, dict[str, float]]
# By a column's heading: a contender, and the rivals whose best figure it is compared with.
Comparisons = dict[str, tuple[str, list[str]]]
# Text to print in place of a contender's ratio in a row.
Cells = dict[tuple[Row, str], str]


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
        DECODE: setting.median(lambda n: tokens_per_second(contender, 1, n)),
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


def in_turn(setting: Setting, folder: Path, names: list[str], measure: Callable) -> Rows:
    """Each contender runs alone."""
    rows = {}
    for name in names:
        with start(setting, name, folder) as contender:
            figures = measure(setting, contender) | {
                ("Peak memory", MEMORY): contender.peak_megabytes()
            }
        print(name, figures, file=sys.stderr)
        for row, figure in figures.items():
            rows.setdefault(row, {})[name] = figure
    return rows


def alternate_decode(setting: Setting, folder: Path, rival: str, rows: Rows) -> Cells:
    """Measures the decode row again for Perch and a rival, and gives their ratio with its range.

    They are close, so they alternate: a change in the machine's speed then meets both.
    """
    speeds = {PERCH: [], rival: []}
    with start(setting, PERCH, folder) as ours, start(setting, rival, folder) as theirs:
        turns = [(PERCH, ours), (rival, theirs)]
        for number in range(setting.decode_rounds):
            for name, contender in turns:
                speeds[name].append(tokens_per_second(contender, 1, number))
            turns.reverse()
    rows[DECODE] |= {name: statistics.median(each) for name, each in speeds.items()}
    ratios = [perch / peer for perch, peer in zip(*speeds.values(), strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds"
    return {(DECODE, PERCH): f"{statistics.median(ratios):.2f} ({spread})"}


def table(title: str, rows: Rows, comparisons: Comparisons, ranges: Cells) -> Iterator[list[str]]:
    yield [title, *next(iter(rows.values())), *comparisons]
    for row, figures in rows.items():
        label, unit = row
        digits = {"s": 2, SPEED: 1, MEMORY: 0}[unit]
        yield [
            f"{label}, {unit}",
            *(f"{figure:.{digits}f}" for figure in figures.values()),
            *(
                ranges.get((row, ours)) or ratio(figures, unit, ours, theirs)
                for ours, theirs in comparisons.values()
            ),
        ]


def text(setting: Setting) -> Iterator[list[str]]:
    folder, names = setting.weights(REAL_LLM), installed(setting)
    rows = in_turn(setting, folder, names, text_figures)
    ranges = alternate_decode(setting, folder, LLAMA, rows) if {PERCH, LLAMA} <= {*names} else {}
    return table(folder.name, rows, COMPARISONS, ranges)


def images(setting: Setting) -> Iterator[list[str]]:
    folder = setting.weights(REAL_VLM)
    rows = in_turn(setting, folder, installed(setting), image_figures)
    return table(folder.name, rows, COMPARISONS, {})
