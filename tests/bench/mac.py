"""Times beside mlx-lm's on a published 4-bit model, which is the comparison that a Mac can make."""

from collections.abc import Iterator
from pathlib import Path

from bench import race
from bench.contenders import MLX, PERCH
from bench.setting import Setting

MODEL = "mlx-community/Qwen3-4B-4bit"


def measure(setting: Setting) -> Iterator[list[str]]:
    given = Path(setting.model)
    folder = given.resolve() if given.is_dir() else setting.download(setting.model)
    rows = race.in_turn(setting, folder, [PERCH, MLX], race.text_figures)
    ranges = race.alternate_decode(setting, folder, MLX, rows)
    return race.table(given.name, rows, {"Perch / mlx-lm": (PERCH, [MLX])}, ranges)
