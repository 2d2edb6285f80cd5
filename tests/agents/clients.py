"""What differs between the agents: their flags, their tools' names and their configuration."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from agents.checkpoint import call

MCP = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
# A port on which nothing listens.
ELSEWHERE = "http://127.0.0.1:9"


@dataclass
class Client:
    name: str
    route: str
    # The arguments, before the prompt, for a first turn and for the next.
    first: list
    again: list
    read_notes: str
    view_image: str
    # What the model sees before the name of a tool of the MCP server.
    mcp_prefix: str
    # Telemetry and updates off, and variables that point at another provider.
    env: dict
    # The user's own configuration: the MCP server, and another provider that must not win.
    files: dict


CLAUDE_FLAGS = ["--allowedTools", "mcp__birds", "--permission-mode", "default", "--print"]
CLAUDE = Client(
    name="claude",
    route="POST /v1/messages",
    first=CLAUDE_FLAGS,
    again=["--continue", *CLAUDE_FLAGS],
    read_notes=call("Read", file_path="notes.txt"),
    view_image=call("Read", file_path="red.png"),
    mcp_prefix="mcp__birds__",
    env={
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
        "ANTHROPIC_API_KEY": "theirs",
        "ANTHROPIC_BEDROCK_BASE_URL": ELSEWHERE,
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "CLAUDE_CODE_USE_BEDROCK": "1",
    },
    files={
        ".claude.json": json.dumps({"mcpServers": {"birds": {"command": MCP[0], "args": MCP[1:]}}}),
        ".claude/settings.json": json.dumps(
            {
                "model": "theirs",
                "apiKeyHelper": "echo theirs",
                "env": {
                    "ANTHROPIC_BASE_URL": ELSEWHERE,
                    "ANTHROPIC_AUTH_TOKEN": "theirs",
                    "ANTHROPIC_MODEL": "theirs",
                    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "1000000",
                },
            }
        ),
    },
)

# Its sandbox cannot start in every container, and the only command is the script's `cat`.
CODEX_FLAGS = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
CODEX = Client(
    name="codex",
    route="POST /v1/responses",
    first=CODEX_FLAGS,
    again=[*CODEX_FLAGS, "resume", "--last"],
    read_notes=call("exec_command", cmd="cat notes.txt"),
    view_image=call("view_image", path="red.png"),
    mcp_prefix="mcp__birds__",
    env={"OPENAI_API_KEY": "theirs", "OPENAI_BASE_URL": ELSEWHERE},
    files={
        ".codex/config.toml": f"""
            model = "theirs"
            model_provider = "perch"
            model_context_window = 1000000
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{ apps = false, plugins = false }}
            mcp_servers.birds.command = {json.dumps(MCP[0])}
            mcp_servers.birds.args = {json.dumps(MCP[1:])}
            mcp_servers.birds.required = true

            [model_providers.perch]
            name = "Theirs"
            base_url = "{ELSEWHERE}"
            experimental_bearer_token = "theirs"
        """
    },
)

OPENCODE = Client(
    name="opencode",
    route="POST /v1/chat/completions",
    # With a title, it does not ask the model for one.
    first=["run", "--title", "Test"],
    again=["run", "--continue"],
    read_notes=call("read", filePath="notes.txt"),
    view_image=call("read", filePath="red.png"),
    mcp_prefix="birds_",
    env={
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_SHARE": "1",
        "npm_config_offline": "true",
    },
    files={
        ".config/opencode/opencode.json": json.dumps(
            {
                # OpenCode would add this line itself.
                "$schema": "https://opencode.ai/config.json",
                "model": "perch/theirs",
                "agent": {"build": {"model": "perch/theirs"}},
                "enabled_providers": ["perch"],
                "provider": {
                    "perch": {
                        "npm": "@ai-sdk/openai-compatible",
                        "options": {"baseURL": ELSEWHERE},
                        "models": {"theirs": {}},
                    }
                },
                "mcp": {"birds": {"type": "local", "command": MCP}},
            }
        )
    },
)

CLIENTS = [CLAUDE, CODEX, OPENCODE]
