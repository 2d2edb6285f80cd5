"""What a request leaves in the cache when it ends."""

import pytest

from support.chats import cached, endless, ids_of, words
from support.checkpoints import copy, editing, editing_tensors
from support.perch import wait_for

pytestmark = pytest.mark.usefixtures("backend")
LAYERS = 24


def complete(server, model, prompt, **options):
    body = {"model": model, "prompt": prompt, "max_tokens": 4, "temperature": 0} | options
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def text(completion):
    return completion["choices"][0]["text"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("length", [5, 300])
@pytest.mark.parametrize("stop", ["token", "string"])
def test_nothing_past_a_stop_is_shown_or_cached(serve, shared_server, models, family, length, stop):
    cold = shared_server("--no-cache")
    prompt = cold.tokens(family, words(length))
    reply = ids_of(cold.chat(family, words(length), max_tokens=40, **endless(family)))

    def spell(tokens):
        return cold.http.post("/detokenize", json={"model": family, "tokens": tokens}).json()[
            "prompt"
        ]

    # The first place, after a few tokens, where readable text comes that has not come before.
    last = next(
        place
        for place in range(3, 30)
        if (own := spell([reply[place]])).isascii()
        and own.strip()
        and own not in spell(reply[:place])
    )
    folder, options = copy(family, models), endless(family)
    if stop == "token":
        with editing(folder / "generation_config.json") as config:
            config["eos_token_id"] = [reply[last]]
    else:
        options["stop"] = spell([reply[last]])
    server = serve(models=models)
    first = complete(server, family, prompt, max_tokens=40, **options)
    assert first["choices"][0]["finish_reason"] == "stop"
    assert first["usage"]["completion_tokens"] == last + (stop == "string")

    longer = prompt + reply
    second = complete(server, family, longer, max_tokens=1)
    assert cached(second) <= len(prompt) + first["usage"]["completion_tokens"]
    assert stop == "string" or cached(second) == len(prompt) + last
    assert text(second) == text(complete(cold, family, longer, max_tokens=1))


def deep(models):
    """A Qwen3 with as many layers as a small real one, so that one layer is a small share."""
    folder = copy("qwen3", models, "deep")
    with editing(folder / "config.json") as config, editing_tensors(folder) as tensors:
        config |= {"num_hidden_layers": LAYERS, "max_position_embeddings": 8192}
        config.pop("layer_types", None)
        first = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name}
        for layer in range(2, LAYERS):
            tensors |= {name.replace(".0.", f".{layer}."): own for name, own in first.items()}
    return config["num_key_value_heads"] * config["head_dim"] * 2 * LAYERS * 4


def test_a_follow_up_takes_a_long_state_over(serve, models):
    bytes_per_token, server = deep(models), serve(models=models)
    server.load("deep")
    weights, prompt = server.active_bytes(), [40 + n * n % 199 for n in range(3064)]
    complete(server, "deep", prompt)
    # The second outgrows its buffers, and the third comes after the state has gone to disk.
    for turn in range(3):
        if turn == 2:
            wait_for(lambda: server.http.get("/v1/cache").json()["unwritten_bytes"] == 0)
        memory = server.status()["memory"]
        in_mlx = memory["mlx_active_bytes"] - weights
        copies = memory["caches"]["prefix_ram_bytes"] - in_mlx
        prompt = prompt + [50 + turn] * (2, 12, 12)[turn]
        answer = complete(server, "deep", prompt)
        assert cached(answer) >= len(prompt) - 12
        assert in_mlx >= bytes_per_token * (len(prompt) - 12), "the state stays where it is"
        assert in_mlx + copies + answer["stats"]["peak_bytes"] <= 1.25 * bytes_per_token * len(
            prompt
        )

    # The model's memory all goes with it, and its prefix stays.
    server.unload("deep")
    assert server.active_bytes() == 0
    assert cached(complete(server, "deep", prompt)) == len(prompt) - 1


def test_chats_that_branch_from_each_other_lose_nothing(serve, shared_server):
    server, cold = serve("--disk-cache", "0"), shared_server("--no-cache")
    shared = [40 + n % 89 for n in range(600)]
    # One parts late, and so takes the state over. The other parts early, and copies the start.
    chats = [shared + [41] * 300, shared + [42] * 300, shared[:300] + [43] * 700]
    for family in ("llama", "qwen3_5", "gemma4"):
        for chat in chats:
            complete(server, family, chat)
        for chat in chats:
            answer = complete(server, family, [*chat, 44])
            assert cached(answer) >= len(chat) - 1
            assert text(answer) == text(complete(cold, family, [*chat, 44]))
