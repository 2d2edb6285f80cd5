"""The real app, on a display of its own."""

import socket
import subprocess
import sys

import pytest

from support.checkpoints import copy, editing
from support.desktop import DONE, free_port, is_listening, launch
from support.hub import Hub
from support.perch import AS_A_MAC_IN_FLOAT32, wait_for
from support.places import BIN, REAL, REAL_VLM, TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")
NAME = REAL_VLM.split("/")[1]


def test_on_a_macs_path_the_real_vlm_answers_a_dropped_photo(real_models, tmp_path):
    with launch(tmp_path, env=real_models | AS_A_MAC_IN_FLOAT32) as app:
        model = REAL_VLM.replace("/", "--")
        app.api.patch(model, max_image_side=512).raise_for_status()
        app.click_tray(f"{NAME} (VLM) · * MB · off")
        wait_for(lambda: app.api.state(model) == "loaded")
        app.drop(REAL / "images/hello.png")
        app.wait("image-cost")
        app.send("What does the text say?")
        assert app.wait("reply", DONE) == ["Hello World"]
        assert app.api.status()["device"] == "metal-on-cpu"


def test_click_on_drop_a_picture_read_the_answer_and_toggle(real_models, tmp_path):
    with launch(tmp_path, env=real_models) as app:
        model = REAL_VLM.replace("/", "--")
        app.api.patch(model, max_image_side=512).raise_for_status()
        app.click_tray(f"{NAME} (VLM) · * MB · off")
        wait_for(lambda: app.api.state(model) == "loaded")
        wait_for(lambda: app.tray_item(f"{NAME} (VLM) * loaded")["checked"])
        assert any(label.startswith("Memory: ") for label in app.tray())

        (tmp_path / "program.bin").write_bytes(bytes(range(256)))
        app.drop(REAL / "images/hello.png", tmp_path / "program.bin")
        app.wait("attachment")
        assert "program.bin" in app.wait("attachment-problem")[0]
        assert int(app.wait("image-cost")[0].split()[0]) in range(64, 72)
        app.send("What does the text say?")
        assert app.wait("reply", DONE) == ["Hello World"]
        app.send("Which colour are the letters?")
        wait_for(lambda: len(app.texts("reply", DONE)) == 2, 300)
        assert "(0 cached)" in app.texts("reply-stats")[0]
        assert "(0 cached)" not in app.texts("reply-stats")[1]
        app.drop(REAL / "images/red.png")
        app.wait("image-cost")
        app.review("chat")
        app.script("document.querySelector('[aria-label^=\"Remove red\"]').click()")

        app.click_tray(f"Treat As > {NAME} > Treat as LLM")
        app.wait("chat-kind", '[data-kind="llm"]')
        assert app.tray_item(f"{NAME} (LLM) *")["checked"]
        app.send("Which words do you see?")
        assert "cannot see images" in app.wait("chat-error")[0]
        assert app.texts("continue-without-images")
        app.review("refused")
        app.click("treat-as-vlm")
        wait_for(lambda: len(app.texts("reply", DONE)) == 3, 300)
        assert "hello" in app.texts("reply")[2].lower()
        assert app.tray_item(f"Treat As > {NAME} > Treat as VLM")["checked"]
        for screen in ("models", "discover", "memory", "trials", "settings"):
            app.click(f"nav-{screen}")
            app.review(screen)

        app.click_tray("Quit")
        wait_for(lambda: not is_listening(app.api_port))


def test_a_busy_port_is_reported_and_the_chat_still_shows_reasoning(models, tmp_path):
    folder = copy("qwen3", models)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<think>")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with launch(tmp_path, "--model-dir", models, api_port=port) as app:
            assert str(port) in app.wait("notice")[0]
            app.send("Why?")
            app.wait("reasoning")
            app.review("reasoning")

            app.click("nav-settings")
            app.fill("server-port", other := free_port())
            app.click("save-server")
            wait_for(lambda: is_listening(other) and not app.texts("notice"))


def test_the_first_run_offers_a_download(tmp_path):
    with Hub(TINY / "idefics3") as hub, launch(tmp_path, env=hub.env) as app:
        app.review("first-run")
        hub.flowing.clear()
        app.click("download-starter")
        # Until its files are listed, a download leaves nothing to resume.
        app.wait_text("download-progress", " of ")
        app.review("downloading")
        app.click("cancel-download")
        app.click("resume-download")
        hub.flowing.set()
        assert app.tray_item(f"{NAME} (VLM) * loaded")["checked"]
        app.wait("chat-kind", '[data-kind="vlm"]')


def test_stop_settings_refusals_and_a_second_launch(models, tmp_path):
    with editing(copy("llama", models) / "config.json") as config:
        config["max_position_embeddings"] = 1 << 20
    with launch(tmp_path, "--model-dir", models) as app:
        app.send("Go on")
        wait_for(lambda: any(app.texts("reply")))
        app.click("stop")
        app.wait("reply", DONE)
        wait_for(lambda: app.api.status()["running"] == 0)

        app.click("nav-models")
        app.type("setting-top_p", "7")
        app.click("save-settings")
        app.wait("setting-top_p", '[aria-invalid="true"]')
        app.fill("setting-top_p", "")
        app.type("setting-top_k", "7")
        app.type("setting-chat_template_kwargs", '{"a": 1}')
        app.click("save-settings")
        wait_for(lambda: app.api.settings("llama")["top_k"] == 7)
        assert app.api.settings("llama")["chat_template_kwargs"] == {"a": 1}
        app.click("add-profile")
        app.type("sheet-text", "warm")
        app.click("confirm")
        app.wait("setting-top_k", '[placeholder="7"]')
        app.type("setting-temperature", "0.9")
        app.click("save-settings")
        wait_for(lambda: app.api.settings("llama:warm")["temperature"] == 0.9)
        app.click("delete-profile")
        app.click("confirm")
        wait_for(lambda: "llama:warm" not in app.api.models())
        app.click("model-switch")
        wait_for(lambda: not app.tray_item("llama (LLM) *")["checked"])

        app.click("nav-settings")
        app.type("resource-limit_bytes", "3")
        app.click("save-resources")
        wait_for(lambda: app.api.status()["memory"]["ceiling_bytes"] == 3 << 30)
        app.click("nav-memory")
        assert app.api.http.get("/v1/cache").json()["prefix_ram_bytes"] > 0
        app.click("clear-images")
        assert app.api.http.get("/v1/cache").json()["prefix_ram_bytes"] > 0
        app.click("clear-prompts")
        wait_for(lambda: app.api.http.get("/v1/cache").json()["prefix_ram_bytes"] == 0)

        assert subprocess.run([BIN / "perch-app"], env=app.env, timeout=60).returncode == 0
        assert list(app.api.models()) == ["llama"]
