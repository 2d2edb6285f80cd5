"""Record transformers' answers for recordings with Whisper, and for a video with the Qwens."""

import argparse
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor, WhisperForConditionalGeneration
from transformers.video_utils import VideoMetadata

from cases import STEPS
from checkpoint import write_json
from families.base import Json
from oracle import Oracle

_WHISPERS = ("openai/whisper-tiny", "openai/whisper-base")
_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
_RATE = 16_000
# Each is clips and seconds of silence in turn, and the options of `generate`.
_RECORDINGS: dict[str, tuple[list[str | float], Json]] = {
    "plain": (["english"], {}),
    "timed": (["english"], {"return_timestamps": True}),
    "detected": (["spanish"], {}),
    "translated": (["spanish"], {"task": "translate", "language": "es"}),
    "prompted": (["english"], {"prompt": "A lazy dog, and speech recognition."}),
    "long": ([*["english", 1.3] * 4, "english"], {"return_timestamps": True}),
}
# Frames, frames a second, and the width and height of the part of `film.png` that each shows.
_VIDEOS = {"exact": (30, 6, 224, 224), "resized": (23, 5, 150, 100)}


def _samples(root: Path, pieces: list[str | float]) -> np.ndarray:
    def piece(own: str | float) -> np.ndarray:
        if not isinstance(own, str):
            return np.zeros(int(own * _RATE), np.int16)
        with wave.open(str(root / f"{own}.wav")) as clip:
            return np.frombuffer(clip.readframes(clip.getnframes()), np.int16)

    return np.concatenate([piece(own) for own in pieces]).astype(np.float32) / 32768


def _transcribe(root: Path, repo: str) -> Json:
    processor = AutoProcessor.from_pretrained(repo)
    model, records = WhisperForConditionalGeneration.from_pretrained(repo), {}
    for name, (pieces, options) in _RECORDINGS.items():
        samples, settings = _samples(root, pieces), dict(options)
        padding: Json = {"truncation": False, "padding": "longest"} if name == "long" else {}
        inputs = processor(samples, sampling_rate=_RATE, return_tensors="pt", **padding)
        if "prompt" in settings:
            settings["prompt_ids"] = processor.get_prompt_ids(settings.pop("prompt"), "pt")
        tokens = model.generate(**inputs, **{"task": "transcribe"} | settings)[0].tolist()
        text = processor.decode(tokens, skip_special_tokens=True).strip()
        records[name] = {"pieces": pieces, "options": options, "text": text}
        records[name] |= {"tokens": json.dumps(tokens)}
    return records


def _watch(root: Path, folder: Path) -> Json:
    oracle, film, records = Oracle(folder), np.array(Image.open(root / "film.png")), {}
    processor: Any = oracle.processor
    parts = [{"type": "image"}, {"type": "text", "text": "What happens?"}]
    turns = [{"role": "user", "content": parts}]
    prompt = processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    for name, (count, rate, width, height) in _VIDEOS.items():
        frames = np.stack([film[:height, 4 * i : 4 * i + width] for i in range(count)])
        inputs = processor(
            text=[prompt.replace(processor.image_token, processor.video_token)],
            videos=[frames],
            video_metadata=[VideoMetadata(total_num_frames=count, fps=rate)],
            do_sample_frames=True,
            fps=2,
            add_special_tokens=False,
            return_tensors="pt",
        )
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = oracle.model.generate(**inputs, max_new_tokens=STEPS, **options)
        best = torch.cat(output.logits).log_softmax(dim=-1).max(dim=-1)
        records[name] = {
            "video": [count, rate, width, height],
            "prompt_ids": json.dumps(inputs["input_ids"][0].tolist()),
            "output_ids": json.dumps(best.indices.tolist()),
            "logprobs": json.dumps([round(value, 5) for value in best.values.tolist()]),
        }
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, help="holds the clips and film.png")
    parser.add_argument("tiny_dir", type=Path)
    args = parser.parse_args()
    videos = {family: _watch(args.out_dir, args.tiny_dir / family) for family in _QWENS}
    write_json(args.out_dir / "videos.json", videos)
    speech = {repo: _transcribe(args.out_dir, repo) for repo in _WHISPERS}
    write_json(args.out_dir / "speech.json", speech)


if __name__ == "__main__":
    main()
