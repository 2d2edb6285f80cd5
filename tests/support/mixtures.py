"""Large mixtures of experts with random weights, and the tiny ones that Perch has."""

import json
from pathlib import Path

import numpy as np

from support.checkpoints import copy, editing, editing_tensors
from support.places import checkpoints


def mixtures(root: Path) -> list[str]:
    def has_experts(name: str) -> bool:
        config = json.loads((root / name / "config.json").read_text())
        config = config.get("text_config", config)
        counts = ("num_experts", "n_routed_experts", "num_local_experts")
        pattern = config.get("hybrid_override_pattern", "E")
        return any(config.get(key) for key in counts) and "E" in pattern

    return [name for name in checkpoints(root) if has_experts(name)]


def write_mixture(
    models: Path, name: str, layers: int, experts: int, top_k: int, hidden: int, inner: int
) -> int:
    """A Qwen3-MoE in float32. Gives the bytes of its experts."""
    folder, random = copy("qwen3_moe", models, name), np.random.default_rng(0)

    def weight(outputs: int, inputs: int) -> np.ndarray:
        return (random.random((outputs, inputs), np.float32) - 0.5) * np.float32(3 / inputs**0.5)

    with editing(folder / "config.json") as config, editing_tensors(folder) as tensors:
        config |= {
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "num_experts": experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": inner,
            "torch_dtype": "float32",
        }
        width, vocabulary = config["head_dim"], config["vocab_size"]
        queries, keys = (width * config[f"num_{own}_heads"] for own in ("attention", "key_value"))
        shapes = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
        shapes |= {f"self_attn.{own}_proj": (keys, hidden) for own in "kv"}
        shapes["mlp.gate"] = (experts, hidden)
        for expert in range(experts):
            shapes |= {
                f"mlp.experts.{expert}.{own}_proj": (inner, hidden) for own in ("gate", "up")
            }
            shapes[f"mlp.experts.{expert}.down_proj"] = (hidden, inner)
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        norms |= {f"self_attn.{own}_norm": width for own in "qk"}
        tensors.clear()
        for layer in (f"model.layers.{index}" for index in range(layers)):
            tensors |= {f"{layer}.{own}.weight": weight(*shape) for own, shape in shapes.items()}
            tensors |= {f"{layer}.{own}.weight": np.ones(n, np.float32) for own, n in norms.items()}
        tensors["model.norm.weight"] = np.ones(hidden, np.float32)
        tensors["model.embed_tokens.weight"] = weight(vocabulary, hidden) * np.float32(hidden**0.5)
        tensors["lm_head.weight"] = weight(vocabulary, hidden) * np.float32(3)
        return sum(tensor.nbytes for own, tensor in tensors.items() if "experts" in own)
