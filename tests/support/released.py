"""A home as the first release left it. `fixtures/released/README.md` says how it was made."""

import json
import shutil
import sqlite3
from contextlib import closing

from support.checkpoints import copy, editing
from support.places import FIXTURES

SETTINGS = {
    "chat": {"model_alias": "ay", "is_pinned": True, "top_k": 3},
    "B--chat": {"model_alias": "bee", "is_default": True, "max_tokens": 4, "max_image_side": 64},
}


def released_home(home, models):
    """Also puts its two models, `A/chat` and `B/chat`, in `models`."""
    copy("llama", models / "A", "chat")
    copy("idefics3", models / "B", "chat")
    shutil.copytree(FIXTURES / "released", home, dirs_exist_ok=True)
    with editing(home / "settings.json") as settings:
        settings["model_dirs"] = [str(models / folder) for folder in settings["model_dirs"]]
    return home


def with_long_chat(home, model, exchanges):
    """The released chats, and one named "Long" in the same format, with Markdown in each reply."""
    for path in (FIXTURES / "released").glob("chats.sqlite*"):
        shutil.copy(path, home)
    reply = "Reply {}. " + "The **wren** sings at `dawn`, and so on. " * 20
    reply += "\n\n- one\n- two\n\n```python\ndef sing(bird):\n    return bird.song\n```"
    counts = dict.fromkeys(["prompt_tokens", "cached_tokens", "completion_tokens"], 9)
    summary = json.dumps({"finish": "stop"} | counts)
    with closing(sqlite3.connect(home / "chats.sqlite")) as stored, stored:
        chat = stored.execute("INSERT INTO chats (title) VALUES ('Long')").lastrowid
        stored.executemany(
            "INSERT INTO exchanges (chat, position, text, model, reply, summary)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            [(chat, n, f"Question {n}", model, reply.format(n), summary) for n in range(exchanges)],
        )
