"""Runs in the peers' Python: answers each line of `[prompts, tokens, options]` with mlx-lm."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx.nn import Module
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load_model


def generate(model: Module, prompts: list[list[int]], tokens: int, options: dict) -> int:
    sampler = make_sampler(options.pop("temperature"), **options) if options else None
    if len(prompts) == 1:
        steps = generate_step(mx.array(prompts[0]), model, max_tokens=tokens, sampler=sampler)
        return len(list(steps))
    batch, made = BatchGenerator(model, max_tokens=tokens, sampler=sampler), 0
    batch.insert(prompts)
    while replies := batch.next_generated():
        made += len(replies)
    return made


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = json.loads((folder / "config.json").read_text())
    # For Gemma 4, mlx-lm reads the vocabulary's size from the top level only.
    vocabulary = {"vocab_size": config.get("text_config", config)["vocab_size"]}
    model, _ = load_model(folder, model_config=vocabulary)
    for line in sys.stdin:
        print(generate(model, *json.loads(line)), flush=True)
