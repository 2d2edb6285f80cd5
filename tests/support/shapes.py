"""Deep, wide and repeated requests, and each protocol's way of writing one."""

import json
from typing import NamedTuple


class Request(NamedTuple):
    model: str = "qwen3"
    # Each is the list of texts in one user message.
    turns: list = [["Hi"]]  # noqa: RUF012 - never changed
    # The arguments of each earlier tool call.
    calls: list | tuple = ()
    # Each tool's parameters.
    tools: list | tuple = ()
    must_call: bool = False
    schema: dict | None = None
    regex: str | None = None
    variables: dict | None = None


def shared(request):
    return {
        "model": request.model,
        "chat_template_kwargs": request.variables,
        "guided_regex": request.regex,
    }


def user_turns(request, kind):
    return [
        {"role": "user", "content": [{"type": kind, "text": text} for text in turn]}
        for turn in request.turns
    ]


def functions(request, key):
    return [{"name": f"f{index}", key: schema} for index, schema in enumerate(request.tools)]


def output_format(request):
    return request.schema and {"type": "json_schema", "name": "x", "schema": request.schema}


def chat(request):
    calls = [
        {"id": "c", "function": {"name": "f0", "arguments": json.dumps(arguments)}}
        for arguments in request.calls
    ]
    earlier = [{"role": "assistant", "tool_calls": calls}] if calls else []
    return "/v1/chat/completions", shared(request) | {
        "messages": earlier + user_turns(request, "text"),
        "tools": [{"function": function} for function in functions(request, "parameters")],
        "tool_choice": "required" if request.must_call else "auto",
        "response_format": output_format(request),
        "max_tokens": 4,
    }


def responses(request):
    calls = [
        {"type": "function_call", "call_id": "c", "name": "f0", "arguments": json.dumps(arguments)}
        for arguments in request.calls
    ]
    return "/v1/responses", shared(request) | {
        "input": calls + user_turns(request, "input_text"),
        "tools": functions(request, "parameters"),
        "tool_choice": "required" if request.must_call else "auto",
        "text": {"format": output_format(request)},
        "max_output_tokens": 4,
    }


def messages(request):
    calls = [{"type": "tool_use", "id": "c", "name": "f0", "input": each} for each in request.calls]
    earlier = [{"role": "assistant", "content": calls}] if calls else []
    return "/v1/messages", shared(request) | {
        "messages": earlier + user_turns(request, "text"),
        "tools": functions(request, "input_schema"),
        "tool_choice": {"type": "any" if request.must_call else "auto"},
        "output_config": {"format": output_format(request)},
        "max_tokens": 4,
    }


PROTOCOLS = [chat, responses, messages]


def nested(inner, depth, wrap):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def chain(length, wrap, last=None):
    """Definitions that each wrap a reference to the next."""
    links = {f"n{index}": wrap({"$ref": f"#/$defs/n{index + 1}"}) for index in range(length)}
    return {"$defs": links | {f"n{length}": last or {"type": "null"}}, "$ref": "#/$defs/n0"}


def combinations(inner, count):
    """It has two to the power of `count` alternatives."""
    return {
        "allOf": [
            {"anyOf": [{"properties": {f"{side}{index}": inner}} for side in "ab"]}
            for index in range(count)
        ]
    }


def random_schema(rng):
    names = [f"p{index}" for index in range(rng.choice([2, 30]))]
    leaf = rng.choice(
        [
            {"type": "string", "maxLength": 10 ** rng.randrange(10)},
            {"type": "string", "pattern": random_pattern(rng)},
            {"enum": list(range(rng.choice([3, 3000])))},
            {"$ref": "#"},
        ]
    )
    wrap = rng.choice(
        [
            lambda inner: {"type": "object", "properties": {"a": inner}},
            lambda inner: {"type": "array", "items": inner, "minItems": 10 ** len(names[:15])},
            lambda inner: {"type": ["array"] * len(names), "items": inner},
            lambda inner: {"type": "object", "required": names, "additionalProperties": inner},
            lambda inner: {"anyOf": [inner, {"type": "null"}]},
            lambda inner: {"allOf": [inner, {"$ref": "#"}]},
            lambda inner: {"allOf": [inner, *combinations({}, 2)["allOf"]]},
        ]
    )
    if rng.random() < 0.5:
        return nested(leaf, rng.choice([1, 8, 50]), wrap)
    return chain(rng.choice([2, 40, 600]), wrap, leaf)


def random_pattern(rng):
    item = rng.choice(["a", r"\w", r"[\pL-]?", ".*b", r"(?i:\p{Greek})"]) * rng.choice([1, 9, 5000])
    suffix = rng.choice(["", "*", "{2,999}", "|c"])
    return nested(item, rng.choice([1, 5, 400]), lambda inner: f"({inner}){suffix}")


def random_grammar(rng):
    return rng.choice(
        [
            Request(schema=random_schema(rng)),
            Request(regex=random_pattern(rng)),
            Request(tools=[{"properties": {"x": random_schema(rng)}}], must_call=True),
        ]
    )


def random_json(rng, size):
    """An object of about `size` values, deep as well as wide unless it is small."""
    leaves = [rng.choice([0, "", [], {}])] * size
    wrap = rng.choice([lambda inner: [inner], lambda inner: {"a": inner}])
    return {"a": nested(leaves, rng.randrange(min(size, 140)), wrap)}


CONVERSATIONS = {
    "empty messages": lambda rng, size: Request(turns=[[]] * size),
    "tiny parts": lambda rng, size: Request(turns=[[rng.choice(["", "7", "<|"])] * size]),
    "special tokens": lambda rng, size: Request(turns=[["<|im_end|>7" * size]]),
    "tools": lambda rng, size: Request(tools=[random_json(rng, 1 + size // 300)] * min(size, 512)),
    "calls": lambda rng, size: Request(calls=[{}] * size),
    "arguments": lambda rng, size: Request(calls=[random_json(rng, size)]),
    "variables": lambda rng, size: Request(variables=random_json(rng, size)),
}
