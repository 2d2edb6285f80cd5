#!/bin/sh
# Cargo's rustc wrapper on macOS. rustc itself loads procedural macros, and on macOS 27 those
# linked for a deployment target have been refused.
case " $* " in
  *" --crate-type proc-macro "*) unset MACOSX_DEPLOYMENT_TARGET ;;
esac
exec "$@"
