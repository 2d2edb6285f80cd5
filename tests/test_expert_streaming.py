"""With `stream_experts`, a mixture answers as it does in memory, in a fraction of that memory."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chats import assert_equal, assert_matches_reference, distance, endless, words
from support.checkpoints import copy
from support.mixtures import mixtures, write_mixture
from support.perch import AS_A_MAC, EXTRA_ROOM, MB, Server, refusal, store_settings, wait_for
from support.places import MTP, TINY, WIDE

LAYERS, EXPERTS, TOP_K = 6, 64, 4
LIMIT = 190 * MB


def expert_bytes(server):
    return server.status()["memory"]["caches"]["expert_ram_bytes"]


@pytest.fixture
def streaming(serve, tmp_path):
    """Starts a server on which the `names` stream, with a budget for their cache."""

    def start(root, names, *flags, budget=None, **options):
        models = {name: {"stream_experts": True} for name in names}
        store_settings(tmp_path / "home", models=models, cache={"expert_ram_bytes": budget})
        return serve(*flags, models=root, **options)

    return start


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A mixture of 580 MB, and its answers when it is all in memory."""
    models = tmp_path_factory.mktemp("models")
    size = write_mixture(models, "large", LAYERS, EXPERTS, TOP_K, hidden=256, inner=512)
    prompts = [words(count, count) for count in (3, 40, 150)]
    with Server(tmp_path_factory.mktemp("home"), "--model-dir", models) as server:
        answers = {prompt: server.chat("large", prompt) for prompt in prompts}
    yield models, size, answers
    shutil.rmtree(models)


# The budgets hold nothing, a part of each model's experts, and all of them.
@pytest.mark.parametrize(
    ("backend", "root", "budget"),
    [
        ("plain", TINY, 0),
        ("kernels", WIDE, 700_000),
        ("metal", WIDE, 700_000),
        ("kernels", TINY, None),
    ],
)
def test_every_family_gives_the_reference_answers(streaming, backend, root, budget):
    server = streaming(root, mixtures(root), budget=budget)
    for name in mixtures(root):
        assert_matches_reference(server, name, root)
        experts = server.chat(name, words(20))["stats"]["experts"]
        assert experts["choices"] >= experts["hits"] + experts["reads"] > 0, name
        assert budget is None or expert_bytes(server) <= budget
        server.unload(name)
        assert expert_bytes(server) == 0


def test_half_precision_answers_are_those_of_the_loaded_model(serve):
    server = serve("--no-cache", env=AS_A_MAC)
    for name in ["qwen3_vl_moe", "gpt_oss", "qwen3_next-4bit"]:
        loaded = server.chat(name, words(12))
        server.patch(name, stream_experts=True).raise_for_status()
        streamed = server.chat(name, words(12))
        assert "experts" in streamed["stats"]
        assert distance(streamed, loaded) == 0, name


def test_with_every_expert_cached_a_step_on_metal_is_that_of_the_loaded_model(serve):
    def work():
        steps = server.chat("qwen3_5_moe", max_tokens=12, **endless("qwen3_5_moe"))["stats"][
            "steps"
        ]
        return [(step["operations"], step["waits"]) for step in steps]

    server = serve("--no-cache", env=AS_A_MAC | {"PERCH_COUNT_OPERATIONS": "1"})
    work()
    loaded = work()
    server.patch("qwen3_5_moe", stream_experts=True).raise_for_status()
    work()
    assert work() == loaded


def test_an_mtp_head_drafts_for_a_streamed_model(streaming):
    name = mixtures(MTP)[0]
    server = streaming(MTP, [name], "--draft-depth", "2", budget=0)
    plain = server.chat(name, words(30), max_tokens=12)
    server.patch(name, mtp_enabled=True).raise_for_status()
    drafted = server.chat(name, words(30), max_tokens=12)
    assert drafted["stats"]["draft_tokens"] > 0
    assert_equal(drafted, plain)


def test_a_model_of_three_times_the_limit_runs_within_it(serve, large):
    models, size, answers = large
    assert size >= 3 * LIMIT
    server = serve("--memory-limit", str(LIMIT + EXTRA_ROOM), models=models)
    assert "`stream_experts`" in refusal(server.ask("large"), 507, "insufficient_memory")
    assert server.http.get("/v1/models/large").json()["fit"]["streamed_bytes"] < size / 20
    server.patch("large", stream_experts=True).raise_for_status()
    for prompt, expected in answers.items():
        answer = server.chat("large", prompt)
        assert_equal(answer, expected)
        assert answer["stats"]["peak_bytes"] <= answer["stats"]["reserved_bytes"]
    with ThreadPoolExecutor(3) as pool:
        together = pool.map(lambda prompt: server.chat("large", prompt), answers)
    for answer, expected in zip(together, answers.values(), strict=True):
        assert_equal(answer, expected)
    assert expert_bytes(server) > 0
    if sys.platform == "linux":
        assert server.peak_resident_bytes() <= LIMIT + EXTRA_ROOM


def test_a_chunk_reads_an_expert_once_at_most_and_a_full_cache_reads_none(streaming, large):
    models, size, _ = large
    server = streaming(models, ["large"], "--no-cache", budget=size // 8)
    experts = server.chat("large", words(300), max_tokens=1)["stats"]["experts"]
    assert experts["choices"] > 4 * experts["steps"] * LAYERS * EXPERTS
    assert size // 10 < expert_bytes(server) <= size // 8
    assert experts["reads"] <= experts["steps"] * LAYERS * EXPERTS
    server.stop()

    server = streaming(models, ["large"], "--no-cache")
    first = server.chat("large", max_tokens=EXPERTS // TOP_K + 4, **endless("large", models))
    assert first["stats"]["experts"]["reads"] == LAYERS * EXPERTS
    experts = server.chat("large", words(50, 1))["stats"]["experts"]
    assert (experts["reads"], experts["hits"]) == (0, experts["choices"])
    assert expert_bytes(server) == size


def test_large_experts_with_no_cache_stay_within_the_estimate(streaming, backend, models):
    write_mixture(models, "wide", 2, 4, 3, hidden=1024, inner=2048)
    stats = streaming(models, ["wide"], budget=0).chat("wide", max_tokens=2)["stats"]
    assert (
        3 * 24 * MB < stats["peak_bytes"] <= min(stats["predicted_bytes"], stats["reserved_bytes"])
    )


def test_the_cache_gives_way_to_another_model(streaming, large, models):
    source, _, answers = large
    (models / "large").symlink_to(source / "large")
    other = write_mixture(models, "other", 2, 32, 2, hidden=256, inner=512)
    limit = LIMIT + 100 * MB + EXTRA_ROOM
    server = streaming(models, ["large"], "--memory-limit", str(limit))
    prompt, expected = next(iter(answers.items()))
    server.chat("large", prompt)
    before = expert_bytes(server)
    server.chat("other")
    assert server.state("large") == "loaded"
    assert expert_bytes(server) < before - other // 2
    assert_equal(server.chat("large", prompt), expected)
    assert server.state("other") == "loaded"
    if sys.platform == "linux":
        assert server.peak_resident_bytes() <= limit


@pytest.mark.parametrize("fault", ["away", "cut short", "overwritten"])
def test_a_disk_that_fails_ends_the_request_and_nothing_else(streaming, models, tmp_path, fault):
    weights, spare = copy("qwen3_moe", models) / "model.safetensors", tmp_path / "spare"
    copy("llama", models)
    shutil.copy2(weights, spare)
    server = streaming(models, ["qwen3_moe"], budget=0)
    expected = server.chat("qwen3_moe")
    other = server.stream("llama", max_tokens=300, **endless("llama"))
    reply = server.stream("qwen3_moe", max_tokens=4000, **endless("qwen3_moe"))
    next(other), next(reply), next(reply)
    if fault == "away":
        weights.unlink()
        cause = "No such file"
    elif fault == "cut short":
        os.truncate(weights, 1000)
        cause = "it ends too soon"
    else:
        with weights.open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(bytes(100))
        cause = "it has changed"
    error = list(reply)[-1]["error"]
    assert error["code"] == "device_error"
    assert f"read from disk, and model.safetensors cannot be read: {cause}" in error["message"]
    assert list(other)[-1]["choices"][0]["finish_reason"] == "length"
    spare.replace(weights)
    assert_equal(server.chat("qwen3_moe"), expected)


def test_the_setting_reloads_a_mixture_and_is_refused_for_other_models(serve):
    server = serve()
    expected, whole = server.chat("qwen3_moe"), server.models()["qwen3_moe"]["memory_bytes"]
    server.patch("qwen3_moe", stream_experts=True).raise_for_status()
    wait_for(lambda: server.state("qwen3_moe") == "loaded")
    assert server.models()["qwen3_moe"]["memory_bytes"] < whole
    assert_equal(server.chat("qwen3_moe"), expected)
    server.patch("qwen3_moe", stream_experts=None).raise_for_status()
    assert "experts" not in server.chat("qwen3_moe")["stats"]
    message = refusal(server.patch("llama", stream_experts=True), 400, "invalid_request")
    assert "not a mixture of experts" in message
    assert "profile" in refusal(
        server.patch("qwen3_moe:a", stream_experts=True), 400, "invalid_request"
    )
