"""Stored files: shared by two instances, on a full disk, and as the first release wrote them."""

import json
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chats import words
from support.perch import refusal, run, wait_for
from support.released import SETTINGS, released_home

# No file can grow, and a write fails instead of ending the process.
FULL_DISK = ["sh", "-c", 'trap "" XFSZ; ulimit -S -f 0; exec "$@"', "sh"]
# The Mac's path on Linux compiles its kernels into files.
ON_THE_CPU = {"PERCH_DEVICE": ""}


def test_two_instances_each_keep_their_change(serve):
    first, second = serve(), serve()
    first.patch("llama", top_k=3).raise_for_status()
    second.patch("qwen3", top_k=4).raise_for_status()
    second.patch("llama", top_p=0.5).raise_for_status()
    first.patch("llama:warm", temperature=1.5).raise_for_status()
    first.stop(), second.stop()
    server = serve()
    assert (server.settings("llama")["top_k"], server.settings("llama")["top_p"]) == (3, 0.5)
    assert server.settings("qwen3")["top_k"] == 4
    assert server.settings("llama:warm")["temperature"] == 1.5


def test_changes_that_two_instances_make_at_once_are_all_kept(serve):
    servers = [serve(), serve()]

    def add_profile(number):
        return servers[number % 2].patch(f"llama:p{number}", top_k=number).status_code

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add_profile, range(16))) == [200] * 16
    assert set(serve().models()["llama"]["profiles"]) == {f"p{number}" for number in range(16)}


@pytest.mark.parametrize("is_first_launch", [True, False])
def test_on_a_full_disk_it_serves_and_says_what_it_cannot_save(serve, is_first_launch):
    if not is_first_launch:
        with serve() as server:
            server.patch("llama", top_k=3).raise_for_status()
    server = serve(wrapper=FULL_DISK, env=ON_THE_CPU)
    server.chat("llama", words(150))
    assert "cannot be saved for the next launch" in server.notices()
    assert "not saved" in refusal(server.patch("llama", top_k=4), 500, "storage_error")
    kept = None if is_first_launch else 3
    assert server.settings("llama")["top_k"] == kept
    assert server.stop() == 0
    server = serve()
    assert (server.settings("llama")["top_k"], server.notices()) == (kept, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_saving_works_again_once_the_disk_has_room(serve):
    server = serve(wrapper=FULL_DISK, env=ON_THE_CPU)
    assert not server.patch("llama", top_k=4).is_success
    resource.prlimit(
        server.process.pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE)
    )
    server.patch("llama", top_k=4).raise_for_status()
    server.load("llama").raise_for_status()
    server.stop()
    server = serve()
    assert server.settings("llama")["top_k"] == 4
    wait_for(lambda: server.state("llama") == "loaded")


def assert_has_its_own_settings(server, model, folder):
    assert server.models()[model]["path"] == str(folder)
    found = {name: value for name, value in server.settings(model).items() if value is not None}
    assert found == SETTINGS[model]
    assert server.chat(found["model_alias"])["model"] == model


def test_a_released_home_opens_whole(serve, models, tmp_path):
    home = released_home(tmp_path / "home", models)
    before = json.loads((home / "settings.json").read_text())
    # Its instance.json names a server that is gone.
    listed = json.loads(run(home, "models", "--json").stdout)
    assert [model["id"] for model in listed] == ["B--chat", "chat"]

    server = serve(models=None)
    wait_for(lambda: server.state("chat") == server.state("B--chat") == "loaded")
    assert_has_its_own_settings(server, "chat", models / "A/chat")
    assert_has_its_own_settings(server, "B--chat", models / "B/chat")
    assert server.settings("B--chat:warm")["temperature"] == 0.9
    assert server.chat("default")["model"] == "B--chat"
    assert server.status()["memory"]["caches"]["disk_budget_bytes"] == 1 << 30
    assert server.notices() == ""
    server.patch("chat", top_k=9), server.patch("chat", top_k=SETTINGS["chat"]["top_k"])
    added_since = dict.fromkeys(
        ["system_prompt", "truncate", "kv_bits", "stream_experts", "use_peers"]
    )
    before["server"]["lends_memory"], before["cache"]["expert_ram_bytes"] = False, None
    before["peers"] = {"urls": [], "key": None}
    before["models"]["B--chat"]["profiles"]["warm"] |= added_since
    assert json.loads((home / "settings.json").read_text()) == before


@pytest.mark.parametrize("when", ["before the upgrade", "after it"])
@pytest.mark.parametrize(("gone", "kept", "model"), [("A", "B", "B--chat"), ("B", "A", "chat")])
def test_released_settings_stay_with_a_model_whose_namesake_goes(
    serve, models, tmp_path, when, gone, kept, model
):
    released_home(tmp_path / "home", models)
    if when == "after it":
        serve(models=None).stop()
    shutil.rmtree(models / gone / "chat")
    server = serve(models=None)
    wait_for(lambda: server.state(model) == "loaded")
    assert_has_its_own_settings(server, model, models / kept / "chat")
