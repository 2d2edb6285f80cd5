"""What an operator sees: /metrics, and refusals in /v1/requests and the log."""

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from support.chats import picture, user, words
from support.checkpoints import copy
from support.perch import Server, wait_for

SECRET = "swordfish"
SAID = [{"role": "user", "content": SECRET}]


def scrape(server):
    response = server.http.get("/metrics")
    assert response.headers["Content-Type"].startswith("application/openmetrics-text")
    families = text_string_to_metric_families(response.text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    named = [sample for sample in samples if sample.name == f"perch_{name}"]
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def test_metrics_add_up_to_what_clients_were_told(serve, models):
    name = 'a "quoted" bird'
    copy("llama", models, name)
    server = serve(models=models)
    assert total(scrape(server), "memory_process_bytes") > 0
    usages = [server.chat(alias, words(100))["usage"] for alias in (name, f"{name}:latest")]
    server.ask("nobody")
    samples = scrape(server)

    chat = {"route": "/v1/chat/completions", "method": "POST"}
    assert [total(samples, "requests_total", status=s, **chat) for s in ("200", "404")] == [2, 1]
    assert total(samples, "request_errors_total", code="model_not_found") == 1
    assert total(samples, "request_duration_seconds_count", **chat) == 3
    assert total(samples, "time_to_first_token_seconds_count", model=name) == 2
    for kind in ("prompt_tokens", "completion_tokens"):
        assert total(samples, f"{kind}_total", model=name) == sum(usage[kind] for usage in usages)
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert total(samples, "cached_tokens_total", model=name) == cached > 0
    assert total(samples, "models_loaded") == 1
    assert total(samples, "model_memory_bytes", model=name) == server.models()[name]["memory_bytes"]
    assert total(samples, "cache_bytes", cache="prefix_ram") > 0

    stream = server.stream(name, max_tokens=None, logit_bias={"5": 100})
    next(stream)
    stream.close()
    wait_for(lambda: total(scrape(server), "request_errors_total", code="cancelled") == 1)
    wait_for(lambda: total(scrape(server), "requests_running") == 0)


def test_clients_cannot_add_series(serve):
    server = serve()

    def series_after(word):
        server.ask(word), server.load(word), server.http.get(f"/{word}")
        server.http.request(word.upper(), "/health")
        scrape(server)
        return len(scrape(server))

    assert series_after("wren") == series_after("owl")


def test_metrics_need_the_key(shared_server):
    assert shared_server("--api-key", "k").http.get("/metrics").status_code == 401


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    copy("llama", models)
    (copy("llama", models, "fussy") / "chat_template.jinja").write_text(
        "{{ raise_exception('Nobody may say ' ~ messages | tojson) }}"
    )
    with Server(tmp_path_factory.mktemp("home"), "--model-dir", models) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "body", "code", "why"),
    [
        ("/v1/chat/completions", {"messages": SECRET}, "invalid_request", "`messages`"),
        ("/v1/chat/completions", {"top_k": SECRET * 99}, "invalid_request", "expected u32"),
        ("/v1/chat/completions", {"model": "fussy"}, "invalid_request", "Nobody may say"),
        ("/v1/chat/completions", {"guided_regex": f"{SECRET}("}, "invalid_request", "pattern"),
        ("/v1/chat/completions", {"messages": [user(picture())]}, "vision_unavailable", "images"),
        ("/v1/chat/completions", {"messages": [user(b"swordfish")]}, "invalid_image", "PNG"),
        ("/v1/completions", {"prompt": SECRET * 9999}, "context_length_exceeded", "Shorten"),
        ("/v1/messages", {"top_p": SECRET}, "invalid_request", "`top_p`"),
        ("/v1/messages/count_tokens", {"model": "fussy"}, "invalid_request", "Nobody may say"),
        ("/v1/responses", {"input": SECRET, "top_p": 9}, "invalid_request", "`top_p`"),
        ("/v1/embeddings", {"input": SECRET}, "invalid_request", "an embedding model"),
        ("/api/chat", {"options": {"seed": SECRET}}, "invalid_request", "`options.seed`"),
        ("/api/generate", {"model": "nobody", "prompt": SECRET}, "model_not_found", "nearest"),
    ],
)
def test_a_refusal_says_what_and_why_with_no_prompt(strict, route, body, code, why):
    body = {"model": "llama", "messages": SAID, "max_tokens": 1} | body
    before = len(strict.http.get("/v1/requests").json())
    status = strict.http.post(route, json=body).status_code
    record, *earlier = strict.http.get("/v1/requests").json()
    assert (len(earlier), record["route"], record["status"]) == (before, f"POST {route}", status)
    assert (record["model"], record["error"]) == (body["model"], code)
    assert why in record["error_message"]
    line = strict.log().splitlines()[-1]
    assert all(part in line for part in (route, body["model"], code, record["error_message"]))
    assert SECRET not in strict.log() + str(record)
