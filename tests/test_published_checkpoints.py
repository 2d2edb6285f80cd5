"""Checkpoints as they are published, and as they break."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.chats import assert_matches_reference, ids_of, picture, user
from support.checkpoints import copy, editing, editing_tensors, shard
from support.perch import refusal, wait_for
from support.places import TINY

INDEX = "model.safetensors.index.json"
CONVOLUTION = "linear_attn.conv1d.weight"


def windows_config(folder):
    with editing(folder / "config.json") as config:
        config |= {"time_step_limit": [0.0, float("inf")], "unknown": float("nan")}
        del config["hidden_act"], config["attention_bias"]
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))


def stale_index(folder):
    shard(folder, 3)
    with editing(folder / INDEX) as index:
        index["weight_map"] = dict.fromkeys(index["weight_map"], "model-00001-of-00009.safetensors")


def stray_file_beside_a_subfolder(folder):
    shard(folder, 2, "weights/")
    save_file({"model.norm.weight": np.zeros(3, np.float32)}, folder / "model.safetensors")


def template_in(name):
    def move(folder):
        path, template = folder / name, folder / "chat_template.jinja"
        others = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(others | {"chat_template": template.read_text()}))
        template.unlink()

    return move


def stale_bits(folder):
    with editing(folder / "config.json") as config:
        config["quantization"]["model.language_model.layers.0.mlp.down_proj"] = {"bits": 8}


def channels_last(folder):
    with editing_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if "patch_embed" in name and tensor.ndim > 3:
                tensors[name] = np.ascontiguousarray(np.moveaxis(tensor, 1, -1))


def converted(keeps_mtp):
    """As the MLX converters do it: norms gain one, and convolutions turn."""

    def convert(folder):
        with editing_tensors(folder) as tensors:
            for name, tensor in list(tensors.items()):
                is_centred = name.endswith("norm.weight") and "linear_attn" not in name
                if name.startswith("mtp.") and not keeps_mtp:
                    del tensors[name]
                elif name.endswith(CONVOLUTION):
                    tensors[name] = np.ascontiguousarray(tensor.swapaxes(1, 2))
                elif is_centred and "visual" not in name:
                    tensors[name] = (tensor + 1).astype(tensor.dtype)

    return convert


def with_audio(folder):
    with editing_tensors(folder) as tensors:
        tensors["model.audio_tower.layers.0.norm.weight"] = np.zeros(4, np.float64)


VARIANTS = {
    "windows config": ("llama", windows_config),
    "sharded": ("idefics3", lambda folder: shard(folder, 3)),
    "sharded and quantized": ("llama-4bit", lambda folder: shard(folder, 4)),
    "stale index": ("llama", stale_index),
    "stray file": ("llama", stray_file_beside_a_subfolder),
    "template in its own json": ("idefics3", template_in("chat_template.json")),
    "template in the tokenizer config": ("llama", template_in("tokenizer_config.json")),
    "stale bits": ("qwen3_5-4bit", stale_bits),
    "channels-last siglip": ("idefics3", channels_last),
    "channels-last qwen": ("qwen3_vl", channels_last),
    "converted": ("qwen3_5", converted(keeps_mtp=False)),
    "converted with mtp": ("qwen3_5", converted(keeps_mtp=True)),
    "audio weights": ("gemma4", with_audio),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_answer_as_the_original(serve, models, variant):
    family, alter = VARIANTS[variant]
    alter(copy(family, models))
    assert_matches_reference(serve(models=models), family, TINY)


@pytest.mark.parametrize(
    "source", ["config.json", "generation_config.json", "tokenizer", "template"]
)
def test_an_end_token_named_in_one_place_ends_the_reply(serve, models, source):
    folder = copy("qwen3", models)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    marker = "<|im_end|>" if source == "template" else "<|vision_pad|>"
    token = next(entry["id"] for entry in added if entry["content"] == marker)
    for name in ("config.json", "generation_config.json"):
        with editing(folder / name) as config:
            config["eos_token_id"] = token if name == source else None
    with editing(folder / "tokenizer_config.json") as config:
        config["eos_token"] = marker if source == "tokenizer" else "<|endoftext|>"
    answer = serve(models=models).chat("qwen3", logit_bias={str(token): 100})
    assert (ids_of(answer), answer["choices"][0]["finish_reason"]) == ([], "stop")


def test_what_cannot_run_is_listed_with_its_reason(serve, models):
    name = "model.layers.1.mlp.up_proj.weight"
    with editing_tensors(copy("llama", models, "missing")) as tensors:
        del tensors[name]
    with editing_tensors(copy("llama", models, "misshapen")) as tensors:
        tensors[name] = tensors[name][:5]
    shard(copy("llama", models, "partial"), 3)[1].unlink()
    weights = copy("llama", models, "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with editing(copy("llama", models, "family") / "config.json") as config:
        config["model_type"] = "mamba9"
    for method in ("fp8", "gptq", "awq"):
        with editing(copy("llama", models, method) / "config.json") as config:
            config["quantization_config"] = {"quant_method": method}
    (models / "gguf").mkdir()
    (models / "gguf/model.gguf").write_bytes(b"GGUF")

    server = serve(models=models)
    reasons = {"missing": name, "misshapen": name, "partial": "unfinished", "family": "mamba9"}
    reasons |= {"cut": "model.safetensors"} | {m: m.upper() for m in ("fp8", "gptq", "awq", "gguf")}
    for model, reason in reasons.items():
        assert server.state(model) == "failed" and reason in server.models()[model]["reason"]
        assert reason in refusal(server.ask(model), 409, "model_load_failed")


def test_a_broken_tower_is_reported_and_the_model_runs_as_an_llm_on_request(serve, models):
    with editing_tensors(copy("qwen3_vl", models)) as tensors:
        del tensors["model.visual.merger.norm.weight"]
    server = serve(models=models)
    message = refusal(server.ask("qwen3_vl"), 409, "model_load_failed")
    assert "merger.norm.weight" in message and "Treat as LLM" in message
    assert server.models()["qwen3_vl"]["kind"] == "vlm"

    server.patch("qwen3_vl", model_type_override="llm")
    assert ids_of(server.chat("qwen3_vl"))
    assert refusal(server.ask("qwen3_vl", [user(picture())]), 400, "vision_unavailable")
    assert refusal(server.patch("qwen3_vl", model_type_override="vlm"), 409, "model_load_failed")
    assert (server.state("qwen3_vl"), server.models()["qwen3_vl"]["kind"]) == ("loaded", "llm")


def test_a_fault_is_remembered_until_the_files_change(serve, models):
    tokenizer = copy("llama", models) / "tokenizer.json"
    tokenizer.write_text("{}")
    server = serve(models=models)
    assert "tokenizer.json" in refusal(server.load("llama"), 409, "model_load_failed")
    assert server.state("llama") == "failed"
    tokenizer.write_bytes((TINY / "llama/tokenizer.json").read_bytes())
    wait_for(lambda: server.state("llama") == "unloaded")
    assert ids_of(server.chat("llama"))
