"""Chat templates render byte for byte as they do in transformers."""

import itertools
import json
import subprocess

from support.checkpoints import copy
from support.perch import refusal
from support.places import BIN

TOOL = {
    "type": "function",
    "function": {
        "name": "find_bird",
        "description": "Looks up a <bird> & its 'song' — 鳥",
        "parameters": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "Its name", "enum": ["wren", "jay"]},
                "weight": {"type": "number", "description": "In grams", "minimum": 0.5},
                "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels"},
            },
            "required": ["name"],
        },
    },
}
ARGUMENTS = {"name": "wren", "weight": 9.0, "tags": ["é", "b"], "seen": True, "by": None}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "find_bird", "arguments": ARGUMENTS},
}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} if text else {"type": "image"} for text in texts]


CONVERSATIONS = [
    [turn("user", " Hello \n")],
    [
        turn("system", "Be brief."),
        turn("user", "Hi"),
        turn("assistant", "Yes?"),
        turn("user", "🐦"),
    ],
    [turn("user", "Why?"), turn("assistant", "<think>\nHm.\n</think>\n\nSo."), turn("user", "Oh")],
    [turn("user", "Why?"), turn("assistant", "So.", reasoning_content="Hm."), turn("user", "Oh")],
    [
        turn("user", parts("See", None, "and", None)),
        turn("assistant", parts("Ok")),
        turn("user", parts(None)),
    ],
    [
        turn("system", "Use tools."),
        turn("user", "Find a wren"),
        turn("assistant", "", tool_calls=[CALL]),
        turn("tool", '{"song": "loud"}', tool_call_id="abcdefghi", name="find_bird"),
    ],
    [
        turn("user", "Find two"),
        turn("assistant", "Looking.", tool_calls=[CALL, CALL], reasoning_content="Twice."),
        *[turn("tool", "loud", tool_call_id="abcdefghi", name="find_bird")] * 2,
        turn("assistant", "Both loud."),
        turn("user", "Thanks"),
    ],
]


def every_case():
    thinking = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
    for messages, tools, opens, extra in itertools.product(
        CONVERSATIONS, [None, [TOOL]], [True, False], thinking
    ):
        fixed = {"documents": None, "bos_token": "<s>", "eos_token": "</s>"}
        yield fixed | extra | {"messages": messages, "tools": tools, "add_generation_prompt": opens}


def with_transformers(source, case):
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = dict(case)
    try:
        return render_jinja_template(
            [variables.pop("messages")], chat_template=source, **variables
        )[0][0]
    except Exception:
        return None


def test_published_templates(corpus):
    cases, differences = list(every_case()), []
    for path in sorted((corpus / "chat-templates").glob("*.jinja")):
        command = [BIN / "examples/render", path]
        output = subprocess.check_output(command, input=json.dumps(cases).encode(), timeout=300)
        expected = [with_transformers(path.read_text(), case) for case in cases]
        assert any(expected), path.name
        pairs = zip(json.loads(output), expected, strict=True)
        wrong = [(ours, text) for ours, text in pairs if text and ours.get("text") != text]
        differences += [(path.name, len(wrong), *pair) for pair in wrong[:1]]
    assert not differences, "\n".join(map(repr, differences))


def test_a_template_that_never_ends_is_stopped(serve, models):
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (copy("llama", models) / "chat_template.jinja").write_text(loop)
    assert "stopped" in refusal(serve(models=models).ask("llama"), 400, "invalid_request")
