"""The Connect screen in the real app, and the settings that only some kinds of model have."""

import os
import socket
import sys

import pytest

from support.checkpoints import copy, editing
from support.desktop import free_port, launch
from support.perch import run, wait_for
from support.places import FIXTURES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")
# The window cannot know of a terminal's proxy, for which the command line adds an exception.
DIRECT = {name: "" for name in os.environ if name.lower().endswith("_proxy")}


def test_the_commands_are_those_of_the_command_line(models, tmp_path):
    copy("qwen3", models, "a finch")
    with editing(copy("qwen3_vl", models) / "config.json") as config:
        config["text_config"]["max_position_embeddings"] = 65_536
    (models / "embedder").symlink_to(FIXTURES / "retrieval/xlmr-embedder")
    with launch(tmp_path, "--model-dir", models, "--api-key", "sesame") as app:

        def copies(test_id, text):
            app.click(f"copy-{test_id}")
            wait_for(lambda: app.clipboard() == text)

        app.api.http.headers["Authorization"] = "Bearer sesame"
        app.api.patch("qwen3_vl", is_default=True).raise_for_status()
        app.api.patch("qwen3_vl:short", max_context_window=2000).raise_for_status()
        wait_for(lambda: "qwen3_vl:short" in app.script("return document.body.textContent"))
        app.click("nav-connect")
        copies("launch-command", app.wait_text("launch-command", " launch claude --model qwen3_vl"))
        assert "embedder" not in app.texts("connect-model")[0] and not app.texts("connect-warning")
        app.review("connect")

        # By keyboard: the next agent, then the full command.
        app.type("connect-agent", "\ue015")
        app.wait_text("launch-command", "launch codex")
        app.type("show-manual", "\ue007")
        app.click("show-install")
        copies("install-command", "npm install -g @openai/codex")
        for agent, model in (
            ("codex", "qwen3_vl:short"),
            ("opencode", "a finch"),
            ("claude", "a finch"),
        ):
            app.fill("connect-agent", agent)
            app.fill("connect-model", model)
            app.wait_text("launch-command", f"launch {agent}")
            app.wait_text("manual-command", model)
            printed = run(tmp_path, "launch", agent, "--model", model, "--print", env=DIRECT)
            copies("manual-command", printed.stdout.rstrip())
            assert "sesame" in printed.stdout
            assert "sesame" not in app.script("return document.body.textContent")
        assert app.texts("launch-command")[0].endswith("--model 'a finch'")
        app.wait_text("connect-warning", "context window")
        app.command("/window/rect", {"width": 860, "height": 520})
        app.review("connect-small")

        copies("address-openai", f"{app.api.url}/v1")
        copies("address-anthropic", app.api.url)
        copies("key", "sesame")
        copies("address-ollama", app.api.url)
        copies("model-name", "a finch")


def test_with_no_api_or_no_model_it_leads_to_the_remedy(models, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with launch(tmp_path, "--model-dir", models, api_port=port) as app:
            app.click("nav-connect")
            app.wait("connect-settings")
            app.review("connect-off")
            app.click("connect-settings")
            app.fill("server-port", free_port())
            app.click("save-server")
            app.wait_text("save-server-status", "Saved")
            app.click("nav-connect")
            app.wait("copy-address-openai")
            app.review("connect-empty")
            app.click("connect-get-models")
            app.wait("nav-discover", '[aria-current="page"]')


def test_the_system_prompt_and_truncate_are_offered_where_they_apply(models, tmp_path):
    copy("qwen3", models)
    (models / "embedder").symlink_to(FIXTURES / "retrieval/xlmr-embedder")
    with launch(tmp_path, "--model-dir", models) as app:
        app.click("nav-models")
        for model, field, text, stored, absent in (
            ("qwen3", "system_prompt", "Be brief.\nBe kind.", "Be brief.\nBe kind.", "truncate"),
            ("embedder", "truncate", "true", True, "system_prompt"),
        ):
            app.click("model-row", f'[data-model="{model}"]')
            app.fill(f"setting-{field}", text)
            assert not app.texts(f"setting-{absent}")
            app.click("save-settings")
            app.wait_text("save-settings-status", "Saved")
            assert app.api.settings(model)[field] == stored
            app.script(f"document.getElementById('{field}').scrollIntoView({{block: 'center'}})")
            app.review(f"setting-{field}")
