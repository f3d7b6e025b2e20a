#!/usr/bin/env bash
# Trains one run on several nodes, and restarts it from its checkpoint if a rank is lost.
# Start it on each node, with that node's number:
#
#   NODES=2 NODE=0 HEAD=first-node entry/torchrun.sh cheetah_vel_prompt_dt_paper runs/paper [-o KEY=VALUE]...
#
# NPROC is the number of processes on a node, by default one for each GPU.
set -euo pipefail

if [ "$#" -lt 2 ]; then
  echo "Usage: [NODES=1 NODE=0 HEAD=127.0.0.1 PORT=29500 NPROC=gpu RESTARTS=3] $0 CONFIG RUN_DIR [OPTION]..." >&2
  exit 2
fi

exec torchrun --nnodes "${NODES:-1}" --node-rank "${NODE:-0}" --nproc-per-node "${NPROC:-gpu}" \
  --master-addr "${HEAD:-127.0.0.1}" --master-port "${PORT:-29500}" --max-restarts "${RESTARTS:-3}" \
  --no-python dingen -m distributed_pipeline -c "$1" --run-dir "$2" --resume "${@:3}"
