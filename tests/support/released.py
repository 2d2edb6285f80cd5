"""A home as the first release left it. `fixtures/released/README.md` says how it was made."""

import shutil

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
