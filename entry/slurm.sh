#!/usr/bin/env bash
# Trains one run with a Slurm task for each GPU. Submit it with dingen's environment active:
#
#   sbatch entry/slurm.sh cheetah_vel_prompt_dt_paper runs/paper [-o KEY=VALUE]...
#
# Five minutes before its time is up, the run is told to save and stop. Submit it again to go on.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

if [ "$#" -lt 2 ]; then
  echo "Usage: sbatch $0 CONFIG RUN_DIR [OPTION]..." >&2
  exit 2
fi

# A rank that is frozen cannot end itself. This ends it a minute after the others, which leaves time to save.
srun --wait=60 dingen -m distributed_pipeline -c "$1" --run-dir "$2" --resume "${@:3}"
