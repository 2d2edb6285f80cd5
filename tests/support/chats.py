"""Builds messages, and compares answers."""

import base64
import io
import json
import random

import numpy as np
from PIL import Image

from support.places import TINY

WORDS = ["bird", "branch", "lake", "nest", "rain", "sky", "tree", "wind", "wing", "red", "blue"]


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def picture(seed=0, size=(160, 120)):
    blotches = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def image_part(image):
    data = image if isinstance(image, bytes) else encoded(image)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def user(*items):
    """Each item is text, a picture, a file's bytes or a finished part."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return item if isinstance(item, dict) else image_part(item)

    return {"role": "user", "content": [part(item) for item in items]}


def assistant(text):
    return {"role": "assistant", "content": text}


def with_images(messages, root):
    """Fills in the images that a fixture's messages name."""

    def part(item):
        is_image = item["type"] == "image_url"
        return image_part((root / item["image_url"]["url"]).read_bytes()) if is_image else item

    return [
        m if isinstance(m["content"], str) else m | {"content": list(map(part, m["content"]))}
        for m in messages
    ]


def text_of(completion):
    return completion["choices"][0]["message"]["content"]


def steps_of(completion):
    return completion["choices"][0]["logprobs"]["content"]


def ids_of(completion):
    return [step["id"] for step in steps_of(completion)]


def cached(completion):
    return completion["usage"]["prompt_tokens_details"]["cached_tokens"]


def encoded_images(completion):
    return completion["stats"]["images_encoded"]


def distance(first, second):
    """The largest difference between the ranked log-probabilities; infinite for other tokens."""
    if ids_of(first) != ids_of(second):
        return float("inf")
    pairs = zip(steps_of(first), steps_of(second), strict=True)
    return max(
        abs(one["logprob"] - other["logprob"])
        for a, b in pairs
        for one, other in zip(a["top_logprobs"], b["top_logprobs"], strict=True)
    )


def assert_equal(first, second):
    assert distance(first, second) < 1e-3


def endless(model, root=TINY):
    """Options that keep a reply from ending by itself."""
    ends = json.loads((root / model / "generation_config.json").read_text())["eos_token_id"]
    return {"logit_bias": {str(token): -100 for token in np.atleast_1d(ends)}}


def cases(root, name):
    return json.loads((root / name / "expected.json").read_text())


def assert_matches_reference(api, model, root, name=None):
    for case in cases(root, name or model):
        messages = with_images(case["messages"], root)
        assert api.tokens(model, messages) == case["prompt_ids"], case["name"]
        answer = api.chat(model, messages, top_logprobs=20)
        assert ids_of(answer) == case["output_ids"], case["name"]
        for step, expected in zip(steps_of(answer), case["steps"], strict=True):
            found = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
            for token, logprob in zip(expected["ids"], expected["logprobs"], strict=True):
                assert abs(found[token] - logprob) <= case["tolerance"], case["name"]
