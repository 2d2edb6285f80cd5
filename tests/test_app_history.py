"""Chats that version 0.2.0 stored, opened in the real app."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from support.checkpoints import copy
from support.desktop import DONE, desktop, launch, running
from support.parrot import parrot
from support.perch import wait_for
from support.places import BIN, FIXTURES, TINY
from support.released import with_long_chat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")


def query(home, sql):
    with closing(sqlite3.connect(home / "chats.sqlite")) as stored:
        return stored.execute(sql).fetchall()


def export(app, kind, path):
    app.click("export-chat")
    app.fill("export-format", kind)
    app.click("confirm")
    app.save_as("Export Chat", path)
    wait_for(lambda: not app.texts("confirm"))
    return wait_for(lambda: path.exists() and path.read_text())


def test_images_and_stopped_refused_and_interrupted_replies_open_whole(models, tmp_path):
    copy("idefics3", models), parrot(models, "lo ", "singer", times=2)
    for home in (tmp_path, tmp_path / "before"):
        shutil.copytree(FIXTURES / "released_chats", home, dirs_exist_ok=True)
    was = dict(query(tmp_path / "before", "SELECT text, reply FROM exchanges"))
    with launch(tmp_path, "--model-dir", models) as app:
        assert app.wait("chat-entry") == ["Sing on", "Sing", "What are these?"]
        app.open_chat("What are these?")
        names = "return [...document.querySelectorAll('[role=log] img')].map(image => image.alt)"
        wait_for(lambda: app.script(names) == ["168x112-0.png", "112x112-0.png"])
        assert len(app.texts("image-unseen")) == 2 and "tweeter" in app.wait("model-gone")[0]
        exchanges = json.loads(export(app, "json", tmp_path / "chat.json"))["exchanges"]
        assert [own["reply"]["text"] for own in exchanges] == [was["What are these?"], "Tweet."]
        assert all(image["base64"] for image in exchanges[0]["images"])

        app.open_chat("Sing")
        assert app.value("chat-model") == "singer" and app.texts("drop-oldest")
        assert "Stopped." in app.texts("reply-stats")[0]
        markdown = export(app, "markdown", tmp_path / "chat.md")
        before, _ = markdown.split("\n\n*Stopped.*\n\n## You\n\nGrößer")
        fences = [line for line in before.splitlines() if line == "```"]
        assert was["Sing"] in before and len(fences) % 2 == 0

        app.open_chat("Sing on")
        assert "Perch was closed" in app.wait("chat-error")[0] and app.texts("copy-reply")
        app.click("continue")
        app.wait("reply", DONE)
    ((steps,),) = query(tmp_path, "SELECT steps FROM replies ORDER BY id DESC LIMIT 1")
    assert json.loads(steps)[0]["text"] == was["Sing on"] + "lo lo "


def test_a_kill_half_way_through_the_migration_loses_nothing(tmp_path):
    """The chat is long enough for SQLite to write to its log well before it commits."""
    count, flags = 30_000, ["--model-dir", TINY, "--port", "0"]
    with_long_chat(tmp_path, "llama", count)
    size, log = (tmp_path / "chats.sqlite").stat().st_size, tmp_path / "chats.sqlite-wal"
    command = [BIN / "perch-app", *flags]
    with desktop(tmp_path) as env, running(command, env, subprocess.DEVNULL) as app:
        while not log.exists() or log.stat().st_size < size // 4:
            assert app.poll() is None
        app.kill()
    (killed := tmp_path / "killed").mkdir()
    for path in (tmp_path / "chats.sqlite", log):
        shutil.copy(path, killed)
    assert query(killed, "PRAGMA user_version") == [(1,)]
    assert query(killed, "SELECT count(*) FROM exchanges") == [(count + 2,)]

    with launch(tmp_path, *flags[:2]) as app:
        app.open_chat("Long")
        assert app.wait("message") == [f"Question {n}" for n in range(count - 10, count)]
        app.script("document.querySelector('[role=log]').scrollTop = 0")
        wait_for(lambda: app.texts("message")[0] == f"Question {count - 20}")
        app.open_chat("What is this?")
        app.wait("exchange", " img")
    assert query(tmp_path, "PRAGMA user_version") == [(4,)]
    assert query(tmp_path, "SELECT count(*) FROM replies") == [(count + 2,)]
