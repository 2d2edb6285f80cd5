"""What the server may read, and who may call it."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.chats import assert_equal, encoded, picture, user
from support.perch import refusal, run

MODEL = "idefics3"


def at(url):
    return [user({"type": "image_url", "image_url": {"url": str(url)}})]


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits += 1
        target = {"/moved": "/image", "/loop": "/loop", "/file": "file:///x.png"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/gone" else 200)
        if target:
            self.send_header("Location", target)
        if self.path == "/huge":
            self.send_header("Content-Length", str(51 << 20))
        self.end_headers()
        self.wfile.write(encoded(picture()))

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.visits, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_loopback_addresses_need_a_flag(tiny, site):
    for url in (site.url, site.url.replace("127.0.0.1", "localhost")):
        assert "--allow-private-urls" in refusal(tiny.ask(MODEL, at(url)), 400, "invalid_image")
    assert site.visits == 0


def test_images_by_address(serve, site):
    server = serve("--allow-private-urls")
    assert_equal(server.chat(MODEL, at(f"{site.url}/moved")), server.chat(MODEL, [user(picture())]))
    for path, cause in [
        ("loop", "redirects"),
        ("gone", "404"),
        ("huge", "50 MB"),
        ("file", "only http"),
    ]:
        assert cause in refusal(server.ask(MODEL, at(f"{site.url}/{path}")), 400, "invalid_image")


def test_files_are_read_only_under_an_allowed_folder(serve, tiny, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    inside, outside = allowed / "a b.png", tmp_path / "allowed-not.png"
    picture().save(inside), picture().save(outside)
    (allowed / "link.png").symlink_to(outside)
    server = serve("--allow-image-dir", allowed)
    assert_equal(server.chat(MODEL, at(inside)), server.chat(MODEL, at(inside.as_uri())))
    for path in (outside, allowed / "link.png", allowed / "../allowed-not.png", allowed):
        assert "--allow-image-dir" in refusal(server.ask(MODEL, at(path)), 400, "invalid_image")
    assert refusal(tiny.ask(MODEL, at(inside)), 400, "invalid_image")


def test_listed_origins_and_hosts_get_in_and_a_key_opens_no_others(serve):
    origin = {"Origin": "https://app.example"}
    server = serve(
        "--api-key", "k", "--allow-origin", origin["Origin"], "--allow-host", "mac.example"
    )

    def get(headers):
        return server.http.get("/v1/models", headers={"x-api-key": "k"} | headers)

    preflight = server.http.options("/v1/chat/completions", headers=origin)
    assert preflight.status_code == 204
    assert get(origin).headers["Access-Control-Allow-Origin"] == origin["Origin"]
    assert get({"Host": "mac.example:8000"}).status_code == 200
    for foreign in [{"Origin": "https://other.example"}, {"Host": "other.example"}]:
        assert refusal(get(foreign), 403, "forbidden")
    assert (
        server.http.post("/v1/messages", json={}).json()["error"]["type"] == "authentication_error"
    )


def test_limits_refuse_at_once(tiny):
    deep = b'{"a":' * 200 + b"1" + b"}" * 200
    assert "recursion" in refusal(
        tiny.http.post("/v1/responses", content=deep), 400, "invalid_request"
    )
    assert refusal(
        tiny.http.post("/v1/embeddings", content=bytes(257 << 20)), 413, "request_too_large"
    )
    dots = [user(*[picture(size=(1, 1))] * 513)]
    assert "512 images" in refusal(tiny.ask(MODEL, dots), 400, "invalid_request")
    with socket.create_connection(("127.0.0.1", tiny.http.base_url.port), 60) as connection:
        connection.sendall(
            b"POST /v1/rerank HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert b" 413 " in connection.recv(100)


def test_a_busy_port_is_named(tiny, tmp_path):
    port = str(tiny.http.base_url.port)
    assert port in run(tmp_path, "serve", "--port", port).stderr


@pytest.mark.parametrize("origin", ["http://localhost:5173", "http://127.0.0.1:3000"])
def test_a_page_on_localhost_can_call_and_read(shared_server, origin):
    server, page = shared_server("--api-key", "k"), {"Origin": origin}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    for route in ("/v1/chat/completions", "/api/chat"):
        preflight = server.http.options(route, headers=page | asks)
        assert preflight.status_code == 204
        assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
        assert preflight.headers["Access-Control-Allow-Headers"] == "x-api-key"
        for response in (preflight, server.http.post(route, headers=page)):
            assert response.headers["Access-Control-Allow-Origin"] == origin
    answer = server.http.get("/v1/models", headers=page | {"x-api-key": "k"}).raise_for_status()
    assert answer.headers["Access-Control-Allow-Origin"] == origin


def test_half_of_a_surrogate_pair_is_a_replacement_character(tiny):
    def prompt_tokens(route, text):
        messages = [{"role": "user", "content": text}]
        body = {"model": "llama", "messages": messages, "input": text}
        body |= {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
        response = tiny.http.post(route, content=json.dumps(body | {"stream": False, text: text}))
        assert response.status_code == 200, response.text
        return tiny.http.get("/v1/requests").json()[0]["prompt_tokens"]

    for route in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"):
        assert prompt_tokens(route, "cut \ud83d") == prompt_tokens(route, "cut \ufffd") > 0
    body = json.dumps(
        {"model": "llama", "prompt": "\ude00 😀 \\ud83d", "add_special_tokens": False}
    )
    tokens = tiny.http.post("/tokenize", content=body).json()["tokens"]
    assert tokens == tiny.encode("llama", "\ufffd 😀 \\ud83d")
