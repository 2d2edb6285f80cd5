"""In the real app: reading experts from disk, and borrowing and lending memory."""

import json
import sys

import pytest

from support.checkpoints import copy
from support.desktop import free_port, launch
from support.hub import Hub
from support.mixtures import write_mixture
from support.peers import KEY, borrowing
from support.perch import EXTRA_ROOM, MB, refusal, wait_for
from support.places import TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")
# A menu writes an underscore twice.
HYBRID = "hybrid"


def test_a_mixture_that_does_not_fit_is_offered_its_experts_from_disk(models, tmp_path):
    write_mixture(models, "large", 6, 64, 4, hidden=256, inner=512)
    with launch(
        tmp_path, "--model-dir", models, "--memory-limit", str(560 * MB + EXTRA_ROOM)
    ) as app:
        app.api.patch("large", max_tokens=4)
        app.send("Hello")
        assert "read from disk, which is slower." in app.wait("chat-error")[0]
        app.review("experts-refusal")
        app.click("stream-experts")
        wait_for(lambda: not app.texts("chat-error") and app.api.state("large") == "loaded")
        app.click("nav-memory")
        app.wait("clear-caches")
        app.review("experts-memory")

        app.api.unload("large")
        app.api.patch("large", stream_experts=None)
        app.click("nav-models")
        app.wait_text("model-row", "Fits with experts read from disk")
        app.click("model-row", '[data-model="large"] .name')
        app.wait("stream-experts")
        app.review("experts-offer")
        app.click("stream-experts")
        app.wait_text("model-fit", "It fits now")
        assert app.api.settings("large")["stream_experts"] is True


def test_a_download_that_would_not_fit_mentions_its_experts_if_it_has_any(tmp_path):
    with (
        Hub(TINY / "qwen3_moe") as hub,
        launch(tmp_path, "--memory-limit", "1GB", env=hub.env) as app,
    ):

        def preview(repo, family):
            app.fill("hub-search", repo)
            app.click("search-hub")
            return app.wait_text("preview", f"Supported: {family}")

        hub.claimed_sizes["model.safetensors"] = 1500 * MB
        app.click("nav-discover")
        assert "experts read from disk" in preview("birds/mixture", "qwen3_moe")
        app.review("experts-preview")
        hub.files["config.json"] = (TINY / "llama/config.json").read_bytes()
        assert "experts" not in preview("birds/dense", "llama")


def test_peers_are_set_and_checked_in_settings(lend, models, tmp_path):
    copy("qwen3_5_moe", models, HYBRID)
    lender, absent = lend(models=models), f"127.0.0.1:{free_port()}"
    with launch(tmp_path, "--model-dir", models) as app:
        app.click("nav-settings")
        app.fill("peer-urls", f"{lender.url}/v1\n{absent}")
        app.click("save-peers")
        app.wait_text("save-peers-status", "need a peer key")
        app.fill("peer-key", KEY)
        app.click("save-peers")
        app.wait_text("peer-check", "Can lend")
        assert "cannot be reached" in app.texts("peer-check")[1]
        app.scroll_to("peer-key")
        app.review("peers-settings")

        app.click("nav-models")
        app.click("model-row", f'[data-model="{HYBRID}"] .name')
        app.fill("setting-use_peers", "true")
        app.click("save-settings")
        app.wait_text("save-settings-status", "Saved")
        app.click("model-switch")
        app.wait_text("model-stage", lender.url)
        app.tray_item(f"{HYBRID} * for layer*1* of 3 · loaded")
        app.scroll_to("model-stage")
        app.review("peers-model")
    stored = json.loads((tmp_path / "settings.json").read_text())["peers"]
    assert stored == {"urls": [lender.url, f"http://{absent}"], "key": KEY}


def test_lending_is_switched_in_settings_and_shown_in_the_menu(serve, models, tmp_path):
    copy("qwen3_5_moe", models, HYBRID)
    with launch(tmp_path, "--model-dir", models) as app:
        borrower = serve(*borrowing(app.api.url), models=models)
        borrower.patch(HYBRID, use_peers=True)
        assert "does not lend" in borrower.ask(HYBRID).text
        app.click("nav-settings")
        app.click("server-lends")
        app.click("save-server")
        app.wait_text("save-server-status", "needs an API key")
        app.fill("server-key", KEY)
        app.click("save-server")
        app.wait_text("notice", "no other Mac can reach it")
        app.scroll_to("server-lends")
        app.review("lending-settings")
        borrower.chat(HYBRID)
        app.tray_item(f"Lending * · layer*3 of {HYBRID}")
        app.click("nav-memory")
        app.wait_text("loan", HYBRID)
        app.review("lending-memory")

        app.click("nav-settings")
        app.click("server-lends")
        app.click("save-server")
        wait_for(lambda: borrower.state(HYBRID) == "unloaded")
        assert "does not lend" in refusal(borrower.ask(HYBRID), 507, "insufficient_memory")
        wait_for(lambda: not any("Lending" in label for label in app.tray()))
