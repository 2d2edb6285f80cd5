"""Large bodies and image files under a limit: served in turn, or refused with nothing lost."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.chats import endless, picture, user
from support.checkpoints import copy, editing
from support.inflate import inflate
from support.perch import EXTRA_ROOM, MB, Server, refusal, wait_for

LIMIT = 400 * MB + EXTRA_ROOM
SMALL = {"max_image_side": 32, "max_tokens": 2}
CHAT = "/v1/chat/completions"


def bitmaps(folder, megabytes, count):
    """Small pictures that decode quickly, each padded to the size with a hole in its file."""
    paths = [folder / f"{megabytes}-{number}.bmp" for number in range(count)]
    for number, path in enumerate(paths):
        picture(number).save(path)
        os.truncate(path, megabytes * MB)
    return paths


def naming(paths):
    return [user(*({"type": "image_url", "image_url": {"url": str(path)}} for path in paths))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with editing(copy("idefics3", folder) / "config.json") as config:
        config["text_config"]["max_position_embeddings"] = 1 << 20
    copy("llama", folder)
    inflate("llama", folder, 24, "big")
    (copy("llama", folder, "broken") / "model.safetensors").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def limited(folder, tmp_path_factory):
    flags = ["--model-dir", folder, "--allow-image-dir", folder, "--memory-limit", str(LIMIT)]
    with Server(tmp_path_factory.mktemp("home"), *flags, "--max-concurrent-requests", "2") as own:
        yield own


@pytest.fixture
def server(limited):
    """Every test must leave it with nothing held, and its peak under the limit."""
    yield limited
    wait_for(lambda: limited.status()["request_bytes"] == limited.status()["waiting"] == 0)
    if sys.platform == "linux":
        assert limited.peak_resident_bytes() <= LIMIT


@contextmanager
def sending(server, body, declared=None):
    """A connection on which a chat request has been sent. Leaving hangs up."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared or len(body)}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + body)
        yield connection


def padded(server, model, megabytes):
    return json.dumps(server.body(model, "Hello", user="x" * (megabytes * MB))).encode()


@pytest.mark.parametrize("spellings", [["{}"], ["{}", "file://{}"]])
def test_a_file_that_is_named_twelve_times_is_read_once(server, folder, spellings):
    (path,) = bitmaps(folder, 40, 1)
    names = [spellings[number % len(spellings)].format(path) for number in range(12)]
    assert server.chat("idefics3", naming(names), **SMALL)["stats"]["images_encoded"] <= 1


def test_files_that_could_never_fit_are_refused_and_evict_nothing(server, folder):
    server.load("big").raise_for_status()
    response = server.ask("idefics3", naming(bitmaps(folder, 40, 20)), **SMALL)
    assert "the memory limit" in refusal(response, 400, "prefill_memory_exceeded")
    assert server.state("big") == "loaded"


def test_a_body_that_could_never_fit_is_refused_and_evicts_nothing(server):
    server.load("big").raise_for_status()
    response = server.http.post(CHAT, content=padded(server, "idefics3", 140))
    assert "the memory limit" in refusal(response, 400, "prefill_memory_exceeded")
    assert server.state("big") == "loaded"


@pytest.mark.parametrize(("requests", "files"), [(3, 8), (2, 16)])
def test_requests_whose_files_fit_alone_are_all_served(server, folder, requests, files):
    paths = bitmaps(folder, 12, requests * files)

    def ask(number):
        return server.ask("idefics3", naming(paths[number::requests]), **SMALL)

    with ThreadPoolExecutor(requests) as pool:
        responses = list(pool.map(ask, range(requests)))
    assert [response.json().get("error") for response in responses] == [None] * requests


def test_bodies_that_fit_alone_are_all_served(server, folder):
    (path,) = bitmaps(folder, 12, 1)
    body = json.dumps(server.body("idefics3", [user(path.read_bytes())], **SMALL)).encode()
    with ThreadPoolExecutor(24) as pool:
        responses = list(pool.map(lambda _: server.http.post(CHAT, content=body), range(24)))
    assert [response.json().get("error") for response in responses] == [None] * 24


@pytest.mark.parametrize("carried_in", ["files", "body"])
def test_a_hang_up_in_the_queue_frees_what_the_request_held(server, folder, carried_in):
    paths = bitmaps(folder, 12, 4)
    messages = naming(paths) if carried_in == "files" else [user(*(p.read_bytes() for p in paths))]
    body = json.dumps(server.body("idefics3", messages, **SMALL)).encode()
    # Two replies take both of the model's places.
    streams = [server.stream("idefics3", max_tokens=10**6, **endless("idefics3")) for _ in "ab"]
    try:
        assert all(next(stream) for stream in streams)
        with sending(server, body):
            wait_for(lambda: server.status()["request_bytes"] > 40 * MB)
            wait_for(lambda: server.status()["waiting"] == 1)
        wait_for(lambda: server.status()["waiting"] == 0)
        assert server.status()["running"] == 2
    finally:
        for stream in streams:
            stream.close()


def test_a_large_body_evicts_a_model_only_if_it_will_be_served(server, folder):
    server.load("big").raise_for_status()
    (path,) = bitmaps(folder, 34, 1)
    body = json.dumps(server.body("idefics3", [user(path.read_bytes())], **SMALL)).encode()
    for content, status, code in [
        (padded(server, "idefics3", 45), 400, "prefill_memory_exceeded"),
        (padded(server, "unknown", 95), 404, "model_not_found"),
        (padded(server, "broken", 45), 409, "model_load_failed"),
        (body[:-2], 400, "invalid_request"),
    ]:
        refusal(server.http.post(CHAT, content=content), status, code)
        assert server.state("big") == "loaded", code

    with sending(server, body[:-2], len(body)) as cut_short:
        cut_short.shutdown(socket.SHUT_WR)
        assert b" 200 " not in cut_short.recv(100)
    with sending(server, b"{", len(body)), sending(server, body[:MB], len(body)):
        server.chat("idefics3")
        assert server.state("big") == "loaded"

    assert server.http.post(CHAT, content=body).status_code == 200
    assert server.state("big") == "unloaded"


def test_files_for_a_model_that_cannot_see_evict_nothing(server, folder):
    server.load("big").raise_for_status()
    response = server.ask("llama", naming(bitmaps(folder, 40, 4)), **SMALL)
    refusal(response, 400, "vision_unavailable")
    assert server.state("big") == "loaded"
