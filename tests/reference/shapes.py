"""Write the tensor names and shapes that transformers gives some published configs."""

import argparse
import gzip
import json
from pathlib import Path

import torch

from checkpoint import auto_model, parse_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("folders", nargs="+", type=Path, help="each with a config.json")
    args = parser.parse_args()
    args.out_dir.mkdir(exist_ok=True)
    for folder in args.folders:
        config = json.loads((folder / "config.json").read_text())
        config = {key: value for key, value in config.items() if "quantization" not in key}
        with torch.device("meta"):
            model = auto_model(config).from_config(parse_config(config))
        tied = {"lm_head.weight"} - dict(model.named_parameters()).keys()
        shapes = {
            name: list(tensor.shape)
            for name, tensor in model.state_dict().items()
            if tensor.is_floating_point() and name not in tied
        }
        packed = gzip.compress(json.dumps(shapes).encode(), mtime=0)
        (args.out_dir / f"{folder.name}.json.gz").write_bytes(packed)


if __name__ == "__main__":
    main()
