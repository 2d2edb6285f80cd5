"""A checkout on what the build scripts take for a Mac.

The Makefile, the scripts, the profiles, Cargo and bsdtar are real. The crates are toys, Apple's
tools are stand-ins, and nothing else is on PATH.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.places import ROOT

# Cargo and the linker need the last few.
REAL = "bash make env cat cmp dirname find ln mkdir mktemp rm sort cc as ld"
BSD = "cp install sed"
ONLY_BSD_FLAGS = """
for word; do case $word in --?* | -D | -i | -t) echo "$0: illegal option $word" >&2; exit 64; esac
done
"""
STAND_INS = {
    "uname": 'if [ "$1" = -m ]; then echo "${CHIP-arm64}"; else echo Darwin; fi',
    "sw_vers": 'echo "${SYSTEM-27.0.1}"',
    "xcodebuild": """
        [ -z "$NO_XCODE" ] || { echo "xcode-select: error: requires Xcode" >&2; exit 1; }
        [ "$1" = -downloadComponent ] || exit 0
        [ -z "$OFFLINE" ] && : >"$HOME/metal"
    """,
    "xcrun": """
        [ -z "$NO_LICENCE" ] || exit 69
        case $* in
          *--show-sdk-version) echo "${SDK-27.0}" ;;
          *"metal --version") [ -z "$NO_METAL" ] || [ -f "$HOME/metal" ] ;;
        esac
    """,
    "rustc": 'echo "host: ${RUST_HOST-aarch64-apple-darwin}"; echo "release: ${RUST-1.100.0}"',
    "ffmpeg": "",
    "cmake": 'echo "cmake version ${CMAKE-4.5.1}"',
    "node": "echo 24.1.0",
    "npm": '[ "$2" != build ] || { mkdir -p dist; : >dist/index.html; }',
    "shellcheck": "",
    "python3": "echo Python 3.9.6",
    "sleep": "",
    # A signature is a last line, which leaves a program able to run.
    "codesign": """
        [ "$1" != --verify ] || exit 0
        identity=$3; shift 3
        for file; do echo "signed by $identity" >>"$file"; done
    """,
    # The image is an archive of the folder.
    "hdiutil": """
        [ -z "$BUSY" ] || [ -f "$HOME/scanned" ] || { : >"$HOME/scanned"; exit 1; }
        while [ "$1" != -srcfolder ]; do shift; done
        tar -cf "$3" -C "$2" .
    """,
}
PYTHON = """
    [ "$1" != --version ] || { echo "Python $version"; exit; }
    mkdir -p "$4/bin"
    for tool in python pip pytest; do cp "$HOME/tool" "$4/bin/$tool"; done
    echo "$version" >"$4/version"
"""
# What the environment's programs are. pip's download is the archive in the home folder.
PYTHON_TOOL = """
    [ "$1" = download ] || exit 0
    while [ "$1" != --dest ]; do shift; done
    mkdir -p "$2" && cp "$HOME"/*.tar.gz "$2"
"""
# Lays the bundle out as Tauri does. Its disk image needs Finder.
TAURI = """
import json, os, shutil, sys
from pathlib import Path
value = lambda flag: sys.argv[sys.argv.index(flag) + 1]
assert value("--bundles") == "app", "Finder is out of reach"
settings = json.loads(Path(value("--config")).read_text())["bundle"]
built = Path("target", "debug" if "--debug" in sys.argv else "release")
contents = built / "bundle/macos/Perch.app/Contents"
files = {"MacOS/perch-app": built / "perch-app"} | settings["macOS"]["files"]
for path in settings["externalBin"]:
    files[f"MacOS/{Path(path).name}"] = f"{path}-aarch64-apple-darwin"
for place, source in files.items():
    (contents / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, contents / place)
(contents / "settings.json").write_text(json.dumps(settings))
(contents / "signature").write_text(os.environ["APPLE_SIGNING_IDENTITY"])
"""
# Like mlx-sys, it reruns for the kernels' path alone, and like CMake it keeps its first target.
MLX_BUILD = """
use std::{env::var, fs};
fn main() {
    println!("cargo::rerun-if-env-changed=MLX_RS_METAL_PATH");
    assert!(!cfg!(debug_assertions), "MLX would be built unoptimised");
    let cache = var("OUT_DIR").unwrap() + "/cache";
    let target = fs::read_to_string(&cache).unwrap_or(var("MACOSX_DEPLOYMENT_TARGET").unwrap());
    fs::write(cache, &target).unwrap();
    let folder = var("MLX_RS_METAL_PATH").unwrap();
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder + "/mlx.metallib", var("PROFILE").unwrap() + " " + &target).unwrap();
}
"""
MACRO = """
#[proc_macro]
pub fn target(_: proc_macro::TokenStream) -> proc_macro::TokenStream {
    format!("{:?}", option_env!("MACOSX_DEPLOYMENT_TARGET").unwrap_or("none")).parse().unwrap()
}
"""
PROGRAM = """
fn main() {
    println!("program {}, macro {}", env!("MACOSX_DEPLOYMENT_TARGET"), macros::target!());
}
"""
PACKAGE = '[package]\nname = "{}"\nedition = "2024"\n'
WORKSPACE = """
[dependencies]
macros.path = "macros"
mlx-sys.path = "mlx-sys"
[workspace.package]
version = "1.2.3"
"""


@functools.cache
def rust():
    return Path(
        subprocess.check_output(["rustc", "--print", "sysroot"], text=True, timeout=60).strip(),
        "bin",
    )


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if text.startswith("#!"):
        path.chmod(0o755)


class Mac:
    def __init__(self, home):
        self.home, self.bin, self.checkout = home, home / "bin", home / "a checkout"
        for name, script in STAND_INS.items():
            self.tool(name, script)
        for name in BSD.split():
            self.tool(name, f'{ONLY_BSD_FLAGS}exec {shutil.which(name)} "$@"')
        search = os.pathsep.join([os.environ.get("PERCH_TEST_TOOLS", ""), os.environ["PATH"]])
        for name in REAL.split():
            (self.bin / name).symlink_to(shutil.which(name, path=search))
        (self.bin / "tar").symlink_to(shutil.which("bsdtar"))
        (self.bin / "cargo").symlink_to(rust() / "cargo")
        write(home / "tool", f"#!/bin/sh\n{PYTHON_TOOL}")

        shutil.copytree(ROOT / "src-tauri/scripts", self.checkout / "src-tauri/scripts")
        shutil.copy(ROOT / "Makefile", self.checkout)
        profiles = "".join((ROOT / "Cargo.toml").read_text().partition("\n[profile.")[1:])
        files = {
            "Cargo.toml": PACKAGE.format("perch-cli") + WORKSPACE + profiles,
            "src/bin/perch.rs": PROGRAM,
            "src/bin/perch-app.rs": 'fn main() { println!("the app"); }',
            "macros/Cargo.toml": PACKAGE.format("macros") + "[lib]\nproc-macro = true\n",
            "macros/src/lib.rs": MACRO,
            "mlx-sys/Cargo.toml": PACKAGE.format("mlx-sys"),
            "mlx-sys/build.rs": MLX_BUILD,
            "ui/node_modules/.bin/tauri": f"#!{sys.executable}\n{TAURI}",
        }
        empty = (
            "mlx-sys/src/lib.rs ui/src/main.ts ui/index.html ui/vite.config.ts "
            "ui/package-lock.json tests/requirements.txt tests/bench/requirements.txt "
            "tests/bench/vllm-requirements.txt"
        )
        for name, text in (files | dict.fromkeys(empty.split(), "")).items():
            write(self.checkout / name, text)
        self.run("cargo", "generate-lockfile", "--offline").check_returncode()

    def tool(self, name, script):
        (self.bin / name).unlink(missing_ok=True)
        write(self.bin / name, f"#!/bin/sh\n{script}\n")

    def python(self, name, version):
        self.tool(name, f"version={version}{PYTHON}")

    def run(self, *command, **env):
        env |= {"PATH": str(self.bin), "HOME": self.home, "RUSTC": rust() / "rustc"}
        return subprocess.run(
            command, cwd=self.checkout, env=env, capture_output=True, text=True, timeout=300
        )

    def attempt(self, *arguments, **env):
        return self.run("make", f"SHELL={self.bin / 'bash'}", *arguments, **env)

    def make(self, *arguments, **env):
        result = self.attempt(*arguments, **env)
        assert result.returncode == 0, result.stderr
        return result
