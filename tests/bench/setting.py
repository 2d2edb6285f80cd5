"""What every benchmark is given: a place to work, the peers, and the same weights in each form."""

import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.checkpoints import editing, editing_tensors
from support.perch import run

ON_CPU = sys.platform == "linux"
TARGET_HEADER = ("Measure", "Perch", "Against", "Ratio", "Target")


@dataclass
class Setting:
    home: Path
    hub: dict
    peers: Path
    contenders: list
    rounds: int
    decode_rounds: int
    model: str
    checkpoints: list[str]
    primitives: bool
    record: bool

    def median(self, measure):
        return statistics.median(map(measure, range(self.rounds)))

    def download(self, repo):
        def find():
            listed = json.loads(run(self.home, "models", "--json", env=self.hub).stdout)
            return [model["path"] for model in listed if model["id"] == repo.replace("/", "--")]

        if not find():
            run(self.home, "pull", repo, env=self.hub).check_returncode()
        return Path(find()[0])

    def weights(self, source):
        """The same copy for every contender: float32 on the CPU, one tile an image."""
        folder = self.peers / "weights" / Path(source).name
        if folder.exists():
            return folder
        source = source if isinstance(source, Path) else self.download(source)
        unfinished = shutil.copytree(source, folder.with_name("unfinished"), dirs_exist_ok=True)
        if ON_CPU:
            with (
                editing_tensors(unfinished) as tensors,
                editing(unfinished / "config.json") as config,
            ):
                tensors |= {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
                config["torch_dtype"] = "float32"
        for path in unfinished.glob("preprocessor_config.json"):
            with editing(path) as processor:
                processor |= {"do_image_splitting": False, "size": {"longest_edge": 512}}
        return unfinished.rename(folder)

    def convert(self, folder, suffix, *command):
        """Runs a converter in the environment of mlx-lm, once. The output's path comes last."""
        output = folder.with_name(folder.name + suffix)
        if not output.exists():
            subprocess.run(
                [self.peers / "mlx/bin/python", *command, output],
                check=True,
                capture_output=True,
                timeout=3600,
            )
        return output
