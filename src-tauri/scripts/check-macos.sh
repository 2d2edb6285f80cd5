#!/usr/bin/env bash
# Type-checks and lints the workspace for Apple silicon. On Linux nothing is compiled or linked
# for it, so no SDK is needed.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

TARGET=aarch64-apple-darwin
CONDA_RUST=1.96.0
clippy=(cargo clippy --locked --workspace --all-targets)
cd "$ROOT"

# Naming the target on a Mac would build MLX a second time.
on_macos && exec "${clippy[@]}" -- -D warnings
# blake3's C code for ARM needs the SDK's headers.
clippy+=(--target "$TARGET" --features blake3/pure)

has_target() { [[ -d $(rustc --print target-libdir --target "$TARGET") ]]; }

toolchain=$CACHE/rust-$CONDA_RUST-$TARGET
if [[ ! -x $toolchain/bin/cargo ]] && ! has_target; then
  if have micromamba; then
    say "Installing Rust with the standard library of $TARGET"
    micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge \
      "rust=$CONDA_RUST" "rust-std-$TARGET=$CONDA_RUST" >/dev/null
  else
    rustup target add "$TARGET" || fail "Rust's standard library for $TARGET is missing. Install rustup or micromamba."
  fi
fi
[[ ! -x $toolchain/bin/cargo ]] || PATH=$toolchain/bin:$PATH

# These build scripts compile C against the SDK. They are replaced here, and never in a config
# file, or a real Mac build would lose the C code.
CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$ROOT/target}/macos-check CC_aarch64_apple_darwin=clang "${clippy[@]}" \
  --config "target.$TARGET.mlx.rustc-env.OUT_DIR='$MLX_HOME/bindings'" \
  --config "target.$TARGET.objc2_exception_helper_0_1.rustc-link-lib=[]" \
  -- -D warnings
