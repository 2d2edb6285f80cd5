"""However deep, wide or repeated a request is, it gets an answer or a cause, within the limit."""

import base64
import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import shapes
from support.checkpoints import copy, editing
from support.perch import EXTRA_ROOM, Server, refusal
from support.shapes import PROTOCOLS, Request

LIMIT = (400 << 20) + EXTRA_ROOM
# It only ends a request that would hang.
DEADLINE = 120


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    copy("qwen3", models)
    # No prompt is too long for this one, so it is only asked to count tokens.
    with editing(copy("qwen3", models, "long") / "config.json") as config:
        config["max_position_embeddings"] = 1 << 24
    home = tmp_path_factory.mktemp("home")
    with Server(home, "--model-dir", models, "--memory-limit", str(LIMIT)) as server:
        yield server


@pytest.fixture
def server(limited):
    """After each test it still answers, and has never been over its limit."""
    yield limited
    assert limited.process.poll() is None
    assert limited.ask("qwen3", max_tokens=1).status_code == 200
    if sys.platform == "linux":
        status = Path(f"/proc/{limited.process.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 <= LIMIT


def send(server, route, body):
    content = json.dumps(body, separators=(",", ":"))
    response = server.http.post(route, content=content, timeout=DEADLINE)
    if response.status_code != 200:
        assert response.status_code in (400, 413, 503), response.text
        assert 20 < len(response.json()["error"]["message"]) < 1000, response.text
    return response


def send_together(server, requests):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda request: send(server, *request), requests))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_chain_of_references_is_followed_or_refused(server, protocol):
    def chained(length):
        schema = shapes.chain(length, lambda inner: {"type": "object", "properties": {"a": inner}})
        return send(server, *protocol(Request(schema=schema)))

    assert chained(300).status_code == 200
    assert "1024 levels" in refusal(chained(1500), 400, "invalid_request")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_grammars_that_would_explode_are_refused(server, protocol):
    letters = r"\pL" * 20_000
    for request in Request(regex=letters), Request(schema={"pattern": letters}):
        assert "256 MB" in refusal(send(server, *protocol(request)), 400, "invalid_request")
    product = shapes.combinations({"type": "string"}, 14)
    for response in send_together(server, [protocol(Request(schema=product))] * 4):
        assert "allOf" in refusal(response, 400, "invalid_request")


def test_a_large_field_is_not_copied_for_each_prompt(server):
    body = {"model": "qwen3", "prompt": ["Hi"] * 128, "max_tokens": 1}
    stop = send(server, "/v1/completions", body | {"stop": "x" * (10 << 20)})
    assert "`stop`" in refusal(stop, 400, "invalid_request")
    for field in (
        {"chat_template_kwargs": {"a": "x" * (10 << 20)}},
        {"guided_json": {"default": [0] * 60_000, "$ref": "#/nowhere"}},
    ):
        send(server, "/v1/completions", body | field)


def test_values_inside_a_string_of_arguments_are_counted(server):
    route, body = shapes.chat(Request(calls=[{}]))
    body["messages"][0]["tool_calls"][0]["function"]["arguments"] = f'{{"a":[{"0," * 6_000_000}0]}}'
    assert send(server, route, body).status_code != 200


@pytest.mark.parametrize("seed", range(3))
def test_random_grammars(server, seed):
    rng = random.Random(seed)
    requests = [rng.choice(PROTOCOLS)(shapes.random_grammar(rng)) for _ in range(12)]
    statuses = [response.status_code for response in send_together(server, requests)]
    assert 200 in statuses


@pytest.mark.parametrize("shape", shapes.CONVERSATIONS)
def test_wide_and_deep_conversations(server, shape):
    rng = random.Random(shape)

    def request(size, model):
        return shapes.CONVERSATIONS[shape](rng, size)._replace(model=model)

    small = [protocol(request(3, "qwen3")) for protocol in PROTOCOLS]
    assert [response.status_code for response in send_together(server, small)] == [200] * 3
    counted = [
        ("/tokenize", shapes.chat(request(rng.randrange(2000, 8000), "long"))[1]),
        ("/v1/messages/count_tokens", shapes.messages(request(rng.randrange(20_000), "long"))[1]),
    ]
    send_together(server, [*counted, rng.choice(PROTOCOLS)(request(100_000, "qwen3"))])


def test_stored_responses_stay_within_the_limit(server):
    # A response repeats its request's tools, and 120 KB of these take 4 MB once they are parsed.
    request = Request(tools=[{"default": [0] * 60_000}] * 4)
    route, body = shapes.responses(request)
    for _ in range(24):
        assert send(server, route, body | {"tool_choice": "none"}).status_code == 200


@pytest.mark.parametrize("cell", [",", "a,1\n"])
def test_a_question_file_of_millions_of_cells_is_refused(server, cell):
    text = "question,answer\n" + cell * ((12 << 20) // len(cell))
    file = {"name": "wide.csv", "base64": base64.b64encode(text.encode()).decode()}
    response = send(server, "/v1/trials", {"model": "qwen3", "kind": "accuracy", "file": file})
    assert "prefill_memory_exceeded" in response.text
