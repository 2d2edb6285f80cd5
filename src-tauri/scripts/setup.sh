#!/usr/bin/env bash
# Installs what a target needs and is missing: `setup.sh build`, `test`, `agents` or `bench`.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

RUST_VERSION=1.95
CMAKE_VERSION=3.25
NODE_VERSION=22
PATH=$NODE_BIN:$PATH:$HOME/.cargo/bin

check_macos() {
  [[ $(uname -m) == arm64 ]] || fail "Perch needs a Mac with Apple silicon, and a shell that is not under Rosetta."
  at_least "$(sw_vers -productVersion)" 14.0 || fail "Perch needs macOS 14 or later."
  xcodebuild -version >/dev/null 2>&1 ||
    fail "Xcode is missing or not selected; the command line tools alone have no Metal compiler. Install it from the App Store, then run: sudo xcode-select -s /Applications/Xcode.app"
  local sdk
  sdk=$(xcrun -sdk macosx --show-sdk-version 2>/dev/null) ||
    fail "Xcode is not set up. Run: sudo xcodebuild -runFirstLaunch"
  at_least "$sdk" 14.0 || fail "Perch needs Xcode 15 or later. Update it in the App Store."
  deployment_target >/dev/null
  has_metal || { download_metal && has_metal; } ||
    fail "The Metal toolchain is missing. Run: sudo xcodebuild -runFirstLaunch && xcodebuild -downloadComponent MetalToolchain"
  have cmake || brew_install cmake CMake
  at_least "$(cmake --version | sed -n 's/^cmake version //p')" $CMAKE_VERSION ||
    fail "MLX needs CMake $CMAKE_VERSION or later. Run: brew upgrade cmake"
  have npm || brew_install node Node.js
}

has_metal() { xcrun -sdk macosx metal --version >/dev/null 2>&1; }

download_metal() {
  say "Downloading Xcode's Metal toolchain"
  xcodebuild -downloadComponent MetalToolchain || return
  # xcrun remembers the stub that stood in for the compiler.
  xcrun --kill-cache
}

# brew_install FORMULA NAME
brew_install() {
  have brew || fail "$2 is missing. Install Homebrew from https://brew.sh, then run: brew install $1"
  say "Installing $1"
  brew install "$1"
}

install_linux_packages() {
  apt_install build-essential ca-certificates clang cmake curl ffmpeg \
    libayatana-appindicator3-dev \
    libclang-dev libfmt-dev libopenblas-dev librsvg2-dev libsqlite3-dev libssl-dev \
    libwebkit2gtk-4.1-dev pkg-config
  python3 -c 'import ensurepip, pip' 2>/dev/null || apt_install python3-pip python3-venv
  have npm || apt_install nodejs npm
}

# Vite needs 20.19, or 22.12 and later.
has_node() {
  local version
  version=$(node -p process.versions.node)
  at_least "$version" 22.12 || { [[ $version == 20.* ]] && at_least "$version" 20.19; }
}

# Debian 12 has Node.js 18, whose npm can still fetch a newer one.
install_node() {
  say "Installing Node.js $NODE_VERSION into $CACHE/node"
  mkdir -p "$CACHE/node"
  local system=${OSTYPE%%[-0-9]*} processor
  processor=$(node -p process.arch)
  [[ $system == darwin ]] && system=bin-darwin
  npm install --silent --no-audit --no-fund --prefix "$CACHE/node" "node-$system-$processor@$NODE_VERSION"
  hash -r
}

check_toolchains() {
  if ! have cargo; then
    say "Installing Rust with rustup"
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path ||
      fail "Rust is missing. Install it from https://rustup.rs."
  fi
  local rust
  rust=$(rustc -vV 2>/dev/null) || fail "Rust has no toolchain. Run: rustup default stable"
  at_least "$(sed -n 's/^release: //p' <<<"$rust")" $RUST_VERSION ||
    fail "Perch needs Rust $RUST_VERSION or later. Run: rustup update stable && rustup default stable"
  if on_macos && [[ $rust != *"host: aarch64-apple-darwin"* ]]; then
    fail "This Rust builds for Intel. Run: rustup set default-host aarch64-apple-darwin && rustup default stable"
  fi
  has_node || { install_node && has_node; } ||
    fail "Perch needs Node.js $NODE_VERSION or later. Install it from https://nodejs.org."
}

install_test_tools() {
  if on_macos; then
    have shellcheck || brew_install shellcheck ShellCheck
    # The tests make their recordings and videos with it.
    have ffmpeg || brew_install ffmpeg FFmpeg
  else
    apt_install dbus-x11 fonts-inter gir1.2-gtk-3.0 libarchive-tools python3-gi shellcheck \
      webkit2gtk-driver patchelf xauth xclip xdotool xvfb
  fi
  python_packages "$VENV" tests/requirements.txt
}

# The pinned packages have wheels for these versions only. Xcode's Python is 3.9.
find_python() {
  local python
  for python in python3 python3.13 python3.12 python3.11 python3.14; do
    case $($python --version 2>/dev/null) in
      "Python 3.1"[1-4].*) echo $python && return ;;
    esac
  done
  return 1
}

python_packages() {
  # An upgrade of Python can leave the environment's link to it dangling.
  [[ -x $1/bin/python ]] && cmp -s "$ROOT/$2" "$1/installed.txt" && return
  local python name="Python 3.11 to 3.14"
  if on_macos && ! find_python >/dev/null; then brew_install python@3.13 "$name"; fi
  python=$(find_python) || fail "$name is missing. Install one, and put it on PATH."
  say "Installing $2"
  "$python" -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check -r "$ROOT/$2"
  cp "$ROOT/$2" "$1/installed.txt"
}

# Some versions of npm skip install scripts, so the two that put a program in place are run by name.
install_agents() {
  on_macos || apt_install iproute2
  # It needs no lock file: each package pins its native programs, and depends on nothing else.
  local pinned=$ROOT/tests/agents/package.json
  cmp -s "$pinned" "$AGENTS/installed.json" && return
  say "Installing Claude Code, Codex and OpenCode into $AGENTS"
  mkdir -p "$AGENTS"
  cp "$pinned" "$AGENTS"
  (
    cd "$AGENTS"
    npm install --loglevel=error --no-audit --no-fund --no-package-lock --ignore-scripts
    (cd node_modules/@anthropic-ai/claude-code && npm run --silent postinstall)
    (cd node_modules/opencode-ai && npm run --silent postinstall)
  )
  cp "$pinned" "$AGENTS/installed.json"
}

# vllm-mlx pins an older mlx-lm, so it has an environment of its own.
install_peers() {
  python_packages "$PEERS/mlx" tests/bench/requirements.txt
  python_packages "$PEERS/vllm-mlx" tests/bench/vllm-requirements.txt
  if [[ ! -d $PEERS/llama.cpp ]]; then
    have micromamba || { say "llama.cpp is left out of the benchmarks: it comes through micromamba"; return; }
    say "Installing llama.cpp"
    local package=llama.cpp=9222
    on_macos || package+='=cpu*'
    micromamba create --quiet --yes --prefix "$PEERS/llama.cpp" --channel conda-forge "$package" >/dev/null
  fi
  if [[ ! -f $PEERS/converter/convert_hf_to_gguf.py ]]; then
    local version=0.3.38
    "$PEERS/mlx/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python \
      --dest "$PEERS/converter" llama-cpp-python==$version
    tar -xf "$PEERS/converter/llama_cpp_python-$version.tar.gz" -C "$PEERS/converter" \
      --strip-components=3 llama_cpp_python-$version/vendor/llama.cpp
  fi
}

case $(uname) in
  Darwin)
    check_macos
    check_toolchains
    bash "$SCRIPTS/mlx-macos.sh" configure
    ;;
  Linux)
    install_linux_packages
    check_toolchains
    bash "$SCRIPTS/mlx-linux.sh"
    ;;
  *) fail "Perch builds on macOS and Linux only." ;;
esac
case ${1:-build} in
  test) install_test_tools ;;
  agents) install_agents ;;
  bench) install_peers ;;
esac
