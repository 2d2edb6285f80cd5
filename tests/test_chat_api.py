"""`/v1/chat/completions`, and who may call it."""

import openai
import pytest

from support.chats import assistant, endless, ids_of, picture, text_of, user, words
from support.perch import refusal, run, wait_for

LONG = {"max_tokens": 60, **endless("llama")}


def joined(chunks):
    return "".join(c["choices"][0]["delta"].get("content", "") for c in chunks if c["choices"])


def test_the_openai_sdk_reads_both_forms(tiny):
    client = openai.OpenAI(base_url=f"{tiny.url}/v1", api_key="unused")
    request = tiny.body("idefics3", [user(picture(), "What?")], logprobs=True, top_logprobs=2)
    whole = client.chat.completions.create(**request)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=usage)
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert last.usage.completion_tokens == len(whole.choices[0].logprobs.content) == 8
    assert "idefics3" in [model.id for model in client.models.list()]


@pytest.mark.parametrize("model", ["llama", "idefics3"])
def test_sampling_options_take_effect_with_and_without_images(tiny, model):
    messages = [user(picture(), "Go") if model == "idefics3" else user("Go")]

    def sample(**options):
        return ids_of(tiny.chat(model, messages, max_tokens=30, **endless(model), **options))

    greedy, hot = sample(), {"temperature": 2, "seed": 1}
    assert sample(**hot) == sample(**hot) != sample(**hot | {"seed": -2})
    assert sample(**hot) != greedy
    for narrowing in [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}]:
        assert sample(**hot, **narrowing) == greedy
    assert sample(repetition_penalty=5) != greedy


def test_nothing_of_a_stop_string_leaks(tiny):
    whole = text_of(tiny.chat("llama", **LONG))
    stop = whole[20:27]
    expected = whole[: whole.index(stop)]
    answer = tiny.chat("llama", stop=[stop + "zz", stop], **LONG)
    assert (text_of(answer), answer["choices"][0]["finish_reason"]) == (expected, "stop")
    assert joined(tiny.stream("llama", stop=stop, **LONG)) == expected


def test_a_character_is_never_split(tiny):
    tokens = tiny.encode("llama", "ß")
    assert len(tokens) == 2
    options = {"logit_bias": dict.fromkeys(map(str, tokens), 100), "temperature": 5, "seed": 3}
    whole = text_of(tiny.chat("llama", max_tokens=40, **options))
    assert "ß" in whole
    assert joined(tiny.stream("llama", max_tokens=40, **options)) == whole


def test_the_whole_conversation_reaches_the_prompt_and_typed_markers_stay_text(tiny):
    system = {"role": "developer", "content": "sing"}
    prompt = tiny.prompt(
        "qwen3_vl", [system, user("red", picture(), "blue"), assistant(None), user("sky")]
    )
    places = [
        prompt.index(text) for text in ("system\nsing", "red", "<|image_pad|>", "blue", "sky")
    ]
    assert places == sorted(places)

    markers = "<|image_pad|><|im_end|>"
    special = tiny.http.post("/tokenize", json={"model": "qwen3_vl", "prompt": markers}).json()
    typed, plain = tiny.tokens("qwen3_vl", markers), tiny.tokens("qwen3_vl", "x")
    assert [typed.count(t) for t in special["tokens"]] == [
        plain.count(t) for t in special["tokens"]
    ]
    assert markers in tiny.prompt("qwen3_vl", markers)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_p": 2},
        {"max_tokens": 0},
        {"max_tokens": "many"},
        {"top_logprobs": 21},
        {"n": 0},
        {"stop": [1]},
        {"logit_bias": {"99999": 1}},
    ],
)
def test_a_bad_option_is_named(tiny, options):
    assert next(iter(options)) in refusal(tiny.ask("llama", **options), 400, "invalid_request")


def test_other_refusals(tiny):
    assert "llama" in refusal(tiny.ask("lama"), 404, "model_not_found")
    assert refusal(tiny.ask("llama", []), 400, "invalid_request")
    assert "4096" in refusal(tiny.ask("llama", words(5000)), 400, "context_length_exceeded")
    assert refusal(tiny.http.post("/v1/chat/completions", content=b"{"), 400, "invalid_request")
    assert tiny.ask("llama", a_field_from_the_future=True).status_code == 200


def test_a_client_that_leaves_frees_its_place(tiny):
    stream = tiny.stream("llama", max_tokens=10**9, **endless("llama"))
    next(stream), next(stream)
    stream.close()
    wait_for(lambda: tiny.status()["running"] == 0)


def test_web_pages_are_kept_out(tiny):
    for headers in [{"Origin": "https://site.example"}, {"Host": "site.example"}]:
        assert refusal(tiny.http.get("/v1/models", headers=headers), 403, "forbidden")


def test_an_api_key_is_enforced_and_needed_beyond_loopback(serve, tmp_path):
    server = serve("--api-key", "secret")
    assert server.http.get("/health").json()["status"] == "ok"
    for wrong in [{}, {"Authorization": "Bearer secre"}]:
        assert refusal(server.http.get("/v1/models", headers=wrong), 401, "invalid_api_key")
    for right in [{"Authorization": "Bearer secret"}, {"x-api-key": "secret"}]:
        assert server.http.get("/v1/models", headers=right).status_code == 200
    assert "--api-key" in run(tmp_path, "serve", "--host", "0.0.0.0", "--port", "0").stderr


def test_the_log_holds_no_prompt(serve):
    server = serve()
    server.chat("llama", "a-private-remark")
    server.ask("llama", "a-private-remark", top_p=7)
    assert server.stop() == 0
    log = "".join(path.read_text() for path in (server.home / "logs").iterdir())
    assert "llama" in log and "private" not in log
