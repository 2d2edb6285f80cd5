#!/usr/bin/env bash
# Draws each PNG in icons/ from its SVG.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

have rsvg-convert || fail "rsvg-convert is missing. Install librsvg2-bin with apt, or librsvg with Homebrew."
for drawing in "$ROOT"/icons/*.svg; do
  rsvg-convert "$drawing" --output "${drawing%.svg}.png"
done
