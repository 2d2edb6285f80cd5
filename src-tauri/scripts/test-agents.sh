#!/usr/bin/env bash
# Runs tests/agents where the agents can reach nothing but loopback. Arguments go to pytest.
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

export PERCH_AGENTS_BIN=${PERCH_AGENTS_BIN:-$AGENTS/node_modules/.bin} OPENBLAS_NUM_THREADS=1
# Debian keeps `ip` here.
PATH=$PATH:/usr/sbin:/sbin
tests=("$VENV/bin/pytest" "$ROOT/tests/agents" "$@")

# Without privileges, a network namespace needs a user namespace around it.
for flags in -n -rn; do
  if unshare $flags ip link set lo up 2>/dev/null; then
    exec unshare $flags sh -c 'ip link set lo up && exec "$@"' sh "${tests[@]}"
  fi
done
say "No network namespace can be made here. Only the agents' own offline switches, and a proxy that leads nowhere, keep them off the network."
exec "${tests[@]}"
