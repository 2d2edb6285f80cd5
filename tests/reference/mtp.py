"""Give tiny checkpoints a whole MTP head, and write the draft tokens that mlx-vlm gets from it."""

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.speculative.drafters import load_drafter
from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter
from mlx_vlm.utils import load_model

LAYERS = "model.language_model.layers"
DEPTH = 3
# The tensors around a head's one block. Sizes are multiples of the hidden width; 0 is its streams.
QWEN = {
    "fc": (1, 2),
    "norm": (1,),
    "pre_fc_norm_embedding": (1,),
    "pre_fc_norm_hidden": (1,),
}
QWEN4 = {
    "fc_embedding": (1, 1),
    "fc_hidden": (1, 1),
    "pre_fc_norm_embedding": (1,),
    "pre_fc_norm_hidden": (0,),
}
GLM = {"eh_proj": (1, 2), "enorm": (1,), "hnorm": (1,), "shared_head.norm": (1,)}
ENDS = {"qwen3_5": QWEN, "qwen3_5_moe": QWEN, "qwen4_exp": QWEN4, "glm5_next": GLM}


def _shuffled(name: str, tensor: mx.array) -> mx.array:
    order = np.random.default_rng(zlib.crc32(name.encode())).permutation(tensor.size)
    return tensor.flatten()[mx.array(order)].reshape(tensor.shape)


def _stack_experts(tensors: dict[str, mx.array], root: str, count: int) -> None:
    gate, up, down = (
        mx.stack([tensors.pop(f"{root}.{expert}.{part}_proj.weight") for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    tensors[f"{root}.gate_up_proj"] = mx.concatenate([gate, up], axis=1)
    tensors[f"{root}.down_proj"] = down


def add_head(folder: Path) -> None:
    """Its block is the model's first attention layer, with the values of each tensor shuffled."""
    config = json.loads((folder / "config.json").read_text())
    text, is_glm = config["text_config"], ENDS[folder.name] is GLM
    stored = mx.load(str(folder / "model.safetensors"))
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")}
    model = next(i for i, kind in enumerate(text["layer_types"]) if kind != "linear_attention")
    root = f"{LAYERS}.{text['num_hidden_layers']}." if is_glm else "mtp."
    moves = {
        f"{LAYERS}.{model}.": root if is_glm else "mtp.layers.0.",
        "model.language_model.hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    }
    for name, tensor in list(tensors.items()):
        for old, new in moves.items():
            if name.startswith(old) and ".ple." not in name and not (is_glm and "hc" in name):
                tensors[name.replace(old, new)] = _shuffled(name, tensor)
    if ENDS[folder.name] is QWEN4:
        _stack_experts(tensors, "mtp.layers.0.mlp.experts", text["num_experts"])
    for name, sizes in ENDS[folder.name].items():
        shape = [text["hidden_size"] * (size or text["hc_count"]) for size in sizes]
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if len(shape) == 2:
            values = random.normal(0, shape[1] ** -0.5, shape)
        else:
            values = random.integers(-16, 16, shape) / 32 + is_glm
        tensors[f"{root}{name}.weight"] = mx.array(values).astype(mx.bfloat16)
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
    if is_glm:
        text["num_nextn_predict_layers"] = 1
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def draft_chain(model: Any, drafter: Any, tokens: list[int]) -> list[dict[str, list[Any]]]:
    """The five best logits of each token in a chain of draft tokens."""
    language = model.language_model
    read = language(mx.array([tokens[:-1]]), cache=language.make_cache(), return_hidden=True)
    drafter.reset(model)
    steps, hidden, unread = [], read.hidden_states[-1], tokens[1:]
    for _ in range(DEPTH):
        output = drafter._forward_tokens(mx.array([unread]), hidden, mx.int32)
        normed, hidden = output if isinstance(output, tuple) else (output, output)
        logits = np.array(drafter._lm_head_fn(normed[:, -1:])).ravel()
        best = np.argsort(-logits)[:5]
        steps.append({"ids": best.tolist(), "logits": [round(float(x), 5) for x in logits[best]]})
        hidden, unread = hidden[:, -1:], best[:1].tolist()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("tiny_dir", type=Path, help="what generate.py wrote")
    args = parser.parse_args()
    for name in (name for name in ENDS if (args.tiny_dir / name).exists()):
        folder, lone = args.out_dir / name, args.out_dir / f"{name}-mtp"
        for old in (folder, lone):
            shutil.rmtree(old, ignore_errors=True)
        shutil.copytree(args.tiny_dir / name, folder)
        add_head(folder)
        detect_mtp_splitter(folder).split(str(folder), str(lone))
        for path in lone.iterdir():
            if path.name not in ("config.json", "model.safetensors"):
                path.unlink()
        model, drafter = load_model(folder), load_drafter(str(lone))[0]
        for module in (model, drafter):
            module.set_dtype(mx.float32)
        case = json.loads((folder / "expected.json").read_text())[0]
        written = [case["prompt_ids"] + case["output_ids"][:count] for count in range(1, 5)]
        case["guesses"] = [draft_chain(model, drafter, tokens) for tokens in written]
        (folder / "expected.json").write_text(json.dumps([case]) + "\n")


if __name__ == "__main__":
    main()
