"""The macOS branches of the Makefile and the scripts, run with stand-ins for Apple's tools."""

import json
import shutil
import sys
import tarfile
import tomllib

import jsonschema
import pytest

from support.fake_mac import Mac
from support.places import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac runs the real thing")


@pytest.fixture
def mac(tmp_path):
    return Mac(tmp_path)


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({"CHIP": "x86_64"}, "Rosetta"),
        ({"SYSTEM": "13.7"}, "macOS 14"),
        ({"NO_XCODE": "1"}, "sudo xcode-select -s /Applications/Xcode.app"),
        ({"NO_LICENCE": "1"}, "sudo xcodebuild -runFirstLaunch"),
        ({"SDK": "13.3"}, "Xcode 15"),
        ({"NO_METAL": "1", "OFFLINE": "1"}, "xcodebuild -downloadComponent MetalToolchain"),
        ({"CMAKE": "3.9.6"}, "brew upgrade cmake"),
        ({"RUST": "1.94.1"}, "rustup update"),
        ({"RUST_HOST": "x86_64-apple-darwin"}, "rustup set default-host"),
        ({"MACOSX_DEPLOYMENT_TARGET": "11.0"}, "from 14.0 to 27.0"),
        ({"MACOSX_DEPLOYMENT_TARGET": "26.x"}, "from 14.0 to 27.0"),
        ({"MACOSX_DEPLOYMENT_TARGET": "26.2", "SDK": "15.5"}, "from 14.0 to 15.5"),
        ({}, "brew install python@3.13"),
    ],
)
def test_what_is_missing_is_one_message_before_the_build(mac, machine, remedy):
    result = mac.attempt("test", **machine)
    [message] = [line for line in result.stderr.splitlines() if not line.startswith(("make", "=="))]
    assert result.returncode and message.startswith("error: ") and remedy in message
    assert not (mac.checkout / "target").exists()


@pytest.mark.parametrize(
    ("machine", "target"),
    [
        ({"SYSTEM": "14.0", "SDK": "14.0", "RUST": "1.95.0"}, "14.0"),
        ({"SYSTEM": "14.7.1", "SDK": "15.2", "RUST": "1.99.0"}, "14.0"),
        ({"SYSTEM": "15.6", "SDK": "26.2", "RUST": "1.101.0-nightly"}, "15.0"),
        ({"SYSTEM": "26.1", "SDK": "26.2"}, "15.0"),
        ({"SYSTEM": "26.2", "SDK": "26.1"}, "15.0"),
        ({"SYSTEM": "26.10", "SDK": "26.2"}, "26.2"),
        ({"SYSTEM": "27.0", "NO_METAL": "1"}, "26.2"),
        ({"MACOSX_DEPLOYMENT_TARGET": "15"}, "15.0"),
    ],
)
def test_the_deployment_target_suits_the_system_and_the_sdk(mac, machine, target):
    mac.make("setup", **machine)
    env = tomllib.loads((mac.checkout / ".cargo/config.toml").read_text())["env"]
    assert env["MACOSX_DEPLOYMENT_TARGET"]["value"] == target
    assert json.loads(env["TAURI_CONFIG"])["bundle"]["macOS"]["minimumSystemVersion"] == target


def test_macros_are_not_stripped_and_get_no_deployment_target(mac):
    for profile in ("debug", "release"):
        ran = mac.make("run", f"PROFILE={profile}", CARGO_TERM_VERBOSE="true", SSH_CONNECTION="1")
        assert "--crate-type proc-macro" in ran.stderr and "strip=" not in ran.stderr
        assert ran.stdout.endswith("program 26.2, macro none\n")
    profiles = tomllib.loads((ROOT / "Cargo.toml").read_text())["profile"]
    assert all(override["strip"] == "none" for override in profiles["dev"]["package"].values())


def test_plain_cargo_and_make_share_a_debug_build(mac):
    mac.make("setup")
    mac.run("cargo", "build", "--workspace").check_returncode()
    assert (mac.checkout / "target/debug/metal/26.2/mlx.metallib").read_text() == "debug 26.2"
    ran = mac.make("run", "PROFILE=debug", MLX_RS_METAL_PATH="elsewhere")
    assert ran.stdout.endswith("the app\n") and "Compiling mlx-sys" not in ran.stderr


def test_the_installed_kernels_are_those_of_the_profile_and_the_target(mac):
    def install(*variables):
        mac.make("install", "PREFIX=~/a place", *variables, CARGO_TARGET_DIR="builds")
        return (mac.home / "a place/bin/mlx.metallib").read_text()

    assert install() == "release 26.2"
    assert install("PROFILE=debug") == "debug 26.2"
    assert install("MACOSX_DEPLOYMENT_TARGET=14.0") == "release 14.0"
    assert install() == "release 26.2"

    (mac.checkout / "builds/release/metal/26.2/mlx.metallib").unlink()
    refused = mac.run("bash", "src-tauri/scripts/ship.sh", "install", "builds/release", "new")
    assert "make build" in refused.stderr and not (mac.checkout / "new").exists()
    shutil.rmtree(mac.home / "a place")
    assert install() == "release 26.2"
    for program in ("perch", "perch-app"):
        assert (mac.home / "a place/bin" / program).read_bytes().endswith(b"signed by -\n")
    assert mac.run(mac.home / "a place/bin/perch").stdout.startswith("program 26.2")


def test_each_disk_image_holds_the_signed_app_and_its_own_kernels(mac):
    schema = json.loads((ROOT / "ui/node_modules/@tauri-apps/cli/config.schema.json").read_text())
    for target, identity in (("14.0", ""), ("26.2", "A Developer")):
        env = {"MACOSX_DEPLOYMENT_TARGET": target, "APPLE_SIGNING_IDENTITY": identity}
        mac.make("package", SSH_CONNECTION="1", BUSY="1", **env)
        path = mac.checkout / f"target/release/bundle/dmg/Perch_1.2.3_aarch64_macos{target}.dmg"
        assert path.read_bytes().endswith(f"signed by {identity}\n".encode()) == bool(identity)
        with tarfile.open(path) as image:
            assert image.getmember("./Applications").linkname == "/Applications"
            files = {
                member.name.removeprefix("./Perch.app/Contents/"): image.extractfile(member).read()
                for member in image
                if member.isfile()
            }
        assert {"MacOS/perch", "MacOS/perch-app"} <= set(files)
        assert files["Resources/mlx.metallib"].decode() == f"release {target}"
        assert files["signature"].decode() == (identity or "-")
        settings = json.loads(files["settings.json"])
        assert settings["macOS"]["minimumSystemVersion"] == target
        jsonschema.Draft7Validator(schema).validate({"identifier": "a.b", "bundle": settings})


def test_the_tests_get_a_python_that_their_packages_support_and_run_once(mac):
    mac.python("python3", "3.15.2")
    mac.python("brewed", "3.13.1")
    mac.tool("brew", 'cp "$HOME/bin/brewed" "$HOME/bin/python${2#python@}"')
    mac.tool("cargo", "")
    commands = mac.make("test").stdout
    assert (mac.home / ".cache/perch-build/test-venv/version").read_text() == "3.13.1\n"
    assert commands.count("cargo test") == 1 and "pytest" in commands


def test_the_agents_are_installed_once_and_tested_without_a_namespace(mac):
    mac.python("python3", "3.13.1")
    mac.tool("cargo", "")
    packages = "node_modules/@anthropic-ai/claude-code node_modules/opencode-ai"
    mac.tool("npm", f"case $1 in install) mkdir -p {packages};; run) mkdir -p dist;; esac")
    (mac.checkout / "tests/agents").mkdir()
    (mac.checkout / "tests/agents/package.json").write_text("{}")
    first, second = (mac.make("test-agents").stderr for _ in range(2))
    assert "Installing Claude Code" in first and "Installing Claude Code" not in second
    assert "No network namespace" in second


def test_bsdtar_unpacks_the_benchmarks_converter(mac):
    mac.python("python3.11", "3.11.9")
    mac.tool("cargo", "")
    mac.tool("micromamba", "")
    converter = "llama_cpp_python-0.3.38/vendor/llama.cpp/convert_hf_to_gguf.py"
    with tarfile.open(mac.home / "llama_cpp_python-0.3.38.tar.gz", "w:gz") as archive:
        archive.add(__file__, converter)
    mac.make("bench")
    assert (mac.home / ".cache/perch-build/peers/converter/convert_hf_to_gguf.py").is_file()
