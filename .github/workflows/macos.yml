name: macOS

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    # Naming the shell turns on pipefail.
    shell: bash

env:
  CARGO_INCREMENTAL: "0"
  # The runners have Apple silicon, 7 GB and a virtual GPU.
  MODEL: mlx-community/Qwen3-0.6B-4bit

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The oldest Rust that Perch supports, whose lints do not change.
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - run: make lint
      - run: make test

  # With the image's own Rust, which is the newest.
  package:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: "14.0", runner: macos-15 }
          # The M5's kernels need this target, and an SDK as new.
          - { target: "26.2", runner: macos-26 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    env:
      MACOSX_DEPLOYMENT_TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make package
      - uses: actions/upload-artifact@v5
        with:
          name: Perch-macos${{ matrix.target }}
          path: target/release/bundle/dmg/*.dmg
          if-no-files-found: error
      # Without them MLX's build only warns.
      - name: Check for the M5's kernels
        if: matrix.target == '26.2'
        run: LC_ALL=C grep -q steel_gemm_fused_nax target/release/bundle/macos/Perch.app/Contents/Resources/mlx.metallib
      - name: Run the disk image's app, with the build out of reach
        run: |
          hdiutil attach -nobrowse -readonly -mountpoint "$RUNNER_TEMP/image" target/release/bundle/dmg/*.dmg
          app=$RUNNER_TEMP/image/Perch.app
          test "$(plutil -extract LSUIElement raw "$app/Contents/Info.plist")" = true
          test "$(plutil -extract LSMinimumSystemVersion raw "$app/Contents/Info.plist")" = "$MACOSX_DEPLOYMENT_TARGET"
          codesign --verify --deep --strict "$app"
          mv target "$RUNNER_TEMP/target"
          "$app/Contents/MacOS/perch" doctor "$MODEL" | tee -a "$GITHUB_STEP_SUMMARY"
          "$app/Contents/MacOS/perch" bench "$MODEL" | tee -a "$GITHUB_STEP_SUMMARY"
          mv "$RUNNER_TEMP/target" target
      - name: Race mlx-lm
        if: matrix.target == '14.0'
        run: make --silent bench ARGS="--only mac --model $MODEL --rounds 1 --decode-rounds 3" | tee -a "$GITHUB_STEP_SUMMARY"

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, package]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      NOTES: >-
        For Apple silicon. The macos26.2 image needs macOS 26.2 or later, and has the M5's kernels.
        The macos14.0 image runs on macOS 14 or later. The app is signed ad hoc: allow it once in
        System Settings, under Privacy & Security.
    steps:
      - uses: actions/download-artifact@v6
        with:
          merge-multiple: true
      - name: Publish the disk images
        run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes "$NOTES"
          gh release upload "$GITHUB_REF_NAME" ./*.dmg --clobber
