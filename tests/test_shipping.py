"""What `make install` and `make package` put together needs nothing of the build."""

import os
import re
import subprocess
import sys

import pytest

from support.perch import environment
from support.places import BIN, ROOT, TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workflow checks the bundle")
SHIP = ["bash", ROOT / "src-tauri/scripts/ship.sh"]


def test_an_installed_perch_chats_with_the_mlx_beside_it(tmp_path):
    subprocess.run([*SHIP, "install", BIN, tmp_path / "a place"], check=True, timeout=300)
    prefix = (tmp_path / "a place").rename(tmp_path / "moved")
    for program in ("perch", "perch-app"):
        linked = subprocess.check_output(["ldd", prefix / "bin" / program], text=True, timeout=60)
        folders = {os.path.realpath(path) for path in re.findall(r"=> (\S+)", linked)}
        assert str(prefix / "lib/perch/mlx/lib/libmlx.so") in folders
        assert all(path.startswith((str(prefix), "/usr/", "/lib")) for path in folders)
    chat = [prefix / "bin/perch", "chat", TINY / "llama", "-p", "Hello", "--max-tokens", "4"]
    assert subprocess.check_output(
        chat, env=environment(tmp_path / "home"), text=True, timeout=300
    ).strip()
