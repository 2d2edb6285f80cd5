"""The official SDKs against the real server, through a tool round trip with an image result."""

import base64
import json

import anthropic
import openai
import pytest

from support.chats import cached, encoded, endless, image_part, picture, user, words
from support.checkpoints import copy
from support.perch import refusal

MODEL = "qwen3_vl"
SCHEMA = {
    "type": "object",
    "properties": {"screen": {"enum": ["left", "right"]}, "zoom": {"type": "boolean"}},
    "required": ["screen", "zoom"],
}
FUNCTION = {"name": "capture", "description": "Takes a screenshot", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
IMAGE = image_part(picture())
GREEDY = {"extra_body": {"temperature": 0}}
both_ways = pytest.mark.parametrize("streams", [False, True])


def clients(server):
    return (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0),
        anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0),
    )


def assert_fits(arguments):
    assert arguments["screen"] in ("left", "right") and isinstance(arguments["zoom"], bool)


def images_encoded(server):
    return server.http.get("/v1/cache").json()["images_encoded"]


def chat(client, streams, **request):
    if not streams:
        return client.chat.completions.create(**request, **GREEDY)
    with client.chat.completions.stream(
        **request, **GREEDY, stream_options={"include_usage": True}
    ) as stream:
        return stream.until_done().current_completion_snapshot


def respond(client, streams, **request):
    if not streams:
        return client.responses.create(**request, **GREEDY)
    with client.responses.stream(**request, **GREEDY) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:3]] == [
        "response.created",
        "response.in_progress",
        "response.output_item.added",
    ]
    return events[-1].response


def message(client, streams, **request):
    if not streams:
        return client.messages.create(**request, **GREEDY)
    with client.messages.stream(**request, **GREEDY) as stream:
        return stream.get_final_message()


@both_ways
def test_chat_completions(serve, streams):
    (client, _), messages = clients(server := serve()), [user("Look")]
    shared = {"model": MODEL, "tools": TOOLS, "messages": messages}
    first = chat(client, streams, **shared, tool_choice="required", parallel_tool_calls=False)
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "capture")
    assert_fits(json.loads(call.function.arguments))

    messages.append({"role": "assistant", "content": None, "tool_calls": [call.model_dump()]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": [IMAGE]})
    second = chat(client, streams, **shared, max_tokens=5)
    assert second.choices[0].message.content and images_encoded(server) == 1
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@both_ways
def test_responses(serve, streams):
    client, _ = clients(server := serve())
    shared = {
        "model": MODEL,
        "tools": [{"type": "function", **FUNCTION}],
        "instructions": "Be brief",
    }
    first = respond(
        client, streams, **shared, input="Look", tool_choice={"type": "function", "name": "capture"}
    )
    (call,) = first.output
    assert (first.status, call.type, call.name) == ("completed", "function_call", "capture")
    assert_fits(json.loads(call.arguments))

    output = [{"type": "input_image", "image_url": IMAGE["image_url"]["url"]}]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    shared["max_output_tokens"] = 5
    second = respond(client, streams, **shared, previous_response_id=first.id, input=[result])
    assert second.output_text and images_encoded(server) == 1
    assert second.incomplete_details.reason == "max_output_tokens"
    whole = [{"role": "user", "content": "Look"}, call.model_dump(), result]
    stateless = respond(client, streams, **shared, input=whole, store=False)
    assert stateless.output_text == second.output_text
    assert stateless.usage.input_tokens_details.cached_tokens == second.usage.input_tokens - 1
    assert client.responses.retrieve(second.id).output_text == second.output_text
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model=MODEL, input="And?", previous_response_id=stateless.id)


@both_ways
def test_messages(serve, streams):
    (_, client), messages = clients(server := serve()), [{"role": "user", "content": "Look"}]
    shared = {
        "model": MODEL,
        "tools": [{"name": "capture", "input_schema": SCHEMA}],
        "messages": messages,
    }
    first = message(
        client, streams, **shared, max_tokens=300, tool_choice={"type": "tool", "name": "capture"}
    )
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "capture")
    assert_fits(call.input)

    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(encoded(picture())).decode(),
    }
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "image", "source": source}],
    }
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = message(client, streams, **shared, max_tokens=9)
    assert second.stop_reason == "max_tokens" and images_encoded(server) == 1
    counted = client.messages.count_tokens(**shared).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens

    stop = second.content[0].text[-2:]
    stopped = message(client, streams, **shared, max_tokens=9, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    with pytest.raises(anthropic.NotFoundError) as raised:
        message(client, streams, **shared | {"model": "gone"}, max_tokens=1)
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == "not_found_error"


@both_ways
def test_completions(tiny, streams):
    client, _ = clients(tiny)
    expected = tiny.chat("llama", "Go")["choices"][0]["message"]["content"]
    request = {
        "model": "llama",
        "prompt": tiny.tokens("llama", "Go"),
        "max_tokens": 8,
        "logprobs": 2,
    }
    answer = client.completions.create(**request, **GREEDY, stream=streams)
    choices = [chunk.choices[0] for chunk in (answer if streams else [answer])]
    assert "".join(choice.text for choice in choices) == expected
    assert sum(len(choice.logprobs.tokens) for choice in choices if choice.logprobs) == 8
    assert choices[-1].finish_reason == "length"
    several = client.completions.create(model="llama", prompt=["sky", "red"], echo=True)
    assert [choice.text[:3] for choice in several.choices] == ["sky", "red"]


THINKING = """
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"""


@both_ways
def test_reasoning_is_split_off_and_comes_before_a_grammar(serve, models, streams):
    (copy("qwen3", models) / "chat_template.jinja").write_text(THINKING)
    open_ai, claude = clients(serve(models=models))
    shared = {"model": "qwen3", "messages": [{"role": "user", "content": "Why?"}]}
    thought = chat(open_ai, streams, **shared, max_tokens=6).choices[0].message
    assert thought.reasoning_content and not thought.content
    plain = (
        chat(open_ai, streams, **shared, max_tokens=6, reasoning_effort="none").choices[0].message
    )
    assert plain.content and not hasattr(plain, "reasoning_content")
    (item,) = respond(open_ai, streams, model="qwen3", input="Why?", max_output_tokens=6).output
    assert (item.type, item.content[0].text) == ("reasoning", thought.reasoning_content)

    thinking = {"type": "enabled", "budget_tokens": 6}
    output = {"format": {"type": "json_schema", "schema": SCHEMA | {"additionalProperties": False}}}
    first, second = message(
        claude, streams, **shared, max_tokens=99, thinking=thinking, output_config=output
    ).content
    assert first.thinking.startswith(thought.reasoning_content.strip())
    assert_fits(json.loads(second.text))
    assert [block.type for block in message(claude, streams, **shared, max_tokens=6).content] == [
        "text"
    ]


ROUND_TRIP = [
    user("Look"),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "a", "function": {"name": "capture", "arguments": '{"screen": "upper"}'}}
        ]
        * 2,
    },
    {"role": "tool", "tool_call_id": "a", "content": "all quiet"},
    {"role": "tool", "tool_call_id": "a", "content": [IMAGE]},
]


def test_tools_never_vanish_and_an_llm_gets_a_placeholder(tiny):
    prompt = tiny.prompt("llama", ROUND_TRIP, tools=TOOLS)
    assert all(
        text in prompt for text in ("Takes a screenshot", "upper", "all quiet", "cannot see")
    )
    assert "base64" not in prompt
    assert "Takes a screenshot" not in tiny.prompt(
        "llama", ROUND_TRIP, tools=TOOLS, tool_choice="none"
    )


@pytest.mark.parametrize(
    ("family", "template", "call"),
    [
        ("qwen3", "Qwen3", '"arguments": {"screen": "upper"}'),
        ("qwen3_vl", "Qwen3-VL", '"arguments": {"screen": "upper"}'),
        ("qwen3_5", "Qwen3.6", "<parameter=screen>"),
        ("gemma4", "Gemma-4-31B-it", "<|tool_call>call:capture"),
        ("glm5_next", "GLM-5.2", "<tool_call>capture<arg_key>screen</arg_key>"),
        ("qwen4_exp", "Qwen3.8-27B", "<parameter=screen>"),
        ("mistral3", "Mistral-Small-3.2", "[TOOL_CALLS]capture[CALL_ID]"),
        ("mistral3", "Ministral-3-Reasoning", "[TOOL_CALLS]capture[ARGS]"),
        ("lfm2_vl", "LFM2.5", "[capture(screen='upper'), capture("),
        ("lfm2_vl", "LFM2", '[capture(screen="upper"), capture('),
        ("llama", "Llama-3.2", '"parameters": {"screen": "upper"}'),
    ],
)
def test_published_templates_carry_tools_in_their_own_format(
    serve, models, corpus, family, template, call
):
    source = (corpus / f"chat-templates/{template}.jinja").read_text()
    (copy(family, models) / "chat_template.jinja").write_text(source)
    server, options = serve(models=models), {"tools": TOOLS, "enable_thinking": False}
    if template == "LFM2":  # A text model's template, with no place for an image.
        server.patch(family, model_type_override="llm")
    assert all(text in server.prompt(family, ROUND_TRIP, **options) for text in (call, "all quiet"))
    sees = server.models()[family]["kind"] == "vlm"
    assert server.chat(family, ROUND_TRIP, **options)["stats"]["images_encoded"] == sees
    forced = server.chat(family, "Look", **options, tool_choice="required", max_tokens=900)
    for made in forced["choices"][0]["message"]["tool_calls"]:
        assert_fits(json.loads(made["function"]["arguments"]))

    late = [user("Hi"), {"role": "assistant", "content": "Yes"}, user("So")]
    before = server.prompt(family, late).split("So")[0].rsplit("Yes", 1)[0]
    after = server.prompt(family, [*late, {"role": "developer", "content": "Whisper"}])
    assert after.startswith(before) and "Whisper" in after


def test_a_billing_header_does_not_defeat_the_cache(serve):
    server = serve()
    for number in range(2):
        system = {
            "role": "system",
            "content": f"x-anthropic-billing-header: cch={number}\n{words(60)}",
        }
        answer = server.chat("llama", [system, user("Hi")])
    assert cached(answer) == answer["usage"]["prompt_tokens"] - 1


def test_unknown_names_can_go_to_the_default_model(serve):
    server = serve("--fallback-to-default")
    assert refusal(server.ask("claude-something"), 404, "model_not_found")
    server.patch("llama", is_default=True)
    assert server.chat("claude-something")["model"] == "llama"


def test_a_prefilled_reply_is_continued(tiny):
    begun = [user("Hi"), {"role": "assistant", "content": "The sky"}]
    prompt = tiny.prompt("llama", begun, continue_final_message=True, **endless("llama"))
    assert prompt == tiny.prompt("llama", begun[:1]) + "The sky"
