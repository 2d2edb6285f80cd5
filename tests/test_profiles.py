"""Profiles, and the list of recent requests."""

from support.chats import endless, words
from support.perch import refusal, wait_for


def test_a_profile_is_the_same_weights_under_other_settings(serve):
    server = serve()
    server.patch("llama", max_tokens=5, model_alias="bird")
    server.patch("llama:brief", max_tokens=2).raise_for_status()

    def length(model, **options):
        answer = server.chat(model, **{"max_tokens": None} | endless("llama") | options)
        return answer["model"], answer["usage"]["completion_tokens"]

    assert length("llama") == ("llama", 5)
    loaded = server.status()["model_bytes"]
    assert length("bird:brief") == ("llama:brief", 2)
    assert length("llama:brief", max_tokens=3) == ("llama:brief", 3)
    assert server.status()["model_bytes"] == loaded
    assert "It has brief" in refusal(server.ask("llama:long"), 404, "model_not_found")
    assert "is_pinned" in refusal(
        server.patch("llama:brief", is_pinned=True), 400, "invalid_request"
    )
    assert "top_p" in refusal(server.patch("llama:brief", top_p=2), 400, "invalid_request")
    assert "name" in refusal(server.patch("llama:a b", top_p=1), 400, "invalid_request")

    server.stop()
    server = serve()
    assert server.models()["llama:brief"]["profile_of"] == "llama"
    refusal(server.http.delete("/v1/models/llama"), 400, "invalid_request")
    server.http.delete("/v1/models/llama:brief").raise_for_status()
    assert "llama:brief" not in server.models()
    assert server.settings("llama")["max_tokens"] == 5


def test_recent_requests_have_figures_and_errors_but_no_prompts(serve):
    server = serve()
    for _ in range(2):
        list(server.stream("llama", "secret " + words(100)))
    server.ask("llama", [{"role": "secret", "content": "secret"}])
    server.ask("nobody", "secret")
    stream = server.stream("llama", "secret", max_tokens=None, **endless("llama"))
    next(stream)
    stream.close()

    wait_for(lambda: len(server.http.get("/v1/requests").json()) == 5)
    response = server.http.get("/v1/requests")
    left, unknown, invalid, warm, cold = response.json()
    assert "secret" not in response.text
    assert [r["error"] for r in (left, unknown, invalid, warm)] == [
        "cancelled",
        "model_not_found",
        "invalid_request",
        None,
    ]
    assert (cold["cached_tokens"], cold["completion_tokens"], cold["status"]) == (0, 8, 200)
    assert 0 < warm["cached_tokens"] < warm["prompt_tokens"]
    assert warm["first_token_milliseconds"] <= warm["milliseconds"]
