"""Whatever finishes under a grammar obeys it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from support.chats import picture, text_of, user, words
from support.perch import refusal
from support.places import TINY

WORD = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {
        "type": "array",
        "items": {"type": "integer", "minimum": -40, "maximum": 900},
        "minItems": 1,
        "maxItems": 4,
    },
    {
        "type": "object",
        "properties": {
            "name": WORD,
            "kind": {"enum": ["wren", "鳥", None]},
            "seen": {"type": "boolean"},
        },
        "required": ["name", "kind"],
        "additionalProperties": False,
    },
    {
        "$defs": {"word": WORD},
        "anyOf": [{"$ref": "#/$defs/word"}, {"type": "number", "minimum": 0, "maximum": 1}],
    },
    {"type": "string", "pattern": "^[a-f]{3}-[0-9]{2}$"},
]


def as_schema(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize("model", ["llama", "qwen3_vl"])
def test_two_hundred_generations_validate(tiny, model):
    rows = json.loads((TINY / "qwen3_vl/config.json").read_text())["text_config"]["vocab_size"]
    assert refusal(tiny.ask("qwen3_vl", logit_bias={rows - 1: 1}), 400, "invalid_request"), (
        "not padded"
    )

    def generate(seed):
        schema, images = SCHEMAS[seed % len(SCHEMAS)], [picture(seed % 3)] * (model == "qwen3_vl")
        options = {"temperature": 1.3, "seed": seed, "max_tokens": 120, **as_schema(schema)}
        return schema, tiny.chat(model, [user(*images, words(3, seed))], **options)

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(generate, range(240)))
    finished = [pair for pair in answers if pair[1]["choices"][0]["finish_reason"] == "stop"]
    assert len(finished) >= 200 and max(answer["stats"]["max_batch"] for _, answer in finished) > 1
    for schema, answer in finished:
        jsonschema.validate(json.loads(text_of(answer)), schema)


def test_regex_choice_and_json_object(tiny):
    pattern = r"^\d{2}/[a-c]+é?\n!$"
    bias = {"logit_bias": {tiny.encode("llama", "\n")[0]: 9}, "max_tokens": 200}
    assert re.fullmatch(
        pattern, text_of(tiny.chat("llama", structured_outputs={"regex": pattern}, **bias))
    )
    assert text_of(tiny.chat("llama", guided_choice=["a.b", "(c"])) in ("a.b", "(c")
    closing = {tiny.encode("llama", "}")[0]: 50}
    answer = tiny.chat("llama", response_format={"type": "json_object"}, logit_bias=closing)
    assert json.loads(text_of(answer)) == {}


def test_a_strict_tool_holds_a_call_that_the_model_chose_to_make(tiny):
    tool = {"name": "f", "strict": True, "parameters": SCHEMAS[1]}
    options = {"tools": [{"type": "function", "function": tool}], "parallel_tool_calls": False}
    bias = {tiny.encode("qwen3", "<tool_call>")[0]: 100}
    answer = tiny.chat("qwen3", **options, logit_bias=bias, max_tokens=200)
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMAS[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (as_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (as_schema({"$ref": "#/nowhere"}), "cannot be enforced"),
        (as_schema({"description": "x" * 200_000}), "128 KB"),
        ({"guided_regex": "("}, "cannot be enforced"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tiny, options, cause):
    assert cause in refusal(tiny.ask("llama", **options, stream=True), 400, "invalid_request")
