"""The work that Perch would give a Mac's GPU. support/gpu_counter.cpp defines the counts."""

import functools
import json
import math
import shutil
import sys

import pytest

from support import gpu_checkpoints
from support.checkpoints import editing
from support.gpu_checkpoints import FAMILIES, SMALL
from support.gpu_work import (
    MLX_LM_COUNTS,
    STREAMS,
    CountedServer,
    Lengths,
    added_per_stream,
    layer_types,
)
from support.places import TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the counter needs LD_PRELOAD")

MLX_LM = json.loads(MLX_LM_COUNTS.read_text())
CHUNK, LONG_PROMPT = 2048, 5000
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
FILTERS = {"top_p": 0.9, "top_k": 20, "min_p": 0.02}
# Too long to finish, so that every step is under the grammar.
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 50}
GRAMMAR = {"response_format": {"type": "json_schema", "json_schema": {"schema": NUMBERS}}}
SAMPLING = {
    "temperature": {"temperature": 0.8},
    **{name: {"temperature": 0.8, name: value} for name, value in FILTERS.items()},
    "penalties": PENALTIES,
    "logprobs": {"logprobs": 3},
    "grammar": GRAMMAR,
}
ALL_SAMPLING = {"temperature": 0.8, "logprobs": 3} | FILTERS | PENALTIES | GRAMMAR


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name in SMALL:
        gpu_checkpoints.write(name, models)
    # Attention over a long prompt is slow on a CPU, except when narrow and in float32.
    for family in FAMILIES:
        folder = shutil.copytree(TINY / family, models / f"{family}-long")
        gpu_checkpoints.to_float32(folder)
        with editing(folder / "config.json") as config:
            config.get("text_config", config)["max_position_embeddings"] = 2 * LONG_PROMPT
    return models


@pytest.fixture(scope="module")
def meter(folders, tmp_path_factory):
    with CountedServer(tmp_path_factory.mktemp("home"), folders) as server:
        yield functools.cache(lambda name: server.meter(name, Lengths()))


@pytest.fixture(scope="module")
def greedy_step(meter):
    return functools.cache(lambda name, streams: meter(name).step(streams))


@pytest.mark.parametrize("name", SMALL)
def test_one_stream_takes_fewer_launches_than_in_mlx_lm(greedy_step, name):
    step = greedy_step(name, 1)
    assert step["launches"] <= 0.9 * MLX_LM[name]["launches"], step


@pytest.mark.parametrize("name", SMALL)
def test_a_further_stream_adds_four_launches_an_attention_layer(greedy_step, folders, name):
    alone, batched = greedy_step(name, 1), greedy_step(name, STREAMS)
    assert added_per_stream(folders / name, alone, batched) <= 4, batched - alone


@pytest.mark.parametrize("streams", [1, STREAMS])
@pytest.mark.parametrize("name", SMALL)
def test_decode_never_drains(meter, greedy_step, name, streams):
    assert greedy_step(name, streams)["drains"] == 0
    assert meter(name).step(streams, **ALL_SAMPLING)["drains"] == 0


@pytest.mark.parametrize("streams", [1, STREAMS])
@pytest.mark.parametrize("option", SAMPLING)
def test_no_sampling_option_drains_by_itself(meter, option, streams):
    assert meter("qwen3").step(streams, **SAMPLING[option])["drains"] == 0


@pytest.mark.parametrize("name", SMALL)
def test_prefill_takes_no_more_flops_than_in_mlx_lm(meter, name):
    assert 0 < meter(name).prompt()["flops"] <= MLX_LM[name]["prompt_flops"]


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_drains_at_most_once_a_chunk(meter, folders, family):
    name = f"{family}-long"
    # With sliding windows or recurrent state, the prompt's last token is a chunk of its own.
    splits_last_token = set(layer_types(folders / name)) != {"full_attention"}
    chunks = math.ceil(LONG_PROMPT / CHUNK) + splits_last_token
    assert meter(name).prompt(LONG_PROMPT)["drains"] <= chunks


@pytest.mark.parametrize("name", [name for name in SMALL if name.startswith("qwen3_5")])
def test_the_delta_rule_takes_no_more_launches_for_a_longer_prompt(meter, name):
    short, long = meter(name).prompt(100), meter(name).prompt(1000)
    assert long["launches"] <= short["launches"] + 8, long - short
