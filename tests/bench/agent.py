"""What a step of an agent's loop costs outside the model, with 100,000 tokens cached."""

import json
import shutil
import statistics
import time

import numpy as np
from safetensors.numpy import save_file

from bench.contenders import PERCH, start
from bench.setting import TARGET_HEADER
from support.agents import STRICT_TEMPLATE, block, result, tool, use
from support.places import REAL_LLM, ROOT

TOKENS, WIDTH = 100_000, 32


def thin_model(setting):
    """SmolLM2's tokenizer on one narrow layer, so that the first prefill ends in a minute or so."""
    real, folder = setting.download(REAL_LLM), setting.home / "thin"
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real / name, folder)
    (folder / "chat_template.jinja").write_text(STRICT_TEMPLATE)
    config = json.loads((real / "config.json").read_text())
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 17}))
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {f"layers.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes |= {f"layers.0.{x}_layernorm": (WIDTH,) for x in ("input", "post_attention")}
    shapes |= {"norm": (WIDTH,), "embed_tokens": (config["vocab_size"], WIDTH)}
    normal = np.random.default_rng(0).standard_normal
    tensors = {
        f"model.{name}.weight": normal(shape, np.float32) / 8 for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def measure(setting):
    source = "".join(path.read_text() for path in sorted(ROOT.glob("src-tauri/crates/*/src/*.rs")))
    messages = [{"role": "user", "content": "Review this project."}]
    tools = [tool(f"tool{index}", description=source[index * 900 :][:900]) for index in range(30)]
    body = {"model": "thin", "max_tokens": 1, "tools": tools, "messages": messages}

    def add_step():
        """Every fifth result comes with a reminder, which is a turn of the user's."""
        step = len(messages) // 2
        thought = {"type": "thinking", "thinking": "The next file.", "signature": "x"}
        reminder = [block("Keep the list of tasks current.")] * (step % 5 == 0)
        read = result(step, block(source[step * 1500 :][:1500]))
        messages.append({"role": "assistant", "content": [thought, use(step, "tool0")]})
        messages.append({"role": "user", "content": [read, *reminder]})

    def post(route):
        content = json.dumps(body).encode()
        started = time.perf_counter()
        answer = contender.http.post(route, content=content).raise_for_status()
        return answer.json(), time.perf_counter() - started

    def one_round(_):
        add_step()
        answer, seconds = post("/v1/messages")
        assert answer["usage"]["cache_read_input_tokens"] >= TOKENS
        inside = answer["stats"]["prefill_seconds"] + answer["stats"]["decode_seconds"]
        return seconds - inside, seconds

    with start(setting, PERCH, thin_model(setting)) as contender:
        while post("/v1/messages/count_tokens")[0]["input_tokens"] < TOKENS + 64:
            add_step()
        post("/v1/messages")
        outside, whole = map(statistics.median, zip(*map(one_round, range(7)), strict=True))
    yield TARGET_HEADER
    yield (
        f"Outside the model, with {len(messages)} messages",
        f"{outside * 1000:.0f} ms",
        f"{whole * 1000:.0f} ms for the whole step",
        "",
        "under 300 ms",
    )
