"""Nothing is computed twice, and the answers are those of a server with no caches."""

import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chats import (
    assert_equal,
    assistant,
    cached,
    distance,
    encoded,
    encoded_images,
    endless,
    picture,
    text_of,
    user,
    words,
)
from support.checkpoints import copy, editing_tensors
from support.perch import refusal, store_settings, wait_for
from support.places import STATE_FAMILIES, VISION_FAMILIES

SYSTEM = {"role": "system", "content": words(30, seed=99)}
# More than the tokens of any fixture's generation prompt.
OPENING = 20
WITH_CHECKPOINTS = ("qwen3_5", "qwen3_next", "qwen4", "gemma", "glm5", "gpt", "lfm2", "nemotron")
pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(scope="module")
def cold(shared_server):
    """The answers of a server with no caches. Every back end is held to the same ones."""
    server, answers = shared_server("--no-cache"), {}

    def chat(family, messages, **options):
        key = json.dumps([family, messages, options])
        if key not in answers:
            answers[key] = server.chat(family, messages, **options)
        return answers[key]

    return chat


def turn(family, seed, length=40):
    return user(*([picture(seed)] if family in VISION_FAMILIES else []), words(length, seed))


def prompt_tokens(completion):
    return completion["usage"]["prompt_tokens"]


def checked(server, cold, family, messages, **options):
    answer = server.chat(family, messages, **options)
    expected = cold(family, messages, **options)
    assert cached(expected) == 0
    assert_equal(answer, expected)
    return answer


def entries(server):
    return sorted((server.home / "cache").glob("*"))


@pytest.mark.parametrize("family", STATE_FAMILIES)
@pytest.mark.parametrize("length", [1, 150])
def test_follow_ups_edits_and_regenerations_reuse_what_came_before(serve, cold, family, length):
    server, messages, previous = serve(), [SYSTEM], []
    for seed in range(3):
        messages = [*messages, turn(family, seed, length)]
        answer = checked(server, cold, family, messages)
        assert encoded_images(answer) == (family in VISION_FAMILIES)
        assert not previous or cached(answer) >= prompt_tokens(previous[-1]) - OPENING
        previous.append(answer)
        messages = [*messages, assistant(words(5, seed))]

    regenerated = checked(server, cold, family, messages[:-1])
    assert cached(regenerated) >= prompt_tokens(regenerated) - OPENING
    edited = checked(server, cold, family, [*messages[:3], user("sky")])
    assert cached(edited) >= prompt_tokens(previous[0]) - OPENING
    assert cached(checked(server, cold, family, [SYSTEM, user("lake")])) >= 30


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_vl"])
def test_the_reply_is_reused_where_the_template_keeps_it(serve, cold, family):
    server = serve()
    (token,) = server.encode(family, "7")
    first = server.chat(family, [turn(family, 0)], max_tokens=300, logit_bias={str(token): 100})
    second = checked(
        server, cold, family, [turn(family, 0), assistant(text_of(first)), user("and")]
    )
    assert cached(second) >= prompt_tokens(first) + 299


@pytest.mark.parametrize("family", STATE_FAMILIES)
def test_a_restart_restores_from_disk(serve, cold, family):
    server, messages = serve(), [SYSTEM, turn(family, 1, 200), turn(family, 2)]
    first = server.chat(family, messages)
    assert server.stop() == 0
    server = serve()
    answer = checked(server, cold, family, [*messages, assistant("so"), user("and")])
    assert cached(answer) >= prompt_tokens(first) - OPENING
    assert encoded_images(answer) == 0
    assert encoded_images(checked(server, cold, family, [turn(family, 2)])) == 0


@pytest.mark.parametrize("family", STATE_FAMILIES)
def test_batched_equals_solo(serve, cold, family):
    server, long = serve(), {"max_tokens": 40, **endless(family)}
    stream = server.stream(family, max_tokens=4000, **endless(family))
    next(stream), next(stream)
    requests = [
        (
            [turn(family, seed, 10 + 60 * seed) if seed % 2 else user(words(7 * seed + 1, seed))],
            long | ({"temperature": 0.8, "seed": seed, "top_k": 5} if seed % 3 == 0 else {}),
        )
        for seed in range(7)
    ]
    with ThreadPoolExecutor(7) as pool:
        answers = list(
            pool.map(lambda request: server.chat(family, request[0], **request[1]), requests)
        )
    stream.close()
    assert max(answer["stats"]["max_batch"] for answer in answers) > 2
    for answer, (messages, options) in zip(answers, requests, strict=True):
        assert_equal(answer, cold(family, messages, **options))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_count_by_their_pixels(serve, cold, family):
    server = serve()

    def ask(*items):
        return checked(server, cold, family, [user(*items, "What?")])

    first = ask(picture(1))
    assert distance(first, ask(picture(2))) > 0.01
    assert encoded_images(ask("Other words", picture(2), picture(3), picture(1))) == 1
    assert encoded_images(ask("Another file", encoded(picture(1), "BMP"))) == 0
    assert encoded_images(ask(picture(4), picture(4))) == 1
    smaller = checked(server, cold, family, [user(picture(1), "What?")], max_image_side=64)
    # Some towers take one size alone.
    assert encoded_images(smaller) == (distance(smaller, first) > 0.001)


@pytest.mark.parametrize("family", STATE_FAMILIES)
def test_work_in_flight_is_shared(serve, cold, family):
    server, shared = serve(), turn(family, 5, 300)["content"]
    conversations = [[user(*shared, ending)] for ending in ("red", "red", "blue sky", "lake")]
    conversations.append([user("Elsewhere", *shared[:-1])])
    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda messages: server.chat(family, messages), conversations))
    assert sum(map(encoded_images, answers)) == (family in VISION_FAMILIES)
    # A model with checkpoints may prefill past the shared prefix before another request arrives.
    computed = [answer for answer in answers[:4] if cached(answer) < prompt_tokens(answer) - 40]
    assert len(computed) <= (2 if family.startswith(WITH_CHECKPOINTS) else 1)
    for answer, messages in zip(answers, conversations, strict=True):
        assert_equal(answer, cold(family, messages))


def test_changed_weights_are_a_miss(serve, models):
    folder = copy("qwen3_vl", models)
    server, messages = serve(models=models), [turn("qwen3_vl", 0)]
    server.chat("qwen3_vl", messages)
    server.stop()
    with editing_tensors(folder) as tensors:
        tensors["model.visual.merger.norm.weight"] = -tensors["model.visual.merger.norm.weight"]
    answer = serve(models=models).chat("qwen3_vl", messages)
    assert (cached(answer), encoded_images(answer)) == (0, 1)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "delete"])
def test_damaged_files_cost_a_miss_once(serve, cold, family, damage):
    server, messages = serve(), [turn(family, 0, 300)]
    server.chat(family, messages)
    server.stop()
    files = entries(server)
    contents = [path.read_bytes() for path in files]
    for index, (path, data) in enumerate(zip(files, contents, strict=True)):
        flipped = data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]
        path.write_bytes(
            {"flip": flipped, "cut": data[:-1], "swap": contents[index - 1]}.get(damage, data)
        )
    (server.home / "cache/partial-leftover").write_bytes(b"PERCH")
    server = serve()
    if damage == "delete":
        shutil.rmtree(server.home / "cache")
    assert cached(checked(server, cold, family, messages)) == 0
    server.stop()
    assert not (server.home / "cache/partial-leftover").exists()
    assert cached(checked(serve(), cold, family, messages)) > 300


def test_files_are_private_and_written_when_idle_so_that_a_kill_loses_nothing(serve):
    server = serve()
    server.chat("llama", words(300))
    wait_for(lambda: server.http.get("/v1/cache").json()["unwritten_bytes"] == 0)
    server.process.kill()
    for path in [server.home / "cache", *entries(server)]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert cached(serve().chat("llama", words(300))) > 300


def test_two_processes_keep_one_budget_and_the_newest_entries(serve, cold):
    servers = [serve("--disk-cache", "2MB") for _ in range(2)]
    for seed in range(12):
        checked(servers[seed % 2], cold, "llama", words(200, seed))
    for server in servers:
        server.stop()
    assert 1 << 20 < sum(path.stat().st_size for path in entries(servers[0])) <= 2 << 20
    server = serve("--disk-cache", "2MB")
    assert cached(checked(server, cold, "llama", words(200, 11))) > 200
    assert cached(checked(server, cold, "llama", words(200, 0))) < 20


@pytest.mark.parametrize("obstacle", ["off", "full", "unwritable"])
def test_without_a_disk_the_ram_tier_still_works(serve, tmp_path, obstacle):
    home = tmp_path / "home"
    settings = {"off": {"disk_bytes": 0}, "full": {"disk_floor_bytes": 1 << 60}}
    store_settings(home, cache=settings.get(obstacle, {}))
    if obstacle == "unwritable":
        (home / "cache").symlink_to("/dev/null")
    server = serve()
    assert [cached(server.chat("llama", words(99))) > 99 for _ in range(2)] == [False, True]
    assert server.stop() == 0
    assert entries(server) == []


def test_what_ram_cannot_hold_goes_by_way_of_the_disk(serve, cold, tmp_path):
    budgets = {"prefix_ram_bytes": 1000, "image_ram_bytes": 1000}
    store_settings(tmp_path / "home", cache=budgets)
    server, messages = serve(), [turn("qwen3_5", 0, 400)]
    server.chat("qwen3_5", messages)
    assert cached(checked(server, cold, "qwen3_5", messages)) > 400
    assert server.http.get("/v1/cache").json()["prefix_ram_bytes"] <= 1000


def test_clearing_empties_both_tiers(serve):
    server, messages = serve(), [turn("idefics3", 0)]
    server.chat("idefics3", messages)
    wait_for(lambda: entries(server))
    status = server.http.delete("/v1/cache").json()
    assert [status[f"{tier}_bytes"] for tier in ("prefix_ram", "image_ram", "disk")] == [0, 0, 0]
    assert entries(server) == []
    answer = server.chat("idefics3", messages)
    assert (cached(answer), encoded_images(answer)) == (0, 1)


def test_a_slow_reader_stalls_nobody_and_the_queue_is_bounded(serve, models):
    server = serve("--max-concurrent-requests", "1")
    unread = server.stream(
        "llama", max_tokens=1500, logprobs=True, top_logprobs=20, **endless("llama")
    )
    next(unread)
    assert server.chat("qwen3")["stats"]["max_batch"] == 1
    with ThreadPoolExecutor(90) as pool:
        responses = list(pool.map(lambda _: server.ask("llama", max_tokens=20), range(90)))
    refused = [response for response in responses if response.status_code != 200]
    assert 0 < len(refused) <= 90 - 64
    assert all(refusal(r, 503, "overloaded") and r.headers["Retry-After"] for r in refused)
    assert list(unread)[-1]["choices"][0]["finish_reason"] == "length"
