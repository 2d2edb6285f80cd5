"""Measures Perch beside each installed peer, and against itself with a feature turned off."""

import argparse
import os
import tempfile
from pathlib import Path

from bench import (
    agent,
    attachments,
    large_models,
    mac,
    overhead,
    race,
    screenshots,
    speculative_decoding,
    window,
    work,
)
from bench.contenders import NAMES
from bench.setting import ON_CPU, Setting
from support.gpu_checkpoints import REAL_DEPTH, SMALL

BENCHMARKS = {
    "work": work.measure,
    "mac": mac.measure,
    "text": race.text,
    "images": race.images,
    "overhead": overhead.measure,
    "packed": overhead.packed,
    "drafting": speculative_decoding.measure,
    "screenshots": screenshots.measure,
    "agent": agent.measure,
    "documents": attachments.documents,
    "speech": attachments.speech,
    "experts": large_models.experts,
    "split": large_models.split,
    "window": window.measure,
}
DEFAULT = [name for name in BENCHMARKS if name != ("mac" if ON_CPU else "work")]
CHECKPOINTS = SMALL + REAL_DEPTH

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peers", type=Path, required=True, help="where setup.sh put the peers")
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=DEFAULT)
parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--decode-rounds", type=int, default=7, help="of alternating decode")
parser.add_argument("--model", default=mac.MODEL, help="mac: a repository or a folder")
parser.add_argument(
    "--checkpoints", nargs="+", choices=CHECKPOINTS, default=CHECKPOINTS, help="work: its rows"
)
parser.add_argument("--primitives", action="store_true", help="work: list launches by primitive")
parser.add_argument("--record", action="store_true", help="work: save mlx-lm's counts for tests")
options = vars(parser.parse_args())
chosen = options.pop("only")
if "work" in chosen and not ON_CPU:
    parser.error("work is counted on Linux only")

hub = {"HF_HOME": ""} | {name: value for name, value in os.environ.items() if name[:3] == "HF_"}
with tempfile.TemporaryDirectory() as scratch:
    for name in chosen:
        header, *rows = BENCHMARKS[name](Setting(Path(scratch, name), hub, **options))
        for row in (header, ["---"] * len(header), *rows):
            # A string is a note below the table.
            print(f"\n{row}" if isinstance(row, str) else f"| {' | '.join(row)} |")
        print(flush=True)
