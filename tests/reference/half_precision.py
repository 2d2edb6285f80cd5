"""Write how far half precision takes mlx-lm and mlx-vlm from their own answers in float32."""

import argparse
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from cases import TOP_K, Messages, load_images, read_expected
from families.base import Json
from mlx_oracle import MlxOracle

# Each goes before a case's message, to make another prompt of it. Prompts that began alike would
# share their errors, such as one token's close choice of experts.
OPENINGS = ["bird ", "red sky ", "the lake ", "42 ", "and then? ", "why "]
STEPS = 3
TYPES = {"bfloat16": mx.bfloat16, "float16": mx.float16}
_gather_mm = mx.gather_mm


def _gather_in_float32(x: mx.array, stack: mx.array, *rest: Any, **options: Any) -> mx.array:
    """The CPU gathers only float32. Metal also sums in it, and rounds the result."""
    wide = (array.astype(mx.float32) for array in (x, stack))
    return _gather_mm(*wide, *rest, **options).astype(x.dtype)


def _prompts(folder: Path) -> list[Messages]:
    def opening_with(messages: Messages, opening: str) -> Messages:
        content = messages[-1]["content"]
        more = opening if isinstance(content, str) else [{"type": "text", "text": opening}]
        return [*messages[:-1], messages[-1] | {"content": more + content}]

    cases = [
        case for case in read_expected(folder) if case["name"] in ("short_text", "exact_image")
    ]
    return [opening_with(case["messages"], opening) for case in cases for opening in OPENINGS]


def _error(wide: list[np.ndarray], narrow: list[np.ndarray]) -> float:
    """The mean change in the likeliest tokens' log-probabilities, while both write the same."""
    changes = []
    for exact_steps, steps in zip(wide, narrow, strict=True):
        for exact, found in zip(exact_steps[:STEPS], steps, strict=False):
            best = np.argsort(-exact)[:TOP_K]
            changes.extend(np.abs(found[best] - exact[best]))
            if found.argmax() != exact.argmax():
                break
    return round(float(np.mean(changes)), 6)


def _errors(folder: Path) -> Json:
    prompts = _prompts(folder)

    def run(dtype: mx.Dtype) -> list[np.ndarray]:
        oracle = MlxOracle(folder, dtype)
        return [oracle.run(own, load_images(folder.parent, own), STEPS).logprobs for own in prompts]

    wide = run(mx.float32)
    return {"prompts": prompts} | {name: _error(wide, run(dtype)) for name, dtype in TYPES.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_file", type=Path)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FAMILY_DIR")
    args = parser.parse_args()
    mx.gather_mm = _gather_in_float32
    lines = []
    for folder in args.folders:
        try:
            errors = json.dumps(_errors(folder), separators=(",", ":"))
        except ValueError as error:
            print(f"{folder.name} is left out: {error}", flush=True)
        else:
            lines.append(f'"{folder.parent.name}/{folder.name}":{errors}')
    args.out_file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
