"""A scripted model calls the tools of a server made with the official MCP SDK."""

import json
import sys

import pytest

from agents.checkpoint import call, scripted
from support.desktop import DONE, SCRIPTS, launch
from support.perch import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")
RULES = [
    ("not offered", "I have no tools."),
    ("'42' in new", "It is 42."),
    ("'<|image_pad|>' in new", "A fine photo."),
    ("'did not allow' in new", "As you wish."),
    ("'Error' in new", "That went wrong."),
    ("'Add' in new", call("add", a=40, b=2)),
    *[(f"{name.title()!r} in new", call(name)) for name in ("photo", "crash", "hang", "flood")],
    ("true", call("unheard_of")),
]


def test_calls_wait_for_approval_and_a_bad_server_does_not_end_the_chat(models, tmp_path):
    scripted(models, "bird", RULES)
    (log := tmp_path / "calls.log").touch()
    server = {"command": sys.executable, "args": [str(SCRIPTS / "mcp_server.py")]}
    server |= {"env": {"CALL_LOG": str(log)}}
    with launch(tmp_path, "--model-dir", models) as app:

        def answers(text):
            nonlocal count
            count += 1
            wait_for(lambda: len(app.texts("reply", DONE)) == count)
            assert app.texts("reply", DONE)[-1] == text

        count = 0
        app.click("nav-settings")
        app.click("mcp-paste")
        app.fill("sheet-text", json.dumps({"mcpServers": {"birds": server}}))
        app.click("confirm")
        app.wait("mcp-server", '[data-state="ready"]')
        app.click("nav-chat")

        app.send("Add")
        app.wait("chat-entry", '[data-mark="approval"]')
        assert json.loads(app.wait("tool-arguments")[0]) == {"a": 40, "b": 2}
        app.review("approval")
        app.click("deny")
        answers("As you wish.")
        app.send("Add")
        app.wait("allow-once")
        app.click("stop")
        app.wait("continue")
        assert log.read_text() == "" and not app.texts("allow-once")
        app.click("continue")
        app.click("allow-always")
        answers("It is 42.")
        app.send("Add")
        answers("It is 42.")
        assert log.read_text().split() == ["add", "add"]

        app.send("Photo")
        app.click("allow-once")
        answers("A fine photo.")
        app.wait("tool-call", " img")
        app.review("tools")
        app.send("Other")
        answers("That went wrong.")
        # A client of the API is offered none of the window's tools.
        assert app.api.chat("bird", "Add")["choices"][0]["message"]["content"] == "I have no tools."

        app.send("Flood")
        app.click("allow-once")
        wait_for(lambda: "birds" in app.texts("tool-result")[-1])
        count += 1
        app.send("Add")
        answers("I have no tools.")
        assert "birds" in app.wait("notice")[0]
        app.click("nav-settings")
        app.click("mcp-restart")
        wait_for(lambda: not app.texts("notice"))
