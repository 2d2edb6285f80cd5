# Shared by the scripts, which must all run under Apple's bash 3.2 and with BSD's tools.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
SCRIPTS=$ROOT/src-tauri/scripts
# Outside the checkout, so that a fresh clone rebuilds nothing.
CACHE=${PERCH_BUILD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/perch-build}
VENV=$CACHE/test-venv
# Filled only where the system has no Node.js that is new enough.
NODE_BIN=$CACHE/node/node_modules/.bin
PEERS=$CACHE/peers
AGENTS=$CACHE/agents
MLX_VERSION=0.32.2
MLX_SYS_VERSION=0.7.0
MLX_HOME=$CACHE/mlx-$MLX_VERSION-sys-$MLX_SYS_VERSION

say() { printf '==> %s\n' "$*" >&2; }
fail() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }
on_macos() { [[ $(uname) == Darwin ]]; }

# at_least 1.100.0 1.95
at_least() { [[ $(printf '%s\n' "$1" "$2" | sort -t. -k1,1n -k2,2n -k3,3n | sed -n 1p) == "$2" ]]; }

# The oldest macOS that a build runs on. By default it is the newest of those that MLX is released
# for, so that an update of the system seldom rebuilds MLX. The M5's kernels need 26.2.
deployment_target() {
  local target=${MACOSX_DEPLOYMENT_TARGET:-} system sdk
  sdk=$(xcrun -sdk macosx --show-sdk-version)
  if [[ -z $target ]]; then
    system=$(sw_vers -productVersion)
    for target in 26.2 15.0 14.0; do
      if at_least "$system" $target && at_least "$sdk" $target; then break; fi
    done
  fi
  [[ $target == *.* ]] || target=$target.0
  if [[ $target == *[!0-9.]* ]] || ! at_least "$target" 14.0 || ! at_least "$sdk" "$target"; then
    fail "MACOSX_DEPLOYMENT_TARGET is $target. Set it to a version from 14.0 to $sdk, which is Xcode's SDK, or unset it."
  fi
  echo "$target"
}

# metal_folder BUILT TARGET: where mlx-sys is told to put mlx.metallib.
metal_folder() { echo "$1/metal/$2"; }

# Installs those of the named Debian packages that are missing.
apt_install() {
  have dpkg-query || { say "Not Debian: make sure you have the equivalents of: $*"; return; }
  local missing=() package as_root=env
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *"ok installed" ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    have sudo || fail "Run this as root first: apt-get install ${missing[*]}"
    as_root=sudo
  fi
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Leaves an unchanged file alone, because Cargo and Make go by its date.
write_if_changed() {
  local text
  text=$(cat)
  mkdir -p "$(dirname "$1")"
  [[ -f $1 && $(cat "$1") == "$text" ]] || printf '%s\n' "$text" >"$1"
}
