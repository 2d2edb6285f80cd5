"""A private display and message bus, and the real app on them, driven as a user drives it."""

import base64
import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import httpx

from support.perch import Api, environment, finish, read_line, wait_for
from support.places import BIN, ROOT

# Debian's own Python has the GTK bindings.
SYSTEM_PYTHON = "/usr/bin/python3"
SCRIPTS = Path(__file__).parent
AXE = ROOT / "ui/node_modules/axe-core/axe.min.js"
DONE = '[data-done="true"]'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, env, stderr=None, stdout=subprocess.PIPE):
    """In a process group of its own, so that its children end with it."""
    options = {"stdout": stdout, "stderr": stderr, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=env, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                finish(process)


@contextmanager
def desktop(home, env=None):
    """Gives the variables under which a program runs on it."""
    env = environment(home, env) | {"XDG_DATA_HOME": str(home / "data"), "NO_AT_BRIDGE": "1"}
    env |= {"GDK_BACKEND": "x11"}
    with ExitStack() as stack:
        screen = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x900x24", "-nolisten", "tcp"]
        env["DISPLAY"] = ":" + read_line(stack.enter_context(running(screen, env))).strip()
        bus = stack.enter_context(running(["dbus-daemon", "--session", "--print-address"], env))
        env["DBUS_SESSION_BUS_ADDRESS"] = read_line(bus).strip()
        yield env


@contextmanager
def launch(home, *arguments, env=None, api_port=None):
    driver_port, api_port = free_port(), api_port or free_port()
    with desktop(home, env) as env:
        env["TAURI_WEBVIEW_AUTOMATION"] = "true"
        with running(["WebKitWebDriver", f"--port={driver_port}"], env) as driver:
            app = App(env, driver_port, api_port, [*map(str, arguments), "--port", str(api_port)])
            (app.pid,) = children(driver.pid)
            yield app


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class App:
    def __init__(self, env, driver_port, api_port, arguments):
        self.env, self.api_port, self.api = env, api_port, Api(f"http://127.0.0.1:{api_port}")
        self.driver = httpx.Client(timeout=120, trust_env=False)
        self.base = f"http://127.0.0.1:{driver_port}/session"
        wait_for(lambda: is_listening(driver_port))
        browser = {
            "webkitgtk:browserOptions": {"binary": str(BIN / "perch-app"), "args": arguments}
        }
        self.base += "/" + self.command("", {"capabilities": {"alwaysMatch": browser}})["sessionId"]
        self.wait("nav-chat")

    def command(self, path, body=None):
        response = self.driver.request(
            "GET" if body is None else "POST", self.base + path, json=body
        )
        assert response.is_success, response.text
        return response.json()["value"]

    def script(self, source, *arguments):
        return self.command("/execute/sync", {"script": source, "args": arguments})

    def texts(self, test_id, condition=""):
        source = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.script(source, f'[data-testid="{test_id}"]{condition}')

    def wait(self, test_id, condition=""):
        return wait_for(lambda: self.texts(test_id, condition), 40)

    def wait_text(self, test_id, text):
        return wait_for(lambda: [found for found in self.texts(test_id) if text in found], 40)[0]

    def value(self, test_id, name="value"):
        return self.command(f"{self.element(test_id)}/property/{name}")

    def element(self, test_id, condition=""):
        self.wait(test_id, f"{condition}:not(:disabled)")
        found = self.command(
            "/element", {"using": "css selector", "value": f'[data-testid="{test_id}"]{condition}'}
        )
        return "/element/" + next(iter(found.values()))

    def scroll_to(self, test_id, condition=""):
        centre = "document.querySelector(arguments[0]).scrollIntoView({block: 'center'})"
        self.script(centre, f'[data-testid="{test_id}"]{condition}')

    def click(self, test_id, condition=""):
        element = self.element(test_id, condition)
        self.scroll_to(test_id, condition)
        self.command(f"{element}/click", {})

    def type(self, test_id, text):
        self.command(f"{self.element(test_id)}/value", {"text": text})

    def fill(self, test_id, text):
        """Replaces what a field holds, or picks an option."""
        self.element(test_id)
        source = """const field = document.querySelector(arguments[0]);
            field.value = arguments[1];
            for (const name of ['input', 'change'])
                field.dispatchEvent(new Event(name, {bubbles: true}));"""
        self.script(source, f'[data-testid="{test_id}"]', str(text))

    def pick(self, test_id, *paths):
        self.type(test_id, "\n".join(map(str, paths)))

    def review(self, name):
        """Fails on a serious finding of axe."""
        self.screenshot(name)
        if not self.script("return 'axe' in window"):
            self.script(AXE.read_text())
        source = """const done = arguments[0];
            axe.run({preload: false}).then(({violations}) => done(violations
                .filter(({impact}) => ['serious', 'critical'].includes(impact))
                .flatMap(({id, nodes}) => nodes.map(at => [id, at.html, at.failureSummary]))));"""
        assert self.command("/execute/async", {"script": source, "args": []}) == [], name

    def save_as(self, title, path):
        """Answers GTK's save dialog."""
        search = ("xdotool", "search", "--onlyvisible", "--name", title)
        window = wait_for(lambda: self.output(*search)).split()[0]
        self.output("xdotool", "windowfocus", "--sync", window, "sleep", "1", "key", "ctrl+a")
        self.output("xdotool", "type", path)

        def is_answered():
            """GTK ignores the key while it reads the folder, but a spare one reaches the page."""
            self.output("xdotool", "key", "Return")
            return any(not self.output("xdotool", "sleep", "0.2", *search[1:]) for _ in range(25))

        wait_for(is_answered)

    def clipboard(self):
        return self.output("xclip", "-out", "-selection", "clipboard")

    @contextmanager
    def services(self):
        """Stands in for the notification server and the file manager. Gives a reader of calls."""
        with running([SYSTEM_PYTHON, SCRIPTS / "services.py"], self.env) as services:
            read_line(services)
            calls = []
            listen = threading.Thread(
                target=lambda: [calls.append(line) for line in services.stdout], daemon=True
            )
            listen.start()
            yield lambda text: wait_for(lambda: [call for call in calls if text in call])[0]

    def send(self, text):
        self.type("composer", text)
        self.click("send")

    def new_chat(self):
        self.click("new-chat")
        self.wait("new-chat", ":disabled")

    def open_chat(self, title):
        self.click("chat-entry", f'[title^="{title},"]')
        self.wait("chat-entry", f'[title^="{title},"][aria-current="true"]')

    def resize(self, width, height):
        self.command("/window/rect", {"width": width, "height": height})

    def screenshot(self, name):
        """Kept only if PERCH_SCREENSHOTS names a folder."""
        if folder := os.environ.get("PERCH_SCREENSHOTS"):
            settle = "setTimeout(() => requestAnimationFrame(arguments[0]), 400)"
            self.command("/execute/async", {"script": settle, "args": []})
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"{name}.png").write_bytes(base64.b64decode(self.command("/screenshot")))

    def output(self, *command):
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, env=self.env, **options).stdout

    def tray(self):
        """Each item by its labels, joined with ' > '."""
        return json.loads(self.output(SYSTEM_PYTHON, SCRIPTS / "tray.py") or "{}")

    def tray_item(self, pattern):
        """The first item whose labels match a shell pattern."""

        def find():
            return [item for label, item in self.tray().items() if fnmatchcase(label, pattern)]

        return wait_for(find)[0]

    def click_tray(self, label):
        self.output(SYSTEM_PYTHON, SCRIPTS / "tray.py", str(self.tray_item(label)["id"]))

    def drop(self, *paths):
        with running([SYSTEM_PYTHON, SCRIPTS / "drag_source.py", *paths], self.env) as source:
            x, y = map(int, read_line(source).split())
            self.output("xdotool", "mousemove", str(x), str(y), "sleep", "0.3", "mousedown", "1")
            for step in range(1, 13):
                place = str(x + (600 - x) * step // 12), str(y + (350 - y) * step // 12)
                self.output("xdotool", "mousemove", *place, "sleep", "0.1")
            self.output("xdotool", "sleep", "0.5", "mouseup", "1")
            source.wait(30)
