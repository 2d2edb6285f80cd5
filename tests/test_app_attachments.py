"""Documents, recordings and videos in the real app."""

import sys
from pathlib import Path

import pytest

from support.checkpoints import copy
from support.desktop import DONE, launch
from support.documents import book
from support.hub import Hub
from support.media import film, recording
from support.perch import wait_for
from support.places import DOCUMENTS, MEDIA

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")


def test_a_document_shows_its_cost_and_what_keeps_it_from_the_model(models, tmp_path):
    copy("qwen3_vl", models)
    (long := tmp_path / "long.pdf").write_bytes(book(40, lines=6))
    with launch(tmp_path, "--model-dir", models) as app:
        app.api.patch("qwen3_vl", max_tokens=4, model_type_override="llm").raise_for_status()
        app.wait("chat-kind", '[data-kind="llm"]')
        app.pick("image-picker", DOCUMENTS / "locked.pdf", DOCUMENTS / "chromium.pdf")
        app.wait_text("attachment-problem", "password")
        app.wait_text("file-unseen", "cannot see its figures")
        assert app.wait("send", ":disabled")
        app.review("document-on-an-llm")
        app.click("use-text-alone")
        app.wait_text("file-facts", "Pictures not seen")
        wait_for(lambda: not app.texts("file-unseen"))
        app.click("text-only")
        app.click("draft-treat-as-vlm")
        app.drop(long)
        app.wait_text("file-too-long", "long.pdf")
        app.wait_text("file-facts", "40 pages · ")
        app.review("document-too-long")
        app.click("use-fitting-pages")
        chosen = app.wait_text("file-facts", "Pages 1-").split(" · ")[0]
        app.send("What are these?")
        app.wait("reply", DONE)
        app.review("documents-sent")

    with launch(tmp_path, "--model-dir", models) as app:
        app.open_chat("What are these?")
        wait_for(lambda: app.texts("file-facts") == ["2 pages", chosen])
        app.send("And the figures?")
        wait_for(lambda: len(app.texts("reply", DONE)) == 2)
        assert app.api.http.get("/v1/cache").json()["images_encoded"] == 0
        assert len(list((tmp_path / "attachments").iterdir())) == 2
        app.click("delete-chat")
        app.click("confirm")
        wait_for(lambda: not list((tmp_path / "attachments").iterdir()))


def test_a_recording_is_transcribed_once_a_speech_model_is_fetched(real, models, tmp_path):
    copy("qwen3_vl", models)
    (memo := tmp_path / "memo.wav").write_bytes(recording("english", 30.0, "english"))
    film(video := tmp_path / "clip.mp4", 6, 1, 64, 64, "-i", MEDIA / "english.wav")
    with (
        Hub(Path(real.models()["openai--whisper-tiny"]["path"])) as hub,
        launch(tmp_path, "--model-dir", models, env=hub.env) as app,
    ):
        app.api.patch("qwen3_vl", max_tokens=4).raise_for_status()
        app.drop(memo, video)
        app.wait_text("no-speech-model", "memo.wav")
        app.wait_text("file-facts", "tokens · Sound not heard")
        assert app.wait("send", ":disabled")
        app.review("no-speech-model")
        app.click("get-speech-model")
        app.wait("transcribing")
        app.screenshot("transcribing")
        app.send("What is said?")
        wait_for(lambda: app.texts("reply", DONE), 240)
        wait_for(lambda: len(app.texts("transcript")) == 2)
        assert [text.count("Good morning") for text in app.texts("transcript")] == [2, 1]
        app.review("recordings-sent")
