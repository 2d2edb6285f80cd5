"""Settings, the desktop's conveniences and benchmarks in the real app."""

import json
import socket
import sys

import pytest

from support.chats import user
from support.checkpoints import copy
from support.desktop import free_port, is_listening, launch
from support.parrot import parrot
from support.perch import Api, refusal, run, wait_for
from support.places import TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")


def test_the_api_changes_without_a_restart(models, tmp_path):
    copy("idefics3", models)
    on_disk = user({"type": "image_url", "image_url": {"url": str(TINY / "images/67x101-0.png")}})
    page = {"Origin": "https://birds.example"}
    with launch(tmp_path, "--model-dir", models) as app:

        def save(outcome="Saved", **fields):
            for name, value in fields.items():
                app.fill(f"server-{name}", value)
            app.click("save-server")
            app.wait_text("save-server-status", outcome)

        refusal(app.api.ask("idefics3", [on_disk]), 400, "invalid_image")
        refusal(app.api.http.get("/v1/models", headers=page), 403, "forbidden")
        app.click("nav-settings")
        with socket.create_server(("127.0.0.1", 0)) as busy:
            save("cannot listen", port=busy.getsockname()[1])
        assert app.api.state("idefics3")
        app.click("server-lan")
        save("needs an API key", port=app.api_port)
        save(key="sesame", origins=page["Origin"], folders=TINY / "images")
        # All of 127.0.0.0/8 is this machine, and only a listener on every address hears the rest.
        elsewhere = Api(f"http://127.0.0.2:{app.api_port}")
        refusal(elsewhere.ask("idefics3"), 401, "invalid_api_key")

        app.click("server-lan")
        save(port=(port := free_port()))
        wait_for(lambda: not is_listening(app.api_port))
        api = Api(f"http://127.0.0.1:{port}")
        api.http.headers.update(page | {"Authorization": "Bearer sesame"})
        for _ in range(2):
            api.chat("idefics3", [on_disk, user("A secret")])
        assert run(tmp_path, "chat", "idefics3", "-p", "Hi", "--max-tokens", "2").returncode == 0
        app.wait_text("request", "invalid_api_key")
        wait_for(lambda: sum("first token in" in text for text in app.texts("request")) == 3)
        app.script("document.querySelector('[data-testid=request]').scrollIntoView()")
        app.review("requests")
        app.click_tray("Copy API Address")
        wait_for(lambda: app.clipboard() == f"http://127.0.0.1:{port}/v1")
        app.output("xdotool", "key", "ctrl+shift+space")
        app.wait("composer")
    stored = json.loads((tmp_path / "settings.json").read_text())["server"]
    assert (stored["port"], stored["allows_lan"], stored["api_key"]) == (port, False, "sesame")


def test_launch_at_login_the_shortcut_folders_and_the_hubs_variables(tmp_path):
    (tmp_path / "settings.json").write_text('{"version": 1, "chat_shortcut": "Ctrl+C"}')
    entry = tmp_path / "user/.config/autostart/Perch.desktop"
    with launch(tmp_path, env={"HOME": str(tmp_path / "user"), "HF_TOKEN": "hf_secret"}) as app:
        app.wait_text("notice", "The chat shortcut is off")
        app.click_tray("Settings…")
        app.click_tray("Launch at Login")
        app.wait("launch-at-login", '[aria-checked="true"]')
        assert 'perch-app" --hidden' in entry.read_text()
        app.click("launch-at-login")
        wait_for(lambda: not app.tray_item("Launch at Login")["checked"])
        assert not entry.exists()

        for keys, outcome in (
            ("K", "not a shortcut"),
            ("Ctrl+V", "everyday key"),
            ("Alt+Backspace", "everyday key"),
            ("Ctrl+Alt+K", "Saved"),
        ):
            app.fill("shortcut", keys)
            assert app.texts("save-general-status") == ["Unsaved changes"]
            app.click("save-general")
            app.wait_text("save-general-status", outcome)
        wait_for(lambda: not app.texts("notice"))

        for field, variable in (("cache_dir", "HF_HOME"), ("token", "HF_TOKEN")):
            app.wait(f"hub-{field}", ":disabled")
            assert f"Set by {variable}" in app.script("return document.body.textContent")
        shown = "return ['cache_dir', 'token'].map(id => document.getElementById(id).value)"
        assert app.script(shown) == [str(tmp_path / "hf/hub"), ""]
        edits = {
            "shortcut": "Alt+Space",
            "server-port": "1234",
            "resource-disk_bytes": "1,5",
            "hub-endpoint": "http://127.0.0.1:1",
        }
        for field, text in edits.items():
            app.fill(field, text)
        app.output("xdotool", "key", "ctrl+alt+k")
        app.wait("composer")
        app.review("unsaved-settings")
        app.click("unsaved", " button")
        assert {field: app.value(field) for field in edits} == edits
        app.click("save-hub")
        app.wait_text("save-hub-status", "Saved")
        app.review("hub-variables")

        # A folder that is offered, and is emptied before it is added.
        empty = tmp_path / "user/.lmstudio/models"
        model = copy("llama", empty)
        app.click("nav-discover")
        app.wait("add-neighbour")
        away = model.rename(tmp_path / "away")
        app.click("add-neighbour")
        app.wait_text("notice", f"No models were found in {empty}")
        app.review("empty-folder")
        away.rename(model)
        wait_for(lambda: not app.texts("notice") and "llama" in app.api.models())


def test_benchmarks_and_the_doctor(models, tmp_path):
    parrot(models, "B. ")
    (questions := tmp_path / "quiz.csv").write_text(
        "Quiz\nQuestion;A;B;Answer\nOne?;x;y;B\nTwo?;x;y;A"
    )
    with launch(tmp_path, "--model-dir", models) as app:
        app.click("nav-models")
        app.click("model-doctor")
        app.wait("outcome", '[data-kind="doctor"]')
        app.click("copy-report")
        wait_for(lambda: app.clipboard().endswith("All checks passed."))
        app.review("doctor")

        app.fill("trial-batch", 99)
        app.click("run-speed")
        app.wait_text("trial-problem", "Batch: enter a whole number from 1 to 32")
        app.fill("trial-batch", "")
        assert app.texts("trial-problem") == []

        app.fill("trial-questions", 1)
        app.pick("question-file", questions)
        app.wait_text("outcome", "1 of 2 · 50%")
        app.fill("trial-questions", 10000)
        app.click("run-accuracy")
        app.wait_text("trial-progress", "so far")
        app.click("cancel-trial")
        wait_for(lambda: not app.texts("trial-progress") and app.api.status()["running"] == 0)
        app.click("run-speed")
        assert "Cached follow-up" in app.wait("outcome", '[data-kind="speed"]')[0]
        app.review("benchmarks")
