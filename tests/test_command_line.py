"""`perch chat`, `models` and `pull`."""

import json

import pytest

from support.chats import picture, text_of, user
from support.hub import Hub
from support.perch import run
from support.places import FAMILIES, TINY

SHORT = ("--max-tokens", "8")


@pytest.fixture
def hub():
    with Hub(TINY / "llama") as hub:
        yield hub


def test_chat_downloads_a_repository_and_answers(hub, tmp_path):
    env = hub.env | {"HF_TOKEN": "hf_x"}
    chatted = run(tmp_path, "chat", "org/repo", "-p", "Hello", *SHORT, env=env)
    assert chatted.returncode == 0 and chatted.stdout.strip(), chatted.stderr
    assert all(headers["Authorization"] == "Bearer hf_x" for _, headers in hub.requests)
    assert (tmp_path / "hf/hub/models--org--repo/snapshots/c0ffee/model.safetensors").exists()


def test_a_broken_download_resumes_and_a_corrupt_one_is_discarded(hub, tmp_path):
    def pull():
        return run(tmp_path, "pull", "org/repo", env=hub.env)

    hub.spoil = lambda data: bytes(len(data))
    assert "checksum" in pull().stderr
    hub.spoil = lambda data: data[:5000]
    assert "resume" in pull().stderr
    assert json.loads(run(tmp_path, "models", "--json").stdout) == []
    hub.spoil = lambda data: data
    assert pull().stdout == "org--repo\n"
    assert hub.requests[-1][1]["Range"] == "bytes=5000-"


def test_pull_refuses_before_fetching_weights(hub, tmp_path):
    hub.files["config.json"] = b'{"model_type": "mamba9"}'
    for repo, cause in [
        ("org/repo", "mamba9"),
        ("org/missing", "not found"),
        ("../x", "not a repo"),
    ]:
        pulled = run(tmp_path, "pull", repo, env=hub.env)
        assert pulled.returncode == 1 and cause in pulled.stderr
    assert "model.safetensors" not in [name for name, _ in hub.requests]


def test_chat_and_models_use_the_running_server(serve, tmp_path):
    server = serve()
    picture().save(tmp_path / "a.png")
    chatted = run(
        server.home, "chat", "idefics3", "-p", "Hi", "--image", tmp_path / "a.png", *SHORT
    )
    assert server.state("idefics3") == "loaded"
    expected = text_of(server.chat("idefics3", [user(picture(), "Hi")]))
    assert [c for c in chatted.stdout if c.isalnum()] == [c for c in expected if c.isalnum()]

    listed = json.loads(run(server.home, "models", "--model-dir", TINY, "--json").stdout)
    assert [model["id"] for model in listed] == FAMILIES
    assert [model["id"] for model in listed if model["state"] == "loaded"] == ["idefics3"]


def test_chat_names_what_is_wrong(tmp_path):
    picture().save(tmp_path / "a.png")
    for arguments, cause in [
        (["llama", "--image", tmp_path / "a.png"], "cannot see images"),
        (["idefics3", "--image", tmp_path / "gone.png"], "gone.png"),
        (["lama"], "llama"),
    ]:
        chatted = run(tmp_path, "chat", *arguments, "--model-dir", TINY, stdin="Hello\n")
        assert chatted.returncode == 1 and cause in chatted.stderr
