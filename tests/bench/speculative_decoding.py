"""SmolLM2 with and without speculative decoding, on prompts that suit it and that do not."""

import shutil
import statistics
import time

import numpy as np

from bench.setting import TARGET_HEADER
from support.chats import text_of
from support.checkpoints import editing, editing_tensors
from support.perch import Server
from support.places import REAL_LLM

PASSAGE = (
    "The ferry left the harbour at seven, an hour before the tide turned. On deck, two mechanics "
    "argued about a pump that had failed twice that winter, while a teacher counted her pupils "
    "again. Gulls followed the wake as far as the breakwater. By nine the island showed through "
    "the haze, first the radio mast, then the chapel, and last the low stone pier where a tractor "
    "waited with the week's empty crates. Nobody hurried. The captain finished his tea, rang the "
    "bell once, and let the current bring them in sideways, as his father had taught him to do."
)
COPYING = f'Repeat this text word for word:\n\n"{PASSAGE}"'
WRITING = "Write a long story about a lighthouse keeper."


def useless_drafter(folder, models):
    """A third of the model's layers, with its vocabulary shuffled."""
    drafter = shutil.copytree(folder, models / "useless")
    with editing(drafter / "config.json") as config, editing_tensors(drafter) as tensors:
        config["num_hidden_layers"] //= 3
        table = "model.embed_tokens.weight"
        tensors[table] = np.random.default_rng(0).permutation(tensors[table])


def compare(setting, server, model, prompt, **settings):
    """Rounds alternate, so that a change in the machine's speed meets both sides."""
    speeds, texts = {True: [], False: []}, set()
    server.chat(model, prompt)
    for drafts in [False, True] * 2 * setting.rounds:
        server.patch(model, **(settings if drafts else dict.fromkeys(settings))).raise_for_status()
        started = time.perf_counter()
        reply = server.ask(model, prompt, max_tokens=128).raise_for_status().json()
        speeds[drafts].append(reply["usage"]["completion_tokens"] / (time.perf_counter() - started))
        texts.add(text_of(reply))
    server.patch(model, **dict.fromkeys(settings))
    ours, plain = (statistics.median(speeds[drafts]) for drafts in (True, False))
    note = "" if len(texts) == 1 else " (the texts differ)"
    return f"{ours:.1f} tokens/s{note}", f"{plain:.1f} without", f"{ours / plain:.2f}"


def measure(setting):
    folder, models = setting.weights(REAL_LLM), setting.home / "models"
    useless_drafter(folder, models)
    yield TARGET_HEADER
    with Server(setting.home, "--model-dir", folder, "--model-dir", models) as server:
        for label, prompt, settings, target in [
            ("Prompt lookup, copying a passage", COPYING, {"prompt_lookup": True}, 1.5),
            ("Prompt lookup, free writing", WRITING, {"prompt_lookup": True}, 0.95),
            ("A useless drafter", WRITING, {"draft_model": "useless"}, 0.95),
        ]:
            yield (
                label,
                *compare(setting, server, folder.name, prompt, **settings),
                f"at least {target}",
            )
