#!/usr/bin/env bash
# Gathers the built programs and MLX into something that needs neither the checkout nor the build
# cache: `ship.sh install BUILT PREFIX`, or `ship.sh package BUILT`.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

built=${2:?name the folder of the built programs}
identity=${APPLE_SIGNING_IDENTITY:--}
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Into a folder that is `../lib/perch` from the programs.
copy_mlx() {
  mkdir -p "$1/mlx/lib"
  cp --remove-destination "$MLX_HOME/wheel/mlx/lib/libmlx.so" "$1/mlx/lib/"
  cp -R --remove-destination "$MLX_HOME/wheel/mlx_cpu.libs" "$1/"
  cp -R "$MLX_HOME"/wheel/mlx_cpu-*.dist-info/licenses "$1/mlx/"
}

# The built programs load MLX, or its kernels, from where the build put them. Their copies look
# beside themselves.
stage_programs() {
  cp "$built/perch" "$built/perch-app" "$stage/"
  if on_macos; then
    local kernels
    target=$(deployment_target)
    kernels=$(metal_folder "$built" "$target")/mlx.metallib
    [[ -s $kernels ]] || fail "$kernels is missing. Run: make build PROFILE=${built##*/}"
    cp "$kernels" "$stage/"
  else
    apt_install patchelf
    strip --strip-debug "$stage/perch" "$stage/perch-app"
    patchelf --set-rpath "\$ORIGIN/../lib/perch/mlx/lib" "$stage/perch" "$stage/perch-app"
  fi
}

install_into() {
  local prefix=${1/#\~/$HOME}
  if on_macos; then codesign --force --sign "$identity" "$stage/perch" "$stage/perch-app"; fi
  mkdir -p "$prefix/bin"
  prefix=$(cd "$prefix" && pwd)
  install -m 755 "$stage/perch" "$stage/perch-app" "$prefix/bin/"
  if on_macos; then
    install -m 644 "$stage/mlx.metallib" "$prefix/bin/"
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

# bundle KIND, with settings on standard input: they name files that exist only after a build, so
# Tauri's own config cannot.
bundle() {
  local flags=(--ci --bundles "$1" --config "$stage/bundle.json")
  [[ $built != */debug ]] || flags+=(--debug)
  cat >"$stage/bundle.json"
  (cd "$ROOT" && ui/node_modules/.bin/tauri bundle "${flags[@]}")
}

package_deb() {
  copy_mlx "$stage/lib"
  bundle deb <<EOF
{"bundle": {"active": true, "linux": {"deb": {
  "depends": ["libopenblas0", "libsqlite3-0", "libssl3", "libstdc++6"],
  "recommends": ["ffmpeg"],
  "files": {"/usr/bin/perch": "$stage/perch", "/usr/bin/perch-app": "$stage/perch-app", "/usr/lib/perch": "$stage/lib"}
}}}}
EOF
}

# Tauri signs both programs, and then the bundle.
package_app() {
  cp "$stage/perch" "$stage/perch-aarch64-apple-darwin"
  APPLE_SIGNING_IDENTITY=$identity bundle app <<EOF
{"bundle": {"active": true, "externalBin": ["$stage/perch"], "macOS": {
  "minimumSystemVersion": "$target",
  "files": {"Resources/mlx.metallib": "$stage/mlx.metallib"}
}}}
EOF
  codesign --verify --deep --strict "$built/bundle/macos/Perch.app"
}

# Tauri's own disk image is laid out by Finder, which cannot be reached over SSH.
package_dmg() {
  local version image attempt
  version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$ROOT/Cargo.toml")
  image=$built/bundle/dmg/Perch_${version}_aarch64_macos$target.dmg
  mkdir -p "$stage/image" "${image%/*}"
  cp -R "$built/bundle/macos/Perch.app" "$stage/image/"
  ln -s /Applications "$stage/image/Applications"
  # hdiutil fails with "Resource busy" while the system scans the new volume.
  for attempt in 1 2 3 4; do
    hdiutil create -ov -volname Perch -fs HFS+ -format UDZO -srcfolder "$stage/image" "$image" && break
    ((attempt < 4)) || fail "hdiutil could not make $image. The app is in $built/bundle/macos."
    sleep $((attempt * attempt))
  done
  [[ $identity == - ]] || codesign --force --sign "$identity" "$image"
  say "Packaged $image"
}

stage_programs
case $1 in
  install) install_into "${3:?name a PREFIX}" ;;
  package)
    if on_macos; then
      package_app
      package_dmg
    else
      package_deb
    fi
    ;;
  *) fail "Use install or package." ;;
esac
