"""Makes recordings and videos, and asks for transcripts."""

import io
import json
import subprocess
import wave
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from support.documents import as_base64
from support.perch import Api
from support.places import MEDIA, WHISPER

RATE = 16_000
# From transformers' names for Whisper's tensors to those of OpenAI's code, in this order.
MLX_NAMES = {
    "model.": "",
    ".layers.": ".blocks.",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc": "mlp",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_tokens": "token_embedding",
    "decoder.embed_positions.weight": "decoder.positional_embedding",
}


def recording(*pieces: str | float | np.ndarray) -> bytes:
    """A WAV of clips by their names, seconds of silence, and samples."""

    def samples(piece: str | float | np.ndarray) -> bytes:
        if isinstance(piece, str):
            with wave.open(str(MEDIA / f"{piece}.wav")) as clip:
                return clip.readframes(clip.getnframes())
        own = piece if isinstance(piece, np.ndarray) else np.zeros(int(piece * RATE))
        return own.astype(np.int16).tobytes()

    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        out.writeframes(b"".join(map(samples, pieces)))
    return buffer.getvalue()


def ffmpeg(target: Path, *arguments: object, data: bytes | None = None) -> bytes:
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments), str(target)]
    subprocess.run(command, input=data, check=True, timeout=120)
    return target.read_bytes()


def film(target: Path, count: int, rate: int, width: int, height: int, *options: object) -> bytes:
    """A pan across `film.png`. Without options its pixels are stored as they are."""
    picture = np.array(Image.open(MEDIA / "film.png"))
    frames = np.stack([picture[:height, 4 * i : 4 * i + width] for i in range(count)])
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", rate]
    encoding = options or ("-c:v", "rawvideo")
    return ffmpeg(target, *source, "-i", "-", *encoding, data=frames.tobytes())


def video_part(data: bytes, **options: object) -> dict:
    url = f"data:video/mp4;base64,{as_base64(data)}"
    return {"type": "video_url", "video_url": {"url": url} | options}


def transcribe(
    api: Api, data: bytes, route: str = "transcriptions", **fields: str
) -> httpx.Response:
    form = {"data": {"model": WHISPER} | fields, "files": {"file": ("recording", data)}}
    return api.http.post(f"/v1/audio/{route}", **form)


def convert_to_mlx(source: Path, folder: Path, dtype: str = "float16") -> Path:
    """As mlx-community publishes Whisper: OpenAI's names in `weights.npz`, and no tokenizer."""
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        for old, new in MLX_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = (tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor).astype(dtype, "C")
    del tensors["encoder.embed_positions.weight"]
    folder.mkdir(parents=True)
    np.savez(folder / "weights.npz", alignment_heads=np.array([[2, 2, 3], [0, 1, 2]]).T, **tensors)
    config = json.loads((source / "config.json").read_text())
    sizes = {"n_mels": config["num_mel_bins"], "n_vocab": config["vocab_size"]}
    for ours, theirs, positions in [("audio", "encoder", 1500), ("text", "decoder", 448)]:
        sizes |= {f"n_{ours}_ctx": positions, f"n_{ours}_state": config["d_model"]}
        sizes[f"n_{ours}_head"] = config[f"{theirs}_attention_heads"]
        sizes[f"n_{ours}_layer"] = config[f"{theirs}_layers"]
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": "whisper"}))
    return folder
