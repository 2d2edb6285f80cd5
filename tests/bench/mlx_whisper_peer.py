"""Runs in the peers' Python: mlx-whisper transcribes each file that a line names."""

import sys

import mlx_whisper

if __name__ == "__main__":
    options = {"temperature": 0.0, "condition_on_previous_text": False}
    for line in sys.stdin:
        answer = mlx_whisper.transcribe(
            line.strip(), path_or_hf_repo=sys.argv[1], fp16=sys.platform == "darwin", **options
        )
        print(len(answer["text"].split()), flush=True)
