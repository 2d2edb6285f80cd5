import fcntl
import functools
import os
from contextlib import ExitStack

import pytest

from support import peers
from support.perch import AS_A_MAC_IN_FLOAT32, ON_METAL, Server, run
from support.places import CORPUS, FAMILIES, REAL_MODELS, TINY

# The reference answers are exact float32, which a Mac computes only if it is told to.
os.environ |= {"PERCH_PRECISION": "float32", "MLX_ENABLE_TF32": "0"}
MODES = {"kernels": {}, "plain": {"PERCH_KERNELS": "off"}, "metal": AS_A_MAC_IN_FLOAT32}


@pytest.fixture(params=["metal", "plain"] if ON_METAL else MODES)
def backend(request):
    """A test that uses this runs on the CPU's kernels, on MLX's operations, and as on a Mac."""
    return request.param


@pytest.fixture
def mode(request):
    return MODES[request.getfixturevalue("backend")] if "backend" in request.fixturenames else {}


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """Gives one server over the tiny checkpoints for each set of flags and variables."""
    with ExitStack() as stack:

        @functools.cache
        def start(*flags, **env):
            home = tmp_path_factory.mktemp("home")
            return stack.enter_context(Server(home, "--model-dir", TINY, *flags, env=env))

        yield start


@pytest.fixture
def tiny(shared_server, mode):
    """For tests that leave it as they found it."""
    return shared_server(**mode)


@pytest.fixture
def serve(request, tmp_path, mode):
    """Starts servers that share a home, and stops them after the test.

    Listing a model takes time, so a test of one tiny `family` is served that alone.
    """
    family = request.getfixturevalue("family") if "family" in request.fixturenames else None
    servers, tiny = [], TINY / family if family in FAMILIES else TINY

    def start(*arguments, models=tiny, env=None, wrapper=()):
        folders = ["--model-dir", models] if models else []
        options = {"env": mode | (env or {}), "wrapper": wrapper}
        servers.append(Server(tmp_path / "home", *folders, *arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def lend(tmp_path, mode):
    """Starts servers that lend their memory, each with the home that `name` picks."""
    servers = []

    def start(*flags, name=None, models=TINY, env=None, **options):
        home = tmp_path / (name or f"lender{len(servers)}")
        folders = ["--model-dir", models] if models else []
        servers.append(peers.lender(home, *folders, *flags, env=mode | (env or {}), **options))
        return servers[-1]

    yield start
    for server in servers:
        peers.end(server)


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture(scope="session")
def real_models(tmp_path_factory):
    """The variables under which Perch finds the real models, which it downloads once."""
    env = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    env["HF_HOME"] = env.get("HF_HOME", "")
    home = tmp_path_factory.mktemp("home")
    # The workers share the parent of their own folders.
    with (tmp_path_factory.getbasetemp().parent / "downloads.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for repo in REAL_MODELS:
            if repo.replace("/", "--") not in run(home, "models", env=env).stdout:
                pulled = run(home, "pull", repo, env=env)
                assert pulled.returncode == 0, pulled.stderr
    return env


@pytest.fixture(scope="module")
def real(real_models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), env=real_models) as server:
        yield server


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("no corpus of published templates, configs and images; set PERCH_CORPUS")
    return CORPUS
