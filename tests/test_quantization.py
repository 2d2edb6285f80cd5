"""Packed weights answer as the same values do unpacked. The packing here owes nothing to MLX."""

import itertools

import numpy as np
import pytest

from support.chats import assert_equal, picture, user, words
from support.checkpoints import copy, editing, editing_tensors
from support.packing import as_converted_experts, pack
from support.places import VISION_FAMILIES

GROUP = 32
FP4 = np.array([sign * v for sign in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def quantize(weight, scheme):
    """Gives the tensors to store, and the values that they stand for."""
    groups = weight.astype(np.float32).reshape(*weight.shape[:-1], -1, GROUP)
    if scheme == "mxfp4":
        exponent = np.ceil(np.log2(np.abs(groups).max(-1, keepdims=True) / 6 + 1e-9))
        codes = np.abs(groups[..., None] / 2 ** exponent[..., None] - FP4).argmin(-1)
        stored = {"weight": pack(codes, 4), "scales": (exponent[..., 0] + 127).astype(np.uint8)}
        values = FP4[codes] * 2**exponent
    else:
        low = groups.min(-1, keepdims=True)
        step = np.ptp(groups, axis=-1, keepdims=True) / (2**scheme - 1) + np.float32(1e-9)
        codes = np.round((groups - low) / step).astype(np.int64)
        stored = {"weight": pack(codes, scheme), "scales": step[..., 0], "biases": low[..., 0]}
        values = codes * step + low
    contiguous = {part: np.ascontiguousarray(array) for part, array in stored.items()}
    return contiguous, values.astype(np.float32).reshape(weight.shape)


@pytest.mark.parametrize("family", ["llama", "idefics3", "qwen3_5_moe", "gemma4", "gemma4_moe"])
def test_every_width_mixed_per_layer(serve, backend, models, family):
    packed, plain = copy(family, models, "packed"), copy(family, models, "plain")
    schemes = itertools.cycle([2, 3, "mxfp4", 4, 5, 6, 8])
    with editing_tensors(packed) as tensors, editing_tensors(plain) as dequantized:
        as_converted_experts(tensors), as_converted_experts(dequantized)
        for name, tensor in sorted(tensors.items()):
            is_matrix = name.endswith(".weight") and tensor.ndim in (2, 3)
            if is_matrix and tensor.shape[-1] % GROUP == 0:
                stored, dequantized[name] = quantize(tensor, next(schemes))
                tensors |= {name.removesuffix("weight") + part: a for part, a in stored.items()}
    with editing(packed / "config.json") as config:
        config["quantization"] = {"group_size": GROUP, "bits": 4}

    server = serve(models=models)
    messages = [user(words(60), *([picture()] if family in VISION_FAMILIES else []))]
    assert_equal(server.chat("packed", messages), server.chat("plain", messages))
    assert server.models()["packed"]["memory_bytes"] < server.models()["plain"]["memory_bytes"]
