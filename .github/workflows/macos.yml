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

jobs:
  test-and-package:
    # Apple silicon.
    runs-on: macos-15
    timeout-minutes: 180
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
      CARGO_INCREMENTAL: "0"
      APP: target/release/bundle/macos/Perch.app
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - run: make lint
      - run: make test
      - run: make package
      - name: Check that the bundle stands alone
        run: |
          rm -rf ~/.mlx
          test -f "$APP/Contents/Resources/mlx.metallib"
          test "$(plutil -extract LSUIElement raw "$APP/Contents/Info.plist")" = true
          codesign --verify --deep --strict "$APP"
          "$APP/Contents/MacOS/perch" doctor tests/fixtures/tiny/llama
      - uses: actions/upload-artifact@v4
        with:
          name: Perch
          path: target/release/bundle/dmg/*.dmg
          if-no-files-found: error
