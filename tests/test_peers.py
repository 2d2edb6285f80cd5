"""Who may borrow, what crosses the network, and what happens when a peer goes away."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from support.chats import assert_equal, endless, words
from support.checkpoints import copy, editing_tensors
from support.inflate import inflate
from support.peers import KEY, Wire, borrowing, end, port_of, tcp_sockets
from support.perch import EXTRA_ROOM, MB, refusal, run, store_settings, wait_for
from support.places import TINY

HYBRID = "qwen3_5_moe"


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """A hybrid mixture whose long prompts take a while, beside a model that stays local."""
    models = tmp_path_factory.mktemp("models")
    inflate(HYBRID, models, 6)
    copy("llama", models)
    return models


def assert_idle(server):
    wait_for(lambda: (own := server.status())["request_bytes"] == 0 and own["running"] == 0)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
@pytest.mark.parametrize("lenders", [1, 2])
def test_a_lost_peer_fails_its_requests_and_nothing_else(serve, lend, slow, lenders, fault, phase):
    victim, *others = [lend(models=slow) for _ in range(lenders)]
    urls = [own.url for own in [victim, *others]]
    server = serve(*borrowing(*(urls if phase == "decode" else urls[::-1])), models=slow)
    server.patch(HYBRID, use_peers=True)
    expected, local = server.chat(HYBRID), server.chat("llama")
    assert len(server.models()[HYBRID]["stages"]) == 1 + lenders
    options = {"max_tokens": 100_000} | endless(HYBRID)
    with ThreadPoolExecutor(2) as pool:
        prompts = [words(30_000 if phase == "prefill" else 3, seed) for seed in range(2)]
        answers = [pool.submit(server.ask, HYBRID, prompt, **options) for prompt in prompts]
        wait_for(lambda: victim.status()["running"] == 2)
        if phase == "decode":
            # A later request has come and gone, so the prompts before it are done.
            server.chat(HYBRID, words(5))
        victim.process.send_signal(fault)
        assert_equal(server.chat("llama"), local)
        for answer in answers:
            message = refusal(answer.result(), 503, "device_error")
            assert message.startswith(f"Peer {victim.url}: ")
            assert ("not answered" if fault == signal.SIGSTOP else "lost") in message
    for survivor in [server, *others]:
        assert_idle(survivor)
    if others:
        assert_equal(server.chat(HYBRID), expected)
        assert [own["peer"] for own in server.models()[HYBRID]["stages"]] == [None, others[0].url]
        return
    assert victim.url in refusal(server.ask(HYBRID), 503, "device_error")
    wait_for(lambda: server.status()["model_bytes"] == server.models()["llama"]["memory_bytes"])
    if fault == signal.SIGSTOP:
        victim.process.send_signal(signal.SIGCONT)
        wait_for(lambda: victim.status()["model_bytes"] == 0)
        assert_idle(victim)
    else:
        victim.process.wait()
        lend("--port", port_of(victim), models=slow)
    wait_for(lambda: server.state(HYBRID) != "loading")
    assert_equal(server.chat(HYBRID), expected)
    assert victim.url not in server.notices()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_a_lender_frees_its_part_when_the_borrower_is_lost(lend, fault):
    lender = lend()
    borrower = lend(*borrowing(lender.url))
    borrower.patch(HYBRID, use_peers=True)
    reply = borrower.stream(HYBRID, max_tokens=4000, **endless(HYBRID))
    next(reply), next(reply)
    borrower.process.send_signal(fault)
    wait_for(lambda: lender.status()["model_bytes"] == 0)
    assert_idle(lender)
    assert lender.status()["loans"] == []
    assert {model["state"] for model in lender.models().values()} == {"unloaded"}
    reply.close()


def test_a_cancelled_request_is_freed_on_every_stage(serve, lend, slow):
    lender = lend(models=slow)
    server = serve(*borrowing(lender.url), models=slow)
    server.patch(HYBRID, use_peers=True)
    expected = server.chat(HYBRID)
    for prompt in (words(3), words(30_000)):
        reply = server.stream(HYBRID, prompt, max_tokens=4000, **endless(HYBRID))
        next(reply)
        wait_for(lambda: lender.status()["running"] == 1)
        reply.close()
        assert_idle(server)
        assert_idle(lender)
    assert_equal(server.chat(HYBRID), expected)


class OtherVersion(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("Upgrade", "perch/99.0.0+1")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_peers_that_cannot_be_used_are_named(serve, lend, tmp_path):
    for folder, name in [("altered", None), ("renamed", "other-name"), ("empty", "llama")]:
        (tmp_path / folder).mkdir()
        copy("llama" if folder == "empty" else HYBRID, tmp_path / folder, name)
    with editing_tensors(tmp_path / "altered" / HYBRID) as tensors:
        name = next(name for name in tensors if "layers.2.mlp.experts" in name)
        tensors[name].flat[77] += np.ones((), tensors[name].dtype)
    newer = HTTPServer(("127.0.0.1", 0), OtherVersion)
    threading.Thread(target=newer.serve_forever, daemon=True).start()
    unusable = {
        lend(models=tmp_path / "altered").url: "has other weights",
        lend(models=tmp_path / "empty").url: "has no copy",
        lend(key="another-key").url: "refused the key",
        lend(env={"PERCH_DEVICE": "metal", "PERCH_PRECISION": ""}).url: "in bfloat16",
        serve().url: "does not lend",
        f"http://127.0.0.1:{newer.server_port}": "another version, perch/99.0.0",
    }
    good = lend(models=tmp_path / "renamed")
    server = serve(*borrowing(*unusable, good.url.removeprefix("http://") + "/v1/"))
    server.patch(HYBRID, use_peers=True)
    server.chat(HYBRID)
    assert [own["peer"] for own in server.models()[HYBRID]["stages"]] == [None, good.url]
    notices = [notice["text"] for notice in server.status()["notices"]]
    for url, cause in unusable.items():
        assert any(f"{url} is not used" in text and cause in text for text in notices), cause
    newer.shutdown()
    newer.server_close()


def test_a_model_that_fits_nowhere_is_refused_with_the_figures(serve, lend, models):
    inflate("llama", models, 24, "large")
    flags = ["--memory-limit", str(160 * MB + EXTRA_ROOM)]
    small, blank = lend(*flags, models=models), lend(models=TINY / "qwen3")
    server = serve(*flags, *borrowing(small.url, blank.url), models=models)
    message = refusal(server.ask("large"), 507, "insufficient_memory")
    assert "its peers lend" in message
    assert f"Peer {blank.url}: It has no copy of large" in message
    end(blank)
    assert "cannot be reached" in refusal(server.ask("large"), 503, "device_error")
    assert small.status()["loans"] == []


def test_nothing_readable_crosses_the_network_and_damage_is_caught(serve, lend):
    lender = lend()
    wire = Wire(lender)
    server = serve(*borrowing(wire.url))
    server.patch(HYBRID, use_peers=True)
    expected = server.chat(HYBRID, words(600))
    recorded = bytes(wire.recorded)
    assert len(recorded) > 600 * 64 * 4
    assert not any(text.encode() in recorded for text in (KEY, HYBRID, "tokens"))
    # The top bytes of floats would stand out.
    counts = np.bincount(np.frombuffer(recorded, np.uint8))
    assert counts.max() < 1.5 * counts.mean()
    if sys.platform == "linux":
        for process in (server, lender):
            sockets = tcp_sockets(process)
            assert {address for address, _, _ in sockets} == {"0100007F"}
            assert [port for _, port, listens in sockets if listens] == [int(port_of(process))]

    reply = server.stream(HYBRID, max_tokens=4000, **endless(HYBRID))
    next(reply), next(reply)
    wire.damages.set()
    assert list(reply)[-1]["error"]["code"] == "device_error"
    assert_equal(server.chat(HYBRID, words(600)), expected)
    wire.close()


def test_sharing_needs_keys_and_proper_addresses(serve, tmp_path):
    for flags, cause in [
        (["--share"], "--share needs an --api-key"),
        (["--peer", "studio.local"], "need a peer key"),
        (["--peer", "ftp://studio.local", "--peer-key", "k"], "is not a peer's address"),
    ]:
        ran = run(tmp_path / "home", "serve", "--port", "0", *flags)
        assert ran.returncode != 0
        assert cause in ran.stderr
    server = serve()
    assert "needs peers" in refusal(server.patch(HYBRID, use_peers=True), 400, "invalid_request")
    refusal(server.http.get("/v1/share"), 403, "forbidden")


def test_stored_settings_do_what_the_flags_do(serve, lend, tmp_path):
    lender = lend()
    assert "no other Mac can reach it" in lender.notices()
    peers, models = {"urls": [lender.url], "key": KEY}, {HYBRID: {"use_peers": True}}
    store_settings(tmp_path / "home", peers=peers, models=models)
    serve().chat(HYBRID)
    assert [loan["model"] for loan in lender.status()["loans"]] == [HYBRID]
