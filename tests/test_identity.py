"""Which model is which, as folders come, go, move and change."""

import json
import mmap
import os
import shutil

import pytest

from support.chats import cached, endless, ids_of, text_of, words
from support.checkpoints import copy, editing, editing_tensors
from support.parrot import parrot
from support.perch import refusal, run, store_settings, wait_for

PROMPT = words(150)
B_SETTINGS = {"model_alias": "bee", "top_k": 2}


def set_fields(server, model):
    return {name: value for name, value in server.settings(model).items() if value is not None}


def loads(server):
    """How many times language weights were loaded, by every server on this home."""
    return server.log().count("(Text")


@pytest.mark.parametrize("loss", ["deleted", "deleted while stopped", "no longer searched"])
def test_a_model_keeps_its_id_settings_and_cache_when_its_namesake_goes(serve, models, loss):
    copy("llama", models / "A", "chat")
    copy("qwen3", models / "B", "chat")
    folders = ["--model-dir", models / "A", "--model-dir", models / "B"]
    server = serve(*folders, models=None)
    server.patch("chat", model_alias="ay", is_pinned=True, top_k=1).raise_for_status()
    server.patch("B--chat", **B_SETTINGS).raise_for_status()
    answer = server.chat("bee", PROMPT)

    def check(server):
        assert list(server.models()) == ["B--chat"]
        assert set_fields(server, "B--chat") == B_SETTINGS
        again = server.chat("bee", PROMPT)
        assert ids_of(again) == ids_of(answer) and cached(again) > 100
        for name in ("chat", "ay"):
            refusal(server.ask(name), 404, "model_not_found")

    if loss == "deleted":
        shutil.rmtree(models / "A/chat")
        wait_for(lambda: "chat" not in server.models())
        check(server)
    server.stop()
    if loss == "deleted while stopped":
        shutil.rmtree(models / "A/chat")
    check(serve(*(folders[2:] if loss == "no longer searched" else folders), models=None))
    assert json.loads((server.home / "models.json").read_text())["version"] == 1


def test_a_newcomer_that_sorts_first_takes_nothing_and_the_list_tells_them_apart(serve, models):
    copy("qwen3", models / "B", "chat")
    server = serve(models=models)
    server.patch("chat", **B_SETTINGS).raise_for_status()
    assert server.models()["chat"]["name"] == "chat"
    copy("llama", models / "A", "chat")
    wait_for(lambda: server.state("A--chat") == "unloaded")
    assert (set_fields(server, "chat"), set_fields(server, "A--chat")) == (B_SETTINGS, {})
    server.stop()
    listed = json.loads(run(server.home, "models", "--model-dir", models, "--json").stdout)
    assert {model["id"]: (model["name"], model["family"]) for model in listed} == {
        "A--chat": ("A/chat", "llama"),
        "chat": ("B/chat", "qwen3"),
    }


def test_settings_follow_a_moved_folder_and_not_another_model_of_that_name(serve, models):
    folder = copy("llama", models / "A", "chat")
    server = serve(models=models)
    server.patch("chat", **B_SETTINGS).raise_for_status()
    folder.parent.rename(models / "B")
    wait_for(lambda: server.models().get("chat", {}).get("path") == str(models / "B/chat"))
    assert set_fields(server, "chat") == B_SETTINGS
    server.stop()

    shutil.rmtree(models / "B")
    copy("qwen3", models / "C", "chat")
    server = serve(models=models)
    (other,) = server.models()
    assert set_fields(server, other) == {}


def test_a_path_means_that_folder(serve, models, tmp_path):
    parrot(models, "Listed.", "X")
    parrot(tmp_path / "other", "Other.", "X")
    server = serve(models=models)
    server.patch("X", max_tokens=2).raise_for_status()

    def reply(path):
        return run(server.home, "chat", path, "-p", "Hi").stdout.strip()

    for path in (tmp_path / "other/X", os.path.relpath(tmp_path / "other/X")):
        assert reply(path) == "Other."
    assert server.state("X") == "unloaded"
    assert reply(models / "X") == "Listed.Listed."
    assert server.state("X") == "loaded"


def test_only_changed_contents_reload_a_model_or_lose_its_cache(serve, models):
    folder = copy("llama", models)
    server = serve(models=models)
    server.chat("llama", PROMPT)
    config, weights = folder / "config.json", folder / "model.safetensors"
    changes = [
        config.touch,
        weights.touch,
        lambda: weights.chmod(0o600),
        lambda: (folder / "notes.txt").write_text("Mine"),
        lambda: (folder / ".DS_Store").write_bytes(b"\0"),
        lambda: shutil.copy(config, folder / "new").replace(config),
    ]
    for change in changes:
        change()
        assert cached(server.chat("llama", PROMPT)) > 100
    server.stop()
    assert loads(server) == 1

    weights.touch()
    server = serve(models=models)
    assert cached(server.chat("llama", PROMPT)) > 100
    with editing(config) as fields:
        fields["rope_theta"] = 10.0
    assert cached(server.chat("llama", PROMPT)) == 0
    server.stop()
    assert loads(server) == 3


def test_a_running_reply_finishes_on_the_weights_that_it_began_with(serve, models):
    folder = copy("llama", models)
    server = serve(models=models)
    options = {"max_tokens": 600, **endless("llama")}
    before = server.chat("llama", **options)
    stream = server.stream("llama", **options)
    chunks = [next(stream), next(stream)]
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"] = -tensors["model.norm.weight"]
    assert ids_of(server.chat("llama")) != ids_of(before)[:8]
    choices = [chunk["choices"][0] for chunk in [*chunks, *stream]]
    assert choices[-1]["finish_reason"] == "length"
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == text_of(before)


@pytest.mark.parametrize("away", ["disk", "disk/llama"])
def test_a_pinned_model_whose_folder_is_away_is_missing_and_comes_back(
    serve, models, tmp_path, away
):
    copy("llama", models / "disk")
    store_settings(tmp_path / "home", model_dirs=[str(models / "disk")])
    server = serve(models=None)
    server.patch("llama", is_pinned=True, model_alias="small")
    server.load("llama").raise_for_status()
    (models / away).rename(models / "elsewhere")
    wait_for(lambda: server.state("llama") == "missing" and "llama" in server.notices())
    assert str(models / "disk/llama") in server.models()["llama"]["reason"]
    assert "missing" in refusal(server.ask("small"), 404, "model_not_found")
    if away == "disk":
        server.stop()
        server = serve(models=None)
        assert server.state("llama") == "missing" and "llama" in server.notices()

    (models / "elsewhere").rename(models / away)
    wait_for(lambda: server.state("llama") == "loaded" and not server.notices())


@pytest.mark.parametrize("when", ["back", "away"])
def test_a_model_that_was_away_at_launch_and_is_switched_off_stays_off(serve, models, when):
    folder = copy("llama", models)
    copy("qwen3", models)
    with serve(models=models) as server:
        server.patch("llama", is_pinned=when == "away")
        server.load("llama"), server.load("qwen3")
    hidden = folder.rename(models / ".away")
    with serve(models=models) as server:
        if when == "away":
            assert server.unload("llama").status_code == 200
            assert server.notices() == ""
        hidden.rename(folder)
        wait_for(lambda: server.state("llama") in ("loaded", "unloaded"))
        if when == "back":
            server.unload("llama").raise_for_status()
    server = serve(models=models)
    wait_for(lambda: server.state("qwen3") == "loaded")
    assert server.state("llama") == "unloaded"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_load_of_a_failed_model_reads_its_files_again(serve, models, name):
    # A second write to a mapped page changes no file time, so it acts as a read error that passes.
    with (copy("llama", models) / name).open("r+b") as file, mmap.mmap(file.fileno(), 8) as start:
        whole, start[:] = start[:], b"!" * 8
        server = serve(models=models)
        refusal(server.load("llama"), 409, "model_load_failed")
        assert server.state("llama") == "failed"
        start[:] = whole
        assert server.load("llama").json().get("state") == "loaded"


@pytest.mark.parametrize("stray", ["x.gguf", "config.json", "mine/x.gguf", "mine/config.json"])
def test_a_stray_file_hides_no_model(models, tmp_path, stray):
    copy("llama", models)
    copy("qwen3", models / "mine")
    (models / stray).write_text('{"theme": "dark"}')
    listed = json.loads(run(tmp_path, "models", "--model-dir", models, "--json").stdout)
    assert [(own["id"], own["state"]) for own in listed] == [
        ("llama", "unloaded"),
        ("qwen3", "unloaded"),
    ]
