"""Makes a large checkpoint with random weights out of a tiny one, for tests of memory."""

import re

import numpy as np

from support.checkpoints import copy, editing, editing_tensors

SCALED_FIELDS = re.compile(
    r"hidden_size|intermediate_size|num_(attention_|key_value_|global_key_value_)?heads"
    r"|linear_num_(key|value)_heads"
)
# The axes that stay as they are, by the tensor's name. All others grow.
FIXED_AXES = {
    r"[qk]_norm\.|linear_attn\.norm\.|layer_scalar|per_expert_scale|_(min|max)$": range(5),
    r"embed_tokens|lm_head|pos_embed|position_embedding\.": [0],
    r"position_embedding_table": [0, 1],
    r"conv1d|patch_embed\w*\.(proj\.|input_proj\.)?weight": [1, 2, 3, 4],
    r"mlp\.gate\.|shared_expert_gate|router\.proj|experts\.(gate_up|down)_proj": [0],
}


def scale_config(section, factor):
    for key, value in section.items():
        if isinstance(value, dict):
            scale_config(value, factor)
        elif SCALED_FIELDS.search(key) and isinstance(value, int):
            section[key] = value * factor
        elif key == "max_position_embeddings":
            section[key] = 1 << 17


def allow_large_images(folder):
    for path in folder.glob("*processor_config.json"):
        with editing(path) as settings:
            section = settings.get("image_processor", settings)
            if "shortest_edge" in section.get("size", {}):
                section["size"]["longest_edge"] = 1 << 21
            if "max_soft_tokens" in section:
                section["max_soft_tokens"] = 280


def inflate(family, models, factor, name=None):
    folder, random = copy(family, models, name), np.random.default_rng(0)
    with editing(folder / "config.json") as config:
        scale_config(config, factor)
    allow_large_images(folder)
    with editing_tensors(folder) as tensors:
        for key, tensor in tensors.items():
            fixed = next(
                (axes for pattern, axes in FIXED_AXES.items() if re.search(pattern, key)), []
            )
            repeats = [1 if axis in fixed else factor for axis in range(tensor.ndim)]
            grown = np.tile(tensor, repeats)
            if grown.ndim > 1:
                signs = random.integers(0, 2, grown.shape, np.int8) * 2 - 1
                grown = (grown * (signs / np.float32(repeats[-1] ** 0.5))).astype(tensor.dtype)
            tensors[key] = grown
    return folder
