"""The real app and the files under it: the Trash, a folder that is away, and an upgrade."""

import sys

import pytest

from support.checkpoints import copy
from support.desktop import DONE, launch
from support.inflate import inflate
from support.perch import refusal, store_settings, wait_for
from support.released import released_home

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_trash_takes_only_a_models_own_files(models, tmp_path):
    added = copy("llama", tmp_path, "added")
    folders = [copy("llama", models / "A", "chat"), copy("qwen3", models / "B", "chat"), added]
    for folder in folders:
        (folder / "expected.json").unlink()
    own = files_in(added)
    mine = {"x.gguf", "config.json", "A/x.gguf", "B/chat/thesis.txt", "B/chat/drafts/one.txt"}
    for name in mine:
        (models / name).parent.mkdir(exist_ok=True)
        (models / name).write_text('{"theme": "dark"}')
    store_settings(tmp_path, model_dirs=[str(models), str(added)])
    trash = tmp_path / "data/Trash/files"

    with launch(tmp_path) as app:

        def move_to_trash(model):
            app.click("model-row", f'[data-model="{model}"]')
            app.click("trash-model")
            app.review("trash")
            app.click("confirm")
            wait_for(lambda: not app.texts("model-row", f'[data-model="{model}"]'))

        app.click("nav-models")
        names = [text.split()[0] for text in app.wait("model-row")]
        assert sorted(names) == ["A/chat", "B/chat", "added"]
        app.review("namesakes")

        move_to_trash("added")
        assert added.is_dir() and files_in(added) == set() and files_in(trash) == own
        move_to_trash("chat")
        assert not folders[0].exists() and files_in(trash / "chat") == own
        app.api.load("B--chat").raise_for_status()
        move_to_trash("B--chat")
        assert files_in(models) == mine


def test_a_missing_model_and_a_pin_over_the_limit_are_explained(models, tmp_path):
    folder = inflate("llama", models, 24, "big")
    copy("qwen3", models)
    with launch(tmp_path, "--model-dir", models) as app:
        app.api.patch("big", is_pinned=True)
        app.api.load("big").raise_for_status()
        held = app.api.models()["big"]["memory_bytes"]
        limit = app.api.status()["memory"]["process_bytes"] - held / 2
        app.click("nav-settings")
        app.type("resource-limit_bytes", f"{limit / 2**30:.3f}")
        app.click("save-resources")
        app.wait_text("pin-warning", "Unpin big")
        app.review("pin-settings")
        for model in ("big", "qwen3"):
            error = app.api.ask(model).json()["error"]
            assert "Unpin big" in error["message"] and error["code"] != "overloaded"
        app.click("nav-memory")
        app.wait_text("pin-warning", "Unpin big")
        app.review("pin-memory")
        app.click("unpin")
        wait_for(lambda: not app.texts("pin-warning") and app.api.state("big") == "unloaded")
        app.click("nav-settings")
        app.fill("resource-limit_bytes", "")
        app.click("save-resources")
        app.wait_text("save-resources-status", "Saved")

        app.api.patch("big", is_pinned=True)
        app.api.load("big").raise_for_status()
        app.click("nav-models")
        app.click("model-row", '[data-model="big"]')
        away = folder.rename(tmp_path / "away")
        assert str(folder) in app.wait("model-missing")[0]
        assert app.texts("model-row", '[data-state="missing"] [aria-checked="true"]')
        assert app.texts("trash-model") == app.texts("model-doctor") == []
        assert app.tray_item("big * missing")["checked"]
        app.review("missing")
        away.rename(folder)
        app.wait("model-row", '[data-model="big"][data-state="loaded"]')

        folder.rename(away)
        app.click("model-row", '[data-state="missing"] [role=switch]')
        wait_for(lambda: len(app.texts("model-row")) == 1 and not app.texts("notice"))
        refusal(app.api.ask("big"), 404, "model_not_found")
        assert app.script("return document.querySelector('[role=alert]')") is None


def test_a_released_chat_opens_and_goes_on(models, tmp_path):
    with launch(released_home(tmp_path, models)) as app:
        assert app.wait("chat-entry") == ["What is this?"]
        app.click("chat-entry")
        wait_for(lambda: app.texts("message") == ["What is this?", "And now?"])
        replies = app.texts("reply", DONE)
        assert len(replies) == 2 and "B/chat" in app.texts("reply-stats")[1]
        assert app.script("return document.querySelectorAll('[role=log] img').length") == 1
        # The same answer needs the stored image, the system prompt and the model's settings.
        app.fill("chat-model", "B--chat")
        app.click("regenerate")
        wait_for(lambda: app.api.http.get("/v1/cache").json()["images"] == 1)
        wait_for(lambda: app.texts("reply", DONE) == replies)
        assert app.texts("notice") == []
