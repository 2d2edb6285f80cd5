"""Record what transformers answers with the real SmolLM2 and SmolVLM, greedy and in float32."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoProcessor, AutoTokenizer

from cases import Messages, load_images
from checkpoint import auto_model, write_json
from families.base import Json

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MAX_TOKENS = 24


def _draw(root: Path) -> None:
    (root / "images").mkdir(parents=True, exist_ok=True)
    for colour in ("red", "blue"):
        Image.new("RGB", (320, 240), colour).save(root / f"images/{colour}.png")
    sign = Image.new("RGB", (640, 240), "white")
    font = ImageFont.load_default(88)
    ImageDraw.Draw(sign).text((320, 120), "Hello World", "black", font, anchor="mm")
    sign.save(root / "images/hello.png")


def _turns(*contents: Any, system: str | None = None) -> Messages:
    roles = ("user", "assistant")
    turns = [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def _about(image: str, question: str) -> list[Json]:
    picture = {"type": "image_url", "image_url": {"url": f"images/{image}.png"}}
    return [picture, {"type": "text", "text": question}]


def _cases() -> list[tuple[str, str, int | None, Messages]]:
    colour, reading = "What color is this image? Answer in one word.", "What does the text say?"
    memory = _turns("My cat is Zed.", "Noted.", "What is my cat's name?", system="Be brief.")
    later = _turns(_about("red", "Describe it."), "A plain field.", colour, system="Be brief.")
    return [
        ("capital", LLM, None, _turns("What is the capital of France?")),
        ("memory", LLM, None, memory),
        ("unicode", LLM, None, _turns("Repeat this: 鳥 🐦 café")),
        ("red", VLM, 512, _turns(_about("red", colour))),
        ("blue", VLM, 512, _turns(_about("blue", colour))),
        ("hello", VLM, 512, _turns(_about("hello", reading))),
        ("hello_in_tiles", VLM, 1024, _turns(_about("hello", reading))),
        ("earlier_image", VLM, 512, later),
    ]


def _as_parts(message: Json) -> Json:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [p if p["type"] == "text" else {"type": "image"} for p in parts]}


def _answer(root: Path, repo: str, side: int | None, messages: Messages) -> Json:
    model = auto_model({"vision_config": {}} if side else {})
    model = model.from_pretrained(repo, dtype=torch.float32)
    if side:
        processor = AutoProcessor.from_pretrained(repo, size={"longest_edge": side})
        pixels, turns = {"images": [load_images(root, messages)]}, list(map(_as_parts, messages))
    else:
        processor, pixels, turns = AutoTokenizer.from_pretrained(repo), {}, messages
    prompt = processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[prompt], **pixels, add_special_tokens=False, return_tensors="pt")
    prompt_ids = inputs["input_ids"][0].tolist()
    output = model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)
    text = processor.decode(output[0, len(prompt_ids) :], skip_special_tokens=True)
    return {"prompt_ids": json.dumps(prompt_ids), "output_text": text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    root = parser.parse_args().out_dir
    _draw(root)
    records = {
        name: {"model": repo, "max_image_side": side, "max_tokens": _MAX_TOKENS, "messages": turns}
        | _answer(root, repo, side, turns)
        for name, repo, side, turns in _cases()
    }
    write_json(root / "expected.json", records)


if __name__ == "__main__":
    main()
