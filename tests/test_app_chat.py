"""The chat in the real app: its history, and what a model cannot do to the window."""

import json
import os
import re
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from support.checkpoints import copy
from support.desktop import DONE, launch
from support.parrot import parrot
from support.perch import wait_for
from support.places import TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")
IMAGES = [TINY / "images/112x112-0.png", TINY / "images/168x112-0.png"]
HOSTILE = [
    "<script>window.ran = 1</script>",
    '<img src="x" onerror="window.ran = 1">',
    '<iframe src="about:blank"></iframe><style>body { display: none }</style>',
    "[a link](javascript:window.ran=1)",
]
MARKDOWN = """## Two birds

| Bird | Wingspan |
|---|--:|
| **Robin** | 21 cm |
| Swift | 45 cm |

```python
def perch(bird):
    return f"<b>{bird}</b> lands"  # safely
```
"""


def test_a_reply_full_of_html_stays_text(models, tmp_path):
    parrot(models, "\n\n".join([MARKDOWN, *HOSTILE, "![a picture](http://127.0.0.1:9/a.png)"]))
    with launch(tmp_path, "--model-dir", models) as app:
        app.send("<b>Hello</b>")
        (reply,) = app.wait("reply", DONE)
        assert all(text in reply for text in HOSTILE)
        assert app.texts("message") == ["<b>Hello</b>"]
        assert app.texts("reply", " :is(script, img, iframe, style, a, b)") == []
        assert app.script("return window.ran") is None
        assert app.texts("reply", " td strong") == ["Robin"]
        assert app.wait("reply", " .hljs-keyword") == ["def", "return"]
        app.review("markdown")

        # The second line of defence, aimed at the app's own API.
        probe = """const done = arguments[1];
            document.addEventListener('securitypolicyviolation', e => done(e.effectiveDirective));
            new Image().src = arguments[0];"""
        blocked = app.command("/execute/async", {"script": probe, "args": [app.api.url]})
        assert blocked == "img-src"


def test_history_outlives_a_kill_in_the_middle_of_a_reply(models, tmp_path):
    copy("idefics3", models)
    parrot(models, "la ", times=1 << 19)
    with launch(tmp_path, "--model-dir", models) as app:
        app.api.patch("idefics3", max_tokens=4, model_type_override="llm").raise_for_status()
        app.wait("chat-kind", '[data-kind="llm"]')
        app.type("composer", "What are these?")
        app.drop(*IMAGES)
        app.wait("unseen-images")
        app.review("toggle-in-place")
        app.click("draft-treat-as-vlm")
        wait_for(lambda: len(app.texts("image-cost")) == 2)
        assert app.value("composer") == "What are these?"
        app.click("send")
        (first,) = app.wait("reply", DONE)

        app.new_chat()
        app.fill("chat-model", "parrot")
        app.send("Sing")
        app.tray_item("Generating…")
        with closing(sqlite3.connect(tmp_path / "chats.sqlite")) as stored:
            wait_for(
                lambda: stored.execute(
                    "SELECT 1 FROM replies WHERE steps LIKE '%la la%'"
                ).fetchall()
            )
        os.kill(app.pid, signal.SIGKILL)

    with launch(tmp_path, "--model-dir", models) as app:
        assert app.wait("chat-entry") == ["Sing", "What are these?"]
        app.click("chat-entry")
        assert app.wait("reply")[0].startswith("la la")
        assert "before this reply was complete" in app.wait("chat-error")[0]
        assert app.texts("copy-reply") and app.texts("continue")
        app.click("delete-chat")
        app.review("delete")
        app.click("confirm")
        wait_for(lambda: app.texts("chat-entry") == ["What are these?"])

        app.click("chat-entry")
        assert app.wait("reply", DONE) == [first]
        wait_for(lambda: len(app.texts("exchange", " img")) == 2)
        app.click("regenerate")
        wait_for(lambda: app.api.http.get("/v1/cache").json()["images"] == 2)
        assert app.wait("reply", DONE) == [first]


def test_system_prompt_edit_rename_search_and_export(models, tmp_path):
    parrot(models, "Tweet.")
    with launch(tmp_path, "--model-dir", models) as app:

        def context():
            app.wait("reply", DONE)
            return int(re.search(r"prompt of (\d+)", app.texts("reply-stats")[0])[1])

        app.send("One")
        plain = context()
        app.send("Two")
        wait_for(lambda: len(app.texts("reply", DONE)) == 2)
        app.click("system-prompt")
        app.type("sheet-text", "You are a small bird")
        app.click("confirm")
        wait_for(lambda: not app.texts("confirm"))
        app.click("edit-message")
        app.fill("edited-message", "One")
        app.click("resend")
        wait_for(lambda: app.texts("message") == ["One"])
        assert context() > plain

        app.click("rename-chat")
        app.fill("sheet-text", "Größe")
        app.click("confirm")
        app.wait_text("chat-entry", "Größe")
        app.fill("chat-search", "three")
        wait_for(lambda: not app.texts("chat-entry"))
        app.fill("chat-search", "GRÖ tweet")
        app.wait("chat-entry")

        app.click("export-chat")
        app.fill("export-format", "json")
        app.click("confirm")
        app.save_as("Export Chat", path := tmp_path / "chat.json")
        exported = json.loads(wait_for(lambda: path.exists() and path.read_text()))
        assert exported["system_prompt"] == "You are a small bird"
        assert [(e["text"], e["reply"]["text"]) for e in exported["exchanges"]] == [
            ("One", "Tweet.")
        ]
