"""`perch bench`, `perch eval` and `perch doctor`."""

import functools
import json
import signal
import subprocess

import pytest

from support.checkpoints import copy, editing_tensors
from support.inflate import inflate
from support.parrot import parrot
from support.perch import EXTRA_ROOM, environment, finish, run, wait_for
from support.places import BIN, REAL_VLM, TINY


def report(home, *arguments, env=None):
    done = run(home, *arguments, "--json", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["report"]


def loads(server):
    return "".join(log.read_text() for log in (server.home / "logs").iterdir()).count(" loaded ")


def test_a_benchmark_uses_the_model_as_the_server_has_it(serve):
    server = serve()
    server.patch("qwen3_5", model_type_override="llm")
    for name in ("qwen3_5", "llama"):
        server.load(name)
    before = loads(server), server.models()
    measures = report(server.home, "bench", "qwen3_5", "--reply-tokens", "16")["measures"]
    assert [m["name"] for m in measures if m["value"] > 0] == [
        "Prefill",
        "Decode",
        "Batch",
        "Cached follow-up",
    ]
    assert "; 0 of" not in measures[-1]["detail"]
    scores = report(server.home, "eval", "qwen3_5", "--limit", "4")["categories"]
    assert [score["name"] for score in scores] == ["arithmetic", "instruction following"]
    assert (loads(server), server.models()) == before
    assert server.status()["memory"]["caches"]["prompt_tokens"] > 512


def test_a_benchmark_is_refused_before_it_evicts(serve, models):
    for name in "ab":
        inflate("llama", models, 18, name)
    probe = serve(models=models)
    limit = probe.status()["memory"]["process_bytes"] + 1.8 * probe.models()["a"]["memory_bytes"]
    probe.stop()
    server = serve("--memory-limit", str(int(limit) + EXTRA_ROOM), models=models)
    server.load("a").raise_for_status()
    fit = server.http.get("/v1/models/b").json()["fit"]
    assert fit["room"] == {"verdict": "evicts", "models": ["a"]}
    assert 16 < fit["longest_context"] < 1 << 17
    for command in ("bench", "eval"):
        refused = run(server.home, command, "b")
        assert refused.returncode == 1 and "unloads no model" in refused.stderr
    assert server.state("a") == "loaded"


def test_an_interrupt_cancels_the_work_in_the_server(serve):
    server = serve()
    command = [BIN / "perch", "eval", "llama", "--limit", "10000"]
    # A job in a script's background ignores SIGINT, and its children inherit that.
    reset = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(command, env=environment(server.home), preexec_fn=reset)
    try:
        wait_for(lambda: server.status()["running"])
    finally:
        process.send_signal(signal.SIGINT)
        finish(process, 60)
    wait_for(lambda: server.status()["running"] + server.status()["waiting"] == 0)
    assert server.status()["memory"]["caches"]["prompt_tokens"] < 100_000
    assert server.state("llama") == "loaded"


@pytest.mark.parametrize(
    ("says", "text", "encoding"),
    [
        ("The answer is B.", "Café?,x,y,z,w,B\nTea?,x,y,z,w,C\nMilk?,x,y,z,w,B\n", "cp1252"),
        ("So #### 1,250", "Sums\n\nQuestion\tAnswer\nCafé?\t1.250,0\nb\t2,5\nc\t1250", "utf-16"),
        (
            "So 7",
            '{"question": "Café?", "answer": "3+4\\n#### 7"}\n' * 2
            + '{"question": "c", "answer": 8}',
            "utf-8-sig",
        ),
    ],
)
def test_own_questions_are_read_and_scored(models, tmp_path, says, text, encoding):
    (path := tmp_path / "questions").write_text(text, encoding=encoding)
    found = report(tmp_path, "eval", parrot(models, says), path, "--max-tokens", "1")
    assert (found["overall"]["correct"], found["overall"]["total"]) == (2, 3)
    assert found["answers"][0]["prompt"].startswith("Café?")


def test_bad_input_is_named(tmp_path):
    (path := tmp_path / "quiz.csv").write_text("question,A,B,answer\nOne?,x,y,A\nTwo?,x,y,F")
    for arguments, cause in (
        (["eval", "llama", path], "quiz.csv: line 3"),
        (["eval", "llama", tmp_path / "none.csv"], "none.csv"),
        (["bench", "llama", "--batch", "0"], "`batch` must be"),
        (["doctor", "lamma"], "nearest names are llama"),
    ):
        refused = run(tmp_path, *arguments, "--model-dir", TINY)
        assert refused.returncode == 1 and cause in refused.stderr


def test_the_doctor_passes_a_real_vlm_and_it_scores_on_pictures(real):
    checks = report(real.home, "doctor", REAL_VLM)["checks"]
    assert [check["status"] for check in checks] == ["pass"] * 14
    answers = report(real.home, "eval", REAL_VLM, "--limit", "5", "--max-tokens", "16")["answers"]
    right = [answer["category"] for answer in answers if answer["is_correct"]]
    assert "colours" in right and "reading" in right


def test_the_doctor_fails_a_model_that_computes_nonsense(models, tmp_path):
    with editing_tensors(folder := copy("llama", models)) as tensors:
        tensors["model.norm.weight"][:] = float("nan")
    done = run(tmp_path, "doctor", folder, env={"PERCH_KERNELS": "off"})
    assert done.returncode == 1
    assert "FAIL  llama: it answers" in done.stdout
    assert done.stdout.count("PASS  Tiny") == 9
