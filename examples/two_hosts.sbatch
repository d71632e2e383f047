#!/bin/bash
# Runs finetune.py on two hosts. From the repository's root, with Shardline installed:
#
#   sbatch examples/two_hosts.sbatch --model distilgpt2 --data book.txt
#
# For GPUs, put --gpus-per-node=2 before the script's name: one for each task.

#SBATCH --job-name=shardline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=00:30:00

set -euo pipefail

# Some versions of srun do not inherit --cpus-per-task.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
  python examples/finetune.py "$@"
