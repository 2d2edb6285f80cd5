"""`perch ps`, `load`, `unload`, `show`, `config`, `rm`, `logs` and `completions`."""

import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import copy, editing
from support.perch import environment, finish, read_line, run
from support.places import BIN, TINY

only_with_a_private_trash = pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere the test would fill the user's own Trash"
)


def output(home, *arguments, **options):
    done = run(home, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def error(home, *arguments, **options):
    done = run(home, *arguments, **options)
    assert done.returncode in (1, 2) and not done.stdout, done
    return done.stderr


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def home(tmp_path):
    copy("llama", tmp_path / "home/models", "Llama-Small")
    copy("qwen3", tmp_path / "home/models", "Qwen-Small")
    return tmp_path / "home"


def test_load_ps_and_unload_act_on_the_running_perch(serve, home):
    assert "not running" in output(home, "ps")
    assert json.loads(output(home, "ps", "--json")) == []
    assert "perch serve" in error(home, "load", "llama")
    assert "not running" in output(home, "unload", "llama")

    server = serve(models=None)
    server.patch("Llama-Small", ttl_seconds=900, model_alias="work").raise_for_status()
    server.patch("Llama-Small:cold", temperature=0).raise_for_status()
    assert "No model is loaded" in output(home, "ps")
    assert "Loaded Llama-Small" in output(home, "load", "llama")
    (loaded,) = json.loads(output(home, "ps", "--json"))
    assert (loaded["id"], loaded["state"], loaded["ttl_seconds"]) == ("Llama-Small", "loaded", 900)
    _, row = output(home, "ps").splitlines()
    assert row.startswith("Llama-Small") and "900 s" in row
    assert output(home, "list") == output(home, "models")

    for command in ("load", "unload", "show", "config", "rm", "chat", "bench"):
        assert "\n  Llama-Small\n  Qwen-Small" in error(home, command, "small"), command
        assert "no model named" in error(home, command, "gemma"), command
    assert "no model named" in error(home, "load", "..")
    assert "Unloaded" in output(home, "unload", "work")
    assert server.state("Llama-Small") == "unloaded"
    assert "was not loaded" in output(home, "unload", home / "models/Llama-Small")


@pytest.mark.parametrize("is_running", [False, True])
def test_config_reads_values_as_they_are_typed(serve, home, is_running):
    server = serve(models=None) if is_running else None
    typed = ["temperature=0.7", "is_pinned=true", "model_alias=123", "system_prompt=Be brief"]
    assert sorted(output(home, "config", "llama", *typed).splitlines()) == sorted(typed)
    for wrong, cause in [
        ("temperature=hot", "a number"),
        ("top_p=2", "from 0 to 1"),
        ("top_k=1.5", "whole number"),
        ("temprature=1", "temperature"),
        ("model_type_override=big", "reranker"),
        ("is_pinned", "KEY=VALUE"),
    ]:
        assert cause in error(home, "config", "123", "min_p=0.1", wrong)
    output(home, "config", "123", "temperature=", "is_pinned=null")
    assert output(home, "config", "llama:hot", "temperature=2") == "temperature=2.0\n"

    settings = json.loads(output(home, "config", "Llama-Small", "--json"))
    chosen = {key: value for key, value in settings.items() if value is not None}
    assert chosen == {"model_alias": "123", "system_prompt": "Be brief"}
    server = server or serve(models=None)
    assert server.settings("123") == settings
    assert server.settings("123:hot")["temperature"] == 2


def test_show_describes_a_model_with_or_without_a_running_perch(serve, home):
    folder = home / "models/Llama-Small"
    with editing(folder / "generation_config.json") as generation:
        generation["top_k"] = 17
    output(home, "config", "llama", "max_context_window=99")
    shown = json.loads(output(home, "show", "llama", "--json"))
    assert (shown["path"], shown["state"]) == (str(folder.resolve()), "unloaded")
    assert (shown["settings"]["max_context_window"], shown["defaults"]["top_k"]) == (99, 17)
    serve(models=None).load("Llama-Small").raise_for_status()
    described = " ".join(output(home, "show", folder).split())
    for fact in ("Family llama", "Context window 99 tokens", "State loaded", "top_k=17"):
        assert fact in described
    assert "no model named" in error(home, "show", "org/not-downloaded")


def test_control_characters_in_a_models_files_are_not_printed(home):
    folder = copy("llama", home / "models", "odd\x1b[2J\x9b")
    with editing(folder / "config.json") as config:
        config |= {"model_type": "x\x1b]0;title\x07", "quantization": {"bits": 4}}
    for arguments in (["list"], ["list", "--json"], ["show", "odd"], ["show", "l"]):
        done = run(home, *arguments)
        printed = done.stdout + done.stderr
        assert printed and not set(printed) & set("\x1b\x07\x9b"), arguments
    shown = json.loads(output(home, "show", "odd", "--json"))
    assert (shown["id"], shown["quantization"]) == (folder.name, "4-bit")


@only_with_a_private_trash
@pytest.mark.parametrize("is_running", [False, True])
def test_rm_takes_only_what_is_named(serve, home, tmp_path, is_running):
    llama, qwen = home / "models/Llama-Small", home / "models/Qwen-Small"
    for folder in (llama, qwen):
        (folder / "expected.json").unlink()
    (qwen / "thesis.txt").write_text("Mine")
    before, trash = files_in(llama), tmp_path / "data/Trash/files"
    env = {"XDG_DATA_HOME": str(tmp_path / "data")}
    server = serve(models=None) if is_running else None
    if server:
        server.load("Llama-Small").raise_for_status()
    output(home, "config", "llama", "is_default=true")
    output(home, "config", "llama:hot", "temperature=2")

    assert "--yes" in error(home, "rm", "llama", env=env, stdin="y\n")
    for name in ("", "default", "Llama-Small:", "Llama-Small:cold", home / "models"):
        error(home, "rm", name, "--yes", env=env)
    assert "profile" in output(home, "rm", "Llama-Small:hot", env=env)
    assert json.loads(output(home, "show", "llama", "--json"))["profiles"] == []
    assert files_in(llama) == before

    assert "Trash" in output(home, "rm", "Llama-Small", env=env)
    assert not llama.exists() and files_in(trash / "Llama-Small") == before
    output(home, "rm", "qwen", "--yes", env=env)
    assert files_in(home / "models") == {"Qwen-Small/thesis.txt"}
    if server:
        assert server.models() == {} and server.status()["model_bytes"] == 0


@only_with_a_private_trash
def test_rm_keeps_to_the_folder_that_it_is_given(serve, models, tmp_path):
    served, other = copy("llama", models), copy("qwen3", tmp_path / "other", "llama")
    server = serve(models=models)
    env = {"XDG_DATA_HOME": str(tmp_path / "data")}
    output(server.home, "rm", "llama", "--yes", "--model-dir", other.parent, env=env)
    assert (served / "config.json").exists() and not (other / "config.json").exists()

    (tmp_path / "file").touch()
    no_trash = {"XDG_DATA_HOME": str(tmp_path / "file")}
    assert "not moved to the Trash" in error(server.home, "rm", "llama", env=no_trash)
    assert (served / "model.safetensors").exists()
    output(server.home, "rm", "llama", env=env)
    assert server.models() == {}


def test_logs_reads_across_days_and_follows(tmp_path):
    assert output(tmp_path, "logs") == ""
    first, second, third = (tmp_path / f"logs/perch.2999-01-0{day}.log" for day in (1, 2, 3))
    first.write_bytes(b"one\ntwo \x1b[2J\xff\n")
    second.write_text("2999-01-02T00:00:00Z  WARN perch: three\nfo")
    last_two = output(tmp_path, "logs", "-n", "2").splitlines()
    assert last_two == ["two [2J\ufffd", "2999-01-02T00:00:00Z  WARN perch: three"]
    line = json.loads(output(tmp_path, "logs", "-n", "1", "--json"))
    assert line == {"time": "2999-01-02T00:00:00Z", "level": "WARN", "message": "perch: three"}

    command = [BIN / "perch", "logs", "-n", "1", "--follow"]
    follower = subprocess.Popen(
        command, env=environment(tmp_path), stdout=subprocess.PIPE, text=True
    )
    with follower.stdout:
        assert "three" in read_line(follower)
        with second.open("a") as log:
            log.write("ur\n")
        assert read_line(follower) == "four\n"
        first.unlink()
        third.write_text("five\n")
        assert read_line(follower) == "five\n"
    assert finish(follower) == 0


def test_completions_work_in_bash(tmp_path):
    ask = 'COMP_WORDS=(perch unl); COMP_CWORD=1; _perch perch unl perch; echo "${COMPREPLY[@]}"'
    script = output(tmp_path, "completions", "bash") + ask
    completed = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert completed.stdout == "unload\n"
    assert output(tmp_path, "completions", "zsh").startswith("#compdef perch")
    assert "fish" in error(tmp_path, "completions", "cmd")


def test_a_reader_that_has_left_is_no_error(tiny):
    for arguments in (
        ["list", "--model-dir", TINY],
        ["ps", "--json"],
        ["show", "llama"],
        ["config", "llama"],
        ["logs"],
        ["completions", "zsh"],
        ["chat", "llama", "Hi", "--max-tokens", "8"],
    ):
        reader, writer = os.pipe()
        os.close(reader)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": writer}
        process = subprocess.Popen([BIN / "perch", *arguments], env=environment(tiny.home), **pipes)
        os.close(writer)
        assert finish(process) == 0, arguments
