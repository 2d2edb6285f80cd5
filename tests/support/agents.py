"""Agents' histories, in each protocol's form, and the streams that answer them."""

import base64
import json

from support.chats import encoded, picture, words

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PNG = base64.b64encode(encoded(picture(size=(64, 64)))).decode()
# It takes one system message, at the start, and drops the reasoning before the user's last turn.
STRICT_TEMPLATE = """
{%- set last = namespace(user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- if last.user < 0 %}{{ raise_exception('There is no question.') }}{% endif %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('Late system.') }}{% endif %}
{{- '<|im_start|>' ~ m.role ~ '\\n' }}
{%- if m.reasoning_content and loop.index0 > last.user %}
{{- '<think>' ~ m.reasoning_content ~ '</think>' }}
{%- endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def block(text):
    return {"type": "text", "text": text}


def image_block(data=PNG):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def tool(name="read", **fields):
    return {"name": name, "description": f"Does {name}", "input_schema": SCHEMA} | fields


def use(number, name="read"):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {"path": "a.txt"}}


def result(number, *content):
    return {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": list(content)}


def loop(random, steps):
    """Yields the Messages request for each step of a loop.

    It mixes in all that real agents send: reminders, late system messages, images, documents,
    parallel calls, tools that load late, interruptions, empty replies and new questions.
    """

    def text():
        return words(12, random.random())

    def turn(role, *content):
        messages.append({"role": role, "content": list(content)})

    messages, tools = [], [tool(), tool("spare", defer_loading=True)]
    system = f"{text()} {words(60)}"
    if random.random() < 0.85:
        turn("user", block(text()))
    for step in range(steps):
        if messages and random.random() < 0.4:
            turn("system", block(text()))
        header = f"x-anthropic-billing-header: cch={step}"
        yield {"system": [block(header), block(system)], "messages": messages, "tools": tools}

        thought = [{"type": "thinking", "thinking": text(), "signature": "x"}] * random.randint(
            0, 1
        )
        said = [block(text())] * random.randint(0, 1)
        if random.random() < 0.25:
            turn("assistant", *thought, *said)
            for _ in range(random.randint(1, 2)):
                turn("user", block(text()))
            continue
        calls = [f"{step}_{index}" for index in range(random.choice([1, 1, 3]))]
        turn("assistant", *thought, *said, *map(use, calls))
        if random.random() < 0.1:
            turn("user", block(text()))
            continue
        extra = random.choice(
            [
                block("ok"),
                image_block(),
                {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}},
                {"type": "tool_reference", "tool_name": f"late{step}"},
            ]
        )
        if "tool_name" in extra:
            tools.insert(0, tool(extra["tool_name"], defer_loading=True))
        results = [result(call, block(text()), extra) for call in calls]
        turn("user", *results, *[block(text())] * random.randint(0, 1))


def events(response):
    """The data of each event in a stream."""
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
