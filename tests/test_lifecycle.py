"""Loading on demand, idling out, and coming back at launch."""

from concurrent.futures import ThreadPoolExecutor

from support.chats import endless
from support.perch import refusal, wait_for


def test_many_requests_load_a_model_once(serve):
    server = serve()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: server.chat("qwen3"), range(8)))
    assert (
        "".join(path.read_text() for path in (server.home / "logs").iterdir()).count("loaded qwen3")
        == 1
    )


def test_an_idle_model_goes_after_its_ttl_unless_it_is_pinned(serve):
    server = serve()
    server.patch("qwen3", ttl_seconds=1, is_pinned=True)
    server.patch("llama", ttl_seconds=1)
    server.load("qwen3"), server.load("llama")
    wait_for(lambda: server.state("llama") == "unloaded")
    assert server.state("qwen3") == "loaded"


def test_one_model_is_the_default(serve):
    server = serve()
    assert refusal(server.ask(None), 400, "invalid_request")
    server.patch("llama", is_default=True)
    server.patch("qwen3", is_default=True)
    assert server.chat(None)["model"] == server.chat("default")["model"] == "qwen3"
    assert not server.settings("llama")["is_default"]


def test_models_that_were_on_come_back(serve):
    server = serve()
    server.load("llama"), server.chat("idefics3"), server.load("qwen3"), server.unload("qwen3")
    server.stop()
    server = serve()
    wait_for(lambda: server.state("llama") == server.state("idefics3") == "loaded")
    assert server.state("qwen3") == "unloaded" and server.status()["notices"] == []


def test_a_model_that_was_at_work_when_the_process_died_is_left_off(serve):
    server = serve()
    server.chat("qwen3")
    stream = server.stream("llama", max_tokens=4000, **endless("llama"))
    next(stream)
    server.process.kill()
    server.process.wait(60)
    stream.close()

    server = serve()
    wait_for(lambda: server.state("qwen3") == "loaded")
    (notice,) = server.status()["notices"]
    assert "llama" in notice["text"] and server.state("llama") == "unloaded"
    assert server.ask("llama").status_code == 200
    server.stop()
    assert serve().status()["notices"] == []
