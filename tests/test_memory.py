"""Under a limit: what is evicted, what is refused, and that the limit holds."""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.chats import encoded, endless, picture, user, words
from support.inflate import inflate
from support.perch import EXTRA_ROOM, refusal, store_settings, wait_for

MB = 1 << 20
# What Perch keeps free beside its own footprint, and a little more.
MARGIN = 50 * MB + EXTRA_ROOM


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Three text models of about 120 MB each, and two vision models."""
    models = tmp_path_factory.mktemp("models")
    for name in "abc":
        inflate("llama", models, 18, name)
    inflate("qwen3_5", models, 10)
    inflate("idefics3", models, 24)
    return models


@pytest.fixture
def tight(serve, large):
    """Starts a server with room for `models` text models, and `spare` bytes to work in."""
    probe = serve(models=large)
    each, base = probe.models()["a"]["memory_bytes"], probe.status()["memory"]["process_bytes"]
    probe.stop()

    def start(models, spare=50 * MB):
        return serve(
            "--memory-limit", str(int(base + MARGIN + models * each + spare)), models=large
        )

    return start


def loaded(server):
    return [name for name, model in server.models().items() if model["state"] == "loaded"]


def decisions(server):
    return " ".join(decision["text"] for decision in server.status()["decisions"])


def test_the_least_recently_used_model_makes_way_unless_it_is_pinned(tight):
    server = tight(2)
    for name in "abac":
        server.chat(name)
    assert loaded(server) == ["a", "c"]
    assert "Unloaded b" in decisions(server)
    server.patch("a", is_pinned=True)
    server.chat("b")
    assert loaded(server) == ["a", "b"]

    server.patch("b", is_pinned=True)
    assert "Unpinning a" in refusal(server.ask("c"), 507, "insufficient_memory")
    assert server.state("c") == "unloaded"
    server.patch("b", is_pinned=None)
    assert server.ask("c").status_code == 200


def test_alternating_requests_are_all_served_with_few_loads(tight):
    server = tight(1)
    with ThreadPoolExecutor(16) as pool:
        responses = list(
            pool.map(lambda index: server.ask("ab"[index % 2], words(3, index)), range(16))
        )
    assert [response.status_code for response in responses] == [200] * 16
    assert decisions(server).count("Unloaded") <= 3


def test_a_model_in_use_is_neither_evicted_nor_unloaded(tight):
    server = tight(1)
    stream = server.stream("a", max_tokens=60, **endless("llama"))
    next(stream)
    with ThreadPoolExecutor(2) as pool:
        other, unloaded = pool.submit(server.ask, "b"), pool.submit(server.unload, "a")
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
    assert other.result().status_code == unloaded.result().status_code == 200
    assert loaded(server) == ["b"]


def test_a_refusal_says_what_would_fit_and_evicts_nothing(tight):
    server = tight(1, spare=30 * MB)
    server.chat("b")
    response = server.ask("a", words(4000))
    message, error = refusal(response, 400, "prefill_memory_exceeded"), response.json()["error"]
    assert error["estimated_bytes"] > error["limit_bytes"] and "the memory limit" in message
    assert loaded(server) == ["b"]

    fitting = int(re.search(r"fits with ([\d,]+) tokens", message)[1].replace(",", ""))
    body = {"model": "a", "prompt": [50] * fitting, "max_tokens": 1}
    answer = server.http.post("/v1/completions", json=body)
    assert answer.status_code == 200, answer.text
    assert answer.json()["usage"]["prompt_tokens"] == fitting


def test_a_vlm_that_fits_only_as_an_llm_says_so_and_keeps_its_kind(serve, large):
    probe = serve(models=large)
    model, base = probe.models()["idefics3"], probe.status()["memory"]["process_bytes"]
    limit = base + MARGIN + model["memory_bytes"] - model["tower_bytes"] // 3
    server = serve("--memory-limit", str(limit), models=large)
    assert "fits as an LLM" in refusal(server.load("idefics3"), 507, "insufficient_memory")
    assert (server.state("idefics3"), server.models()["idefics3"]["kind"]) == ("unloaded", "vlm")
    server.patch("idefics3", model_type_override="llm")
    server.chat("idefics3")
    assert refusal(server.patch("idefics3", model_type_override="vlm"), 507, "insufficient_memory")
    assert (server.state("idefics3"), server.models()["idefics3"]["kind"]) == ("loaded", "llm")


def test_a_huge_max_tokens_is_admitted_and_a_reply_that_outgrows_memory_fails_alone(serve, models):
    inflate("llama", models, 12)
    probe = serve(models=models)
    probe.chat("llama")
    limit = probe.status()["memory"]["process_bytes"] + MARGIN + 6 * MB
    probe.stop()
    server = serve("--memory-limit", str(limit), models=models)
    chunks = list(server.stream("llama", max_tokens=10**9, **endless("llama")))
    assert len(chunks) > 100 and chunks[-1]["error"]["code"] == "insufficient_memory"
    assert server.ask("llama").status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("seed", "limit"), [(1, 330), (2, 480)])
def test_a_storm_stays_under_the_limit(serve, large, seed, limit):
    limit = limit * MB + EXTRA_ROOM
    server = serve("--memory-limit", str(limit), models=large)
    sizes = [(300, 200), (1200, 900), (3000, 2000), (6000, 4000)]
    photos = [encoded(picture(index, size), "JPEG") for index, size in enumerate(sizes)]

    def act(number):
        draw = random.Random(f"{seed} {number}")
        model, seer = draw.choice(sorted(server.models())), draw.choice(["qwen3_5", "idefics3"])
        text = words(draw.choice([5, 200, 900, 40_000]) if number % 3 else 5, number)
        match draw.randrange(9):
            case 0:
                return server.load(model)
            case 1:
                return server.unload(model)
            case 2:
                return server.patch(seer, model_type_override=draw.choice(["llm", "vlm", None]))
            case 3 | 4:
                return server.ask(
                    seer, [user(draw.choice(photos), words(9, number))], max_image_side=640
                )
            case 5:
                try:
                    body = server.body(model, words(900, number), max_tokens=500)
                    return server.http.post(
                        "/v1/chat/completions", json=body, timeout=draw.random()
                    )
                except httpx.TimeoutException:
                    return None
        return server.ask(model, text)

    with ThreadPoolExecutor(8) as pool:
        responses = [response for response in pool.map(act, range(70)) if response is not None]
    codes = {r.json()["error"]["code"] for r in responses if r.status_code != 200}
    typed = {"prefill_memory_exceeded", "insufficient_memory", "vision_unavailable", "cancelled"}
    assert codes <= typed | {"context_length_exceeded"}, [r.text for r in responses if r.is_error]
    assert sum(r.status_code == 200 and "choices" in r.json() for r in responses) >= 10
    assert server.peak_resident_bytes() <= limit

    for model in server.models():
        server.unload(model)
    server.http.delete("/v1/cache")
    wait_for(lambda: server.status()["memory"]["reserved_bytes"] == 0)


def test_a_hundred_cycles_leak_nothing(serve):
    server = serve()
    before = server.active_bytes()
    for cycle in range(100):
        model = ["idefics3", "qwen3_5", "gemma4_moe", "qwen3_vl"][cycle % 4]
        server.load(model)
        server.patch(model, model_type_override="llm")
        server.chat(model, words(4, cycle), max_tokens=2)
        server.patch(model, model_type_override=None)
        server.chat(model, [user(picture(cycle, (64, 64)))], max_tokens=2, max_image_side=64)
        server.unload(model)
    assert server.active_bytes() == before


def test_tiers_and_the_limit_come_from_settings_and_flags_beat_them(serve, tmp_path):
    def ceiling(*flags):
        return serve(*flags).status()["memory"]["ceiling_bytes"]

    assert ceiling("--memory-guard", "safe") < 0.9 * ceiling("--memory-guard", "aggressive")
    store_settings(tmp_path / "home", memory={"tier": "safe", "limit_bytes": 900 * MB})
    assert (ceiling(), ceiling("--memory-limit", "1GB")) == (900 * MB, 1024 * MB)
    assert serve().status()["tier"] == "safe"
