"""Where the programs and the fixtures are."""

import json
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("PERCH_BIN_DIR", ROOT / "target/debug"))
CORPUS = Path(os.environ.get("PERCH_CORPUS", ROOT.parent / "shared/corpus"))
FIXTURES = ROOT / "tests/fixtures"
TINY, WIDE, REAL = FIXTURES / "tiny", FIXTURES / "wide", FIXTURES / "real"
MTP, MEDIA, DOCUMENTS = FIXTURES / "mtp", FIXTURES / "media", FIXTURES / "documents"
REAL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
REAL_MPNET = "sentence-transformers/all-mpnet-base-v2"
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER, WHISPER_BASE = "openai/whisper-tiny", "openai/whisper-base"
REAL_MODELS = (REAL_LLM, REAL_VLM, REAL_EMBEDDER, REAL_MPNET, REAL_RERANKER, WHISPER, WHISPER_BASE)


def checkpoints(root):
    return sorted(path.parent.name for path in root.glob("*/config.json"))


FAMILIES = checkpoints(TINY)
# Quantized weights leave a sequence's state as it is, so tests of that need only some of them.
STATE_FAMILIES = [
    name
    for name in FAMILIES
    if not name.endswith("-4bit")
    or name.startswith(("llama", "qwen3_5", "qwen3_vl", "qwen4", "glm5"))
]
VISION_FAMILIES = [
    name
    for name in FAMILIES
    if "vision_config" in json.loads((TINY / name / "config.json").read_text())
]
