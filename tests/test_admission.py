"""What is said before a request runs: whether a model fits, why not, and which tokens it lacks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chats import assert_equal, endless
from support.checkpoints import copy, editing
from support.inflate import inflate
from support.perch import EXTRA_ROOM, MB, refusal

TOKEN = "<|beyond|>"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two models of about 120 MB each."""
    models = tmp_path_factory.mktemp("models")
    (models / "b").symlink_to(inflate("llama", models, 18, "a"))
    return models


@pytest.fixture
def need(serve, large):
    """About the least limit under which one of them loads."""
    limit = 150 * MB + EXTRA_ROOM
    with serve("--memory-limit", str(limit), models=large) as probe:
        found = fit(probe, "a")
        return limit + found["load_bytes"] - found["room"]["most_bytes"]


def fit(server, model):
    return server.http.get(f"/v1/models/{model}").json()["fit"]


def test_the_verdict_is_what_a_load_does_near_the_limit(serve, large, need):
    outcomes = []
    for offset in (-9, -3, 3, 9):
        with serve("--memory-limit", str(need + offset * MB), models=large) as server:
            outcomes.append((fit(server, "a")["room"]["verdict"], server.load("a").status_code))
            server.unload("a")
    assert set(outcomes) == {("too_large", 507), ("fits", 200)}


def test_the_verdict_names_the_model_that_a_load_evicts(serve, large, need):
    outcomes = []
    for offset in (-20, -3, 3, 20):
        with serve(models=large) as probe:
            limit = need + probe.models()["a"]["memory_bytes"] + offset * MB
        with serve("--memory-limit", str(limit), models=large) as server:
            server.load("a").raise_for_status()
            room = fit(server, "b")["room"]
            server.load("b").raise_for_status()
            outcomes.append((room["verdict"], *room.get("models", []), server.state("a")))
            server.unload("a"), server.unload("b")
    assert set(outcomes) == {("evicts", "a", "unloaded"), ("fits", "loaded")}


def test_a_refusal_names_the_pinned_model_that_is_in_the_way(serve, large, need):
    server = serve("--memory-limit", str(need + 60 * MB), models=large)
    server.patch("a", is_pinned=True)
    server.load("a").raise_for_status()
    assert fit(server, "b")["room"]["verdict"] == "too_large"
    for response in (server.load("b"), server.ask("b")):
        assert "Unpinning a" in refusal(response, 507, "insufficient_memory")
    server.patch("a", is_pinned=None)
    assert fit(server, "b")["room"] == {"verdict": "evicts", "models": ["a"]}


def add_token_past_the_table(folder):
    """Added tokens are numbered in order, so fillers take the table's spare rows."""
    with editing(folder / "config.json") as config, editing(folder / "tokenizer.json") as tokenizer:
        added, rows = tokenizer["added_tokens"], config["vocab_size"]
        for token in range(added[-1]["id"] + 1, rows + 1):
            content = TOKEN if token == rows else f"<|filler {token}|>"
            added.append(added[0] | {"id": token, "content": content, "special": False})
        config["max_position_embeddings"] = 1 << 20
    return rows


def test_a_token_past_the_embedding_table_fails_its_own_request_alone(serve, models):
    token = add_token_past_the_table(copy("llama", models))
    server = serve(models=models)
    assert server.encode("llama", TOKEN) == [token]
    alone = server.chat("llama")
    stream = server.stream("llama", max_tokens=10**6, **endless("llama"))
    next(stream)

    def complete(prompt):
        return server.http.post("/v1/completions", json={"model": "llama", "prompt": prompt})

    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(server.chat, "llama") for _ in range(4)]
        for response in (server.ask("llama", TOKEN), complete(TOKEN), complete([40, token])):
            assert str(token) in refusal(response, 400, "invalid_request")
    for other in others:
        assert_equal(other.result(60), alone)
    assert server.status()["running"] >= 1
    assert all("error" not in next(stream) for _ in range(20))
    stream.close()


def test_an_embedding_input_with_such_a_token_is_refused(serve, models):
    token = add_token_past_the_table(copy("qwen3", models, "embedder"))
    server = serve(models=models)

    def embed(text):
        return server.http.post("/v1/embeddings", json={"model": "embedder", "input": text})

    assert str(token) in refusal(embed(["bird", TOKEN]), 400, "invalid_request")
    assert embed("bird").status_code == 200
