"""The real Claude Code, Codex and OpenCode, started by `perch launch`."""

from itertools import pairwise

from agents import script

# Tokens at the end of one prompt that the next may compute again.
SLACK = 64
# About twice an agent's first prompt, with room for Claude Code's own reserve.
SMALL_WINDOW = 60_000
# A few steps fill it. Codex recovers only while all its steps together are under the told window.
SHRUNK_WINDOW = 40_000
OVERFLOW = "context_length_exceeded"


def assert_each_continues_the_last(requests):
    assert [request["error"] for request in requests] == [None] * len(requests)
    for last, request in pairwise(requests):
        assert request["cached_tokens"] >= last["prompt_tokens"] - SLACK, requests


def test_a_first_turn_and_a_cached_second(agent):
    assert script.GREETED in agent.ask(script.GREET)
    assert script.REPEATED in agent.ask(script.REPEAT, again=True)
    assert_each_continues_the_last(agent.requests(2))
    # Claude Code keeps its own state in `.claude.json`.
    for name in agent.client.files.keys() - {".claude.json"}:
        assert (agent.home / name).read_text().startswith(agent.client.files[name])


def test_a_tools_round_trip(agent):
    assert script.READ_IT in agent.ask(script.READ)
    assert_each_continues_the_last(agent.requests(2))


def test_an_mcp_tool(agent):
    assert script.COUNTED in agent.ask(script.COUNT)
    assert_each_continues_the_last(agent.requests(2))


def test_an_image(agent):
    assert script.SAW in agent.ask(script.LOOK)
    assert_each_continues_the_last(agent.requests(2))


def test_the_agent_knows_the_window_and_compacts_before_it_is_full(agent):
    agent.set_window(SMALL_WINDOW)
    assert script.RECOVERED in agent.ask(script.SURVEY)
    requests = agent.requests(3)
    assert {request["error"] for request in requests} == {None}
    assert max(request["prompt_tokens"] for request in requests) > SMALL_WINDOW / 2


def test_recovery_from_a_full_context(agent):
    """The window shrinks after the agent's command was printed, so only Perch's error tells it."""
    printed = agent.launch("--print").stdout.rstrip() + ' "$@"'
    agent.set_window(SHRUNK_WINDOW)
    done = agent.run("sh", "-c", printed, "sh", *agent.client.first, script.SURVEY)
    if agent.client.name == "codex":
        # It ends the turn, and compacts at the start of the next.
        assert "context window" in done.stderr
        done = agent.launch("--", *agent.client.again, "Go on.")
    assert script.RECOVERED in done.stdout, (done.stderr, agent.requests())
    assert {request["error"] for request in agent.requests(3)} == {None, OVERFLOW}
