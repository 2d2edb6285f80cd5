"""Measures Perch beside each installed peer, and against itself with a feature turned off."""

import argparse
import os
import tempfile
from pathlib import Path

from bench import drafting, overhead, race, screenshots, window
from bench.contenders import NAMES
from bench.setting import Setting

BENCHMARKS = {
    "text": race.text,
    "images": race.images,
    "overhead": overhead.measure,
    "packed": overhead.packed,
    "drafting": drafting.measure,
    "screenshots": screenshots.measure,
    "window": window.measure,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peers", type=Path, required=True, help="where setup.sh put the peers")
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

hub = {"HF_HOME": ""} | {name: value for name, value in os.environ.items() if name[:3] == "HF_"}
with tempfile.TemporaryDirectory() as scratch:
    for name in options.only:
        setting = Setting(
            Path(scratch, name), hub, options.peers, options.contenders, options.rounds
        )
        header, *rows = BENCHMARKS[name](setting)
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print(flush=True)
