"""`perch chat` with pipes, and at a terminal."""

import base64
import json
import os
import re
import select
import subprocess
import sys
import termios
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.chats import picture
from support.checkpoints import copy
from support.parrot import parrot
from support.perch import DEADLINE, Server, environment, finish, read_line, wait_for
from support.places import BIN

UP, LEFT, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04"
# Makes standard input the controlling terminal, so that Ctrl-C becomes a signal.
TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to Perch, and keeps the messages of each chat."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if body:
            self.server.chats.append(json.loads(body)["messages"])
        options = {"content": body, "headers": {"Content-Type": "application/json"}}
        with self.server.perch.stream(self.command, self.path, **options) as response:
            self.send_response(response.status_code)
            self.end_headers()
            try:
                for piece in response.iter_bytes():
                    self.wfile.write(piece)
            except ConnectionError:
                return

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    parrot(home / "models", "Yes\x1b\x07.", "Parrot-1B")
    parrot(home / "models", "More.", "endless", times=1 << 19)
    copy("idefics3", home / "models")
    with Server(home) as server, ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.perch, relay.home, relay.api = server.http, home, server
        instance = {"version": 1, "url": f"http://127.0.0.1:{relay.server_port}"}
        (home / "instance.json").write_text(json.dumps(instance))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def perch(relayed):
    relayed.chats = []
    (relayed.home / "chat_history").unlink(missing_ok=True)
    return relayed


def texts(messages):
    contents = [message["content"] for message in messages]
    return [each if isinstance(each, str) else each[-1]["text"] for each in contents]


def images(message):
    return [base64.b64decode(part["image_url"]["url"]) for part in message["content"][:-1]]


def pictures(folder, *names):
    for index, name in enumerate(names):
        picture().resize((40 + index, 40)).save(folder / name)
    return [folder / name for name in names]


def chat(perch, *arguments, stdin=b""):
    options = {"input": stdin, "capture_output": True, "timeout": DEADLINE}
    command = [BIN / "perch", "chat", *arguments]
    return subprocess.run(command, env=environment(perch.home), **options)


def start_chat(perch, *arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [BIN / "perch", "chat", *arguments]
    return subprocess.Popen(command, env=environment(perch.home), text=True, **pipes)


def test_piped_text_is_part_of_the_message(perch):
    for prompt, piped, message in [
        (["-p", "Why?"], b"one\ntwo\n", "one\ntwo\n\nWhy?"),
        (["Why?"], "é\r\n語\r\n".encode("utf-16"), "é\n語\n\nWhy?"),
        (["Why", "not?"], "é".encode("utf-8-sig"), "é\n\nWhy not?"),
        (["/bye"], b"", "/bye"),
    ]:
        done = chat(perch, "parrot", *prompt, stdin=piped)
        assert (done.returncode, done.stdout) == (0, b"Yes.\n"), done.stderr
        assert texts(perch.chats.pop()) == [message]


def test_input_that_cannot_be_sent_is_refused(perch, tmp_path):
    (image,) = pictures(tmp_path, "a.png")
    for arguments, piped, cause in [
        (["Why?"], image.read_bytes(), b"--image"),
        ([], image.read_bytes(), b"not text"),
        (["Why?"], b"y\n" * (5 << 20), b"limit"),
        (["Why?", "-p", "How?"], b"", b"--prompt"),
        (["--image", image, "gone.png", "Why?"], b"", b"gone.png"),
        (["--image", image], b"", b"no message"),
    ]:
        done = chat(perch, "parrot", *arguments, stdin=piped)
        assert done.returncode in (1, 2) and cause in done.stderr, done.stderr
    assert perch.chats == []


def test_a_silent_pipe_is_given_up_on_unless_the_user_says_to_wait(perch):
    with (
        start_chat(perch, "parrot", "Patient", "--wait-for-stdin") as patient,
        start_chat(perch, "parrot", "-p", "Silent") as silent,
        start_chat(perch, "parrot", "-p", "Slow") as slow,
    ):
        assert "Waiting" in slow.stderr.readline()
        slow.communicate("late", DEADLINE)
        assert finish(silent) == 0 and "--wait-for-stdin" in silent.stderr.read()
        patient.communicate("later", DEADLINE)
    sent = sorted(text for messages in perch.chats for text in texts(messages))
    assert sent == ["Silent", "late\n\nSlow", "later\n\nPatient"]


def test_without_a_prompt_each_line_is_answered_as_it_arrives(perch):
    with start_chat(perch, "parrot") as process:
        process.stdin.write("a\n")
        process.stdin.flush()
        assert read_line(process) == "Yes.\n"
        process.communicate("\n/think\r\n/clear\nlast", DEADLINE)
    assert [texts(messages)[::2] for messages in perch.chats] == [["a"], ["a", "/think"], ["last"]]


def test_images_keep_their_order(perch, tmp_path):
    a, b, c = paths = pictures(tmp_path, "a.png", "b b.jpg", "c.png")
    for arguments in (
        ["idefics", "--image", a, b, "--image", c, "Describe c.png"],
        ["--image", a, b, c, "idefics", "-p", "Describe c.png"],
    ):
        assert chat(perch, *arguments, "--max-tokens", "1").returncode == 0
        (message,) = perch.chats.pop()
        assert images(message) == [path.read_bytes() for path in paths]
        assert texts([message]) == ["Describe c.png"]


class Terminal:
    def __init__(self, home, *arguments, env=None):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (24, 200))
        self.modes, self.unread = termios.tcgetattr(self.keyboard), b""
        command = [sys.executable, "-c", TAKE_TERMINAL, BIN / "perch", *arguments]
        env = environment(home, {"TERM": "xterm"} | (env or {}))
        self.process = subprocess.Popen(command, env=env, stdin=self.device)

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def until(self, pattern):
        """Gives what was shown up to there."""

        def find():
            if select.select([self.keyboard], [], [], 0)[0]:
                self.unread += os.read(self.keyboard, 1 << 16)
            return re.search(pattern.encode(), self.unread, re.DOTALL)

        end = wait_for(find).end()
        shown, self.unread = self.unread[:end], self.unread[end:]
        return shown.decode(errors="replace")

    def prompt(self):
        """The editor turns bracketed paste on for each new line."""
        return self.until(r"\x1b\[\?2004h.*?> ")

    def enter(self, keys):
        self.press(keys + "\r")
        return self.prompt()

    def exit_status(self):
        status = finish(self.process)
        assert termios.tcgetattr(self.keyboard) == self.modes
        return status

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)


@pytest.fixture
def terminal():
    with ExitStack() as stack:

        def open_terminal(*arguments, **options):
            opened = Terminal(*arguments, **options)
            stack.callback(opened.close)
            return opened

        yield open_terminal


def test_a_session_has_editing_commands_and_a_private_history(perch, terminal):
    session = terminal(perch.home, "chat", "parrot", "--system", "Be brief")
    assert "Parrot-1B" in session.prompt()
    assert "Yes.\r\n" in session.enter(f"wrld{LEFT * 3}o{CTRL_A}hello ")
    assert "/image FILE" in session.enter("/he\t")
    assert "not a command" in session.enter("/claer")
    session.press("never sent" + CTRL_C)
    session.prompt()
    session.enter("\x1b[200~pasted\nlines\x1b[201~")
    assert texts(perch.chats[-1])[1::2] == ["hello world", "pasted\nlines"]
    session.enter("/clear")
    session.enter('"""a\rb"""')
    assert texts(perch.chats[-1]) == ["Be brief", "a\nb"]
    session.enter(" secret")
    session.press(CTRL_D)
    assert session.exit_status() == 0

    history = perch.home / "chat_history"
    assert history.stat().st_mode & 0o777 == 0o600 and "secret" not in history.read_text()
    session = terminal(perch.home, "chat", "parrot")
    session.prompt()
    session.enter(UP)
    assert texts(perch.chats[-1]) == ["a\nb"]
    session.press("/bye\r")
    assert session.exit_status() == 0


def test_images_are_added_as_they_are_dragged_in(perch, terminal, tmp_path):
    (image,) = pictures(tmp_path, "my cat.png")
    session = terminal(
        perch.home, "chat", "idefics", "--max-tokens", "1", env={"HOME": str(tmp_path)}
    )
    session.prompt()
    for typed in (f"'{image}' ", r"~/my\ cat.png", "~/my cat.png", f"{tmp_path}/my\t"):
        assert "Added" in session.enter(f"/image {typed}")
    assert "my dog.png: " in session.enter("/image ~/my dog.png")
    assert "needs a file" in session.enter("/image")
    session.enter("Who?")
    session.enter("Sure?")
    assert [images(message) for message in perch.chats[-1][::2]] == [[image.read_bytes()] * 4, []]


def test_an_image_that_is_refused_does_not_spoil_later_messages(perch, terminal, tmp_path):
    session = terminal(perch.home, "chat", "parrot", "--image", *pictures(tmp_path, "a.png"))
    session.prompt()
    assert "cannot see images" in session.enter("Who?")
    assert "Yes." in session.enter("Hello")
    assert texts(perch.chats[-1]) == ["Hello"]


@pytest.mark.parametrize("is_running", [True, False])
def test_ctrl_c_stops_a_reply_and_keeps_the_session(perch, terminal, tmp_path, is_running):
    home = perch.home if is_running else tmp_path
    session = terminal(home, "chat", "endless", "--model-dir", perch.home / "models")
    session.prompt()
    for _ in range(2):
        session.press("Go\r")
        session.until("More")
        session.press(CTRL_C)
        assert "Stopped" in session.prompt()
    if is_running:
        assert texts(perch.chats[-1])[1].startswith("More.")
        wait_for(lambda: perch.api.status()["running"] == 0)
    session.process.terminate()
    assert session.exit_status() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it would fill the user's own Trash")
def test_rm_asks_before_it_acts_on_part_of_a_name(terminal, tmp_path):
    folder = copy("llama", tmp_path / "models")
    for answer, status in [("", 1), ("y", 0)]:
        session = terminal(tmp_path, "rm", "lla", env={"XDG_DATA_HOME": str(tmp_path / "data")})
        session.until(r"Remove llama\?")
        session.press(answer + "\r")
        assert session.exit_status() == status
        assert (folder / "config.json").exists() == bool(status)
