"""The app's time from launch to a usable window, and its use of the CPU when idle. Linux only."""

import os
import subprocess
import time
from pathlib import Path

from bench.setting import ON_CPU
from support.desktop import children, desktop, launch, running
from support.places import BIN, TINY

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
        yield "Idle, window open", f"{idle_share(setting.home):.2%} of a core", "1%"
        yield "Idle, in the menu bar", f"{idle_share(setting.home, '--hidden'):.2%} of a core", "1%"
