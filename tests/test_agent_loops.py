"""Each step of an agent's loop computes only its new tokens, on any template and kind of state."""

import os
import random

import pytest

from support.agents import STRICT_TEMPLATE, loop
from support.chats import assistant, user
from support.checkpoints import copy, editing
from support.perch import Server
from support.places import CORPUS

SEED = int(os.environ.get("PROPTEST_RNG_SEED", "1"))
# Histories for each template.
LOOPS = int(os.environ.get("PERCH_TEST_LOOPS", "1"))
SLACK = 64
PUBLISHED = sorted((CORPUS / "chat-templates").glob("*.jinja"))
TEMPLATES = {"strict": STRICT_TEMPLATE} | {path.stem: path.read_text() for path in PUBLISHED}
# Recurrent state, sliding windows, convolutions, and plain attention.
FAMILIES = ["qwen3_5", "gemma4", "lfm2_vl", "qwen3"]
# These templates write their family's image token, so their models see the images.
SEEING = {
    "Gemma-3": "gemma3",
    "Gemma-4-31B-it": "gemma4",
    "LFM2.5": "lfm2_vl",
    "Ministral-3-Reasoning": "mistral3",
    "Mistral-Small-3.2": "mistral3",
    "Qwen2.5-VL": "qwen2_5_vl",
    "Qwen3-VL": "qwen3_vl",
    "Qwen3.5-4B": "qwen3_5",
    "Qwen3.6": "qwen3_5",
    "Qwen3.8-27B": "qwen3_5",
}
TOOLS = [{"type": "function", "function": {"name": "read"}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "a wren"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each model is named after its template."""
    models = tmp_path_factory.mktemp("models")
    for index, (name, source) in enumerate(TEMPLATES.items()):
        folder = copy(SEEING.get(name, FAMILIES[index % len(FAMILIES)]), models, name)
        (folder / "chat_template.jinja").write_text(source)
        with editing(folder / "config.json") as config:
            config.get("text_config", config)["max_position_embeddings"] = 1 << 15
    with Server(tmp_path_factory.mktemp("home"), "--model-dir", models) as server:
        for name in TEMPLATES.keys() - SEEING.keys():
            server.patch(name, model_type_override="llm").raise_for_status()
        yield server


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_step_computes_only_what_is_new(server, name):
    for seed in range(LOOPS):
        chance, previous = random.Random(f"{SEED} {seed} {name}"), 0
        options = {"model": name, "max_tokens": 2} | chance.choice([{}, {"enable_thinking": True}])
        for step, body in enumerate(loop(chance, 7)):
            response = server.http.post("/v1/messages", json=body | options)
            assert response.status_code == 200, (seed, step, response.text)
            usage = response.json()["usage"]
            assert usage["cache_read_input_tokens"] >= previous - SLACK, (seed, step)
            previous = usage["cache_read_input_tokens"] + usage["input_tokens"]


def test_no_order_of_turns_is_refused_or_dropped(server):
    """Any history is taken, keeps its texts in order, and begins with the prompt before it."""
    chance = random.Random(SEED)
    for name in TEMPLATES:
        for _ in range(2 * LOOPS):
            messages, texts, previous = [], [], ""
            for index in range(8):
                role = chance.choice(["system", "user", "user", "assistant", "tool", "call", ""])
                if role in ("call", ""):
                    messages.append(CALL if role else assistant(""))
                    continue
                texts.append(f"text{index}")
                messages.append({"role": role, "content": texts[-1], "tool_call_id": "a"})
                if role == "assistant":
                    continue
                prompt = server.prompt(name, messages, tools=TOOLS)
                places = [prompt.find(text) for text in texts]
                assert places[0] >= 0 and places == sorted(places), (name, messages, prompt)
                if any(message["role"] != "system" for message in messages[:-1]):
                    assert prompt.startswith(previous[: -2 * SLACK]), (name, messages)
                previous = prompt


def test_a_late_system_message_stays_in_place_and_reasoning_is_kept(server):
    late = {"role": "system", "content": "Whisper"}
    messages = [user("Find"), late, CALL | {"reasoning": "Perhaps there"}, RESULT, user("Remember")]
    prompt = server.prompt("strict", messages, tools=TOOLS)
    places = [prompt.index(text) for text in ("Find", "Whisper", "Perhaps", "wren", "Remember")]
    assert places == sorted(places)
    for options in ({}, {"tools": TOOLS, "chat_template_kwargs": {"preserve_thinking": False}}):
        assert "Perhaps" not in server.prompt("strict", messages, **options)


def test_episodes_leave_a_history_without_reasoning_as_the_template_writes_it(server):
    messages = [user("Find"), CALL, RESULT, assistant("Found"), user("More"), CALL, RESULT]
    whole = {"chat_template_kwargs": {"preserve_thinking": False}}
    for name in TEMPLATES.keys() & {"strict", "Qwen3", "Gemma-4-31B-it", "GLM-4.7-Flash"}:
        joined = server.prompt(name, messages, tools=TOOLS)
        assert joined == server.prompt(name, messages, tools=TOOLS, **whole), name


@pytest.mark.parametrize(
    ("name", "asked", "written"),
    [
        ("Qwen3.8-27B", "low", "set to low"),
        ("Qwen3.8-27B", "minimal", "set to low"),
        ("Qwen3.8-27B", "high", "set to xhigh"),
        ("Qwen3.8-27B", "unheard-of", "set to xhigh"),
        ("Qwen3.8-2.4T-A95B", "none", "set to low"),
        ("GLM-5.2", "low", "Effort: High"),
        ("gpt-oss", "low", "Reasoning: low"),
    ],
)
def test_the_nearest_effort_reaches_the_template(server, corpus, name, asked, written):
    assert written in server.prompt(name, "Hi", reasoning_effort=asked)
