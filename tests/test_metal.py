"""What a Mac's path does differently. test_gpu_work.py counts its launches."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.chats import assert_equal, cached, endless, ids_of, picture, user, words
from support.inflate import inflate
from support.perch import AS_A_MAC, AS_A_MAC_IN_FLOAT32, ON_METAL, run, wait_for
from support.places import FAMILIES, VISION_FAMILIES

needs_the_cpu = pytest.mark.skipif(ON_METAL, reason="it compares Metal with the CPU")


@needs_the_cpu
def test_the_device_is_chosen_at_run_time_and_decides_the_types(shared_server, tmp_path):
    cpu, mac = shared_server(), shared_server(**AS_A_MAC)
    assert [server.status()["device"] for server in (cpu, mac)] == ["cpu", "metal-on-cpu"]
    wide, native = (server.models()["qwen3"]["memory_bytes"] for server in (cpu, mac))
    assert wide == 2 * native
    for name in ("PERCH_DEVICE", "PERCH_PRECISION"):
        refused = run(tmp_path, "serve", "--port", "0", env={name: "cuda"})
        assert refused.returncode != 0
        assert f"{name} cannot be `cuda`" in refused.stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_stays_within_its_estimate(shared_server, family):
    image = [picture(1)] if family in VISION_FAMILIES else []
    answer = shared_server(**AS_A_MAC).chat(family, [user(*image, words(150))], **endless(family))
    assert len(ids_of(answer)) == 8
    assert answer["stats"]["peak_bytes"] <= answer["stats"]["predicted_bytes"]


def test_a_load_peaks_at_the_weights_own_size(serve, models):
    inflate("qwen3", models, 8)
    server = serve(models=models, env=AS_A_MAC)
    server.load("qwen3")
    weights = server.models()["qwen3"]["memory_bytes"]
    assert server.status()["memory"]["mlx_peak_bytes"] == pytest.approx(weights, rel=0.01)


@needs_the_cpu
def test_what_the_cpu_cached_is_not_read_as_a_macs(serve):
    server = serve()
    server.chat("llama", words(300))
    server.stop()
    assert cached(serve(env=AS_A_MAC).chat("llama", words(300))) == 0


def test_more_streams_than_one_launch_takes_equal_solo_replies(serve, shared_server):
    server = serve("--max-concurrent-requests", "11", env=AS_A_MAC_IN_FLOAT32)

    def ask(api, seed):
        options = {"max_tokens": 60 + 5 * seed, "temperature": seed % 2, "seed": seed}
        return api.chat("qwen3_5", words(3 + seed, seed), **options, **endless("qwen3_5"))

    with ThreadPoolExecutor(11) as pool:
        answers = list(pool.map(lambda seed: ask(server, seed), range(11)))
    assert max(answer["stats"]["max_batch"] for answer in answers) > 8
    for seed, answer in enumerate(answers):
        assert_equal(answer, ask(shared_server("--no-cache"), seed))


@pytest.mark.skipif(
    "sys.platform != 'linux'", reason="a GPU ends the chunk before the cancel comes"
)
def test_a_cancel_ends_a_chunk_between_layers(serve, models):
    inflate("qwen3_5", models, 8)
    server = serve(models=models, env=AS_A_MAC_IN_FLOAT32)
    server.load("qwen3_5")
    body = {"model": "qwen3_5", "prompt": [40 + n % 97 for n in range(2000)], "max_tokens": 1}
    idle, address = server.active_bytes(), httpx.URL(server.url)
    request = server.http.build_request("POST", "/v1/completions", json=body | {"stream": True})
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with contextlib.closing(socket.create_connection((address.host, address.port), 60)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode() + request.content)
        wait_for(lambda: server.active_bytes() > idle + (8 << 20))
    wait_for(lambda: server.status()["running"] == 0)
    # The whole prompt is one chunk, so any of it in the cache means that the chunk ran to its end.
    assert server.http.get("/v1/cache").json()["prefix_ram_bytes"] == 0
    assert server.chat("qwen3_5")["choices"][0]["finish_reason"] == "length"
