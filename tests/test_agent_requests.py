"""What agents send beyond the SDKs' plain round trip, and what they expect back."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support.agents import PNG, SCHEMA, block, events, image_block, result, tool, use
from support.chats import cached, encoded, endless, picture, text_of, user, words
from support.checkpoints import copy, editing
from support.parrot import parrot
from support.perch import Server, refusal, wait_for

LONG = "x" * 200
PATCH = "*** Begin Patch\n+a\n*** End Patch"
FUNCTION = {"type": "function", "name": "read", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
BIRDS = {"type": "namespace", "name": "mcp__birds", "tools": [FUNCTION | {"name": "count"}]}
CUSTOM = {"type": "custom", "name": "apply_patch", "format": {"type": "text"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
DAMAGED = base64.b64encode(encoded(picture())[:-400]).decode()
both_ways = pytest.mark.parametrize("streams", [False, True])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name in ("llama", "qwen3_vl", "qwen3_5"):
        copy(name, models)
    for name, text in {
        "counts": call("mcp__birds__count", path="a"),
        "patches": call("apply_patch", input=PATCH),
        "searches": call("tool_search", path="a"),
        "cut": "See: " + call("read", path=LONG)[:-30],
        "cut-early": "See: " + call("read", path="a")[:-20],
    }.items():
        parrot(models, text, name)
    with Server(tmp_path_factory.mktemp("home"), "--model-dir", models) as server:
        yield server


def post(server, route, model, **body):
    return server.http.post(f"/v1/{route}", json={"model": model, "temperature": 0} | body)


def messages(server, model, *content, **body):
    turns = [{"role": "user", "content": list(content) or "Hi"}]
    return post(server, "messages", model, **{"messages": turns, "max_tokens": 2} | body)


def respond(server, streams, model, **request):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    request = {"model": model, "input": "Go", "temperature": 0} | request
    if not streams:
        return client.responses.create(**request)
    seen = list(client.responses.create(**request, stream=True))
    done = [event.item for event in seen if event.type == "response.output_item.done"]
    assert done == seen[-1].response.output
    return seen[-1].response


def input_tokens(server, **request):
    return respond(server, False, "llama", max_output_tokens=1, **request).usage.input_tokens


@both_ways
def test_namespaces_free_form_tools_and_tool_search(server, streams):
    tools = [FUNCTION, BIRDS, CUSTOM, SEARCH, {"type": "web_search"}]
    (counted,), (patched,), (searched,) = (
        respond(server, streams, model, tools=tools).output
        for model in ("counts", "patches", "searches")
    )
    assert (counted.type, counted.namespace, counted.name) == (
        "function_call",
        "mcp__birds",
        "count",
    )
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (searched.type, searched.arguments) == ("tool_search_call", {"path": "a"})

    found = {"type": "tool_search_output", "call_id": searched.call_id, "tools": [BIRDS]}
    applied = {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Done"}
    history = [{"role": "user", "content": "Go"}, patched.to_dict(), applied]
    first = respond(server, streams, "counts", tools=[CUSTOM, SEARCH], input=history)
    history += [searched.to_dict(), found]
    second = respond(server, streams, "counts", tools=[CUSTOM, SEARCH], input=history)
    assert second.output[0].namespace == "mcp__birds"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_hosted_tool_is_left_out_unless_it_is_all_there_is(server):
    hosted = {"type": "web_search"}
    assert input_tokens(server, tools=[FUNCTION, hosted]) == input_tokens(server, tools=[FUNCTION])
    for body in ({"tools": [hosted]}, {"tools": [FUNCTION, hosted], "tool_choice": hosted}):
        response = post(server, "responses", "llama", input="Go", **body)
        assert "web_search" in refusal(response, 400, "invalid_request")
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    assert messages(server, "llama", tools=[tool(), hosted]).status_code == 200
    assert "tools[0].type" in refusal(
        messages(server, "llama", tools=[hosted]), 400, "invalid_request"
    )


def test_an_item_reference_stands_for_the_item(server):
    first = respond(server, False, "counts", tools=[BIRDS])
    (made,), ask = first.output, {"role": "user", "content": "Go"}
    output = {"type": "function_call_output", "call_id": made.call_id, "output": "3"}
    whole = input_tokens(server, input=[ask, made.to_dict(), output])
    for reference in ({"type": "item_reference", "id": made.id}, {"id": made.id}):
        assert input_tokens(server, input=[ask, reference, output]) == whole
    gone = [ask, {"type": "item_reference", "id": "fc_gone"}, output]
    assert "input[1]" in refusal(
        post(server, "responses", "llama", input=gone), 404, "response_not_found"
    )
    assert input_tokens(server, input=gone, tools=[BIRDS])


def test_a_deferred_tool_is_offered_once_it_is_referred_to(server):
    late = tool("late", defer_loading=True, description=words(80))
    flag = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}

    def count(tools, *turns):
        body = {"tools": tools, "messages": [{"role": "user", "content": "Hi"}, *turns]}
        return post(server, "messages/count_tokens", "llama", **body).json()["input_tokens"]

    reference = {"type": "tool_reference", "tool_name": "late"}
    turns = [
        {"role": "assistant", "content": [use(1)]},
        {"role": "user", "content": [result(1, reference)]},
    ]
    assert count([tool(), late]) == count([tool()])
    assert count([tool(), late], *turns) > count([tool()], *turns) + 80
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count([tool(), late, hosted]) > count([tool()]) + 80
    choice = {"tool_choice": {"type": "tool", "name": "late"}, "max_tokens": 200}
    forced = messages(server, "llama", tools=[tool(), late | {"input_schema": flag}], **choice)
    assert forced.json()["content"][0]["name"] == "late"


@pytest.mark.parametrize(
    ("model", "attachment", "code"),
    [
        ("qwen3_vl", PDF, "invalid_attachment"),
        ("llama", image_block(), "vision_unavailable"),
        ("qwen3_vl", image_block("bm90IGFuIGltYWdl"), "invalid_image"),
        ("qwen3_vl", image_block(DAMAGED), "invalid_image"),
        (
            "qwen3_vl",
            {"type": "image", "source": {"type": "url", "url": "/no.png"}},
            "invalid_image",
        ),
        ("qwen3_vl", {"type": "hologram"}, "invalid_request"),
    ],
)
def test_an_attachment_becomes_a_placeholder_only_beside_tools(server, model, attachment, code):
    refusal(messages(server, model, attachment), 400, code)
    good = [image_block()] * (model == "qwen3_vl")
    answer = messages(server, model, attachment, *good, block("Hi"), attachment, tools=[tool()])
    assert answer.json()["stats"]["attachments_omitted"] == 2, answer.text
    assert server.notices().count(f"{model} had 2 attachments") == 1


def test_placeholders_on_the_other_protocols(server):
    parts = [{"type": "file", "file": {}}, {"type": "input_audio"}, {"type": "video_url"}]
    for part in parts:
        refusal(server.ask("llama", [user(part)]), 400, "invalid_attachment")
    turn = [user(*parts, picture())]
    assert server.chat("llama", turn, tools=CHAT_TOOLS)["stats"]["attachments_omitted"] == 4
    assert server.prompt("llama", turn, tools=CHAT_TOOLS).count("was left out") == 3
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
    items = [user({"type": "input_file"}, image), {"type": "web_search_call"}, {"type": "novel"}]
    answer = respond(server, False, "llama", input=items, tools=[FUNCTION], max_output_tokens=1)
    assert answer.stats["attachments_omitted"] == 4


def test_search_results_and_text_documents_are_read(server):
    def count(*content):
        body = {"messages": [{"role": "user", "content": list(content)}]}
        return post(server, "messages/count_tokens", "llama", **body).json()["input_tokens"]

    found = {"type": "search_result", "title": "A", "source": "B", "content": [block("red sky")]}
    assert count(found) == count(block("Title: A\nSource: B\nred sky"))
    document = {"type": "document", "source": {"type": "content", "content": [block("red sky")]}}
    assert count(document) == count(block("red sky"))


@pytest.mark.parametrize(
    ("kind", "parameter"),
    [
        ("text_editor_20250728", "command"),
        ("memory_20250818", "command"),
        ("computer_20250124", "action"),
    ],
)
def test_client_run_tools_get_their_parameters(server, kind, parameter):
    own = {"type": kind, "name": "own", "display_width_px": 800, "display_height_px": 600}
    tools, choice = (
        [own, {"type": "bash_20250124", "name": "bash"}],
        {"type": "tool", "name": "own"},
    )
    body = {"tools": tools, "tool_choice": choice, "max_tokens": 400, "stream": True}
    # A bias towards quotes and braces keeps a random model's strings short.
    body["logit_bias"] = {str(server.encode("llama", mark)[0]): 30 for mark in '"}'}
    pieces = [
        event.get("delta", {}).get("partial_json", "")
        for event in events(messages(server, "llama", **body))
    ]
    assert parameter in json.loads("".join(pieces))


def test_a_full_context_arrives_as_each_agent_expects(server):
    long = words(5000)
    message = refusal(
        messages(server, "llama", block(long), stream=True), 400, "context_length_exceeded"
    )
    tokens, most = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+)", message).groups())
    counted = post(server, "messages/count_tokens", "llama", messages=[user(long)])
    assert (counted.json()["input_tokens"], most) == (tokens, 4095)
    failed = events(post(server, "responses", "llama", input=long, stream=True))[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    refusal(post(server, "responses", "llama", input=long), 400, "context_length_exceeded")

    server.patch("llama:short", max_context_window=40).raise_for_status()
    for limit, reason in [(2, "max_tokens"), (99, "model_context_window_exceeded")]:
        answer = messages(server, "llama:short", max_tokens=limit, **endless("llama"))
        assert answer.json()["stop_reason"] == reason


@both_ways
@pytest.mark.parametrize("model", ["cut", "cut-early"])
def test_a_call_that_is_cut_off_is_neither_finished_nor_text(server, model, streams):
    response = respond(server, streams, model, tools=[FUNCTION])
    assert (response.status, response.output_text) == ("incomplete", "See:")
    assert response.output[-1].status == "incomplete"
    answer = messages(server, model, tools=[tool()], max_tokens=1, stream=streams)
    if streams:
        seen = events(answer)
        assert [event["index"] for event in seen if event["type"] == "content_block_stop"] == [0]
        assert "tool_call" not in answer.text and seen[-2]["delta"]["stop_reason"] == "max_tokens"
    else:
        assert answer.json()["content"] == [block("See:")]


@both_ways
def test_max_tokens_of_zero_fills_the_cache_and_minus_one_is_no_limit(server, streams):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    request = {"model": "llama", "messages": [user(words(50, streams))], "max_tokens": 0}
    if streams:
        with client.messages.stream(**request) as stream:
            warmed = stream.get_final_message()
    else:
        warmed = client.messages.create(**request)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(**request).usage.input_tokens == 1
    assert text_of(server.chat("counts", max_tokens=-1))


def test_odd_names_loose_schemas_and_allowed_tools(server):
    loose = {
        "type": "object",
        "properties": {
            "on": {"type": "boolean", "not": {"const": 1}},
            "name": {"type": "string", "pattern": "^(?!-)(a)\\1", "format": "novel"},
            "rest": {"$ref": "#/nowhere"},
        },
        "required": ["on"],
    }
    tools = [*CHAT_TOOLS, {"function": {"name": "files:find-all", "parameters": loose}}]
    allowed = {"mode": "required", "tools": [{"function": {"name": "files:find-all"}}]}
    options = {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        "logit_bias": {str(server.encode("llama", "}")[0]): 30},
        "parallel_tool_calls": False,
        "max_tokens": 200,
    }
    answer = server.chat("llama", tools=tools, **options)
    (made,) = answer["choices"][0]["message"]["tool_calls"]
    assert made["function"]["name"] == "files:find-all"
    assert isinstance(json.loads(made["function"]["arguments"])["on"], bool)
    assert answer["usage"]["prompt_tokens"] == len(server.tokens("llama", "Hello", tools=tools))
    tools[1]["function"]["strict"] = True
    refusal(server.ask("llama", tools=tools, **options), 400, "invalid_request")


def test_the_system_prompt_setting_yields_to_the_request(server):
    server.patch("llama:brief", system_prompt="Be brief").raise_for_status()
    own = [{"role": "system", "content": "Be brief"}, user("Hi")]
    assert server.prompt("llama:brief", "Hi") == server.prompt("llama", own)
    own[0]["content"] = "Go on at length"
    assert server.prompt("llama:brief", own) == server.prompt("llama", own)


@pytest.mark.parametrize("model", ["qwen3_vl", "qwen3_5"])
def test_several_choices_share_one_prefill(server, model):
    asked = [user(picture(7), words(300, 7))]
    options = {"temperature": 1.5, "seed": 3} | endless(model)
    answer = server.chat(model, asked, n=10, **options)
    texts, usage = [choice["message"]["content"] for choice in answer["choices"]], answer["usage"]
    assert [choice["index"] for choice in answer["choices"]] == list(range(10))
    assert len(set(texts)) > 5 and usage["completion_tokens"] == 80 and cached(answer) < 8
    assert answer["stats"]["images_encoded"] == 1
    record = server.http.get("/v1/requests").json()[0]
    assert record["prompt_tokens"] - record["cached_tokens"] < usage["prompt_tokens"] + 10 * 8

    chunks = list(
        server.stream(model, asked, n=3, stream_options={"include_usage": True}, **options)
    )
    streamed = [""] * 3
    for (choice,) in (chunk["choices"] for chunk in chunks[:-1]):
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert streamed == texts[:3] and chunks[-1]["usage"]["completion_tokens"] == 24


def test_choices_of_several_prompts_and_their_limits(server):
    answer = post(server, "completions", "llama", prompt=["sky", "red"], n=2, echo=True).json()
    assert [choice["text"][:3] for choice in answer["choices"]] == ["sky", "sky", "red", "red"]
    for count in (0, 129):
        assert "`n`" in refusal(server.ask("llama", n=count), 400, "invalid_request")
    assert "`n`" in refusal(messages(server, "llama", n=2), 400, "invalid_request")


def test_a_stream_sends_real_events_while_it_is_queued(serve, models):
    with editing(copy("llama", models) / "config.json") as config:
        config["max_position_embeddings"] = 1 << 20
    server = serve("--max-concurrent-requests", "1", models=models)
    running = server.stream("llama", max_tokens=-1, **endless("llama"))
    next(running)

    def waits(route, count, **body):
        body |= {"model": "llama", "stream": True}
        with server.http.stream("POST", f"/v1/{route}", json=body) as response:
            data = (line for line in response.iter_lines() if line.startswith("data: "))
            return [json.loads(next(data)[6:]) for _ in range(count)][-1]

    with ThreadPoolExecutor() as pool:
        response = pool.submit(waits, "responses", 3, input="Hi")
        message = pool.submit(waits, "messages", 2, messages=[user("Hi")])
        chunk = pool.submit(waits, "chat/completions", 2, messages=[user("Hi")])
    assert response.result()["type"] == "response.in_progress"
    assert message.result()["type"] == "ping"
    assert chunk.result()["choices"][0]["delta"] == {}
    wait_for(lambda: server.status()["waiting"] == 0)
    running.close()
