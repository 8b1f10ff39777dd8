#!/usr/bin/env bash
# Run a command where the only network interface is loopback: scripts/loopback_only.sh COMMAND...
# Nothing in there reaches a package index, so install what the command needs first.
set -euo pipefail

if (($# == 0)); then
  echo "usage: $0 COMMAND..." >&2
  exit 2
fi

namespaces=(--net)
# Only root may make a network namespace, and anyone is root in a user namespace of their own.
((EUID == 0)) || namespaces+=(--user --map-root-user)

exec unshare "${namespaces[@]}" -- \
  sh -c 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"' loopback_only "$@"
