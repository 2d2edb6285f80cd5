"""MCP servers in Settings, in the real app, with a server made with the official SDK."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from support.desktop import SCRIPTS, children, free_port, is_listening, launch, running
from support.perch import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")

SERVER = [sys.executable, str(SCRIPTS / "mcp_server.py")]


def row(name):
    """Narrows a test id to one server's row."""
    return f':is([data-name="{name}"] *)'


def wait_state(app, name, state):
    return app.wait("mcp-server", f'[data-name="{name}"][data-state="{state}"]')[0]


def confirm(app):
    app.click("confirm")
    wait_for(lambda: not app.texts("confirm"))


def review(app, name):
    first = "[data-testid=mcp-server], [data-testid=mcp-add]"
    app.script(f"document.querySelector('{first}').closest('section').scrollIntoView()")
    app.review(f"mcp-{name}")


def read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def server_processes(app):
    return [pid for pid in children(app.pid) if "mcp_server.py" in read_proc(pid, "cmdline")]


def stored(home):
    return json.loads((home / "mcp.json").read_text())["mcpServers"]


def test_a_command_is_added_allowed_edited_and_ended(tmp_path):
    # As uv's installer leaves `uvx`: in a folder that only the user's shell knows.
    (launcher := tmp_path / "user/.local/bin/launcher").parent.mkdir(parents=True)
    launcher.write_text(f"#!/bin/sh\nexec {shlex.join(SERVER)}\n")
    launcher.chmod(0o700)
    with launch(tmp_path, env={"HOME": str(tmp_path / "user"), "HF_TOKEN": "perchs-own"}) as app:
        app.click("nav-settings")
        app.wait("mcp-add")
        review(app, "empty")
        app.click("mcp-add")
        app.fill("mcp-name", "Local")
        app.fill("mcp-command", "launcher")
        app.click("mcp-add-pair")
        app.type("mcp-pair-name", "TOKEN")
        app.type("mcp-pair-value", "sesame")
        review(app, "form")
        confirm(app)
        assert "6 tools" in wait_state(app, "Local", "ready")
        (pid,) = server_processes(app)
        variables = read_proc(pid, "environ")
        assert "TOKEN=sesame" in variables and "perchs-own" not in variables
        assert "PERCH_" not in variables

        app.click("mcp-tools")
        app.click("mcp-allow")
        app.wait_text("mcp-tools", "1 allowed")
        assert stored(tmp_path)["Local"]["allowed_tools"] == ["add"]
        review(app, "tools")

        os.kill(pid, signal.SIGKILL)
        assert "signal 9" in wait_state(app, "Local", "failed")
        app.click("mcp-restart")
        assert "1 allowed" in wait_state(app, "Local", "ready")
        app.click("mcp-switch")
        wait_state(app, "Local", "off")
        wait_for(lambda: not server_processes(app))

        app.click("mcp-edit")
        assert app.value("mcp-pair-value") == "sesame"
        # This one outlives its stdin, so only Perch can end it.
        app.fill("mcp-command", shlex.join(["sh", "-c", f"{shlex.join(SERVER)}; sleep 600"]))
        confirm(app)
        app.click("mcp-switch")
        assert "allowed" not in wait_state(app, "Local", "ready")
        (pid,) = server_processes(app)
        group = [pid, *children(pid)]
        os.kill(app.pid, signal.SIGTERM)
        wait_for(lambda: not any(read_proc(pid, "cmdline") for pid in group))


def test_pasted_servers_show_their_states_and_log_no_secret(tmp_path):
    port = free_port()
    broken = "printf 'Error: <b>%s</b> is not set' API_KEY >&2; exit 1"
    servers = {
        "web": {"type": "http", "url": f"http://127.0.0.1:{port}/mcp", "autoApprove": ["add"]},
        "lost": {"url": f"http://127.0.0.1:{port}/other?key=sesame"},
        "broken": {"command": "sh", "args": ["-c", broken]},
        "slow": {"command": "sleep", "args": [600], "timeout": 600},
    }
    with running([*SERVER, "--port", str(port)], os.environ) as web, launch(tmp_path) as app:
        wait_for(lambda: is_listening(port))
        if os.environ.get("PERCH_SCREENSHOTS"):
            app.command("/window/rect", {"width": 860, "height": 520})
        app.click("nav-settings")
        app.click("mcp-paste")
        app.fill("sheet-text", json.dumps({"old": servers["web"] | {"type": "sse"}}))
        app.click("confirm")
        wait_for(lambda: "legacy SSE" in app.script("return document.body.textContent"))
        review(app, "paste")
        app.fill("sheet-text", f"```json\n{json.dumps({'mcpServers': servers}, indent=2)}\n```")
        confirm(app)
        assert "6 tools" in wait_state(app, "web", "ready")
        assert stored(tmp_path)["web"]["allowed_tools"] == []
        assert "HTTP 404" in wait_state(app, "lost", "failed")
        assert "<b>API_KEY</b> is not set" in wait_state(app, "broken", "failed")
        wait_state(app, "slow", "starting")
        review(app, "states")

        app.click("mcp-edit", row("broken"))
        app.click("mcp-add-pair")
        app.fill("mcp-name", "web")
        app.click("confirm")
        wait_for(lambda: "already a server" in app.script("return document.body.textContent"))
        review(app, "edit")
        app.fill("mcp-name", "renamed")
        confirm(app)
        app.click("mcp-remove", row("slow"))
        confirm(app)
        assert sorted(stored(tmp_path)) == ["lost", "renamed", "web"]

        web.kill()
        wait_for(lambda: not is_listening(port))
        app.click("mcp-restart", row("lost"))
        assert "sesame" not in app.wait_text("mcp-server", "cannot be reached")
    logs = "".join(path.read_text() for path in (tmp_path / "logs").iterdir())
    assert "sesame" not in logs
