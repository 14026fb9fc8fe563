#!/bin/bash
# One run on two nodes of four GPUs. From the repository's root, with Onward's environment active:
#   sbatch launch/slurm.sbatch in100_podnet_ours data.root=shards/in100 out=runs/podnet
# A pre-empted job is requeued and goes on from its checkpoint. After a time-out, submit the same line again.
#SBATCH --job-name=onward
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export CONFIG="${CONFIG:-launch/ddp.yaml}"
FIRST_NODE="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export FIRST_NODE
# The launcher would kill its ranks 30 s after the signal, and they have 120 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}"
# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"

# In single quotes, so that each node fills in its own SLURM_NODEID.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --config_file "$CONFIG" \
    --num_machines "$SLURM_NNODES" --machine_rank "$SLURM_NODEID" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$FIRST_NODE" --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    -m onward.run "$@"' onward "$@"
