"""Measures Perch against itself with its caches off, and against mlx-lm."""

import argparse
import os
import tempfile
from pathlib import Path

from bench import screenshots, streams
from support.perch import run
from support.places import REAL_LLM, REAL_VLM

BENCHMARKS = {"streams": streams.measure, "screenshots": screenshots.measure}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peers", type=Path, required=True, help="the environment that has mlx-lm")
parser.add_argument("--only", choices=BENCHMARKS)
options = parser.parse_args()

hub = {"HF_HOME": ""} | {name: value for name, value in os.environ.items() if name[:3] == "HF_"}
rows = []
with tempfile.TemporaryDirectory() as scratch:
    for repo in (REAL_LLM, REAL_VLM):
        run(Path(scratch), "pull", repo, env=hub).check_returncode()
    for name, measure in BENCHMARKS.items():
        if options.only in (None, name):
            rows += measure(Path(scratch, name), hub, options.peers)

print("| Measure | Perch | Against | Ratio | Target |\n|---|---|---|---|---|")
for row in rows:
    print(f"| {' | '.join(row)} |")
