"""Ollama's API, through its official client."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import ollama
import pytest
from PIL import Image

from support.chats import encoded, picture, steps_of, text_of, user, words
from support.checkpoints import copy
from support.hub import Hub
from support.parrot import parrot
from support.perch import Server, refusal, wait_for
from support.places import FIXTURES, TINY

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"num_predict": 8, "temperature": 0}
LOGPROBS = {"logprobs": True, "top_logprobs": 5}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "%s"}}</tool_call>'
# It writes each field that a real template may read, so that any change to one changes the reply.
TEMPLATE = """{{ tools | tojson }} {{ enable_thinking }} {{ reasoning_effort }}
{% for m in messages %}{{ m.role }} {{ m.name }} {{ m.tool_call_id }}
<think>{{ m.reasoning_content }}</think>{{ m.content }}
{% for call in m.tool_calls or [] %}{{ call.id }}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|eot_id|>{% endfor %}"""


def connect(server, **options):
    return ollama.Client(server.url, trust_env=False, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name in ("llama", "llama-4bit", "idefics3"):
        copy(name, models)
    parrot(models, "a" * 250, "droner", times=1000)
    for name in ("xlmr-embedder", "xlmr-reranker"):
        shutil.copytree(FIXTURES / "retrieval" / name, models / name)
    for folder in [
        copy("llama", models, "scribe"),
        parrot(models, "<think>Hm.</think>Looking." + CALL % "Oslo" + CALL % "Rome", "caller"),
        parrot(models, (CALL % ("Oslo" * 50))[:-20], "stammerer"),
    ]:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(tmp_path_factory.mktemp("home"), "--model-dir", models) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def assert_same(reply, completion):
    """The same prompt and sampling as a chat completion's."""
    assert reply.prompt_eval_count == completion["usage"]["prompt_tokens"]
    assert reply.eval_count == completion["usage"]["completion_tokens"] > 0
    for ours, theirs in zip(reply.logprobs, steps_of(completion), strict=True):
        assert (ours.token, len(ours.top_logprobs)) == (theirs["token"], 5)
        assert ours.logprob == pytest.approx(theirs["logprob"], abs=1e-4)


def error_of(call, *arguments, **options):
    with pytest.raises(ollama.ResponseError) as caught:
        list(call(*arguments, **options))
    assert isinstance(caught.value.error, str)
    return caught.value.status_code, caught.value.error


def test_clients_find_the_server(server):
    assert server.http.head("/").status_code == 200
    assert server.http.get("/").text == "Ollama is running"
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 12, 11)


def test_chat_whole_and_streamed(server, client):
    completion = server.chat("llama")
    reply = client.chat("llama:latest", HELLO, options=SHORT, **LOGPROBS)
    assert_same(reply, completion)
    assert (reply.model, reply.done, reply.done_reason) == ("llama:latest", True, "length")
    assert reply.message.content == text_of(completion)
    assert reply.total_duration > reply.prompt_eval_duration + reply.eval_duration > 1000
    assert datetime.fromisoformat(reply.created_at).tzinfo

    *pieces, last = client.chat("llama", HELLO, options=SHORT, stream=True, **LOGPROBS)
    assert "".join(piece.message.content for piece in pieces) == reply.message.content
    assert sum(len(piece.logprobs or []) for piece in pieces) == last.eval_count == 8
    assert last.done and not any(piece.done for piece in pieces)

    body = {"model": "llama", "messages": HELLO, "options": SHORT}
    response = server.http.post("/api/chat", json=body)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["done"]


def test_generate_with_a_system_prompt_and_raw(server, client):
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    reply = client.generate("llama", "Hello", system="Be brief", options=SHORT, **LOGPROBS)
    assert_same(reply, server.chat("llama", messages))
    pieces = client.generate("llama", "Hello", system="Be brief", options=SHORT, stream=True)
    assert "".join(piece.response for piece in pieces) == reply.response
    completion = server.http.post("/v1/completions", json=server.body("llama", [], prompt="Hello"))
    raw = client.generate("llama", "Hello", raw=True, options=SHORT)
    assert raw.response == completion.json()["choices"][0]["text"]


def test_a_last_assistant_message_is_continued(server, client):
    messages = [*HELLO, {"role": "assistant", "content": "A bird"}]
    reply = client.chat("llama", messages, options=SHORT, **LOGPROBS)
    assert_same(reply, server.chat("llama", messages, continue_final_message=True))


def test_options_reach_the_sampler(server, client):
    shared = {"temperature": 1.5, "seed": 7, "top_k": 30, "top_p": 0.9, "min_p": 0.01}
    shared |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}
    unasked = {"mirostat": 0, "tfs_z": 1, "repeat_last_n": 64, "num_gpu": 1, "top_k": 30.0}
    options = SHORT | shared | unasked | {"repeat_penalty": 1.8}
    reply = client.chat("llama", HELLO, options=options, **LOGPROBS)
    assert_same(reply, server.chat("llama", repetition_penalty=1.8, **shared))

    text = client.chat("llama", HELLO, options=SHORT).message.content
    stopped = client.chat("llama", HELLO, options=SHORT | {"stop": [text[-1]]})
    assert (stopped.message.content, stopped.done_reason) == (text.split(text[-1])[0], "stop")


@pytest.mark.parametrize("unlimited", [-1, -2])
def test_a_reply_with_no_limit_fills_num_ctx(client, unlimited):
    reply = client.generate(
        "caller", "Hi", raw=True, options={"num_predict": unlimited, "num_ctx": 9}
    )
    assert (reply.prompt_eval_count + reply.eval_count, reply.done_reason) == (9, "length")


def test_images(server, client):
    pictures = [picture(1), picture(2)]
    completion = server.chat("idefics3", [user(*pictures, "Hello")])
    images, options = [encoded(each) for each in pictures], {"options": SHORT} | LOGPROBS
    assert_same(client.chat("idefics3", [HELLO[0] | {"images": images}], **options), completion)
    assert_same(client.generate("idefics3", "Hello", images=images, **options), completion)
    assert client.generate("idefics3", images=images, **options).eval_count > 0
    assert "cannot see" in error_of(client.generate, "llama", "Hello", images=images)[1]
    assert "images[1]" in error_of(client.generate, "idefics3", "Hi", images=[images[0], b"no"])[1]


def test_a_large_image_finds_its_model_by_any_name(client):
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), dtype=np.uint8)
    images = [encoded(Image.fromarray(noise), "BMP")]
    assert client.generate("idefics3:latest", "Hello", images=images, options=SHORT).done


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls(client, stream):
    def messages(model):
        reply = client.chat(model, HELLO, tools=TOOLS, think=True, stream=stream)
        return [piece.message for piece in (reply if stream else [reply])]

    said = messages("caller")
    assert "".join(message.thinking or "" for message in said) == "Hm."
    assert "".join(message.content for message in said) == "Looking."
    calls = [call.function for message in said for call in message.tool_calls or []]
    assert [(call.name, call.arguments) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Rome"}),
    ]
    assert not any(message.tool_calls for message in messages("stammerer"))


@pytest.mark.parametrize(
    ("think", "switch"), [(False, {"enable_thinking": False}), ("low", {"reasoning_effort": "low"})]
)
def test_a_tool_loop_is_replayed(server, client, think, switch):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    ours = [
        {"role": "assistant", "thinking": "Hm.", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "Rain", "tool_name": "weather"},
    ]
    calls = [{"id": "call_1_0", "function": function}]
    theirs = [
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Rain", "name": "weather", "tool_call_id": "call_1_0"},
    ]
    reply = client.chat("scribe", HELLO + ours, tools=TOOLS, think=think, options=SHORT, **LOGPROBS)
    assert_same(reply, server.chat("scribe", HELLO + theirs, tools=TOOLS, **switch))


def test_format(client):
    schema = {"properties": {"bird": {"enum": ["wren", "owl"]}}, "required": ["bird"]}
    schema |= {"type": "object", "additionalProperties": False}
    reply = client.chat("llama", HELLO, format=schema)
    assert json.loads(reply.message.content)["bird"] in ("wren", "owl")
    assert client.generate("llama", "Hi", format="json", options=SHORT).response.startswith("{")


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat", {"messages": [{"role": "king"}]}, "messages[0].role"),
        ("chat", {"messages": [{"role": "user", "content": [1]}]}, "messages[0].content"),
        ("chat", {"images": ["AAAA"]}, "images"),
        ("chat", {"tools": [{"type": "function"}]}, "tools[0].function"),
        ("chat", {"format": "yaml"}, "format"),
        ("chat", {"think": 3}, "think"),
        ("chat", {"keep_alive": "soon"}, "keep_alive"),
        ("chat", {"options": {"mirostat": 2}}, "options.mirostat"),
        ("chat", {"options": {"repeat_last_n": 8}}, "options.repeat_last_n"),
        ("chat", {"options": {"repeat_penalty": -1}}, "options.repeat_penalty"),
        ("chat", {"options": {"num_predict": -3}}, "options.num_predict"),
        ("chat", {"options": {"num_ctx": 1}}, "options.num_ctx"),
        ("generate", {"suffix": "end"}, "suffix"),
        ("generate", {"template": "{{ .Prompt }}"}, "template"),
        ("generate", {"context": [1]}, "context"),
        ("generate", {"raw": True, "images": ["AAAA"]}, "images"),
        ("embed", {"input": [[1]]}, "input"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, route, fields, named):
    body = {"model": "llama", "messages": HELLO, "prompt": "Hello"} | fields
    response = server.http.post(f"/api/{route}", json=body)
    assert response.status_code == 400 and f"`{named}`" in response.json()["error"]


def test_every_layer_uses_the_envelope(server, client, shared_server):
    status, message = error_of(client.chat, "lama", HELLO, stream=True)
    assert status == 404 and "llama" in message
    assert "JSON" in server.http.post("/api/chat", content="{").json()["error"]
    assert "/api/push" in error_of(client.push, "llama")[1]
    locked = shared_server("--api-key", "k")
    assert locked.http.head("/").status_code == 200
    assert error_of(connect(locked).list)[0] == 401
    assert connect(locked, headers={"Authorization": "Bearer k"}).list().models


def test_a_failure_in_mid_stream_is_the_last_line(client):
    too_long_to_follow = {"type": "string", "minLength": 90000, "maxLength": 100000}
    stream = client.generate("droner", "Hello", format=too_long_to_follow, stream=True)
    assert next(stream).response
    assert "cannot be enforced" in error_of(lambda: stream)[1]


def test_embeddings(server, client):
    body = {"model": "xlmr-embedder", "input": ["wren", "owl"]}
    expected = [
        each["embedding"] for each in server.http.post("/v1/embeddings", json=body).json()["data"]
    ]
    vectors = client.embed("xlmr-embedder:latest", ["wren", "owl"]).embeddings
    assert np.allclose(vectors, expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-5)
    assert np.allclose(client.embeddings("xlmr-embedder", "owl").embedding, expected[1], atol=1e-4)
    assert len(client.embed("xlmr-embedder", "owl", dimensions=8).embeddings[0]) == 8

    long = {"model": "xlmr-embedder", "input": words(900)}
    assert client.embed(**long).prompt_eval_count == 510
    assert client.embed(**long, options={"num_ctx": 20}, keep_alive=0).prompt_eval_count == 20
    assert server.state("xlmr-embedder") == "unloaded"
    assert "truncate" in error_of(client.embed, **long, truncate=False)[1]
    assert client.embed("xlmr-embedder", []).embeddings == []
    assert server.state("xlmr-embedder") == "loaded"


def test_tags_and_show(server, client):
    listed = {model.model: model for model in client.list().models}
    assert "xlmr-reranker:latest" not in listed
    whole, packed = listed["llama:latest"], listed["llama-4bit:latest"]
    assert whole.size == server.models()["llama"]["size_bytes"] and whole.digest != packed.digest
    assert [each.details.quantization_level for each in (whole, packed)] == ["BF16", "4-bit"]
    assert whole.details.parameter_size == packed.details.parameter_size == "121K"

    shown = client.show("llama:latest")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert shown.template == (TINY / "llama/chat_template.jinja").read_text()
    for model, capabilities in [
        ("llama", ["completion", "tools"]),
        ("idefics3", ["completion", "vision", "tools"]),
        ("scribe", ["completion", "tools", "thinking"]),
        ("xlmr-embedder", ["embedding"]),
    ]:
        assert client.show(model).capabilities == capabilities
    assert error_of(client.show, "nobody")[0] == 404


def test_latest_is_the_model_unless_it_is_a_profile(serve):
    server = serve()
    client = connect(server)
    server.patch("llama", max_tokens=3, model_alias="bird")
    assert server.chat("bird:latest")["model"] == "llama"
    assert server.unload("llama:latest").json()["state"] == "unloaded"
    refusal(server.http.delete("/v1/models/llama:latest"), 404, "model_not_found")
    assert {"llama:latest", "bird:latest"} <= {model.model for model in client.list().models}

    server.patch("llama:latest", max_tokens=2, max_context_window=99).raise_for_status()
    assert [client.chat(name, HELLO).eval_count for name in ("llama", "llama:latest")] == [3, 2]
    assert client.show("llama:latest").modelinfo["llama.context_length"] == 99
    names = [model.model for model in client.list().models]
    assert names.count("llama") == names.count("llama:latest") == 1


def test_keep_alive(serve):
    server = serve()
    client = connect(server)

    def time_left():
        (model,) = client.ps().models
        assert (model.model, model.context_length) == ("llama:latest", 4096)
        return model.expires_at - datetime.now(UTC)

    assert client.generate("llama").done_reason == "load"
    assert time_left() > timedelta(days=9999)
    server.patch("llama", ttl_seconds=36000)
    stored = (server.home / "settings.json").read_text()
    for keep_alive, hours in [(None, 10), ("1h60m", 2), (None, 2), (3 * 3600, 3)]:
        client.chat("llama", HELLO, options=SHORT, keep_alive=keep_alive)
        assert round(time_left() / timedelta(hours=1)) == hours
    assert client.chat("llama", keep_alive="-1m").done_reason == "load"
    assert time_left() > timedelta(days=9999)
    assert client.chat("llama", keep_alive=0).done_reason == "unload"
    assert not client.ps().models

    *_, last = client.chat("llama", HELLO, options=SHORT, keep_alive=0, stream=True)
    assert last.eval_count == 8 and not client.ps().models
    client.generate("llama", keep_alive="200ms")
    wait_for(lambda: not client.ps().models)
    client.generate("llama")
    assert round(time_left() / timedelta(hours=1)) == 10
    assert (server.home / "settings.json").read_text() == stored

    server.patch("llama", is_pinned=True)
    client.chat("llama", HELLO, options=SHORT, keep_alive=0)
    assert time_left() > timedelta(days=9999)


def test_pull(serve):
    with Hub(TINY / "llama") as hub:
        server = serve(models=None, env=hub.env)
        client = connect(server)
        hub.flowing.clear()
        abandoned = client.pull("hf.co/org/bird", stream=True)
        assert next(line for line in abandoned if line.total).completed is not None
        abandoned.close()
        wait_for(lambda: server.http.get("/v1/requests").json())
        assert not client.list().models

        lines = []
        for line in client.pull("hf.co/org/bird:latest", stream=True):
            lines.append(line)
            if line.total:
                hub.flowing.set()
        assert (lines[0].status, lines[-1].status) == ("pulling manifest", "success")
        assert lines[1].completed < lines[-2].completed == lines[-2].total
        assert client.chat("hf.co/org/bird:latest", HELLO, options=SHORT).eval_count == 8

        hub.requests.clear()
        assert client.pull("org--bird:latest").status == "success"
        assert "Ollama's library" in error_of(client.pull, "llama3.2:3b")[1]
        assert "GGUF" in error_of(client.pull, "hf.co/org/other:Q4_K_M")[1]
        assert not hub.requests
        assert "not found" in error_of(client.pull, "org/missing", stream=True)[1]
        wait_for(lambda: "download_failed" in server.log())
