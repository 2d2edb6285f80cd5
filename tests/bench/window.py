"""The app's time from launch to a usable window, and its use of the CPU when idle. Linux only."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from bench.setting import ON_CPU
from support.desktop import children, desktop, launch, running
from support.places import BIN, TINY
from support.released import with_long_chat

SETTLE_SECONDS, IDLE_SECONDS = 5, 20
FLAGS = ("--model-dir", TINY)


def cpu_seconds(pid):
    """With the web view's processes."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    own = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return own + sum(map(cpu_seconds, children(pid)))


def age(pid):
    ticks = int(Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def seconds_to_ready(home):
    """The page marks the frame in which it first shows the models."""
    with launch(home, *FLAGS) as app:
        app.wait("composer")
        time.sleep(0.5)
        mark = "return performance.timeOrigin + performance.getEntriesByName('ready')[0].startTime"
        return app.script(mark) / 1000 - (time.time() - age(app.pid))


def seconds_to_open(home):
    """From a click on a chat of 1,000 messages to the frame that shows its end."""
    script = """const [title, done] = arguments, started = performance.now();
        document.querySelector(`[data-testid=chat-entry][title^="${title}"]`).click();
        const look = () => document.querySelector('[data-testid=regenerate]')
            ? setTimeout(() => done(performance.now() - started)) : requestAnimationFrame(look);
        requestAnimationFrame(look);"""
    home.mkdir(parents=True)
    with_long_chat(home, "llama", exchanges=500)
    with launch(home, *FLAGS) as app:
        app.wait("chat-entry")
        times = []
        for _ in range(5):
            time.sleep(1)
            times.append(app.command("/execute/async", {"script": script, "args": ["Long"]}) / 1000)
            app.new_chat()
        return times


def idle_share(home, *flags):
    command = [BIN / "perch-app", *FLAGS, "--port", "0", *flags]
    with desktop(home) as env, running(command, env, stderr=subprocess.DEVNULL) as app:
        time.sleep(SETTLE_SECONDS)
        before = cpu_seconds(app.pid)
        time.sleep(IDLE_SECONDS)
        return (cpu_seconds(app.pid) - before) / IDLE_SECONDS


def measure(setting):
    yield "Measure", "Perch", "Target"
    if ON_CPU:
        ready = setting.median(lambda _: seconds_to_ready(setting.home))
        yield "From launch to a ready window", f"{ready:.2f} s", "1 s"
        times = seconds_to_open(setting.home / "long")
        first, usual = times[0] * 1000, statistics.median(times) * 1000
        yield "Opening 1,000 messages", f"{first:.0f} ms at first, then {usual:.0f} ms", "300 ms"
        yield "Idle, window open", f"{idle_share(setting.home):.2%} of a core", "1%"
        yield "Idle, in the menu bar", f"{idle_share(setting.home, '--hidden'):.2%} of a core", "1%"
