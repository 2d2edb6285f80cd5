# Shared by the set-up scripts.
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
MLX_VERSION=0.32.2
MLX_SYS_VERSION=0.7.0
MLX_HOME=$CACHE/mlx-$MLX_VERSION-sys-$MLX_SYS_VERSION

say() { printf '==> %s\n' "$*" >&2; }
fail() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

# Installs those of the named Debian packages that are missing.
apt_install() {
  have dpkg-query || { say "Not Debian: make sure you have the equivalents of: $*"; return; }
  local missing=() package sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *"ok installed" ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    have sudo || fail "Run this as root first: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Leaves an unchanged file alone, because Cargo and Make go by its date.
write_if_changed() {
  local text
  text=$(cat)
  mkdir -p "$(dirname "$1")"
  [[ -f $1 && $(cat "$1") == "$text" ]] || printf '%s\n' "$text" >"$1"
}
