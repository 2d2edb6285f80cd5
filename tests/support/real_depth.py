"""Random checkpoints with a published model's depth, heads, layer pattern and active experts.

Those decide the launches. The hidden size, MLP, vocabulary and number of experts do not, and are
small enough for a CPU.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from support.checkpoints import editing, editing_tensors
from support.places import WIDE

HIDDEN, INNER = 64, 128
Shapes = Iterator[tuple[str, tuple[int, ...]]]


def hybrid(layers: int, heads: int, kv_heads: int, value_heads: int) -> dict:
    return {
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }


# The wide checkpoint that gives the tokenizer and the rest of the config, and what differs from it.
MODELS = {
    "Qwen3-4B": (
        "qwen3",
        {
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "tie_word_embeddings": True,
            "intermediate_size": INNER,
        },
    ),
    "Qwen3.6-27B": (
        "qwen3_5",
        hybrid(layers=64, heads=24, kv_heads=4, value_heads=48) | {"intermediate_size": INNER},
    ),
    "Qwen3.6-35B-A3B": (
        "qwen3_5_moe",
        hybrid(layers=40, heads=16, kv_heads=2, value_heads=32)
        | {
            "num_experts": 32,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": HIDDEN,
            "shared_expert_intermediate_size": HIDDEN,
        },
    ),
}


def attention(text: dict) -> Shapes:
    size = text["head_dim"]
    queries, keys = text["num_attention_heads"] * size, text["num_key_value_heads"] * size
    yield "self_attn.q_proj.weight", (queries * (2 if text.get("attn_output_gate") else 1), HIDDEN)
    yield "self_attn.k_proj.weight", (keys, HIDDEN)
    yield "self_attn.v_proj.weight", (keys, HIDDEN)
    yield "self_attn.o_proj.weight", (HIDDEN, queries)
    yield "self_attn.q_norm.weight", (size,)
    yield "self_attn.k_norm.weight", (size,)


def delta_rule(text: dict) -> Shapes:
    heads, size = text["linear_num_value_heads"], text["linear_value_head_dim"]
    channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + heads * size
    yield "linear_attn.in_proj_qkv.weight", (channels, HIDDEN)
    yield "linear_attn.in_proj_z.weight", (heads * size, HIDDEN)
    yield "linear_attn.in_proj_a.weight", (heads, HIDDEN)
    yield "linear_attn.in_proj_b.weight", (heads, HIDDEN)
    yield "linear_attn.conv1d.weight", (channels, 1, text["linear_conv_kernel_dim"])
    yield "linear_attn.A_log", (heads,)
    yield "linear_attn.dt_bias", (heads,)
    yield "linear_attn.norm.weight", (size,)
    yield "linear_attn.out_proj.weight", (HIDDEN, heads * size)


def mlp(prefix: str, inner: int) -> Shapes:
    yield f"{prefix}.gate_proj.weight", (inner, HIDDEN)
    yield f"{prefix}.up_proj.weight", (inner, HIDDEN)
    yield f"{prefix}.down_proj.weight", (HIDDEN, inner)


def layer(text: dict, kind: str) -> Shapes:
    yield "input_layernorm.weight", (HIDDEN,)
    yield from delta_rule(text) if kind == "linear_attention" else attention(text)
    yield "post_attention_layernorm.weight", (HIDDEN,)
    if experts := text.get("num_experts"):
        inner = text["moe_intermediate_size"]
        yield "mlp.gate.weight", (experts, HIDDEN)
        yield "mlp.experts.gate_up_proj", (experts, 2 * inner, HIDDEN)
        yield "mlp.experts.down_proj", (experts, HIDDEN, inner)
        yield "mlp.shared_expert_gate.weight", (1, HIDDEN)
        yield from mlp("mlp.shared_expert", text["shared_expert_intermediate_size"])
    else:
        yield from mlp("mlp", text["intermediate_size"])


def decoder(text: dict, prefix: str) -> Shapes:
    yield f"{prefix}.embed_tokens.weight", (text["vocab_size"], HIDDEN)
    for index, kind in enumerate(text.get("layer_types", [""] * text["num_hidden_layers"])):
        for name, shape in layer(text, kind):
            yield f"{prefix}.layers.{index}.{name}", shape
    yield f"{prefix}.norm.weight", (HIDDEN,)
    if not text["tie_word_embeddings"]:
        yield "lm_head.weight", (text["vocab_size"], HIDDEN)


def write(model: str, folder: Path) -> None:
    """In bfloat16, under transformers' names."""
    family, changes = MODELS[model]
    shutil.copytree(WIDE / family, folder, ignore=shutil.ignore_patterns("expected.json"))
    with editing(folder / "config.json") as config:
        text = config.get("text_config", config)
        text |= changes | {"hidden_size": HIDDEN}
        if sees := "vision_config" in config:
            config["vision_config"]["out_hidden_size"] = HIDDEN
    prefix, random = "model.language_model" if sees else "model", np.random.default_rng(0)
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            if "visual" not in name:
                del tensors[name]
            elif "merger.linear_fc2" in name:
                tensors[name] = tensors[name][:HIDDEN]
        for name, shape in decoder(text, prefix):
            values = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
            tensors[name] = (values + name.endswith("norm.weight")).astype(bfloat16)
        # With logits of zero the end tokens are never likely, so no slow run is repeated.
        ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        tensors.get("lm_head.weight", tensors[f"{prefix}.embed_tokens.weight"])[ends] = 0
