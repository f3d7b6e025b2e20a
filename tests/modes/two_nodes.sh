#!/usr/bin/env bash
# In a fresh network namespace: make a second one, join the two by a cable, and run the command on both.
set -euo pipefail
export NODES=2 NPROC=1 HEAD=10.77.0.1 RESTARTS=0

NODE=1 unshare --net bash -c '
  until ip link show second > /dev/null 2>&1; do sleep 0.05; done
  ip link set lo up && ip address add 10.77.0.2/24 dev second && ip link set second up && exec "$@"
' -- "$@" &
second=$!
trap 'kill "$second" 2> /dev/null || true' EXIT

while [ "$(readlink "/proc/$second/ns/net")" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add first type veth peer name second netns "$second"
ip link set lo up && ip address add "$HEAD/24" dev first && ip link set first up
NODE=0 "$@"
wait "$second"
