"""The forms of a family that have no checkpoint of their own, and its published sizes."""

import gzip
import json
import math
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.chats import assert_equal, assert_matches_reference, words
from support.checkpoints import copy, editing, editing_tensors
from support.hub import Hub
from support.perch import refusal, run
from support.places import FIXTURES, WIDE

SHAPES = sorted((FIXTURES / "shapes").glob("*.json.gz"))


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "lfm2_vl", "qwen4_exp", "glm5_next"])
def test_the_language_model_alone_answers_as_it_does_with_its_tower(serve, models, tiny, family):
    folder = copy(family, models)
    whole = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole["text_config"]))
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            tensor = tensors.pop(name)
            if "language_model" in name or name == "lm_head.weight":
                tensors[name.replace("language_model.", "")] = tensor
    server = serve(models=models)
    assert server.models()[family]["kind"] == "llm"
    assert_equal(server.chat(family, words(90)), tiny.chat(family, words(90)))


def test_pixtral_under_its_own_name(serve, models):
    with editing(shutil.copytree(WIDE / "pixtral", models / "pixtral") / "config.json") as config:
        config["model_type"] = "pixtral"
    assert_matches_reference(serve(models=models), "pixtral", WIDE)


def write_hollow(path, shapes):
    header, end = {}, 0
    for tensor, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


@pytest.mark.parametrize("path", SHAPES, ids=lambda path: path.name)
def test_published_sizes_are_estimated_from_their_headers(serve, models, corpus, path):
    """The weights are a hole in the file, and the n-gram table costs nothing."""
    name, shapes = (
        path.name.removesuffix(".json.gz"),
        json.loads(gzip.decompress(path.read_bytes())),
    )
    folder = copy("llama", models, "published")
    shutil.copytree(corpus / "configs" / name, folder, dirs_exist_ok=True)
    table = [shapes.pop(name) for name in list(shapes) if "ngram_embedding" in name]
    write_hollow(folder / "model.safetensors", shapes)
    if table:
        rows = sum(shape[0] for shape in table)
        write_hollow(folder / "ngram_table.bin", {"weight": [rows, table[0][1]]})

    server = serve("--memory-limit", "1GB", models=models)
    model = server.models()["published"]
    assert (model["state"], model["reason"]) == ("unloaded", None)
    values = sum(map(math.prod, shapes.values()))
    assert any(model["memory_bytes"] == pytest.approx(size * values, rel=0.005) for size in (2, 4))
    refusal(server.load("published"), 507, "insufficient_memory")
    shutil.rmtree(folder)


def test_the_ngram_table_stays_on_disk(serve, models):
    """With a table of 128 MB, the model takes what it did with one of 15 KB."""
    copy("qwen4_exp", models)
    folder = copy("qwen4_exp", models, "large")
    with editing(folder / "config.json") as config, editing_tensors(folder) as tensors:
        config["text_config"]["ngram_vocab_size_base"] = 480_000
        for name in [name for name in tensors if "ngram_embedding" in name]:
            tensors[name] = tensors[name].repeat(8400, axis=0)
    server = serve(models=models)
    assert len({model["memory_bytes"] for model in server.models().values()}) == 1
    stats = server.chat("large", words(600))["stats"]
    assert stats["peak_bytes"] + server.active_bytes() < 32 << 20


def test_a_table_in_a_file_of_its_own_is_downloaded_and_read(serve, models, tmp_path):
    """Such packs hold their norms with the one added."""
    folder = shutil.copytree(WIDE / "qwen4_exp", tmp_path / "pack")
    with editing(folder / "config.json") as config, editing_tensors(folder) as tensors:
        config["ngram_table"] = {"file": "ngram_table.bin", "bits": 16}
        shards = [tensors.pop(name) for name in sorted(tensors) if "ngram_embedding" in name]
        save_file({"weight": np.concatenate(shards)}, folder / "ngram_table.bin")
        for name in tensors:
            if "norm" in name and "visual" not in name and "linear_attn" not in name:
                tensors[name] = tensors[name].astype(np.float32) + 1
    with Hub(folder) as hub:
        pulled = run(tmp_path, "pull", "org/pack", "--model-dir", models, env=hub.env)
    assert pulled.returncode == 0, pulled.stderr
    server = serve(models=models)
    assert_matches_reference(server, "org/pack", WIDE, "qwen4_exp")

    (folder / "ngram_table.bin").unlink()
    assert "ngram_table.bin is missing" in serve(models=folder).models()["pack"]["reason"]


def test_a_table_that_was_scaled_to_be_stored(serve, models):
    with editing_tensors(shutil.copytree(WIDE / "qwen4_exp", models / "qwen4_exp")) as tensors:
        for name in [name for name in tensors if "ngram_embedding" in name]:
            tensors[name] = tensors[name].astype(np.float32) * 64
        tensors[name.split("shard_")[0] + "weight_scale"] = np.float32([1 / 64])
    assert_matches_reference(serve(models=models), "qwen4_exp", WIDE)
