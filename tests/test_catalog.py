"""Finding models, telling their kind, and their settings."""

import shutil

import anthropic
import openai
import pytest

from support.chats import assert_equal, endless, ids_of, picture, user
from support.checkpoints import copy, editing, editing_tensors
from support.perch import refusal, run, store_settings, wait_for
from support.places import TINY


def test_models_are_found_in_each_kind_of_folder_and_changes_are_noticed(serve, models, tmp_path):
    home = tmp_path / "home"
    copy("llama", home / "hf/hub/models--org--repo/snapshots", "abc")
    store_settings(home, model_dirs=[str(models)])
    server = serve(models=None)
    assert list(server.models()) == ["org--repo"]
    assert server.chat("org/repo")["model"] == "org--repo"
    assert server.unload("org/repo").json()["state"] == "unloaded"

    copy("llama", home / "models", "own")
    copy("idefics3", models / "publisher", "added")
    wait_for(lambda: server.state("own") == server.state("added") == "unloaded")
    shutil.rmtree(home / "models/own")
    wait_for(lambda: "own" not in server.models())


def test_a_loaded_model_follows_its_files(serve, models):
    folder = copy("llama", models)
    server = serve(models=models)
    before = server.chat("llama")
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"] = -tensors["model.norm.weight"]
    assert ids_of(server.chat("llama")) != ids_of(before)


def test_detection_needs_config_and_tensors_and_says_why(serve, models):
    with editing_tensors(copy("idefics3", models, "blind")) as tensors:
        for name in [name for name in tensors if "vision_model" in name]:
            del tensors[name]
    copy("idefics3", models)
    server = serve(models=models)
    found = server.models()
    assert [found[name]["kind"] for name in ("blind", "idefics3")] == ["llm", "vlm"]
    assert "no vision tensors" in found["blind"]["detection"]
    assert server.active_bytes() == 0

    forced = server.patch("blind", model_type_override="vlm")
    assert "no vision tensors" in refusal(forced, 400, "vision_unavailable")
    assert server.settings("blind")["model_type_override"] is None
    assert_equal(server.chat("blind"), server.chat("idefics3"))


def test_toggling_applies_at_once_and_reloads_no_language_weights(serve):
    server, question = serve(), [user(picture(), "What?")]
    before = server.chat("idefics3", question)
    server.patch("idefics3", model_type_override="llm")
    assert server.models()["idefics3"]["kind"] == "llm"
    assert "VLM" in refusal(server.ask("idefics3", question), 400, "vision_unavailable")
    server.patch("idefics3", model_type_override="vlm")
    assert server.state("idefics3") == "loaded"
    assert_equal(server.chat("idefics3", question), before)
    log = "".join(path.read_text() for path in (server.home / "logs").iterdir())
    assert (log.count("(Text"), log.count("(Tower")) == (1, 2)


def test_a_request_beats_settings_which_beat_the_generation_config(serve, models):
    with editing(copy("llama", models) / "generation_config.json") as generation:
        generation["max_new_tokens"] = 3
    server = serve(models=models)

    def length(max_tokens=None):
        return len(ids_of(server.chat("llama", max_tokens=max_tokens, **endless("llama"))))

    assert length() == 3
    server.patch("llama", max_tokens=5)
    assert (length(), length(7)) == (5, 7)
    server.patch("llama", max_tokens=None)
    assert length() == 3


def test_settings_outlive_the_server_and_bad_ones_change_nothing(serve):
    server = serve()
    server.patch("llama", model_alias="small", top_p=0.7).raise_for_status()
    for bad in [{"top_p": 9, "top_k": 1}, {"colour": 1}, {"model_alias": "idefics3"}]:
        assert next(iter(bad)) in refusal(server.patch("llama", **bad), 400, "invalid_request")
    server.stop()
    settings = serve().settings("small")
    assert {k: v for k, v in settings.items() if v is not None} == {
        "model_alias": "small",
        "top_p": 0.7,
    }


def test_a_damaged_settings_file_is_set_aside_and_reported(tmp_path):
    (tmp_path / "settings.json").write_text('{"version": 1, "mod')
    listed = run(tmp_path, "models", "--model-dir", TINY)
    assert "llama" in listed.stdout and "damaged" in listed.stderr
    assert (tmp_path / "settings.json.damaged-1").read_text() == '{"version": 1, "mod'


def test_the_list_has_each_protocols_fields_and_the_aliases(serve, models):
    copy("llama", models)
    server = serve(models=models)
    server.patch("llama", model_alias="bird", max_context_window=900)
    server.patch("llama:short", max_context_window=90)
    page = anthropic.Anthropic(base_url=server.url, api_key="unused").models.list()
    assert (page.has_more, page.first_id, page.last_id) == (False, "llama", "bird")
    assert [(m.type, m.display_name, m.max_model_len, m.context_length) for m in page] == [
        ("model", "llama", 900, 900),
        ("model", "llama:short", 90, 90),
        ("model", "bird", 900, 900),
    ]
    assert page.data[0].created_at.tzinfo and page.data[2].alias_of == "llama"


def test_the_sdks_do_not_retry_a_model_that_is_broken_or_too_large(serve, models):
    (copy("llama", models, "broken") / "model.safetensors").write_bytes(b"broken")
    copy("llama", models)
    server = serve("--memory-limit", "64MB", models=models)
    clients = [
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions,
        anthropic.Anthropic(base_url=server.url, api_key="unused").messages,
    ]
    for client in clients:
        for model in ("broken", "llama"):
            with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)):
                client.create(model=model, messages=[user("Hello")], max_tokens=1)
    assert [each["status"] for each in server.http.get("/v1/requests").json()] == [507, 409] * 2
