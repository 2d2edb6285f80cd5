"""`perch launch`, with stand-ins for the agents. `make test-agents` runs the real ones."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import copy
from support.perch import Api, environment, finish, read_line, run, store_settings, wait_for
from support.places import BIN, FIXTURES

AGENTS = {
    "claude": "@anthropic-ai/claude-code",
    "codex": "@openai/codex",
    "opencode": "opencode-ai",
}
# It reports how it was started. Asked to wait, it takes Ctrl-C as the real ones do, and goes on.
STAND_IN = """
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(json.dumps({"args": sys.argv[1:], "env": dict(os.environ)}), flush=True)
if "wait" in sys.argv:
    signal.sigwait([signal.SIGINT])
    sys.exit(42)
"""
ODD_NAME, ODD_KEY = 'it\'s "$(odd)" \\ {env:HOME}', "k'\"$ey"


class Launcher:
    def __init__(self, folder):
        self.home, self.bin, self.servers = folder / "home", folder / "bin", []
        self.home.mkdir()
        self.bin.mkdir()
        self.store(port=0)
        for agent in AGENTS:
            (self.bin / agent).write_text(f"#!{sys.executable}\n{STAND_IN}")
            (self.bin / agent).chmod(0o755)
        self.env = {"PATH": str(self.bin)}

    def store(self, **server):
        store_settings(self.home, server=server)

    def attempt(self, *arguments, **env):
        done = run(self.home, "launch", *arguments, env=self.env | env)
        self.note_server(done.stderr)
        return done

    def note_server(self, stderr):
        self.servers += map(int, re.findall(r"`kill (\d+)`", stderr))

    def __call__(self, *arguments, **env):
        done = self.attempt(*arguments, **env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refusal(self, *arguments, **env):
        done = self.attempt(*arguments, **env)
        assert done.returncode != 0 and not done.stdout and not self.servers, done
        return done.stderr

    def model(self, *arguments):
        return self("claude", *arguments)["env"]["ANTHROPIC_MODEL"]


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for pid in launcher.servers:
        os.kill(pid, signal.SIGTERM)


def codex_config(started):
    args = started["args"]
    return tomllib.loads("\n".join(args[at + 1] for at, arg in enumerate(args) if arg == "-c"))


def opencode_provider(started):
    return json.loads(started["env"]["OPENCODE_CONFIG_CONTENT"])["provider"]["perch_launch"]


def test_each_agent_is_told_the_address_key_model_window_and_image_support(launch, serve, models):
    copy("qwen3_vl", models, ODD_NAME)
    server = serve("--api-key", ODD_KEY, models=models)
    server.http.headers["Authorization"] = f"Bearer {ODD_KEY}"
    server.patch(ODD_NAME, max_context_window=3000).raise_for_status()
    theirs = {"ANTHROPIC_API_KEY": "theirs", "ANTHROPIC_MODEL": "theirs", "KEPT": "yes"}
    claude, codex, opencode = (launch(agent, "--", "--model", "a b", **theirs) for agent in AGENTS)
    for started in (claude, codex, opencode):
        assert started["args"][-2:] == ["--model", "a b"] and started["env"]["KEPT"] == "yes"
        assert not any("$ey" in arg for arg in started["args"])

    env = claude["env"]
    assert (env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"]) == (server.url, ODD_KEY)
    assert env["ANTHROPIC_MODEL"] == env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == ODD_NAME
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "3000" and "ANTHROPIC_API_KEY" not in env

    config = codex_config(codex)
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], codex["env"][provider["env_key"]]) == (
        f"{server.url}/v1",
        ODD_KEY,
    )
    assert (config["model"], config["model_context_window"]) == (ODD_NAME, 3000)
    assert config["model_auto_compact_token_limit"] == 2250 and "features" not in config

    provider = opencode_provider(opencode)
    assert provider["options"] == {"baseURL": f"{server.url}/v1", "apiKey": ODD_KEY}
    assert provider["models"][ODD_NAME]["limit"] == {"context": 3000, "output": 750}
    assert provider["models"][ODD_NAME]["modalities"]["input"] == ["text", "image"]

    server.patch(ODD_NAME, model_type_override="llm").raise_for_status()
    assert not codex_config(launch("codex"))["features"]["view_image"]
    assert opencode_provider(launch("opencode"))["models"][ODD_NAME]["modalities"]["input"] == [
        "text"
    ]
    assert "3,000 tokens" in launch.attempt("claude").stderr and not launch.servers


@pytest.mark.parametrize("agent", AGENTS)
def test_the_printed_command_does_what_launch_does(launch, serve, models, agent):
    copy("qwen3", models, ODD_NAME)
    serve("--api-key", ODD_KEY, models=models)
    theirs = {"ANTHROPIC_API_KEY": "theirs", "HTTP_PROXY": "http://127.0.0.1:9"}
    arguments = ["--", "-p", "it's $HOME\n"]
    printed = launch.attempt(agent, "--print", *arguments, PATH="", **theirs).stdout
    env = environment(launch.home, theirs | {"PATH": f"{launch.bin}:{os.defpath}"})
    pasted = json.loads(subprocess.check_output(["sh", "-c", printed], env=env, timeout=120))
    launched = launch(agent, *arguments, **theirs)
    assert pasted["args"] == launched["args"]
    assert "127.0.0.1" in launched["env"]["NO_PROXY"].split(",")
    for name in {*re.findall(r"^(\w+)=", printed, re.MULTILINE), "ANTHROPIC_API_KEY"}:
        assert pasted["env"].get(name) == launched["env"].get(name)


def test_print_starts_nothing_and_uses_the_stored_address(launch, models):
    copy("qwen3", models)
    assert "start it first" in launch.refusal("claude", "--print", "--model-dir", models)
    launch.store(port=8123, api_key="sesame")
    done = launch.attempt("claude", "--print", "--model-dir", models)
    assert "ANTHROPIC_BASE_URL=http://127.0.0.1:8123 " in done.stdout and "=sesame " in done.stdout
    assert "not running" in done.stderr and not (launch.home / "instance.json").exists()


def test_ctrl_c_and_the_exit_code_are_the_agents_and_perch_stays(launch, models):
    copy("qwen3", models)
    command = [BIN / "perch", "launch", "claude", "--model-dir", models, "--", "wait"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = environment(launch.home, launch.env)
    with subprocess.Popen(command, env=env, start_new_session=True, **options) as process:
        url = json.loads(read_line(process))["env"]["ANTHROPIC_BASE_URL"]
        os.killpg(process.pid, signal.SIGINT)
        code = finish(process)
        launch.note_server(process.stderr.read())
    assert code == 42
    Api(url).chat("qwen3")
    assert launch("claude")["env"]["ANTHROPIC_BASE_URL"] == url
    os.kill(launch.servers.pop(), signal.SIGTERM)
    wait_for(
        lambda: (
            "start it first" in launch.attempt("claude", "--print", "--model-dir", models).stderr
        )
    )


def test_launches_at_once_share_one_perch_even_if_its_port_is_busy(launch, models):
    copy("qwen3", models)
    with socket.create_server(("127.0.0.1", 0)) as busy, ThreadPoolExecutor() as threads:
        launch.store(port=busy.getsockname()[1])
        started = list(threads.map(lambda _: launch("claude", "--model-dir", models), range(3)))
    [url] = {each["env"]["ANTHROPIC_BASE_URL"] for each in started}
    assert len(launch.servers) == 1 and Api(url).state("qwen3") == "unloaded"


def test_a_perch_that_cannot_start_says_why(launch, models):
    copy("qwen3", models)
    launch.store(port=0, allows_lan=True)
    assert "needs an --api-key" in launch.refusal("claude", "--model-dir", models)


def test_the_model_is_the_named_the_default_or_the_only_loaded_one(launch, serve, models):
    for name in ("llama", "qwen3"):
        copy(name, models)
    (models / "embedder").symlink_to(FIXTURES / "retrieval/xlmr-embedder")
    server = serve(models=models)
    server.patch("llama", model_alias="woolly").raise_for_status()
    server.patch("llama:short", max_context_window=1000).raise_for_status()
    assert launch.refusal("claude").endswith("--model:\n  llama\n  qwen3\n")
    server.load("qwen3").raise_for_status()
    assert launch.model() == "qwen3"
    server.patch("llama", is_default=True).raise_for_status()
    assert launch.model() == "llama"
    assert launch.model("--model", "qwen3") == "qwen3"
    assert launch.model("--model", "woolly") == "llama"
    assert launch.model("--model", "QWE") == "qwen3"
    config = codex_config(launch("codex", "--model", "llama:short"))
    assert (config["model"], config["model_context_window"]) == ("llama:short", 1000)
    assert "cannot chat" in launch.refusal("claude", "--model", "embedder")


def test_a_mistake_is_named_and_leaves_no_server(launch, models):
    folder = ("--model-dir", models)
    assert "perch pull" in launch.refusal("claude", *folder)
    copy("qwen3", models)
    (copy("llama", models) / "model.safetensors").write_text("broken")
    assert "qwen3" in launch.refusal("claude", "--model", "qwen4", *folder)
    assert "llama cannot be loaded" in launch.refusal("claude", "--model", "llama", *folder)
    assert "claude, codex, opencode" in launch.refusal("aider")
    assert "not a plain JSON" in launch.refusal("opencode", *folder, OPENCODE_CONFIG_CONTENT="{")
    for agent, package in AGENTS.items():
        assert f"npm install -g {package}" in launch.refusal(agent, *folder, PATH=str(models))
