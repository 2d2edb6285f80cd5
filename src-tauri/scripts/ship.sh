#!/usr/bin/env bash
# Gathers the built programs and MLX into something that needs neither the checkout nor the build
# cache: `ship.sh install BUILT PREFIX`, or `ship.sh package BUILT`.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

built=${2:?name the folder of the built programs}
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# mlx-sys keeps Metal's kernels outside the target folder, and CMake's cache says where.
metallib() {
  local cache newest=
  for cache in "$built"/build/mlx-sys-*/out/build/CMakeCache.txt; do
    [[ -n $newest && $newest -nt $cache ]] || newest=$cache
  done
  local file
  file=$(sed -n 's/^MLX_METAL_PATH:[A-Z]*=//p' "$newest")/mlx.metallib
  [[ -f $file ]] || fail "$file is missing. Run: cargo clean --release -p mlx-sys"
  echo "$file"
}

# Into a folder that is `../lib/perch` from the programs.
copy_mlx() {
  mkdir -p "$1/mlx/lib"
  cp --remove-destination "$MLX_HOME/wheel/mlx/lib/libmlx.so" "$1/mlx/lib/"
  cp -R --remove-destination "$MLX_HOME/wheel/mlx_cpu.libs" "$1/"
  cp -R "$MLX_HOME"/wheel/mlx_cpu-*.dist-info/licenses "$1/mlx/"
}

# The built programs load MLX from the build cache. Their copies look beside themselves.
stage_programs() {
  cp "$built/perch" "$built/perch-app" "$stage/"
  [[ $(uname) == Darwin ]] && return
  apt_install patchelf
  patchelf --set-rpath "\$ORIGIN/../lib/perch/mlx/lib" "$stage/perch" "$stage/perch-app"
}

install_into() {
  local prefix=${1/#\~/$HOME} kernels
  mkdir -p "$prefix/bin"
  prefix=$(cd "$prefix" && pwd)
  install -m 755 "$stage/perch" "$stage/perch-app" "$prefix/bin/"
  if [[ $(uname) == Darwin ]]; then
    kernels=$(metallib)
    install -m 644 "$kernels" "$prefix/bin/"
  else
    copy_mlx "$prefix/lib/perch"
    install -D -m 644 "$ROOT/icons/app.png" "$prefix/share/icons/hicolor/512x512/apps/perch-app.png"
    write_if_changed "$prefix/share/applications/perch.desktop" <<EOF
[Desktop Entry]
Type=Application
Name=Perch
Comment=Language and vision models in the menu bar
Exec="${prefix//%/%%}/bin/perch-app"
Icon=perch-app
Categories=Development;
EOF
  fi
  say "Installed perch and perch-app in $prefix/bin"
}

# These files exist only after a build, so Tauri's own config cannot name them.
package() {
  local bundles=deb kernels flags=(--ci)
  [[ $built != */debug ]] || flags+=(--debug)
  if [[ $(uname) == Darwin ]]; then
    bundles=app,dmg
    kernels=$(metallib)
    cp "$kernels" "$stage/"
    cp "$stage/perch" "$stage/perch-aarch64-apple-darwin"
  else
    copy_mlx "$stage/lib"
  fi
  cat >"$stage/bundle.json" <<EOF
{"bundle": {
  "active": true,
  $([[ $bundles == deb ]] || echo "\"externalBin\": [\"$stage/perch\"], \"resources\": {\"$stage/mlx.metallib\": \"mlx.metallib\"},")
  "macOS": {"minimumSystemVersion": "${MACOSX_DEPLOYMENT_TARGET:-14.0}"},
  "linux": {"deb": {
    "depends": ["libopenblas0", "libsqlite3-0", "libssl3", "libstdc++6"],
    "files": {"/usr/bin/perch": "$stage/perch", "/usr/bin/perch-app": "$stage/perch-app", "/usr/lib/perch": "$stage/lib"}
  }}
}}
EOF
  cd "$ROOT"
  ui/node_modules/.bin/tauri bundle --bundles "$bundles" --config "$stage/bundle.json" "${flags[@]}"
}

stage_programs
case $1 in
  install) install_into "${3:?name a PREFIX}" ;;
  package) package ;;
  *) fail "Use install or package." ;;
esac
