#!/usr/bin/env bash
# Trains a job with one process on each node. Flags of sbatch win over the lines below.
#SBATCH --job-name=meshwright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Five minutes before the time is up, all ranks save at one step and stop.
#SBATCH --signal=TERM@300
# After a node fails or the job is preempted, it goes on from its newest checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 2)); then
  echo "Usage: sbatch train.sbatch JOB.yaml CHECKPOINT_DIRECTORY [--set KEY=VALUE]..." >&2
  exit 2
fi

exec srun --kill-on-bad-exit=1 meshwright train "$1" --set "checkpoint.directory=$2" "${@:3}"
