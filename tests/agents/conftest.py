import os
import shutil
import subprocess
from pathlib import Path

import pytest

from agents import script
from agents.checkpoint import scripted
from agents.clients import CLIENTS, ELSEWHERE
from support.perch import Server, wait_for
from support.places import BIN, REAL

# Each must get through a shell, TOML and JSON as it is.
MODEL, KEY = 'bird\'s "eye" {env:HOME}', "open'\"$sesame"
# In seconds. It only ends an agent that would hang.
DEADLINE = 240


@pytest.fixture(scope="session")
def path():
    """The script that sets the variable also cuts the agents off from the network."""
    agents = os.environ.get("PERCH_AGENTS_BIN") or pytest.exit("Run `make test-agents`.", 2)
    return os.pathsep.join([agents, str(Path(shutil.which("node")).parent), os.defpath])


@pytest.fixture(scope="session", params=CLIENTS, ids=lambda client: client.name)
def client(request):
    return request.param


@pytest.fixture(scope="session")
def server(client, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    scripted(models, MODEL, script.rules(client))
    with Server(tmp_path_factory.mktemp("perch"), "--model-dir", models, "--api-key", KEY) as perch:
        perch.http.headers["Authorization"] = f"Bearer {KEY}"
        yield perch


class Agent:
    """A client with a home and a project of its own, and none of the developer's variables."""

    def __init__(self, client, server, folder, path):
        self.client, self.server = client, server
        self.home, self.project = folder / "home", folder / "project"
        files = {self.home / name: text for name, text in client.files.items()}
        for file, text in (files | {self.project / "notes.txt": script.NOTES}).items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        shutil.copy(REAL / "images/red.png", self.project)
        (folder / "tmp").mkdir()
        self.env = client.env | {"HOME": self.home, "PATH": path, "PERCH_HOME": server.home}
        self.env |= {"PWD": self.project, "TMPDIR": folder / "tmp"}
        # Perch must be reached in spite of a proxy, and all else ends at this dead one.
        self.env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], ELSEWHERE)
        self.earlier = len(self.log())

    def run(self, *command):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(command, cwd=self.project, env=self.env, timeout=DEADLINE, **options)

    def launch(self, *arguments):
        return self.run(BIN / "perch", "launch", self.client.name, *arguments)

    def ask(self, prompt, again=False):
        done = self.launch("--", *(self.client.again if again else self.client.first), prompt)
        assert done.returncode == 0, (done.stdout, done.stderr, self.requests())
        return done.stdout

    def log(self):
        return self.server.http.get("/v1/requests").json()[::-1]

    def requests(self, at_least=0):
        """This test's chat requests, oldest first. One is logged just after its reply ends."""

        def own():
            return [r for r in self.log()[self.earlier :] if r["route"] == self.client.route]

        wait_for(lambda: len(own()) >= at_least)
        return own()

    def set_window(self, tokens):
        self.server.patch(MODEL, max_context_window=tokens).raise_for_status()


@pytest.fixture
def agent(path, client, server, tmp_path):
    agent = Agent(client, server, tmp_path, path)
    agent.set_window(None)
    return agent
