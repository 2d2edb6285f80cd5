"""SmolVLM with 24 screenshots in one chat, at one tile each."""

import statistics
import sys
import time

from PIL import Image, ImageDraw, ImageFont

from bench.setting import TARGET_HEADER
from support.chats import assistant, user, words
from support.perch import Server
from support.places import REAL_VLM

COUNT = 24


def screenshot(number):
    image = Image.new("RGB", (1440, 900), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 260, 900), (235, 235, 240))
    draw.text((300, 40), f"Page {number}", "black", ImageFont.load_default(72))
    for line in range(14):
        place = (300, 160 + 50 * line)
        draw.text(place, words(12, 100 * number + line), "gray", ImageFont.load_default(28))
    return image


def first_token(server, messages):
    """As the client sees it, sending the images included."""
    body = server.body(REAL_VLM, messages, max_tokens=1, max_image_side=512)
    started = time.perf_counter()
    server.http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return time.perf_counter() - started


def start(home, hub, *flags):
    server = Server(home, *flags, env=hub)
    server.load(REAL_VLM).raise_for_status()
    return server


def measure(setting):
    setting.download(REAL_VLM)
    home, hub = setting.home, setting.hub
    messages, added = [], []

    def follow_up(server, number):
        return first_token(server, [*messages, user(f"{number}. Which page came first?")])

    with start(home, hub) as server:
        first_token(server, [user(screenshot(0), "Warm up.")])
        for number in range(1, COUNT + 1):
            messages.append(user(screenshot(number), "What is on this page?"))
            added.append(first_token(server, messages))
            messages.append(assistant("Some text."))
            print(f"screenshot {number}: {added[-1]:.1f} s", file=sys.stderr)
        warm = statistics.median(follow_up(server, number) for number in range(3))
    with start(home, hub) as server:
        restarted = follow_up(server, 3)
    with start(home, hub, "--no-cache") as server:
        cold = follow_up(server, 4)

    off, first, last = f"{cold:.0f} s with caches off", added[0], added[-1]
    return [
        TARGET_HEADER,
        ("Text follow-up, first token", f"{warm:.2f} s", off, f"{cold / warm:.0f}", "at least 50"),
        (
            "The same after a restart",
            f"{restarted:.2f} s",
            off,
            f"{cold / restarted:.0f}",
            "at least 20",
        ),
        (
            "Adding the 24th image",
            f"{last:.1f} s",
            f"{first:.1f} s for the first",
            f"{last / first:.2f}",
            "at most 1.5",
        ),
    ]
