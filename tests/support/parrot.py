"""A checkpoint that says one thing, whatever it is asked."""

import numpy as np

from support.checkpoints import copy, editing, editing_tensors


def parrot(models, text, name="parrot", times=1):
    """A token is spelled as `text`, and its embedding is made the likeliest after any other."""
    folder = copy("llama", models, name)
    with editing(folder / "tokenizer.json") as tokenizer:
        token = 1 + max(added["id"] for added in tokenizer["added_tokens"])
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": token, "content": text, "special": False}
        )
    with editing_tensors(folder) as tensors, editing(folder / "config.json") as config:
        for key, tensor in tensors.items():
            tensors[key] = np.full_like(tensor, "_proj" not in key)
        embeddings = tensors["model.embed_tokens.weight"]
        embeddings = np.ones(
            (max(token + 1, len(embeddings)), embeddings.shape[1]), embeddings.dtype
        )
        embeddings[token] = 2
        tensors["model.embed_tokens.weight"] = embeddings
        config |= {"vocab_size": len(embeddings), "max_position_embeddings": 1 << 20}
    with editing(folder / "generation_config.json") as generation:
        generation["max_new_tokens"] = times
    return folder
