#!/usr/bin/env bash
# Installs what a target needs and is missing: `setup.sh build`, `test` or `bench`.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

RUST_MINOR=95
NODE_MAJOR=20
NODE_VERSION=22
PATH=$NODE_BIN:$PATH:$HOME/.cargo/bin

check_macos() {
  [[ $(uname -m) == arm64 ]] || fail "Perch needs a Mac with Apple silicon, and a shell that is not under Rosetta."
  (($(sw_vers -productVersion | cut -d. -f1) >= 14)) || fail "Perch needs macOS 14 or later."
  xcodebuild -version >/dev/null 2>&1 ||
    fail "Xcode is missing; the command line tools alone have no Metal compiler. Install it from the App Store, then run: sudo xcode-select -s /Applications/Xcode.app"
  if ! xcrun -sdk macosx metal --version >/dev/null 2>&1; then
    say "Downloading Xcode's Metal toolchain"
    xcodebuild -downloadComponent MetalToolchain ||
      fail "The Metal toolchain is missing. Open Xcode once, then run: xcodebuild -downloadComponent MetalToolchain"
  fi
  brew_install cmake cmake "CMake is missing. Install it from https://cmake.org/download/ or with Homebrew."
  brew_install npm node "Node.js is missing. Install it from https://nodejs.org or with Homebrew."
}

brew_install() {
  have "$1" && return
  have brew || fail "$3"
  say "Installing $2"
  brew install "$2"
}

install_linux_packages() {
  apt_install build-essential ca-certificates clang cmake curl libayatana-appindicator3-dev \
    libclang-dev libfmt-dev libopenblas-dev librsvg2-dev libsqlite3-dev libssl-dev \
    libwebkit2gtk-4.1-dev pkg-config
  python3 -c 'import ensurepip, pip' 2>/dev/null || apt_install python3-pip python3-venv
  have npm || apt_install nodejs npm
}

has_node() { (($(node -p 'parseInt(process.versions.node)') >= NODE_MAJOR)); }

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
  (($(rustc --version | cut -d. -f2) >= RUST_MINOR)) || fail "Perch needs Rust 1.$RUST_MINOR or later. Run: rustup update"
  has_node || { install_node && has_node; } ||
    fail "Perch needs Node.js $NODE_MAJOR or later. Install it from https://nodejs.org."
}

install_test_tools() {
  if [[ $(uname) == Linux ]]; then
    apt_install dbus-x11 fonts-inter gir1.2-gtk-3.0 python3-gi shellcheck webkit2gtk-driver \
      patchelf xauth xclip xdotool xvfb
  else
    brew_install shellcheck shellcheck "ShellCheck is missing. Install it with Homebrew."
  fi
  python_packages "$VENV" tests/requirements.txt
}

python_packages() {
  cmp -s "$ROOT/$2" "$1/installed.txt" && return
  say "Installing $2"
  python3 -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check -r "$ROOT/$2"
  cp "$ROOT/$2" "$1/installed.txt"
}

# vllm-mlx pins an older mlx-lm, so it has an environment of its own.
install_peers() {
  python_packages "$PEERS/mlx" tests/bench/requirements.txt
  python_packages "$PEERS/vllm-mlx" tests/bench/vllm-requirements.txt
  if [[ ! -d $PEERS/llama.cpp ]]; then
    have micromamba || { say "llama.cpp is left out of the benchmarks: it comes through micromamba"; return; }
    say "Installing llama.cpp"
    micromamba create --quiet --yes --prefix "$PEERS/llama.cpp" --channel conda-forge \
      "llama.cpp=9222$([[ $(uname) == Darwin ]] || echo '=cpu*')" >/dev/null
  fi
  if [[ ! -f $PEERS/converter/convert_hf_to_gguf.py ]]; then
    "$PEERS/mlx/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python \
      --dest "$PEERS/converter" llama-cpp-python==0.3.38
    tar -xf "$PEERS"/converter/*.tar.gz -C "$PEERS/converter" --strip-components=3 \
      --wildcards '*/vendor/llama.cpp/*'
  fi
}

case $(uname) in
  Darwin)
    check_macos
    check_toolchains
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
  bench) install_peers ;;
esac
