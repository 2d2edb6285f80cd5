"""A model that is split over two or three processes answers as it does in one."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chats import (
    assert_equal,
    assert_matches_reference,
    assistant,
    cached,
    distance,
    encoded_images,
    endless,
    picture,
    text_of,
    user,
    words,
)
from support.inflate import inflate
from support.peers import borrowing, end, port_of
from support.perch import AS_A_MAC, EXTRA_ROOM, MB, refusal, wait_for
from support.places import FAMILIES, MTP, REAL_LLM, TINY, WIDE, checkpoints

HYBRID = "qwen3_5_moe"


@pytest.fixture
def split(serve, lend):
    """Starts a borrower and its lenders. The borrower splits the `names`, though they would fit."""

    def start(names, *flags, lenders=2, models=TINY, env=None):
        others = [lend(*flags, models=models, env=env) for _ in range(lenders)]
        server = serve(*flags, *borrowing(*(own.url for own in others)), models=models, env=env)
        for name in names:
            server.patch(name, use_peers=True).raise_for_status()
        return server, others

    return start


def layers_by_peer(server, name):
    stages = server.models()[name]["stages"]
    return {own["peer"]: range(own["first_layer"], own["last_layer"] + 1) for own in stages}


@pytest.mark.parametrize(("backend", "root"), [("kernels", WIDE), ("metal", TINY)])
def test_every_family_gives_the_reference_answers(split, backend, root):
    server, lenders = split(checkpoints(root), models=root)
    for name in checkpoints(root):
        assert_matches_reference(server, name, root)
        assert len(layers_by_peer(server, name)) > 1, name
        server.unload(name)
    for lender in lenders:
        wait_for(lambda own=lender: own.status()["model_bytes"] == 0)


def test_half_precision_answers_are_those_of_one_process(split):
    names = ["gemma4", "glm5_next", "qwen4_exp", HYBRID]
    server, _ = split(names, "--no-cache", lenders=1, env=AS_A_MAC)
    for name in names:
        answer = server.chat(name, words(12))
        server.patch(name, use_peers=False).raise_for_status()
        assert distance(answer, server.chat(name, words(12))) == 0, name
        assert not layers_by_peer(server, name)


@pytest.mark.parametrize(("lenders", "limit"), [(1, 520), (2, 400)])
def test_a_real_model_that_fits_in_no_one_process(real, real_models, serve, lend, lenders, limit):
    flags = ["--memory-limit", str(limit * MB + EXTRA_ROOM)]
    options = {"models": None, "env": real_models}
    others = [lend(*flags, **options) for _ in range(lenders)]
    for other in others:
        refusal(other.ask(REAL_LLM), 507, "insufficient_memory")
    server = serve(*flags, *borrowing(*(own.url for own in others)), **options)
    for prompt in ["What is the capital of France?", words(150)]:
        assert_equal(server.chat(REAL_LLM, prompt), real.chat(REAL_LLM, prompt))
    name = REAL_LLM.replace("/", "--")
    layers = layers_by_peer(server, name)
    assert [layer for own in layers.values() for layer in own] == list(range(1, 31))
    parts = [server.status()["model_bytes"]]
    for other in others:
        status = other.status()
        (loan,) = status["loans"]
        assert range(loan["first_layer"], loan["last_layer"] + 1) == layers[other.url]
        assert (loan["model"], loan["memory_bytes"]) == (name, status["model_bytes"])
        parts.append(status["model_bytes"])
    assert sum(parts) == real.models()[name]["memory_bytes"]
    if sys.platform == "linux":
        for process in [server, *others]:
            assert process.peak_resident_bytes() <= limit * MB + EXTRA_ROOM


def test_layers_go_in_proportion_to_free_memory(serve, lend):
    def limited(megabytes):
        return "--memory-limit", str(megabytes * MB + EXTRA_ROOM)

    small, large = lend(*limited(800), models=WIDE), lend(*limited(2200), models=WIDE)
    server = serve(*limited(1500), *borrowing(small.url, large.url), models=WIDE)
    server.patch(HYBRID, use_peers=True)
    server.load(HYBRID).raise_for_status()
    layers = layers_by_peer(server, HYBRID)
    assert [len(layers[own]) for own in (small.url, None, large.url)] == [1, 2, 3]


def test_a_model_that_fits_is_not_split(split):
    server, (lender,) = split([], lenders=1)
    server.chat(HYBRID)
    assert not layers_by_peer(server, HYBRID)
    assert lender.status()["loans"] == []
    server.patch(HYBRID, use_peers=True)
    wait_for(lambda: lender.status()["loans"] and server.state(HYBRID) == "loaded")


def test_requests_with_images_share_steps(split, tiny, backend):
    server, _ = split([HYBRID])
    server.load(HYBRID).raise_for_status()
    chats = [[user(words(20 + 70 * seed, seed), picture(seed))] for seed in range(5)]
    options = {"max_tokens": 24} | endless(HYBRID)
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = list(pool.map(lambda chat: server.chat(HYBRID, chat, **options), chats))
    assert max(answer["stats"]["max_batch"] for answer in answers) > 1
    for chat, answer in zip(chats, answers, strict=True):
        assert_equal(answer, tiny.chat(HYBRID, chat, **options))
        assert answer["stats"]["peak_bytes"] <= answer["stats"]["reserved_bytes"]


def test_the_prefix_cache_saves_as_much_as_in_one_process(split):
    names = [name for name in FAMILIES if name.startswith(("gemma4", "nemotron_h", "lfm2"))]
    names = [name for name in names if "4bit" not in name] + [HYBRID, "qwen3_vl"]
    server, _ = split(names)

    def converse(name):
        image = [picture(3)] if server.models()[name]["kind"] == "vlm" else []
        first = [user(words(300, 1), *image)]
        answers = [server.chat(name, first)]
        later = [*first, assistant(text_of(answers[0])), user(words(30, 2))]
        branch = [*first, assistant("No."), user(words(9, 4))]
        return answers + [server.chat(name, chat) for chat in (later, branch, first, later)]

    for name in names:
        answers = converse(name)
        server.patch(name, use_peers=False)
        for answer, alone in zip(answers, converse(name), strict=True):
            assert_equal(answer, alone)
            assert cached(answer) == cached(alone), name
        assert all(cached(own) > 250 and encoded_images(own) == 0 for own in answers[1:]), name


@pytest.mark.parametrize("name", [HYBRID, "qwen2_5_vl"])
def test_stages_with_different_caches_resume_from_the_shortest(split, lend, name):
    server, lenders = split([name], models=WIDE)
    chat = [user(words(300, 1), picture(3))]
    expected = server.chat(name, chat)
    for forgetful in [server, *lenders]:
        assert cached(server.chat(name, chat)) > 300
        wait_for(lambda own=forgetful: own.status()["running"] == 0)
        forgetful.http.delete("/v1/cache").raise_for_status()
        again = server.chat(name, chat)
        assert_equal(again, expected)
        assert cached(again) == 0

    # Each stage's cache is on its own disk.
    end(lenders[0])
    wait_for(lambda: server.state(name) != "loading" and lenders[0].url in server.notices())
    lend("--port", port_of(lenders[0]), name="lender0", models=WIDE)
    server.unload(name)
    again = server.chat(name, chat)
    assert_equal(again, expected)
    assert cached(again) > 300


def test_a_quantized_kv_cache_a_grammar_and_a_stop_string_work(split):
    server, _ = split([HYBRID], lenders=1)
    server.patch(HYBRID, kv_bits=8)
    plain = text_of(server.chat(HYBRID, words(40), max_tokens=16, **endless(HYBRID)))
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 22]}}}
    requests = [{"stop": plain[4:7], "max_tokens": 16}, {"response_format": schema}, {}]
    answers = [server.chat(HYBRID, words(40), **options) for options in requests]
    server.patch(HYBRID, use_peers=False)
    for answer, options in zip(answers, requests, strict=True):
        assert_equal(answer, server.chat(HYBRID, words(40), **options))


def test_a_split_model_says_that_it_runs_without_its_drafter(split):
    server, _ = split([HYBRID], "--draft-depth", "2", lenders=1, models=MTP)
    server.patch(HYBRID, mtp_enabled=True, prompt_lookup=True).raise_for_status()
    assert server.chat(HYBRID, words(30) * 2)["stats"]["draft_tokens"] == 0
    assert "without a drafter while it is split" in server.models()[HYBRID]["reason"]


def test_a_lender_guards_its_own_memory(serve, lend, models):
    inflate("llama", models, 18, "large")
    limit = 240 * MB + EXTRA_ROOM
    lender = lend("--memory-limit", str(limit), models=models)
    server = serve(*borrowing(lender.url), models=models)
    server.patch("large", use_peers=True)
    expected = server.chat("large")
    message = refusal(server.ask("large", words(30_000)), 400, "prefill_memory_exceeded")
    assert message.startswith(f"Peer {lender.url}: The request needs")
    assert "is lent to another Mac" in refusal(lender.ask("large"), 507, "insufficient_memory")
    assert_equal(server.chat("large"), expected)
    for process in (server, lender):
        wait_for(lambda own=process: own.status()["request_bytes"] == 0)
    if sys.platform == "linux":
        assert lender.peak_resident_bytes() <= limit


def test_lenders_that_run_one_request_at_a_time_serve_them_all(serve, lend, tiny):
    lenders = [lend("--max-concurrent-requests", "1") for _ in range(2)]
    server = serve(*borrowing(*(own.url for own in lenders)))
    server.patch(HYBRID, use_peers=True)
    prompts = [words(5, seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: server.chat(HYBRID, prompt), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_equal(answer, tiny.chat(HYBRID, prompt))
        assert answer["stats"]["max_batch"] == 1


def test_two_processes_lend_to_each_other(lend, tiny):
    first = lend()
    second = lend(*borrowing(first.url))
    end(first)
    first = lend("--port", port_of(first), *borrowing(second.url))
    work = [(first, "llama"), (second, "llama"), (first, HYBRID), (second, "gemma3")]
    for server, name in work:
        server.patch(name, use_peers=True).raise_for_status()
    with ThreadPoolExecutor(len(work)) as pool:
        answers = list(pool.map(lambda own: own[0].chat(own[1], words(90)), work))
    for (_, name), answer in zip(work, answers, strict=True):
        assert_equal(answer, tiny.chat(name, words(90)))
    assert [len(server.status()["loans"]) for server in (first, second)] == [2, 2]
